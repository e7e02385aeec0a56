"""The terminal, Markdown and gauges all tell the report's story."""

import re

import pytest
from markdown_it import MarkdownIt

from evenhand.versions.model import Halt
from evenhand_analysis.aggregates.summary import Breakdown, Population
from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.render.prometheus import gauges
from tests.analysis.builders import arm, binary, phase_of, report_of, requests, timed

HOSTILE = "\x1b[2J<script>x</script> | [a](http://b) *c* _d_ `e`\n# f"


@pytest.fixture
def report(rng):
    arms = [arm(5000, binary(5000, n), timed(*requests(rng, 5000))) for n in (500, 700, 510)]
    names = ("control", "treatment", "an-arm-with-a-rather-long-name")
    return report_of(arms, phase_of(names, mde=0.2, guardrails={"latency_p95": 0.2}, metrics=["errors"]))


def test_the_terminal_gives_the_verdict_first_and_fits_80_columns(report):
    text = terminal.render(report)
    assert text.index("SHIP") < text.index("Health") < text.index("Primary metric") < text.index("Guardrails")
    assert max(map(len, text.split("\n"))) <= 80
    assert "\x1b" not in text


def test_bars_share_a_zero_line_and_cross_it_only_when_unclear(report):
    bars = [line for line in terminal.render(report).split("\n") if re.search("[│┼]", line)]
    assert len({re.search("[│┼]", line).start() for line in bars}) == 1
    assert ["┼" in line for line in bars] == ["unclear" in line for line in bars] == [False, True, True, True]


def test_colour_adds_nothing_but_colour(report):
    coloured = terminal.render(report, colour=True)
    assert "\x1b[1;32mSHIP" in coloured
    assert [line.rstrip() for line in re.sub("\x1b.*?m", "", coloured).split("\n")] == terminal.render(
        report
    ).split("\n")


def test_users_text_stays_text():
    arms = [arm(500, binary(500, 50))] * 2
    breakdown = Breakdown({HOSTILE: Population({"control": arms[0], "treatment": arms[1]})})
    phase = phase_of(
        description=HOSTILE, phase={"status": "halted", "halt": Halt(author=HOSTILE, reason=HOSTILE)}
    )
    report = report_of(arms, phase, summary={"breakdowns": {"country": breakdown}}, by="country")
    assert "\x1b" not in terminal.render(report)
    html = MarkdownIt().enable("table").render(markdown.render(report))
    assert not re.search("<(script|a|em|code)\\b", html)
    assert html.count("| [a](http://b) *c* _d_ `e` # f") == 4


def test_gauges_carry_each_arms_figures_and_skip_what_is_unknown(report):
    found = {(g.name, g.labels.get("arm"), g.labels.get("metric")): g.value for g in gauges(report)}
    assert found["evenhand_arm_units", "control", None] == 5000
    assert found["evenhand_metric_lift", "treatment", "bought"] == pytest.approx(0.4)
    assert ("evenhand_metric_lift", "treatment", "errors") not in found


def test_the_first_unit_is_expected_half_in_each_arm():
    report = report_of([arm(0, binary(0, 0)), arm(1, binary(1, 1))], phase_of())
    assert report.health["srm"].detail == "0 / 1 units; expected 0.5 / 0.5."
