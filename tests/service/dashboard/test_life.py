"""An experiment's whole life in Chromium, and each action under the ways that people repeat one."""

import itertools
import os
import subprocess
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import expect

from tests.service.api.harness import KEY, TOKEN, running_worker
from tests.service.dashboard.site import MARKUP
from tests.support.browser import sign_in

_numbers = itertools.count()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("life"), config=None) as running:
        yield running


@pytest.fixture
def visit(page, worker):
    sign_in(page, worker.admin)
    return lambda path, tab=page: tab.goto(f"{worker.admin.base_url}{path}")


def config_of(worker):
    return worker.admin.get("/v1/config").json()


def add_experiment(worker, **fields):
    """In a layer of its own, with the same name."""
    name, config = f"e{next(_numbers)}", config_of(worker)
    config = config if "layers" in config else {"layers": {}}
    arms = [{"name": "control"}, {"name": "treatment", "params": {name: "new"}}]
    layer = {"unit_type": fields.pop("unit_type", "user"), "defaults": {name: "old"}}
    config["layers"][name] = layer | {"experiments": {name: {"traffic": 0.27, "arms": arms} | fields}}
    worker.admin.put("/v1/config", json=config).raise_for_status()
    return name


def fill(page, typed):
    for name, text in typed.items():
        page.locator(f'[name="{name}"]').fill(text)


def plan(page):
    page.get_by_role("button", name="Show the plan").click()
    expect(page.locator("#plan")).to_be_visible()


def confirm(page, **how):
    with page.expect_navigation():
        page.locator("#confirm button").click(**how)


def test_an_experiment_lives_its_whole_life_in_the_browser(page, visit, worker):
    def step(link):
        page.get_by_role("link", name=link, exact=True).click()

    visit("/new")
    page.get_by_label("Layer", exact=True).select_option("+")
    fill(page, {"name": "big button", "new_layer": "checkout", "description": MARKUP, "tags": "ui, q1"})
    fill(
        page, {"arms.1.params": "size: large", "defaults": "size: normal", "baseline": "5", "daily": "50,000"}
    )
    expect(page.locator("#outlook")).to_contain_text("from one of 5.25%")
    page.get_by_role("button", name="Add a rule").click()
    fill(page, {"targeting.0.attribute": "country", "targeting.0.values": "US, DE"})
    page.get_by_role("button", name="Add a guardrail").click()
    page.get_by_label("Metric", exact=True).select_option("latency_p95")
    page.get_by_label("Harm tolerated").fill("10%")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Name", exact=True)).to_have_attribute("aria-invalid", "true")
    fill(page, {"name": "button"})
    plan(page)
    expect(page.locator("#plan")).to_contain_text("latency_p95 may get up to 10% worse")
    expect(page.locator("#plan")).to_contain_text(MARKUP)
    confirm(page)
    expect(page.locator("h1")).to_have_text("button Draft")
    step("Start")
    confirm(page)
    for link, status in [
        ("Halt", "Halted"),
        ("Stop", "Halted"),
        ("Restart", "Running"),
        ("Ship an arm", "Shipped"),
    ]:
        step(link)
        expect(page.locator("#plan")).not_to_contain_text("stays")
        confirm(page)
        visit("/experiments/button")
        expect(page.locator("h1")).to_contain_text(status)
        expect(page.get_by_role("link", name=link, exact=True)).to_have_count(0)
    page.get_by_role("heading", name="Set-up").click()
    expect(page.get_by_text("treatment (50%): size: large")).to_be_visible()
    step("Write a conclusion")
    fill(page, {"conclusion": MARKUP})
    plan(page)
    confirm(page)
    expect(page.locator("#conclusion")).to_contain_text("Shipped treatment")
    expect(page.locator("#conclusion")).to_contain_text(MARKUP)
    layer = config_of(worker)["layers"]["checkout"]
    saved = layer["experiments"]["button"]
    assert (layer["defaults"], saved["phase"], saved["tags"]) == ({"size": "large"}, 2, ["ui", "q1"])
    assert (saved["targeting"], saved["mde"], saved["traffic"]) == ({"country": ["US", "DE"]}, 0.05, 0.1)
    step("Ship another arm")
    confirm(page)
    assert config_of(worker)["layers"]["checkout"]["defaults"] == {"size": "normal"}


