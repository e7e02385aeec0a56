"""Changing things and watching them change, in Chromium."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.service.api.harness import TOKEN, running_worker
from tests.support.browser import sign_in

CONFIG = """
layers:
  ranking:
    defaults: {model: old}
    experiments:
      tower: {traffic: 0.2, arms: [{name: control}, {name: treatment, params: {model: new}}]}
"""


@pytest.fixture
def worker(tmp_path):
    with running_worker(tmp_path, config=CONFIG) as running:
        yield running


@pytest.fixture
def visit(page, worker):
    sign_in(page, worker.admin)
    return lambda path: page.goto(f"{worker.admin.base_url}{path}")


def latest(worker):
    return worker.admin.get("/v1/config/history").json()["versions"][-1]


def ranking(worker):
    return worker.admin.get("/v1/config").json()["layers"]["ranking"]


def tab_to(page, locator):
    expect(locator).to_be_visible()
    for _ in range(20):
        page.keyboard.press("Tab")
        if locator.evaluate("(node) => node === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {locator}")


def test_the_keyboard_alone_signs_in_and_halts(page, worker):
    page.goto(f"{worker.admin.base_url}/experiments/tower")
    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That token is wrong, has expired or was revoked.")
    page.keyboard.press("Control+A")
    page.keyboard.type(TOKEN + "\n")
    tab_to(page, page.get_by_role("link", name="Halt"))
    page.keyboard.press("Enter")
    expect(page.locator("#plan .finding")).to_contain_text("This halts tower at once (traffic 20% → 0%)")
    assert latest(worker)["version"] == 1
    tab_to(page, page.get_by_label("Reason"))
    page.keyboard.type("too slow")
    page.keyboard.press("Tab")
    page.keyboard.type("Zoë 100%25\n")
    expect(page.locator("h1")).to_contain_text("Version 2")
    assert (latest(worker)["author"], latest(worker)["note"]) == ("Zoë 100%25", "tower: too slow")


def test_a_ramp_is_confirmed_only_for_the_share_that_was_planned(page, visit, worker):
    visit("/experiments/tower/ramp")
    page.get_by_label("Traffic").fill("10")
    expect(page.locator("#confirm")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator("#plan")).to_contain_text("cannot have less")
    expect(page.locator("#confirm")).to_have_count(0)
    page.get_by_label("Traffic").fill("57")
    page.keyboard.press("Enter")
    expect(page.locator("#plan .finding")).to_contain_text("A ramp cannot be undone")
    page.get_by_role("button", name="Ramp to 57%").click()
    expect(page.locator("ins")).to_have_text("0.57")
    assert ranking(worker)["experiments"]["tower"]["traffic"] == 0.57


def test_a_plan_that_the_config_has_outrun_is_shown_again_and_not_applied(page, visit, worker):
    visit("/experiments/tower/ship")
    expect(page.locator("#plan")).to_contain_text("The verdict is not to ship treatment.")
    worker.admin.put("/v1/config", content=CONFIG.replace("0.2", "0.3")).raise_for_status()
    page.get_by_role("button", name="Ship treatment").click()
    expect(page.locator("main")).to_contain_text("nothing was done")
    expect(page.locator("#plan")).to_contain_text("goes from 70% to 100%")
    assert ranking(worker)["defaults"] == {"model": "old"}
    page.get_by_role("button", name="Ship treatment").click()
    expect(page.locator("h1")).to_contain_text("Version 3")
    assert ranking(worker)["defaults"] == {"model": "new"}


def test_a_rollback_undoes_a_launch(page, visit, worker):
    worker.admin.post("/v1/experiments/tower/ship", json={"arm": "treatment"}).raise_for_status()
    visit("/history")
    page.get_by_role("link", name="Version 1").click()
    page.get_by_role("link", name="Roll back").click()
    expect(page.locator("#plan ins")).to_have_text(["old", "Stopped"])
    page.get_by_role("button", name="Roll back to version 1").click()
    expect(page.locator("h1")).to_contain_text("Version 3")
    assert ranking(worker)["defaults"] == {"model": "old"}


def test_an_update_keeps_focus_scroll_and_what_is_open(page, visit, worker):
    page.set_viewport_size({"width": 900, "height": 300})
    visit("/experiments/tower")
    page.locator("#other-checks summary").click()
    page.locator("#ship").focus()
    page.evaluate("scrollTo(0, 30)")
    worker.admin.post("/v1/experiments/tower/halt").raise_for_status()
    expect(page.locator("h1")).to_contain_text("Halted")
    expect(page.locator("#halt")).to_have_count(0)
    expect(page.locator("#ship")).to_be_focused()
    assert page.evaluate("[scrollY, document.getElementById('other-checks').open]") == [30, True]
    updated = page.inner_text("#verdict") + page.inner_text("#metrics")
    page.reload()
    assert page.inner_text("#verdict") + page.inner_text("#metrics") == updated


def test_an_empty_server_explains_itself_fills_in_and_says_when_it_is_gone(page, tmp_path):
    with running_worker(tmp_path, config=None) as worker:
        sign_in(page, worker.admin)
        expect(page.locator("main")).to_contain_text("evenhand config apply")
        worker.admin.put("/v1/config", content=CONFIG).raise_for_status()
        expect(page.locator("#experiment-tower")).to_contain_text("Waiting for its first results")
        expect(page.locator("#pipeline")).to_contain_text("0 of 12 partitions")
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")
    expect(page.locator("#experiment-tower")).to_be_visible()


def test_another_port_can_write_neither_from_its_page_nor_with_the_cookie_it_is_sent(page, visit, worker):
    halt, cookies = f"{worker.admin.base_url}/experiments/tower/halt", []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["cookie"])
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(f'<form method=post action="{halt}"><button name=version value=1>'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
        threading.Thread(target=neighbour.serve_forever, args=(0.01,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{neighbour.server_port}")
        page.click("button")
        expect(page.locator("main")).to_contain_text("other origins")
        neighbour.shutdown()
    assert "evenhand" in cookies[0]
    assert (
        worker.anonymous.post(halt, data={"version": "1"}, headers={"cookie": cookies[0]}).status_code == 401
    )
    assert latest(worker)["version"] == 1


def test_signing_out_leaves_nothing_in_the_browser(page, visit):
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    assert page.context.storage_state() == {"cookies": [], "origins": []}
