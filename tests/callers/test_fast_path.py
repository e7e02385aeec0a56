"""Real HTTP clients are served on the fast path, directly and behind proxies with their default settings."""

import json
from contextlib import contextmanager
from functools import partial

import httpx
import pytest
import requests

from tests.callers.toolchains import run
from tests.service.api.harness import KEY, bearer, running_worker, scrape
from tests.support import proxies

CONFIG = "layers: {ranking: {defaults: {model: personal}}}"
CONTEXT = {"context": {"targetingKey": "alice"}}
CALLS = {
    "/v1/assign": {"unit": "alice"},
    "/v1/assign/batch": {"requests": [{"unit": "alice"}]},
    "/v1/events": {"events": [{"type": "click", "unit": "alice"}]},
    "/ofrep/v1/evaluate/flags/model": CONTEXT,
    "/ofrep/v1/evaluate/flags": CONTEXT,
}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=CONFIG) as worker:
        yield worker


@pytest.fixture(scope="module", params=["direct", "nginx", "traefik"])
def url(request, worker, tmp_path_factory):
    direct = f"http://127.0.0.1:{worker.port}"
    if request.param == "direct":
        yield direct
    else:
        with getattr(proxies, request.param)(tmp_path_factory.mktemp(request.param), direct) as proxy:
            yield proxy.url


@pytest.fixture(params=["requests.post", "requests.Session", "httpx.post", "httpx.Client"])
def post(request, monkeypatch):
    """The functions open a connection for each request, and the objects keep theirs."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with requests.Session() as session, httpx.Client(verify=False) as client:
        yield {
            "requests.post": requests.post,
            "requests.Session": session.post,
            "httpx.post": partial(httpx.post, verify=False),
            "httpx.Client": client.post,
        }[request.param]


@contextmanager
def all_on_the_fast_path(worker):
    def counts():
        samples = scrape(worker.client)
        served = [
            n for key, n in samples.items() if key[0] == "evenhand_http_requests_total" and key[1] != "other"
        ]
        return sum(served), samples["evenhand_fast_path_requests_total",]

    before = counts()
    yield
    served, fast = (now - then for now, then in zip(counts(), before, strict=True))
    assert fast == served >= 2


@pytest.mark.parametrize("chunked", [False, True], ids=["plain", "chunked"])
def test_pythons_clients_take_the_fast_path(worker, url, post, chunked, request):
    stream = "data" if "requests" in request.node.callspec.params["post"] else "content"
    expected = {path: worker.client.post(path, json=body).json() for path, body in CALLS.items()}
    with all_on_the_fast_path(worker):
        for path, body in CALLS.items():
            text = json.dumps(body).encode()
            sent = {stream: iter([text[:5], text[5:]])} if chunked else {"json": body}
            reply = post(url + path, headers=bearer(KEY), timeout=30, **sent)
            assert ("transfer-encoding" in reply.request.headers) == chunked
            assert (reply.status_code // 100, reply.json()) == (2, expected[path])


def test_the_manuals_clients_take_the_fast_path(worker, url, patient):
    worker.new_records()
    with all_on_the_fast_path(worker):
        done = run(patient, EVENHAND_URL=url, EVENHAND_API_KEY=KEY)
    assert (done.stdout, done.stderr) == ("personal\n", "")
    assert [record["type"] for record in worker.new_records()] == ["exposure", "click"]


def test_a_request_that_the_app_answers_would_be_noticed(worker):
    with pytest.raises(AssertionError), all_on_the_fast_path(worker):
        for headers in ({}, {}, {"Expect": "100-continue"}):
            worker.client.post("/v1/assign", json=CALLS["/v1/assign"], headers=headers).raise_for_status()
