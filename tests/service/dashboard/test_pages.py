"""What the pages show, in Chromium, from a real server."""

import json
import re
import subprocess
from urllib.parse import urlencode

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from fastapi import FastAPI
from playwright.sync_api import expect
from starlette.routing import compile_path

from evenhand_analysis.sizing.sample_size import Baseline, Design, size_for_effect
from evenhand_service.api.route_roles import least_roles
from evenhand_service.dashboard.routes import add_dashboard
from tests.service.dashboard.site import MARKUP, report_of
from tests.support.browser import sign_in
from tests.support.evenhand import ADMIN_TOKEN, EVENHAND

QUIET = "/experiments/quiet-" + "long" * 25
WITH_MARKUP = [
    "/",
    "/experiments/tower?by=country",
    "/experiments/halted",
    "/experiments/drafted",
    "/experiments/rolling",
    "/experiments/tower/ship",
    "/experiments/tower/edit?" + urlencode({"opened": 1, "primary": MARKUP}),
    "/experiments",
    "/experiments?" + urlencode({"search": MARKUP, "owner": MARKUP}),
    "/history",
    "/history/1",
    "/history/3",
    "/units?" + urlencode({"unit.user": MARKUP, "attributes": json.dumps({"a": MARKUP})}),
    "/experiments/tower?" + urlencode({"by": MARKUP}),
    "/experiments/tower?" + urlencode({"metric": MARKUP}),
    "/experiments/tower/ramp?" + urlencode({"traffic": MARKUP}),
    "/size?" + urlencode({"effect": MARKUP}),
]
OTHERS = [QUIET, f"{QUIET}/halt", "/experiments/merged", "/experiments/held", "/history/1/rollback", "/size"]
OTHERS += ["/new", "/config/metrics", "/config/metrics/ctr"]
SCANNED = ["/", "/experiments", "/events", "/history", "/history/2", "/history/1/rollback", "/nowhere"]
SCANNED += [f"/experiments/{each}" for each in ("tower?by=country", "merged", "halted", "drafted", "rolling")]
SCANNED += ["/experiments/rolling/resume", "/experiments/picks", "/experiments/picks/halt"]
SCANNED += [f"/experiments/tower/{each}" for each in ("edit", "ramp", "halt", "ship", "stop", "conclude")]
SCANNED += [
    QUIET,
    "/experiments/drafted/start",
    "/experiments/drafted/delete",
    "/units?unit.user=u7",
    "/size",
]
SCANNED += ["/new", "/config", "/config/metrics", "/config/metrics/ctr", "/config/new-metric"]
SCANNED += ["/tokens", "/tokens?revoke=scanned", "/audit"]


@pytest.fixture
def visit(page, site):
    sign_in(page, site.admin)
    return lambda path: page.goto(site.url + path)


def test_the_link_that_serve_logs_signs_in_and_leaves_no_secret_behind(page, site):
    page.goto(re.search(r"http://\S+#code=[\w.-]+", site.log)[0])
    expect(page.get_by_role("heading", level=1)).to_have_text("Experiments")
    assert page.url == site.url + "/"
    assert page.evaluate("document.cookie") == ""
    assert ADMIN_TOKEN not in site.log + json.dumps(page.context.storage_state())


def test_the_overview_shows_each_share_and_each_verdict(page, visit, site):
    visit("/")
    bar, held = (
        page.locator(each).bounding_box() for each in ("#layer-ranking .shares", "#layer-ranking rect")
    )
    assert held["width"] / bar["width"] == pytest.approx(0.9, abs=0.01)
    expect(page.locator("#layer-search header")).to_contain_text("10% free")
    expect(page.locator("#layer-search .shares")).to_contain_text("Reserved for the ramp of rolling: 19%")
    report = report_of(site, "tower")
    row = page.locator("#experiment-tower")
    expect(row).to_contain_text(f"{sum(arm['units'] for arm in report['arms'].values()):,}")
    expect(row).to_contain_text(report["metrics"]["ctr"]["comparisons"]["treatment"]["summary"])
    expect(row.locator(".pill")).to_have_text("Ship")
    expect(page.locator("#experiment-drafted")).to_contain_text("Has never run")
    expect(page.locator("#pipeline")).to_contain_text("Current")


