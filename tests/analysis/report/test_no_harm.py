"""The verdict where guardrails alone decide."""

import numpy as np
import pytest

from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.report.monitor_state import MonitorState, update_monitor_state
from evenhand_analysis.sizing.sample_size import Baseline, Design, size_for_no_harm
from tests.analysis.builders import METRICS, arm, binary, measured, phase_of, report_of, timed


def no_harm(guardrails=None, **fields):
    return phase_of(goal="no_harm", primary="ctr", guardrails=guardrails or {"bought": 0.05}, **fields)


def buyers(units, *rates):
    return [arm(units, binary(units, round(units * rate))) for rate in rates]


@pytest.mark.parametrize(
    ("units", "rate", "days", "decision", "says"),
    [
        (100_000, 0.2, 8, "ship", "no harm beyond the margins: bought is within its margin of 5%"),
        (400_000, 0.196, 8, "ship", "-2.0%"),
        (100_000, 0.2, 3, "keep_running", "Too early: 3 days into a minimum of 7 days"),
        (5_000, 0.2, 8, "keep_running", "does not show that treatment is harmless"),
        (100_000, 0.187, 8, "hold", "bought is beyond its margin"),
        (100_000, 0.15, 1, "hold", "clearly beyond"),
    ],
)
def test_it_ships_only_once_every_guardrail_is_shown_within_its_margin(units, rate, days, decision, says):
    report = report_of(buyers(units, 0.2, rate), no_harm(), days=days)
    assert (report.verdict.decision, list(report.metrics)) == (decision, ["bought"])
    assert says in report.verdict.reason
    assert report.metrics["bought"].role == "guardrail"
    assert "Primary" not in terminal.render(report) + markdown.render(report)


@pytest.mark.parametrize("name", ["bought", "latency_p95"])
def test_the_lift_of_a_few_units_is_not_quoted(name):
    units = np.arange(21)
    arms = [each + timed(units, 40 + n + units) for n, each in enumerate(buyers(21, 0.2, 0.3))]
    reason = report_of(arms, no_harm({name: 0.05})).verdict.reason
    assert reason.endswith(f"{name} is not yet shown to be within its margin of 5%: too early to judge.")


def test_one_guardrail_without_data_keeps_it_from_shipping_unless_it_only_halts():
    arms = buyers(100_000, 0.2, 0.2)
    assert report_of(arms, no_harm({"bought": 0.05, "latency_p95": 0.1})).verdict.decision == "keep_running"
    verdict = report_of(
        arms, no_harm({"latency_p95": {"margin": 0.1, "halt_only": True}, "bought": 0.05})
    ).verdict
    assert (verdict.decision, "latency_p95 can only halt" in verdict.reason) == ("ship", True)


def test_a_harmless_arm_ships_beside_one_that_is_not():
    verdict = report_of(buyers(100_000, 0.2, 0.187, 0.2), no_harm(arms=("control", "bad", "good"))).verdict
    assert (verdict.decision, verdict.arm) == ("ship", "good")


def test_events_that_name_no_unit_type_hold_it_as_they_do_any_guardrail():
    lacking = {"purchase": 30_000}
    summary = {"events": 240_000, "lacking": lacking, "lacking_unassigned": lacking}
    assert report_of(buyers(100_000, 0.2, 0.2), no_harm(), summary=summary).verdict.decision == "hold"


@pytest.mark.parametrize("fields", [{"max_duration": "8d"}, {"phase": {"status": "stopped"}}])
def test_the_honest_null_says_what_margin_the_data_could_show_and_what_sizing_says(fields):
    verdict = report_of(buyers(5_000, 0.2, 0.2), no_harm(**fields)).verdict
    sized = size_for_no_harm(Design(guardrails={"bought": (Baseline(0.2), -0.05)}))
    assert verdict.decision == "inconclusive"
    assert "within a margin of 11.7% four times in five. Harm beyond 5% has not" in verdict.flat.sensitivity
    assert verdict.flat.needed_units == pytest.approx(sized.sequential_total, rel=0.01)


def test_the_timeline_starts_again_when_another_guardrail_leads():
    arms = [each + measured(METRICS["errors"], [1] * 50 + [0] * 4950) for each in buyers(5_000, 0.2, 0.2)]
    state = update_monitor_state(MonitorState(), report_of(arms, no_harm(), days=1))
    state = update_monitor_state(state, report_of(arms, no_harm({"errors": 0.5, "bought": 0.05}), days=2))
    assert (state.guardrail, len(state.points)) == ("errors", 1)