@dataclass
class Action:
    path: str
    applied: object
    """Takes the config, the experiment and its name."""
    typed: dict = field(default_factory=dict)
    status: str = "running"
    ramp: dict | None = None


def _last_note(worker):
    return worker.admin.get("/v1/config/history").json()["versions"][-1]["note"]


RAMP = {"to": [0.5], "every": "1d"}
ACTIONS = {
    "create": Action(
        "/new?layer={}", lambda c, e, n: f"{n}-b" in c["layers"][n]["experiments"], {"name": "{}-b"}
    ),
    "edit": Action("/experiments/{}/edit", lambda c, e, n: e["owner"] == "Zoë", {"owner": "Zoë"}),
    "start": Action("/experiments/{}/start", lambda c, e, n: e["status"] == "running", status="draft"),
    "delete": Action("/experiments/{}/delete", lambda c, e, n: e is None, status="draft"),
    "ramp": Action("/experiments/{}/ramp", lambda c, e, n: e["traffic"] == 0.3, {"traffic": "30"}),
    "halt": Action("/experiments/{}/halt", lambda c, e, n: c["note"] == f"{n}: slow", {"reason": "slow"}),
    "pause": Action(
        "/experiments/{}/pause", lambda c, e, n: "paused" in c["note"], {"reason": "wait"}, ramp=RAMP
    ),
    "resume": Action("/experiments/{}/resume", lambda c, e, n: "resumed" in c["note"], ramp=RAMP),
    "stop": Action("/experiments/{}/stop", lambda c, e, n: e["status"] == "stopped"),
    "restart": Action("/experiments/{}/restart?phase=2", lambda c, e, n: e["phase"] == 2),
    "ship": Action("/experiments/{}/ship", lambda c, e, n: c["layers"][n]["defaults"] == {n: "new"}),
    "conclude": Action(
        "/experiments/{}/conclude", lambda c, e, n: e["conclusion"] == "No", {"conclusion": "No"}
    ),
    "metric": Action(
        "/config/new-metric", lambda c, e, n: c["metrics"][n]["any"] == "buy", {"name": "{}", "events": "buy"}
    ),
    "config": Action("/config", lambda c, e, n: c["dimensions"] == [n], {"text": "dimensions: [{}]"}),
    "rollback": Action("/history/{before}/rollback", lambda c, e, n: n not in c["layers"]),
}


def sign_in_again(page):
    expect(page.locator("main")).to_contain_text("nothing was changed")
    with page.expect_navigation():
        page.locator("[name=secret]").fill(TOKEN)
        page.keyboard.press("Enter")


# One of each kind of page. The others share their script and their route's code.
ALWAYS = ("create", "ramp", "halt", "ship", "config")


@pytest.mark.parametrize(
    "verb", [pytest.param(each, marks=() if each in ALWAYS else pytest.mark.calibrate) for each in ACTIONS]
)
def test_what_is_shown_is_applied_once(page, visit, worker, verb):
    """Through Back, Reload, an expired session, a double click and a second tab, in that order."""
    action = ACTIONS[verb]
    if "layers" not in config_of(worker):
        add_experiment(worker)
    name = add_experiment(worker, status=action.status, ramp=action.ramp)
    if verb == "resume":
        worker.admin.post(f"/v1/experiments/{name}/ramp/pause", json={"reason": "wait"}).raise_for_status()
    version, other = config_of(worker)["version"], page.context.new_page()
    for tab in (other, page):
        visit(action.path.format(name, before=version - 1), tab)
        typed = {key: text.format(name) for key, text in action.typed.items()}
        if "text" in typed:
            lines = tab.locator("[name=text]").input_value().split("\n")
            typed["text"] += "".join(f"\n{line}" for line in lines if not line.startswith("dimensions"))
        fill(tab, typed)
        if tab.locator("#choice").count():
            plan(tab)
    shown = page.text_content("#plan")

    def is_as_it_was():
        assert page.text_content("#plan") == shown
        assert {key: page.input_value(f'[name="{key}"]') for key in typed} == typed
        assert config_of(worker)["version"] == version

    page.click("nav a[href='/units']")
    page.go_back()
    is_as_it_was()
    page.reload()
    is_as_it_was()
    page.context.clear_cookies()
    confirm(page)
    sign_in_again(page)
    is_as_it_was()

    confirm(page, click_count=2)
    assert "nothing was done" not in page.text_content("main")
    confirm(other)
    assert page.url == other.url
    page.reload()
    page.go_back()
    assert page.locator("#confirm").count() == 0
    config = config_of(worker) | {"note": _last_note(worker)}
    assert config["version"] == version + 1
    assert action.applied(config, config["layers"].get(name, {}).get("experiments", {}).get(name), name)


