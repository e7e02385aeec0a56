"""Named tokens and the audit log, on one worker."""

import re
import shutil

import pytest

from evenhand_service.api.fast_path import FastPath
from evenhand_service.people import credentials
from evenhand_service.people.openid import Flow, RelyingParty, SignInFailed, principal_of
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from tests.service.api.harness import TOKEN, bearer, problem, raw_request, read_reply, running_worker
from tests.support.programs import ROOT
from tests.support.waiting import eventually

SINGLE_SIGN_ON = {"public_url": "http://127.0.0.1:1", "oidc_client_id": "id", "oidc_viewer_groups": "*"}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker")) as running:
        yield running


def create(worker, name, role, **more):
    made = worker.admin.post("/v1/tokens", json={"name": name, "role": role} | more)
    return made.raise_for_status().json()["token"]


def me(worker, secret):
    return worker.anonymous.get("/v1/me", headers=bearer(secret))


def test_no_secret_is_stored_or_listed(worker):
    secret = create(worker, "stored", "viewer")
    cookie = worker.anonymous.post("/sign-in", data={"secret": secret}).headers["set-cookie"]
    worker.anonymous.cookies.clear()
    session = re.search("=([0-9a-f]{64})", cookie)[1]
    kept = b"".join(
        path.read_bytes() for path in worker.runtime.settings.data_dir.rglob("*") if path.is_file()
    )
    shown = "".join(worker.admin.get(path).text for path in ("/v1/tokens", "/v1/audit", "/v1/archive/notes"))
    assert credentials.hash_of(secret.encode()).encode() in kept
    assert not [each for each in (secret, session) if each.encode() in kept or each in shown]
    problem(me(worker, "evh_" + credentials.hash_of(secret.encode())), 401)


def test_a_caller_token_takes_the_fast_path_until_it_is_revoked_on_an_open_connection(worker, monkeypatch):
    request = raw_request("/v1/assign", b'{"unit": "u1"}', key=create(worker, "ranker", "caller"))
    slow, pass_to_app = [], FastPath._pass_to_app
    monkeypatch.setattr(FastPath, "_pass_to_app", lambda self: (slow.append(self._target), pass_to_app(self)))
    with worker.connect() as (sock, stream):

        def status():
            sock.sendall(request)
            return read_reply(stream).status

        assert ([status() for _ in range(5)], slow) == ([200] * 5, [])
        worker.admin.delete("/v1/tokens/ranker").raise_for_status()
        eventually(lambda: status() == 401)
        assert {status() for _ in range(5)} == {401}


def test_a_token_expires_and_its_links_and_sessions_with_it(worker, monkeypatch):
    secret, browser = create(worker, "brief", "viewer", expires="1h"), worker.anonymous
    code = browser.post("/v1/sign-in-code", headers=bearer(secret)).json()["code"]
    browser.post("/sign-in", data={"secret": code}).raise_for_status()
    assert (browser.get("/history").status_code, browser.get("/tokens").status_code) == (200, 403)
    monkeypatch.setattr(credentials, "now_ms", lambda: now_ms() + 3_600_000)
    assert "has expired" in problem(me(worker, secret), 401)["detail"]
    assert (
        browser.get("/history").status_code
        == browser.post("/sign-in", data={"secret": code}).status_code
        == 401
    )
    browser.cookies.clear()


def test_a_name_can_be_used_again_once_revoked_and_the_old_secret_stays_dead(worker):
    old = create(worker, "rotated", "viewer")
    assert (
        "already"
        in problem(worker.admin.post("/v1/tokens", json={"name": "Rotated", "role": "admin"}), 422)["detail"]
    )
    worker.admin.delete("/v1/tokens/rotated").raise_for_status()
    assert me(worker, create(worker, "rotated", "editor")).json()["role"] == "editor"
    assert "was revoked" in problem(me(worker, old), 401)["detail"]
    problem(worker.admin.delete("/v1/tokens/un%2Fknown"), 404)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "Admin"},
        {"name": "guardrail"},
        {"name": "a@b.c"},
        {"role": "root"},
        {"expires": "0s"},
        {"expires": "soon"},
    ],
    ids=str,
)
def test_a_bad_request_makes_no_token(worker, fields):
    before = worker.admin.get("/v1/tokens").json()
    problem(worker.admin.post("/v1/tokens", json={"name": "fine", "role": "viewer"} | fields), 422)
    assert worker.admin.get("/v1/tokens").json() == before


def test_signing_in_again_ends_the_browsers_earlier_session(worker):
    earlier = (
        worker.anonymous.post("/sign-in", data={"secret": TOKEN}).headers["set-cookie"].partition(";")[0]
    )
    worker.anonymous.post("/sign-in", data={"secret": TOKEN})
    assert worker.anonymous.get("/history").status_code == 200
    worker.anonymous.cookies.clear()
    assert worker.anonymous.get("/history", headers={"cookie": earlier}).status_code == 401


def test_the_audit_log_tells_verified_names_from_declared_ones_and_names_no_unit(worker):
    named, declared = bearer(create(worker, "privacy", "admin")), {"Evenhand-Author": "privacy"}
    worker.anonymous.post(
        "/v1/erasures?wait=0", json={"units": ["the-unit"]}, headers=named
    ).raise_for_status()
    worker.admin.post("/v1/experiments/grid/halt", headers=declared).raise_for_status()
    whole = worker.admin.get("/v1/audit").json()["entries"]
    seen = {(each["topic"], each["author"], each["self_declared"]) for each in whole}
    assert {("config", "privacy", True), ("erasure", "privacy", False), ("token", "admin", False)} <= seen
    assert "the-unit" not in str(whole)
    paged, query = [], {"limit": 2}
    while query.get("before", True):
        page = worker.admin.get("/v1/audit", params=query).json()
        paged, query["before"] = paged + page["entries"], page["next"]
    assert paged == whole


@pytest.mark.parametrize("name", ["admin", "Guardrail", "x (self-declared)", "", "a\nb", 7, None])
def test_a_provider_cannot_give_a_name_that_the_history_would_misread(name):
    settings = Settings(oidc_issuer="http://127.0.0.1:1", oidc_name_claim="login", **SINGLE_SIGN_ON)
    assert principal_of(settings, {"login": "fine"}).role == "viewer"
    with pytest.raises(SignInFailed):
        principal_of(settings, {"login": name})


@pytest.mark.parametrize("metadata", [{}, {"issuer": "http://127.0.0.1:2"}, []], ids=str)
def test_a_provider_must_state_the_issuer_that_was_set(monkeypatch, metadata):
    monkeypatch.setattr(
        "authlib.integrations.base_client.OAuth2Mixin.load_server_metadata", lambda _: metadata
    )
    party = RelyingParty(Settings(oidc_issuer="http://127.0.0.1:1", **SINGLE_SIGN_ON))
    with pytest.raises(SignInFailed, match="its issuer is" if metadata != [] else "does not answer as"):
        party.authorization_url(Flow("state", "nonce", "verifier"))


def test_tokens_and_a_log_in_format_1_open_from_a_nodes_disk_alone(tmp_path):
    shutil.copytree(ROOT / "tests/system/stored/people-1", tmp_path / "data")
    with running_worker(tmp_path / "data", config=None) as worker:
        assert me(worker, "evh_sample-kept").json()["groups"] == ["a-team"]
        assert "was revoked" in problem(me(worker, "evh_sample-revoked"), 401)["detail"]
        entries = worker.admin.get("/v1/audit").json()["entries"]
    assert [(each["action"], each["self_declared"]) for each in entries] == [
        ("revoke", False),
        ("create", True),
        ("create", True),
    ]
