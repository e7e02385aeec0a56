"""Chromium signs in through a real OpenID provider, on the compose file's two nodes behind its proxy."""

import shutil
import time
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from tests.deployment.compose import SECRETS, LocalCompose
from tests.service.api.harness import CONFIG, bearer
from tests.support.browser import chromium
from tests.support.openid_provider import CLIENT_ID, CLIENT_SECRET, OpenIdProvider
from tests.support.programs import program
from tests.support.waiting import eventually

NODES = ("api-1", "api-2")
OWNED = CONFIG.replace("  ranking:\n", "  ranking:\n    owners: [ranking-team]\n")
ACCOUNTS = {
    login: {"email": f"{login}@example.com", "email_verified": login != "unverified", "groups": groups}
    for login, groups in {
        "admin": ["staff", "platform"],
        "editor": ["staff", "layout-team"],
        "viewer": ["staff"],
        "outsider": ["contractors"],
        "unverified": ["platform"],
    }.items()
}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    """Kafka and the consumer play no part in signing in."""
    program("traefik")
    directory = tmp_path_factory.mktemp("single-sign-on")
    provider = OpenIdProvider(directory / "provider", ACCOUNTS)
    compose = LocalCompose(
        directory,
        EVENHAND_PUBLIC_URL="http://proxy:8000",
        EVENHAND_OIDC_ISSUER=provider.issuer,
        EVENHAND_OIDC_CLIENT_ID=CLIENT_ID,
        EVENHAND_OIDC_CLIENT_SECRET=CLIENT_SECRET,
        EVENHAND_OIDC_ADMIN_GROUPS="platform",
        EVENHAND_OIDC_EDITOR_GROUPS="ranking-team, layout-team",
        EVENHAND_OIDC_VIEWER_GROUPS="staff",
    )
    url, *nodes = (f"http://127.0.0.1:{compose.port(name, 8000)}" for name in ("proxy", *NODES))
    with ExitStack() as stack:
        running = {name: stack.enter_context(compose.process(name)) for name in ("redis", *NODES)}
        stack.enter_context(provider.registering(f"{url}/sign-in/callback"))
        browser = stack.enter_context(chromium(program("chromium")))
        http = stack.enter_context(httpx.Client(trust_env=False, verify=False, timeout=30))
        admin = bearer(SECRETS["EVENHAND_ADMIN_TOKEN"])

        def answers(method, url, **request):
            return eventually(
                lambda: http.request(method, url, **request).is_success, ignoring=[httpx.HTTPError]
            )

        answers("PUT", f"{nodes[0]}/v1/config", content=OWNED, headers=admin)
        answers("GET", f"{nodes[1]}/readyz")
        stack.enter_context(compose.process("proxy"))
        answers("GET", f"{url}/readyz")
        yield SimpleNamespace(
            directory=directory,
            running=running,
            provider=provider,
            browser=browser,
            http=http,
            admin=admin,
            url=url,
            nodes=nodes,
        )


@pytest.fixture
def page(up):
    up.provider.control()
    with up.browser.new_context() as context:
        yield context.new_page()


def sign_in(up, page, login, path="/history"):
    page.goto(up.url + path)
    page.click("#single-sign-on")
    page.fill("[name=account]", login)
    page.click("text=Continue")


def signed_in(up, page, login, path="/history"):
    """Returns the headers that carry its session."""
    sign_in(up, page, login, path)
    expect(page.locator("#principal")).to_have_text(f"{login}@example.com · {login}")
    return cookies_of(up, page)


def cookies_of(up, page, path="/"):
    """With the proxy's Host, so that they can be sent straight to a node."""
    cookie = "; ".join(f"{each['name']}={each['value']}" for each in page.context.cookies(up.url + path))
    return {"cookie": cookie, "host": up.url.removeprefix("http://")}


def statuses(up, headers, path="/history"):
    return {up.http.get(node + path, headers=headers).status_code for node in up.nodes}


def create(up, name, role):
    made = up.http.post(f"{up.nodes[0]}/v1/tokens", json={"name": name, "role": role}, headers=up.admin)
    return bearer(made.raise_for_status().json()["token"])


def assert_refused(up, page, words):
    expect(page.locator("#sign-in")).to_contain_text(words)
    assert statuses(up, cookies_of(up, page)) == {401}