def test_an_experiment_draws_the_numbers_of_its_report(page, visit, site):
    visit("/experiments/tower")
    report = report_of(site, "tower")
    expect(page.locator("#verdict .reason")).to_have_text(report["verdict"]["reason"])
    primary, guardrail = (page.locator("#metrics .comparison").nth(index) for index in (0, 1))

    def x(row, selector, attribute="x1"):
        return float(row.locator(selector).get_attribute(attribute).rstrip("%"))

    # The margin, at +50%, gives the scale that the other row must share.
    zero, per_lift = x(primary, ".zero"), (x(guardrail, ".margin") - x(guardrail, ".zero")) / 0.5
    compared = report["metrics"]["ctr"]["comparisons"]["treatment"]
    assert (x(primary, ".range") - zero) / per_lift == pytest.approx(compared["lift_interval"][0], abs=0.001)
    assert (x(primary, "circle", "cx") - zero) / per_lift == pytest.approx(compared["lift"], abs=0.001)
    expect(primary).to_contain_class("good")
    expect(primary.locator(".pill")).to_have_text("Better")
    expect(page.locator(".plot h3")).to_have_text(["Running lift in ctr", "Exposures", "Latency, ms"])
    expect(page.locator(".plot .mark text")).to_have_text(["v2", "v2"])


def test_breakdowns_and_earlier_phases_are_a_click_away(page, visit):
    visit("/experiments/tower")
    page.get_by_role("link", name="country", exact=True).click()
    assert set(page.locator("#breakdown h4 bdi").all_text_contents()) == {"DE", MARKUP}
    page.get_by_role("link", name="Phase 1").click()
    expect(page.locator("h1")).to_contain_text("Stopped")
    expect(page.locator(".heading .actions")).to_have_count(0)


def test_a_printed_report_has_its_colours_every_check_and_every_column(page, visit):
    visit("/experiments/tower")
    last_check = page.locator("#other-checks li").last
    assert not last_check.evaluate("each => each.checkVisibility()")
    page.set_viewport_size({"width": 718, "height": 1000})  # A4, less its margins.
    page.emulate_media(media="print")
    assert last_check.evaluate("each => each.checkVisibility()")
    expect(page.locator(".legend li").first).to_have_css("print-color-adjust", "exact")
    column, card = (page.locator(each).bounding_box() for each in ("th:text('p99')", "#arms"))
    assert column["x"] + column["width"] <= card["x"] + card["width"] <= 718


def test_an_interleaving_shows_preference_and_offers_no_shipping(page, visit, site):
    visit("/experiments/merged")
    expect(page.locator("#verdict h2")).to_have_text("A/B test next")
    expect(page.locator("#preference")).to_contain_text(
        f"Preferred treatment {report_of(site, 'merged')['interleaving']['won']}"
    )
    expect(page.locator("#verdict")).to_contain_text("Preference is not lift")
    expect(page.locator(".heading .actions a")).to_have_text(
        ["Halt", "Ramp", "Stop", "Edit", "Write a conclusion"]
    )


def test_an_experiment_with_no_units_says_what_it_waits_for(page, visit):
    visit(QUIET)
    expect(page.locator("#waiting")).to_contain_text('{"units": {"device": "sample-')
    expect(page.locator(".plot")).to_have_count(0)


def test_every_page_fits_a_phone_and_keeps_users_text_as_text(page, visit):
    page.set_viewport_size({"width": 360, "height": 700})
    for path in WITH_MARKUP + OTHERS:
        assert visit(path).status < 500, path
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.locator("#injected").count() == 0, path
        assert ("<img id=injected src=x>{{7*7}}" in page.inner_text("main")) == (path in WITH_MARKUP), path