def test_a_halt_resumes_with_its_reason_after_signing_out_in_another_tab(page, visit, worker):
    name, other = add_experiment(worker), page.context.new_page()
    visit(f"/experiments/{name}/halt")
    fill(page, {"reason": "slow"})
    visit("/units", other)
    with other.expect_navigation():
        other.get_by_role("button", name="Sign out").click()
    confirm(page)
    sign_in_again(page)
    confirm(page)
    assert _last_note(worker) == f"{name}: slow"


def test_a_shared_link_keeps_its_place_through_signing_in(page, worker):
    link = f"{worker.admin.base_url}/experiments/{add_experiment(worker)}?phase=1#breakdown"
    page.goto(link)
    page.locator("[name=secret]").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#breakdown")).to_be_in_viewport()
    assert page.url == link


def test_a_field_that_differs_from_its_plan_is_planned_again(page, visit, worker):
    name = add_experiment(worker)
    visit(f"/experiments/{name}/ramp")
    fill(page, {"traffic": "30"})
    plan(page)
    page.go_back()
    expect(page.get_by_label("Traffic")).to_have_value("54")
    # A browser that refills a field fires no event.
    page.get_by_label("Traffic").evaluate("(field) => { field.value = '30' }")
    page.get_by_role("button", name="Ramp to 54%").click()
    expect(page.locator("main")).to_contain_text("nothing was done")
    page.get_by_role("button", name="Ramp to 30%").click()
    expect(page.locator("h1")).to_contain_text("Version")
    assert config_of(worker)["layers"][name]["experiments"][name]["traffic"] == 0.3


def test_a_form_that_was_open_for_long_keeps_what_others_changed(page, visit, worker):
    name = add_experiment(worker)
    visit(f"/experiments/{name}/edit")
    config = config_of(worker)
    config["layers"][name]["experiments"][name] |= {"traffic": 0.5, "owner": "Al"}
    worker.admin.put("/v1/config", json=config).raise_for_status()
    fill(page, {"owner": "Bo"})
    plan(page)
    expect(page.locator("#plan")).to_contain_text("Owner was changed after you opened this form")
    confirm(page)
    saved = config_of(worker)["layers"][name]["experiments"][name]
    assert (saved["traffic"], saved["owner"]) == (0.5, "Bo")


@pytest.mark.parametrize(
    "fields",
    [{"trigger": "opened"}, {"kind": "interleaving"}, {"kind": "bandit"}],
    ids=["ab", "interleaving", "bandit"],
)
def test_the_empty_states_sample_enrols_a_unit_when_pasted(page, visit, worker, fields):
    targeting = {"shop": ["o'neil $HOME"], "build": {"gt": 412}}
    name = add_experiment(worker, traffic=0.0001, unit_type="device", targeting=targeting, **fields)
    visit(f"/experiments/{name}")
    worker.new_records()
    shell = {"PATH": os.environ["PATH"], "EVENHAND_API_KEY": KEY}
    subprocess.run(["sh", "-c", page.inner_text("#waiting pre")], env=shell, check=True, capture_output=True)
    exposure, *events = worker.new_records()
    assert exposure["type"] == "exposure" and f"{name}:1:" in str(exposure)
    assert [each["type"] for each in events] == ["opened"] * ("trigger" in fields) + ["click"]


