import json
import threading

import pytest
from pytest import approx

from evenhand.errors import InvalidInput, Unavailable
from evenhand_service.offline import trec
from evenhand_service.offline.judge import ChatEndpoint, Judge, judge_runs
from evenhand_service.offline.judge.endpoint import API_KEY, retry_after_s
from tests.support.evenhand import EVENHAND, evenhand
from tests.support.process import Process, free_port
from tests.support.waiting import eventually

ANSWER = {"2": 0.5, "3": 0.25, "1": 0.125, "The": 0.125}


def judged(collection, url, concurrency=1, **options):
    with ChatEndpoint(url, "m", **options) as endpoint:
        return judge_runs(judge=Judge(endpoint, concurrency=concurrency, retries=2), **vars(collection))


def test_a_killed_command_pays_for_no_answer_twice(collection, serve, tmp_path):
    killed = threading.Event()

    def answer(_):
        if len(server.requests) == 5:
            killed.wait(100)
        return ANSWER

    server = serve(answer)
    command = ["offline", "judge", *collection.runs, "--queries", collection.queries, "--documents"]
    command += [collection.documents, "--endpoint", server.url, "--model", "m", "-o", collection.output]
    with Process([EVENHAND, *command, "--concurrency", 1], tmp_path / "log"):
        eventually(lambda: len(server.requests) == 5, timeout_s=100)
    killed.set()
    done = evenhand(*command, **{API_KEY: "secret"})
    assert "7 questions, 4 of them cached: 3 calls to make, with about" in done.stderr
    assert "model-labelled: model m, default prompt" in done.stdout
    assert "300 tokens" in done.stdout
    assert (len(server.requests), server.requests[-1].headers["Authorization"]) == (8, "Bearer secret")
    assert trec.read_qrels(collection.output).grades["q1"]["d0"] == approx(15 / 7)


def test_retry_after_holds_back_every_call(collection, serve):
    refused, first = threading.Event(), threading.Lock()

    def answer(_):
        if first.acquire(blocking=False):
            return 429, {"Retry-After": "1"}, "Slow down."
        refused.wait(100)
        return ANSWER

    def progress(stage, _):
        if "429" in stage:
            refused.set()

    server = serve(answer)
    with ChatEndpoint(server.url, "m") as endpoint:
        report = judge_runs(judge=Judge(endpoint, concurrency=2), progress=progress, **vars(collection))
    assert (report.labels, len(server.requests)) == (7, 8)
    assert min(each.at for each in server.requests[2:]) >= server.requests[0].at + 1


def test_retry_after_may_be_a_date_on_the_server_s_clock():
    headers = {"retry-after": "Wed, 21 Oct 2015 07:28:30 GMT", "date": "Wed, 21 Oct 2015 07:28:00 GMT"}
    assert (retry_after_s(headers), retry_after_s({"retry-after": "soon"})) == (30, None)


@pytest.mark.parametrize(("status", "calls"), [(500, 3), (200, 3), (400, 1)])
def test_one_pair_s_failure_leaves_only_it_missing(collection, serve, status, calls):
    server = serve(lambda request: (status, {}, "<html>") if "text 1" in request.prompt else ANSWER)
    report = judged(collection, server.url)
    assert (report.labels, report.missing, len(server.requests)) == (6, 1, 6 + calls)


@pytest.mark.parametrize(
    ("reply", "calls", "message"),
    [
        ((401, {}, "Wrong key: secret"), 1, f"Set {API_KEY}"),
        ((403, {}, "\x1b[2J secret may not"), 1, r"403: \\x1b\[2J … may not"),
        ((404, {}, ""), 1, "usually ends in /v1"),
        ((429, {}, '{"error": {"code": "insufficient_quota", "message": "Pay."}}'), 1, "429: Pay."),
        ((429, {"Retry-After": "86400"}, ""), 1, "a wait of 86,400 s"),
        ((503, {}, ""), 3, "the same command resumes"),
    ],
)
def test_a_failure_that_every_call_would_share_stops_the_run(
    collection, serve, monkeypatch, reply, calls, message
):
    monkeypatch.setenv(API_KEY, "secret")
    server = serve(lambda _: reply)
    with pytest.raises((InvalidInput, Unavailable), match=message) as error:
        judged(collection, server.url)
    assert (len(server.requests), "secret" in str(error.value)) == (calls, False)


def test_an_endpoint_that_is_down_is_named(collection):
    with pytest.raises(Unavailable, match="/v1/chat/completions cannot be reached"):
        judged(collection, f"http://127.0.0.1:{free_port()}/v1")


def test_text_goes_to_no_redirect_and_no_proxy_of_the_environment(collection, serve, monkeypatch):
    other = serve(lambda _: ANSWER)
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, other.url)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("OPENAI_API_KEY", "another service's")
    server = serve(lambda _: (307, {"Location": f"{other.url}/chat/completions"}, ""))
    with pytest.raises(InvalidInput, match="a redirect, which is not followed"):
        judged(collection, server.url)
    assert (other.requests, server.requests[0].headers["Authorization"]) == ([], None)
    judged(collection, server.url, proxy=other.url)
    assert other.requests[0].path == f"{server.url}/chat/completions"


def test_a_server_without_probabilities_gives_whole_grades(collection, serve):
    plain = 200, {}, json.dumps({"choices": [{"message": {"content": "2"}}]})
    server = serve(
        lambda request: (400, {}, "logprobs: unsupported") if "logprobs" in request.body else plain
    )
    report = judged(collection, server.url, parameters={"temperature": None, "seed": 1})
    assert (report.labels, report.with_probabilities, len(server.requests)) == (7, 0, 9)
    assert server.requests[-1].body.keys() == {"model", "messages", "max_tokens", "seed"}
    assert "7 answers came without token probabilities" in report.notes[0]


def test_an_error_that_quotes_the_request_spoils_no_other_answer_and_is_not_cached(collection, serve):
    def answer(request):
        if "text 0" in request.prompt:
            return 422, {}, json.dumps({"quoted": "text 0", "input": request.body})
        return ANSWER if request.body.get("top_logprobs") == 20 else (500, {}, "")

    report = judged(collection, serve(answer).url)
    assert (report.missing, report.with_probabilities) == (1, 6)
    assert b"text 0" not in collection.output.with_name("judge-cache.sqlite").read_bytes()


def test_probabilities_can_be_turned_off_for_a_server_that_breaks_on_them(collection, serve):
    server = serve(lambda request: (500, {}, "") if "logprobs" in request.body else ANSWER)
    assert judged(collection, server.url, parameters={"logprobs": None}).labels == len(server.requests) == 7


@pytest.mark.parametrize("url", ["127.0.0.1:8080", "file:///a", "http://", "http://me:word@127.0.0.1/v1"])
def test_a_bad_endpoint_is_refused(url):
    with pytest.raises(InvalidInput, match="--endpoint"):
        ChatEndpoint(url, "m")