def test_a_session_has_its_groups_highest_role_on_both_nodes_and_returns_to_its_page(up, page):
    session = signed_in(up, page, "admin", "/history/1#layers")
    assert page.url == f"{up.url}/history/1#layers"
    assert statuses(up, session, "/audit") == {200}
    assert statuses(up, session, "/v1/config") == {401}


def test_a_double_click_makes_one_token_and_shows_its_secret_once(up, page):
    signed_in(up, page, "admin", "/tokens")
    page.fill("[name=name]", "clicked")
    page.eval_on_selector("#new-token button", "it => { it.click(); setTimeout(() => it.click(), 5) }")
    token = bearer(page.input_value("#secret"))
    assert statuses(up, token) == {200}
    page.reload()
    assert "evh_" not in page.content() and "already a token" not in page.content()
    page.click("[aria-label='Revoke clicked']")
    page.click("#revoke button")
    expect(page.locator("#tokens")).to_contain_text("Revoked")
    assert statuses(up, token) == {401}
    page.click("text=Audit log")
    expect(page.locator("#audit tbody tr", has_text="clicked")).to_contain_text(["admin@example.com"] * 2)


def test_a_viewer_reads_and_does_no_more(up, page):
    session = signed_in(up, page, "viewer")
    assert (statuses(up, session), statuses(up, session, "/tokens")) == ({200}, {403})


def test_an_editor_halts_another_teams_experiment_in_its_verified_name_but_cannot_ship_it(up, page):
    session = signed_in(up, page, "editor", "/experiments/two-tower/halt")
    form = {"key": page.evaluate("localStorage['evenhand-key']"), "author": "someone else", "version": 1}
    shipped = up.http.post(
        f"{up.url}/experiments/two-tower/ship", data=form | {"arm": "treatment"}, headers=session
    )
    assert (shipped.status_code, "belongs to ranking-team" in shipped.text) == (403, True)
    page.click("#confirm button")
    eventually(lambda: up.http.get(f"{up.url}/v1/config", headers=up.admin).json()["version"] == 2)
    entry = up.http.get(f"{up.url}/v1/audit?topic=config", headers=up.admin).json()["entries"][0]
    assert (entry["action"], entry["author"], entry["self_declared"]) == ("halt", "editor@example.com", False)


@pytest.mark.parametrize(
    ("login", "words"),
    [
        ("outsider", "in no group that has a role"),
        ("unverified", "not verified"),
        ("nobody", "access_denied"),
    ],
)
def test_the_provider_knowing_someone_is_not_enough(up, page, login, words):
    sign_in(up, page, login)
    assert_refused(up, page, words)


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ({"iat": int(time.time()) - 900, "exp": int(time.time()) - 120}, "expired"),
        ({"aud": "another-app"}, "aud"),
        ({"iss": "http://localhost:1"}, "iss"),
        ({"nonce": "of-another-sign-in"}, "nonce"),
    ],
    ids=["expired", "audience", "issuer", "nonce"],
)
def test_a_well_signed_id_token_with_a_wrong_claim_is_refused(up, page, claims, words):
    up.provider.control(claims=claims)
    sign_in(up, page, "admin")
    assert_refused(up, page, "answer was refused")
    assert words in page.inner_text("#sign-in").partition("not signed in:")[2].partition("Try again")[0]


def test_a_token_that_the_tests_sign_again_unaltered_is_taken(up, page):
    up.provider.control(claims={})
    signed_in(up, page, "viewer")


