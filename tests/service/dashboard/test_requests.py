"""Access and bad input, over plain HTTP."""

import time

import pytest

from evenhand_analysis.sizing.sample_size import Baseline, Design, size_for_no_harm
from evenhand_service.dashboard.session_tokens import LIFE_S, SessionTokens
from tests.service.api.harness import KEY, TOKEN, running_worker
from tests.support.evenhand import Server

PAGES = [
    "/",
    "/experiments/grid",
    "/experiments/grid/halt",
    "/events",
    "/history",
    "/history/1",
    "/units",
    "/size",
]
WRITES = [*(f"/experiments/grid/{verb}" for verb in ("halt", "ramp", "ship")), "/history/1/rollback"]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker")) as running:
        yield running
        assert running.admin.get("/v1/config").json()["version"] == 1


@pytest.fixture
def stranger(worker):
    worker.anonymous.cookies.clear()
    return worker.anonymous


def test_a_session_token_has_one_purpose_one_signer_and_a_limited_time():
    tokens = SessionTokens("token")
    code = tokens.issue("code", 1000)
    assert tokens.read("code", code, 1000 + LIFE_S["code"] - 1) == ""
    assert tokens.read("code", code, 1000 + LIFE_S["code"]) is None
    assert tokens.read("code", "9" + code, 1000) is None
    assert tokens.read("flow", code, 1000) is None and not tokens.is_session(code)
    assert tokens.read("code", tokens.new_session(), 1000) is None
    assert SessionTokens("another").read("code", code, 1000) is None
    assert not SessionTokens("another").is_session(tokens.new_session())
    named = tokens.issue("code", 1000, "abc")
    assert tokens.read("code", named, 1000) == "abc"
    assert tokens.read("code", named.replace(".abc.", ".."), 1000) is None


@pytest.mark.parametrize("path", [*PAGES, "/experiments/unknown", "/history/0"])
def test_only_the_admin_token_opens_a_page(worker, stranger, path):
    for client, status, words in ((stranger, 401, "Sign in"), (worker.client, 403, "the viewer role")):
        reply = client.get(path)
        assert (reply.status_code, words in reply.text, "grid" in reply.text) == (status, True, False)
    reply = worker.admin.get(path)
    assert (reply.status_code == 200) == (path in PAGES)
    policy = reply.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize(
    "secret", ["", KEY, "é", SessionTokens(TOKEN).issue("code", time.time() - 601)], ids=range(4)
)
def test_a_wrong_or_old_secret_gets_no_cookie(stranger, secret):
    assert stranger.post("/sign-in", data={"secret": secret}).status_code == (403 if secret == KEY else 401)
    assert not stranger.cookies


def test_the_cookie_is_hidden_from_scripts_and_opens_no_api_route(worker, stranger):
    cookie = stranger.post("/sign-in", data={"secret": TOKEN}).headers["set-cookie"]
    assert (
        "HttpOnly" in cookie and "SameSite=lax" in cookie and "Secure" not in cookie and TOKEN not in cookie
    )
    assert stranger.get("/").status_code == 200
    assert stranger.get("/v1/config").status_code == stranger.post("/v1/sign-in-code").status_code == 401
    proxied = {"origin": f"https://127.0.0.1:{worker.port}"}
    assert (
        "Secure" in stranger.post("/sign-in", data={"secret": TOKEN}, headers=proxied).headers["set-cookie"]
    )


@pytest.mark.parametrize("path", WRITES)
def test_a_write_needs_its_own_sessions_key_and_its_own_origin(stranger, path):
    earlier, key = (stranger.post("/sign-in", data={"secret": TOKEN}).json()["key"] for _ in range(2))
    assert key not in stranger.get(path).text
    assert stranger.post(path, data={"version": 1, "key": earlier}).status_code == 401
    for foreign in ({"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert stranger.post(path, data={"version": 1, "key": key}, headers=foreign).status_code == 403
    assert stranger.post(path, data={"version": 9, "key": key}).status_code == 409
    for unplanned in ({}, {"version": "*"}):
        assert stranger.post(path, data={"key": key} | unplanned).status_code == 412


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/experiments/gird", 404, "Did you mean"),
        ("/experiments/gird/halt", 404, "Did you mean"),
        ("/experiments/grid?phase=7", 404, "has no phase 7"),
        ("/experiments/grid?phase=x", 422, "There is no phase"),
        ("/sign-in", 200, "Sign in"),
        ("/nowhere", 404, "There is no page at"),
        ("/experiments/grid/", 200, "Layer layout"),
        ("/experiments/gird/edit", 404, "Did you mean"),
        ("/experiments/grid/start", 200, "started already"),
        ("/experiments/grid/delete", 200, "no longer a draft"),
        ("/config/metrics/revenu", 404, "Did you mean"),
        ("/config/new-metric?tried=[", 422, "not valid"),
        ("/units?unit.user=%20u1", 200, "begins or ends with a space"),
        ("/experiments/grid/launch", 404, "halt"),
        ("/experiments/grid/ship?arm=wid", 200, "is not an arm"),
        ("/experiments/grid/ramp?traffic=nan", 200, "is not a percentage from 0 to 100"),
        ("/experiments/grid/ramp?traffic=0.0001", 200, "from 0.01 to 100"),
        ("/experiments/grid/ramp", 200, "the layer is full"),
        ("/history/" + "9" * 30, 404, "There is no version"),
        ("/history?before=" + "9" * 30, 200, "Version 1"),
        ("/units?unit.user=" + "u" * 300, 422, "1 to 256 bytes"),
        ("/units?unit.user=%ff&attributes=[]", 422, "must be an object"),
        ("/units?unit.user=u&attributes=" + "[" * 500 + "]" * 500, 422, "not JSON"),
        ("/size?baseline=300", 422, "standard deviation"),
        ("/size?baseline=90&effect=50", 422, "cannot rise"),
        ("/size?baseline=90&effect=11", 200, "Units needed"),
        ("/size?goal=no_fall&effect=100", 422, "under 100%"),
        ("/size?goal=no_fall&effect=99", 200, "stays above 0.1%"),
        ("/size?goal=sideways", 422, "Goal: "),
        ("/size?baseline=inf&arms=1", 422, "Arms: "),
        ("/size?baseline=1e-9&sd=1e15&effect=0.001&triggered=0.001&daily=0.001", 200, "Units needed"),
        ("/size?baseline=1e15&sd=1e-9&effect=1000&power=50", 200, "Units needed"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_input_gets_a_page_that_explains(worker, path, status, words):
    reply = worker.admin.get(path, headers={"accept": "text/html"}, follow_redirects=True)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "text/html; charset=utf-8")
    assert words in reply.text


@pytest.mark.parametrize(("goal", "tolerated"), [("no_fall", -0.05), ("no_rise", 0.05)])
def test_the_calculator_sizes_for_no_harm(worker, goal, tolerated):
    size = size_for_no_harm(Design(guardrails={"ctr": (Baseline(0.1), tolerated)}))
    assert f"{size.sequential_total:,}" in worker.admin.get(f"/size?goal={goal}&baseline=10&effect=5").text


def test_a_deployed_server_logs_no_link_that_signs_in(tmp_path):
    with Server(tmp_path / "data", api_key=KEY) as server:
        assert "evenhand dashboard" in server.log
        assert "code=" not in server.log
