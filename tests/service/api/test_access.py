import pytest

from tests.service.api.harness import CONFIG, KEY, TOKEN, bearer, problem, running_worker

UNIT = b'{"unit": "u1"}'
OPEN = {"/healthz", "/readyz", "/metrics"}
CALLERS = {"/v1/assign", "/v1/assign/batch", "/v1/events", "/v1/interleave", "/v1/snapshot", "/v1/weights"}


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("keyless"), api_key=None) as worker:
        yield worker


def guarded_routes(worker):
    paths = worker.anonymous.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - OPEN for method in paths[path]]
    assert len(routes) >= 15
    return [(method, path.format(name="two-tower", version=1, key="model", id=0)) for method, path in routes]


def test_every_route_but_the_probes_needs_its_own_secret(worker):
    for method, path in guarded_routes(worker):
        right, other = (KEY, TOKEN) if path in CALLERS or "/ofrep/" in path else (TOKEN, KEY)
        for secret in (None, right[:-1], right + "x"):
            reply = worker.anonymous.request(method, path, content=UNIT, headers=bearer(secret))
            assert problem(reply, 401)["code"] == "unauthorized"
            assert reply.headers["www-authenticate"] == "Bearer" and right not in reply.text
        reply = worker.anonymous.request(method, path, content=UNIT, headers=bearer(other))
        assert problem(reply, 403)["code"] == "forbidden"
    assert all(worker.anonymous.get(path).status_code == 200 for path in OPEN)
    assert worker.new_records() == []


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "application/json"])
def test_curl_works_on_loopback_without_a_key_whatever_its_content_type(keyless, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    assert keyless.anonymous.post("/v1/assign", content=UNIT, headers=headers).status_code == 200


def test_the_admin_token_is_needed_even_without_a_key(keyless):
    problem(keyless.anonymous.put("/v1/config", content=CONFIG), 401)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"},
    ],
)
def test_a_page_on_another_origin_cannot_write(keyless, headers):
    keyless.new_records()
    for method, path in guarded_routes(keyless):
        reply = keyless.admin.request(
            method, path, content=UNIT, headers=headers | {"Content-Type": "text/plain"}
        )
        assert problem(reply, 403)["code"] == "foreign_origin"
    assert (
        "access-control-allow-origin" not in keyless.anonymous.options("/v1/events", headers=headers).headers
    )
    assert keyless.new_records() == []


def test_the_servers_own_pages_can_write(keyless):
    origin = {"Origin": f"http://127.0.0.1:{keyless.port}"}
    assert keyless.anonymous.post("/v1/assign", content=UNIT, headers=origin).status_code == 200


@pytest.mark.parametrize("host", ["rebound.example", "127.0.0.1.example:80", "localhost.example", "[::1"])
def test_a_name_rebound_to_loopback_is_refused_without_a_key(keyless, worker, host):
    for headers in ({"Host": host}, {"Host": host, "Origin": f"http://{host}"}):
        reply = keyless.anonymous.post("/v1/assign", content=UNIT, headers=headers)
        assert problem(reply, 403)["code"] == "foreign_host"
        assert worker.client.post("/v1/assign", content=UNIT, headers=headers).status_code == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "[::1]:8000", "127.0.0.2"])
def test_every_name_of_loopback_is_served(keyless, host):
    assert keyless.anonymous.post("/v1/assign", content=UNIT, headers={"Host": host}).status_code == 200