def test_a_tried_metric_leads_to_its_definition(page, visit, worker):
    visit("/config/new-metric?tried=m: {funnel: [a, {count: b, where: {x: 1}}], within: 1d}")
    expect(page.get_by_label("Percentile")).to_be_hidden()
    page.get_by_role("button", name="Add a step").click()
    fill(page, {"funnel.2.events": "c"})
    plan(page)
    confirm(page)
    assert config_of(worker)["metrics"]["m"]["funnel"] == ["a", {"count": "b", "where": {"x": 1}}, "c"]


def test_a_live_page_says_that_selected_text_pauses_it(page, visit, worker):
    visit(f"/experiments/{add_experiment(worker)}")
    page.locator("h1").select_text()
    expect(page.locator("#live")).to_have_text("Paused while text is selected")
    page.locator("#live").click()
    expect(page.locator("#live")).to_have_text("Live")


def test_a_guarded_ramp_is_created_paused_and_resumed_in_the_browser(page, visit, worker):
    visit("/new")
    page.get_by_label("Layer", exact=True).select_option("+")
    page.get_by_label("Goal").select_option("no_harm")
    expect(page.get_by_label("Smallest effect")).to_be_hidden()
    page.get_by_role("button", name="Add a guardrail").click()
    page.locator('[name="guardrails.0.metric"]').select_option("ctr")
    page.get_by_text("Raise the traffic by itself").click()
    page.get_by_label("After the last step").select_option("ship")
    fill(page, {"name": "roll", "new_layer": "roll", "traffic": "2", "guardrails.0.margin": "2"})
    fill(page, {"ramp.to": "10, 50%, 100", "ramp.every": "1 day", "baseline": "10", "daily": "50k"})
    expect(page.locator("#outlook")).to_contain_text("To show ctr within 2%")
    page.get_by_label("Start it now").check()
    plan(page)
    expect(page.locator("#plan")).to_contain_text("roll ramps by itself, 2% → 10% → 50% → 100%")
    confirm(page)
    saved = config_of(worker)["layers"]["roll"]["experiments"]["roll"]
    assert (saved["goal"], saved["ramp"]) == ("no_harm", {"to": [0.1, 0.5, 1], "every": "1d", "then": "ship"})

    visit("/experiments/roll")
    expect(page.locator("#ramp-progress")).to_contain_text("Step 1 of 4, at 2% of the layer")
    for link, status in (("Pause the ramp", "Paused"), ("Resume the ramp", "Waiting")):
        page.get_by_role("link", name=link).click()
        confirm(page)
        expect(page.locator("#ramp-progress h3")).to_contain_text(status)


def test_a_bandit_is_created_and_loses_an_arm_in_the_browser(page, visit, worker):
    visit("/new")
    page.get_by_label("Layer", exact=True).select_option("+")
    expect(page.get_by_label("Floor")).to_be_hidden()
    page.get_by_label("Kind").select_option("bandit")
    expect(page.get_by_label("Primary metric", exact=True)).to_be_hidden()
    fill(
        page, {"name": "picks", "new_layer": "picks", "reward": "like", "every": "5 minutes", "floor": "2.5"}
    )
    page.get_by_label("Start it now").check()
    plan(page)
    expect(page.locator("#plan")).to_contain_text("2.5% for each arm")
    confirm(page)
    saved = config_of(worker)["layers"]["picks"]["experiments"]["picks"]
    assert [saved[key] for key in ("kind", "reward", "every", "floor")] == ["bandit", "like", "5m", 0.025]

    visit("/experiments/picks/halt")
    page.get_by_role("link", name="Only treatment").click()
    expect(page.locator("#plan")).to_contain_text("This removes treatment from picks at once")
    confirm(page)
    assert worker.runtime.config_sync.current.running_bandits[-1].open_arms == ["control"]
