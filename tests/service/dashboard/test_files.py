"""`--html` on the commands that read a table."""

import csv
import json
import random

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from evenhand_service.cli.main import app
from tests.service.dashboard.site import MARKUP


@pytest.fixture
def run(page, tmp_path):
    """Opens the command's page at phone width, and returns its JSON report."""

    def run(command, rows, *options):
        with (table := tmp_path / "table.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        html = tmp_path / "report.html"
        done = CliRunner().invoke(
            app, [*command.split(), str(table), *options, "--json", "--html", str(html)]
        )
        assert done.exit_code == 0, (done.output, done.exception)
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(html.as_uri())
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("#injected, script, a")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        return json.loads(done.stdout)

    return run


def test_analyze_draws_the_report_of_a_table(run, page):
    rng = random.Random(0)
    rows = [
        {"arm": arm, "bought": int(rng.random() < rate), "region": rng.choice(["items", "values"])}
        for arm, rate in [("keys", 0.2), (MARKUP, 0.4)] * 600
    ]
    report = run("analyze", rows, "--arm", "arm", "--control", "keys", "--metric", "bought", "--by", "region")
    expect(page.locator("#verdict .reason")).to_have_text(report["verdict"]["reason"])
    expect(page.locator(".comparison .range")).to_have_count(3)
    expect(page.locator(".heading")).not_to_contain_text("phase")


def test_ope_draws_each_estimator_and_says_whether_to_rely_on_it(run, page):
    rng = random.Random(0)
    rows = [{"reward": int(rng.random() < p), "propensity": 0.5, MARKUP: p} for p in [0.2, 0.8] * 600]
    report = run("ope", rows, "--target", MARKUP)
    expect(page.locator("header .pill")).to_have_text("Reliable" if report["reliable"] else "Unreliable")
    expect(page.locator("main")).to_contain_text(report["summary"])
    expect(page.locator(".comparison .range")).to_have_count(len(report["estimates"]))


def test_offline_compare_draws_each_dimension_in_its_own_section(run, page):
    rng = random.Random(0)
    rows = [
        {"what": what, "old": (base := rng.gauss(3, 1)), "new": base + gain + rng.gauss(0, 0.1)}
        for what, gain in [(MARKUP, 0.5), ("tone", -0.5)] * 100
    ]
    report = run("offline compare", rows, "--control", "old", "--treatment", "new", "--dimension", "what")
    expect(page.locator(".verdict .reason")).to_have_text(report["summary"])
    for name, tone in ((MARKUP, "good"), ("tone", "bad")):
        section = page.locator(".layer", has=page.get_by_role("heading", name=name))
        expect(section.locator(".comparison").first).to_contain_class(tone)