def test_a_state_works_once_on_any_node_and_only_in_its_own_browser(up, page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{up.url}/history")
    page.click("#single-sign-on")
    page.fill("[name=account]", "admin")
    before = page.context.cookies(f"{up.url}/sign-in/callback")
    page.click("text=Continue")
    expect(page.locator("#principal")).to_be_visible()
    [callback] = [url for url in asked if url.startswith(f"{up.url}/sign-in/callback")]
    page.context.clear_cookies()
    page.goto(callback)
    assert_refused(up, page, "began in another browser")
    # Even with the cookie that the first use deleted, and on each node.
    for node in up.nodes:
        page.context.add_cookies(before)
        page.goto(callback.replace(up.url, node))
        assert_refused(up, page, "already used. Start again")


def test_a_sign_in_begun_on_one_node_ends_on_the_other(up):
    for first, second in (up.nodes, up.nodes[::-1]):
        with httpx.Client(trust_env=False, verify=False, timeout=30) as browser:
            form = browser.get(f"{first}/sign-in/start", follow_redirects=True).url
            resumed = browser.get(form, params={"account": "viewer"}).next_request
            callback = str(browser.send(resumed).next_request.url)
            assert 'id="signed-in"' in browser.get(callback.replace(up.url, second)).text


def test_a_new_key_works_at_once_and_the_withdrawn_one_does_not(up, page):
    """It comes after both nodes have fetched the old key."""
    up.provider.control(rotate=True)
    signed_in(up, page, "viewer")
    for fault in ({"withdrawn_key": True}, {"withdrawn_key": True, "current_kid": True}):
        up.provider.control(**fault)
        page.context.clear_cookies()
        sign_in(up, page, "admin")
        assert_refused(up, page, "answer was refused")


def test_signing_out_and_revoking_hold_on_both_nodes_whatever_redis_forgets(up, page, show):
    def assigns(headers):
        return {
            up.http.post(f"{n}/v1/assign", json={"unit": "u"}, headers=headers).status_code for n in up.nodes
        }

    def answers():
        return statuses(up, session), statuses(up, reader), assigns(caller)

    session = signed_in(up, page, "viewer")
    reader, kept = (create(up, name, "viewer") for name in ("reader", "kept"))
    caller = create(up, "caller", "caller")
    assert answers() == ({200}, {200}, {200})
    redis, volume, copy = up.running["redis"], up.directory / "volumes/redis", up.directory / "redis-copy"
    shutil.copytree(volume, copy)

    page.click("text=Sign out")
    expect(page.locator("#sign-in")).to_be_visible()
    assert statuses(up, session) == {401}
    up.http.delete(f"{up.nodes[0]}/v1/tokens/reader", headers=up.admin).raise_for_status()
    assert statuses(up, reader) == {401}
    up.http.delete(f"{up.nodes[0]}/v1/tokens/caller", headers=up.admin).raise_for_status()
    began = time.monotonic()
    eventually(lambda: assigns(caller) == {401}, interval_s=0.01)
    show(f"Both nodes refused a revoked caller token after {time.monotonic() - began:.2f} s.")

    for rewound in (True, False):
        redis.kill()
        shutil.rmtree(volume)
        shutil.copytree(copy, volume) if rewound else volume.mkdir()
        if not rewound:
            up.running["api-2"].restart()
        redis.start()
        seen = Counter()

        def is_back():
            seen.update(status for each in answers() for status in each)  # noqa: B023
            return statuses(up, kept) == {200}

        eventually(is_back, ignoring=[httpx.HTTPError])
        assert (set(seen), answers()) == ({401}, ({401}, {401}, {401}))
    entries = up.http.get(f"{up.nodes[1]}/v1/audit?topic=token&limit=5", headers=up.admin).json()["entries"]
    assert [each["action"] for each in entries] == ["revoke"] * 2 + ["create"] * 3


def test_while_redis_is_down_callers_go_on_and_a_revocation_waits_to_spread(up):
    caller, reader = create(up, "ranker", "caller"), create(up, "cut-off", "viewer")
    assert (statuses(up, caller, "/v1/snapshot"), statuses(up, reader)) == ({200}, {200})
    up.running["redis"].kill()
    assert (statuses(up, caller, "/v1/snapshot"), statuses(up, reader)) == ({200}, {503})
    revoked = up.http.delete(f"{up.nodes[0]}/v1/tokens/ranker", headers=up.admin)
    assert (revoked.status_code, "on this node only" in revoked.text) == (503, True)
    assert statuses(up, caller, "/v1/snapshot") == {401, 200}
    up.running["redis"].start()
    eventually(lambda: statuses(up, caller, "/v1/snapshot") == {401})


def test_no_secret_is_logged(up):
    for name in NODES:
        log = up.running[name].log
        assert not [each for each in (CLIENT_SECRET, "evh_", "eyJ", *SECRETS.values()) if each in log]