def serious_violations(page):
    """At desktop width in the light theme, and at phone width in the dark one."""
    page.evaluate(AXE_SCRIPT)
    found = []
    for width, scheme in ((1280, "light"), (360, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        found += [
            (page.url, width, each["id"], node["html"][:200], node["failureSummary"])
            for each in page.evaluate("axe.run({resultTypes: ['violations']}).then((all) => all.violations)")
            for node in each["nodes"]
            if node["impact"] in ("serious", "critical")
        ]
    return found


def test_axe_finds_nothing_serious_on_any_page(page, site):
    site.admin.post("/v1/tokens", json={"name": "scanned", "role": "viewer"}).raise_for_status()
    page.goto(site.url)
    found = serious_violations(page)
    sign_in(page, site.admin)
    for path in SCANNED:
        assert page.goto(site.url + path).status == (404 if path == "/nowhere" else 200), path
        found += serious_violations(page)
    page.goto(f"{site.url}/new")
    for row in ("a rule", "a guardrail"):
        page.get_by_role("button", name=f"Add {row}").click()
        expect(page.get_by_role("group", name=f"{row[2:].capitalize()} 1")).to_be_visible()
    page.get_by_role("button", name="Show the plan").click()
    expect(page.locator("#plan .notice").first).to_be_visible()
    assert found + serious_violations(page) == []
    page.locator("label[for=field-owner]").evaluate("(label) => label.remove()")
    assert "label" in {each[2] for each in serious_violations(page)}


def test_the_scan_leaves_out_no_page():
    add_dashboard(app := FastAPI(openapi_url=None))
    paths = [each.partition("?")[0] for each in SCANNED]
    pages = [path for method, path in least_roles(app) if method == "GET" and not path.startswith("/sign-in")]
    assert [each for each in pages if not any(map(compile_path(each)[0].match, paths))] == []


def test_a_look_up_gives_the_answer_of_assign(page, visit, site):
    visit("/units")
    page.get_by_label("User id").fill("u7")
    page.keyboard.press("Enter")
    answer = site.client.post("/v1/assign", json={"unit": "u7", "expose": False}).json()["layers"]["ranking"]
    expect(page.locator(".layer").first).to_contain_text(f"Arm {answer['arm']} of tower, phase 2")
    for unit in map(str, range(99)):
        answer = site.client.post("/v1/assign", json={"unit": unit, "expose": False}).json()
        if answer["layers"]["search"]["reason"] == "interleave":
            break
    visit(f"/units?unit.user={unit}")
    expect(page.locator("main")).to_contain_text("Both rankers, control and treatment")
    page.get_by_label("Attributes").fill("country=DE")
    page.get_by_role("button", name="Look up").click()
    expect(page.locator(".notice")).to_contain_text("not JSON")


def test_the_calculator_answers_as_you_type(page, visit):
    visit("/size")
    effect = page.get_by_label("Effect to detect")
    effect.fill("")
    expect(page.locator("#answer .notice")).to_contain_text("Effect to detect")
    effect.press_sequentially("12")
    size = size_for_effect(Baseline(0.1), 0.12, Design())
    expect(page.locator("#answer .tiles")).to_contain_text(f"{size.sequential_total:,}")
    expect(page.locator("#answer .mark text")).to_have_text("12%")
    expect(effect).to_be_focused()


def test_a_report_in_a_file_needs_nothing_else_and_matches_the_dashboard(page, visit, site, tmp_path):
    command = [
        EVENHAND,
        "results",
        "tower",
        "--by",
        "country",
        "--html",
        tmp_path / "r.html",
        "--url",
        site.url,
    ]
    subprocess.run(command, env={"EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN}, check=True, capture_output=True)
    visit("/experiments/tower")
    served = page.inner_text("#metrics")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address := (tmp_path / "r.html").as_uri())
    assert (page.inner_text("#metrics"), asked) == (served, [address])
    expect(page.locator("#verdict")).to_have_css("border-radius", "12px")
    expect(page.locator("#breakdown")).to_contain_text(MARKUP)
    expect(page.locator("a, form, script")).to_have_count(0)


def test_a_metric_is_tried_from_the_report_and_a_wrong_one_is_explained(page, visit, site):
    visit("/experiments/tower")
    for text, answer in (
        ("clickers: {anny: click}", "Did you mean"),
        ("clickers: {any: click}", "clickers in"),
    ):
        page.get_by_label("Its name and definition").fill(text)
        page.get_by_role("button", name="Try it").click()
        expect(page.locator("#try")).to_contain_text(answer)
    expect(page.locator("#metrics")).to_contain_text("clickers")
    assert "clickers" not in report_of(site, "tower")["metrics"]


def test_a_tried_metric_gives_no_lift_from_too_few_units(site):
    tried = {"metric": "clickers: {any: click}"}
    compared = report_of(site, "held", **tried)["metrics"]["clickers"]["comparisons"]
    (comparison,) = compared.values()
    page = site.admin.get("/experiments/held", params=tried).text
    assert comparison["outcome"] == "too_early" and "%" in comparison["summary"]
    assert ": too early." in page and comparison["summary"] not in page


def test_a_quantile_of_a_few_units_is_too_early_as_well(page, visit):
    visit("/experiments/rolling")
    guardrail = page.locator("#metrics .metric", has_text="latency_p95")
    expect(guardrail.locator(".change")).to_have_text("Pending Too early")
