"""Verdicts, health checks and what is remembered between looks."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from evenhand.versions.model import Halt
from evenhand_analysis.aggregates.summary import Breakdown, Population
from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.monitor_state import MAX_POINTS, MonitorState, update_monitor_state
from tests.analysis.builders import METRICS, START_MS, arm, binary, measured, phase_of, report_of, timed


def arms(*successes, units=20_000, **options):
    return [arm(units, binary(units, each), **options) for each in successes]


def population(*summaries):
    return Population(dict(zip(("control", "treatment"), summaries, strict=True)))


WIN, FLAT = arms(2000, 2400), arms(2000, 2010)
NO_ERRORS = [each + measured(METRICS["errors"], np.zeros(20_000)) for each in WIN]


@pytest.mark.parametrize(
    ("data", "experiment", "days", "decision", "words"),
    [
        (WIN, {}, 8, "ship", "treatment is better on bought: +20.0%"),
        (WIN, {}, 6, "keep_running", "6 days into a minimum of 7 days"),
        (WIN[::-1], {}, 1, "hold", "worse"),
        (FLAT, {}, 8, "keep_running", "does not show an improvement"),
        (FLAT, {"mde": 0.05}, 8, "keep_running", "plan is 27% complete"),
        (FLAT, {"mde": 0.1}, 8, "inconclusive", "plan is complete"),
        (FLAT, {"max_duration": "8d"}, 8, "inconclusive", "maximum duration"),
        (
            FLAT,
            {"phase": {"status": "stopped", "ended_ms": START_MS + 9000}},
            8,
            "inconclusive",
            "Stopped 9 s",
        ),
        (
            WIN,
            {"phase": {"status": "halted", "halt": Halt(author="ana", reason="bug")}},
            8,
            "hold",
            "ana: bug",
        ),
        (arms(8, 60, units=300), {"mde": 5}, 8, "ship", "better"),
        (arms(4, 30, units=300), {"mde": 5}, 8, "keep_running", "Each arm needs"),
        (arms(0, 400), {}, 8, "hold", "control has purchase events from 0 of 20,000 units"),
        (arms(2, 60, units=300), {"mde": 5}, 8, "hold", "control has purchase events from 2 of 300 units"),
        (arms(2000, 2000, 2400), {"arms": ("a", "b", "c")}, 8, "ship", "c is better"),
        (WIN, {"guardrails": {"errors": 0.1}}, 8, "keep_running", "errors is not yet shown"),
        (NO_ERRORS, {"guardrails": {"errors": {"margin": 0.1, "halt_only": True}}}, 8, "ship", "better"),
        (WIN, {"guardrails": {"errors": {"margin": 0.1, "halt_only": True}}}, 8, "keep_running", "no data"),
    ],
)
def test_the_verdict_follows_the_rules_and_says_why(data, experiment, days, decision, words):
    verdict = report_of(data, phase_of(**experiment), days=days).verdict
    assert verdict.decision == decision
    assert words in verdict.reason


def test_a_flat_result_has_its_four_parts():
    phase = phase_of(mde=0.05, max_duration="8d", hypothesis="Fresh items sell.")
    halfway = update_monitor_state(MonitorState(), report_of(arms(1000, 1005, units=10_000), phase, days=4))
    flat = report_of(FLAT, phase, monitor_state=halfway).verdict.flat
    assert "+0.5% (" in flat.estimate
    assert "9.77%" in flat.sensitivity
    assert flat.needed_units == approx(40_000 / 0.274, rel=0.01)
    assert flat.needed_days == approx(8 / 0.274, rel=0.01)
    assert flat.hypothesis == "Fresh items sell."


def test_more_arms_widen_the_primary_interval():
    two, three = (
        report_of(arms(*[2000] * len(names)), phase_of(names)).metrics["bought"] for names in ("ab", "abc")
    )
    assert (two.alpha, three.alpha) == (0.05, 0.025)
    assert three.comparisons["b"].lift_interval[1] > two.comparisons["b"].lift_interval[1]


@pytest.mark.parametrize(
    ("data", "extra", "check", "status", "decision"),
    [
        ([*arms(2000), *arms(2400, units=18_000)], {}, "srm", "fail", "hold"),
        (arms(2000, 2400, mixed_units=201), {}, "mixed_units", "fail", "hold"),
        (arms(2000, 2400, mixed_units=1), {}, "mixed_units", "warn", "ship"),
        (WIN, {"coverage": {"lost_events": 500}}, "lost_events", "fail", "hold"),
        (WIN, {"coverage": {"lost_events": 1}}, "lost_events", "warn", "ship"),
        (WIN, {"coverage": {"set_aside": 500}}, "set_aside", "fail", "hold"),
        (WIN, {"coverage": {"unlogged_exposures": 500}}, "unlogged_exposures", "fail", "hold"),
        (WIN, {"summary": {"events": 100, "unmatched_events": 60}}, "unmatched_events", "warn", "ship"),
        (WIN, {"phase": phase_of(metrics=["errors"])}, "silent_metrics", "warn", "ship"),
        (
            WIN,
            {"coverage": {"partitions": 2, "missing_partitions": (1,)}},
            "partitions",
            "fail",
            "keep_running",
        ),
        (WIN, {"coverage": {"as_of_ms": None}}, "lag", "fail", "keep_running"),
        (WIN, {"coverage": {"as_of_ms": START_MS}}, "lag", "fail", "keep_running"),
        (WIN, {"coverage": {"lag_events": 5000}}, "lag", "fail", "keep_running"),
    ],
)
def test_a_health_check_says_what_to_do_and_a_failure_withholds_ship(data, extra, check, status, decision):
    report = report_of(data, **extra)
    assert (report.health[check].status, report.verdict.decision) == (status, decision)
    assert report.health[check].advice


def test_the_sample_ratio_follows_the_weights_of_a_holdout():
    weights = [{"name": "holdout", "weight": 1000}, {"name": "everyone_else", "weight": 9000}]
    report = report_of(
        [*arms(1000, units=10_000), *arms(10_800, units=90_000)], phase_of(weights, {"layer": None})
    )
    assert report.health["srm"].expected == {"holdout": 10_000, "everyone_else": 90_000}
    assert report.metrics["bought"].comparisons["everyone_else"].lift == approx(0.2)
    assert "held-out" in report.population


@pytest.mark.parametrize("data", [[], arms(1, 0, units=1), arms(0, 0), arms(20_000, 20_000), arms(5)])
def test_what_cannot_be_estimated_is_null_with_a_reason(data):
    report = report_of(data)
    comparison = report.metrics["bought"].comparisons["treatment"]
    assert (comparison.se, comparison.lift_interval, comparison.fixed_horizon) == (None, None, None)
    assert comparison.reason
    assert report.arms["control"].units == (data[0].units if data else 0)


def test_a_huge_z_has_a_numeric_p_value():
    test = report_of(arms(2000, 6000)).metrics["bought"].comparisons["treatment"].fixed_horizon
    assert test.z > 40
    assert 0 < test.p_value < 1e-300


def test_cuped_reports_the_variance_removed_and_the_unadjusted_figures(rng):
    earlier = rng.normal(50, 4, (2, 5000))
    values = earlier + rng.normal(0, 4, (2, 5000))
    data = [
        arm(5000, measured(METRICS["revenue"], y, earlier=[x])) for y, x in zip(values, earlier, strict=True)
    ]
    comparison = report_of(data, phase_of(primary="revenue")).metrics["revenue"].comparisons["treatment"]
    assert comparison.cuped.variance_removed == approx(0.5, abs=0.03)
    assert comparison.cuped.unadjusted.difference == approx(values[1].mean() - values[0].mean())
    assert comparison.se < comparison.cuped.unadjusted.se


def test_a_trigger_narrows_the_analysis_and_is_diluted_back():
    triggered = population(*arms(400, 600, units=2000))
    report = report_of(arms(2000, 2200), phase_of(trigger="reranked"), summary={"triggered": triggered})
    comparison = report.metrics["bought"].comparisons["treatment"]
    assert (comparison.lift, comparison.overall.difference, comparison.overall.lift) == approx(
        (0.5, 0.01, 0.1)
    )
    assert (report.verdict.decision, report.arms["control"].triggered_units) == ("ship", 2000)


def test_unequal_triggering_falls_back_to_all_units_and_holds():
    triggered = population(*arms(400, units=2000), *arms(900, units=3000))
    report = report_of(FLAT, phase_of(trigger="reranked"), summary={"triggered": triggered})
    assert (report.health["trigger_balance"].status, report.verdict.decision) == ("fail", "hold")
    assert report.metrics["bought"].units == {"control": 20_000, "treatment": 20_000}


def test_a_breakdown_is_exploratory_and_corrected_for_its_segments():
    breakdowns = {"country": Breakdown({"DE": population(*WIN), "US": population(*FLAT)})}
    report = report_of(FLAT, summary={"breakdowns": breakdowns}, by="country")
    result = report.breakdown.segments["DE"].metrics["bought"]
    assert (result.role, result.alpha, result.comparisons["treatment"].outcome) == (
        "exploratory",
        0.025,
        "better",
    )
    assert report.verdict.decision == "keep_running"


def test_an_alarm_stands_once_raised_but_partial_data_raises_none():
    skewed = [*arms(2000), *arms(2400, units=18_000)]
    partial = report_of(skewed, coverage={"partitions": 2, "missing_partitions": (0,)})
    assert partial.health["srm"].status == "pending"
    assert update_monitor_state(MonitorState(), partial) == MonitorState()
    stored = update_monitor_state(MonitorState(), report_of(skewed)).model_dump_json()
    assert report_of(WIN, monitor_state=MonitorState.model_validate_json(stored)).verdict.decision == "hold"


def test_late_data_does_not_halt_on_triggered_units_that_the_arms_chose_unequally():
    phase = phase_of(trigger="reranked", guardrails={"bought": 0.1})
    triggered = {"triggered": population(*arms(2000, units=5000), *arms(2000, units=15_000))}
    assert not report_of(arms(2000, 2000), phase, summary=triggered, coverage={"as_of_ms": START_MS}).halts


def test_the_timeline_stays_small_and_keeps_each_change_of_verdict():
    monitor_state = MonitorState()
    for look in range(500):
        data = [each + arm(0, exposures=look + 1) for each in WIN]
        monitor_state = update_monitor_state(monitor_state, report_of(data, days=7 + (look - 100) / 86_400))
    assert MAX_POINTS // 2 <= len(monitor_state.points) <= MAX_POINTS
    assert (monitor_state.points[-1].time - monitor_state.points[0].time).total_seconds() > 490
    assert [each.decision for each in monitor_state.decisions] == ["keep_running", "ship"]
    assert monitor_state.decisions[1].comparisons["bought"]["treatment"].lift == approx(0.2)


def test_monitor_state_in_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade Evenhand"):
        MonitorState.model_validate({"format": 2})


VALUES = st.lists(st.floats(-1e15, 1e15) | st.sampled_from([0.0, 1.0, 19.9, 1e-200]), min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=250)
@given(VALUES, VALUES, st.sampled_from([1, 150]), st.sampled_from([0, 0.1, 1, 1000]), st.booleans())
def test_any_values_give_a_report_that_is_json_and_renders(control, treatment, copies, margin, history):
    def summary(values):
        y = np.tile(values, copies)
        earlier = [y[::-1], abs(y)] if history else None
        counts = [np.minimum(abs(each), 1e7).round() for each in (y, np.roll(y, 1))]
        parts = (
            measured(METRICS["revenue"], y, earlier=earlier and earlier[:1]),
            measured(METRICS["ctr"], *counts),
        )
        return arm(len(y), *parts, timed(np.arange(len(y)), y))

    guardrails = dict.fromkeys(("revenue", "ctr", "latency_p95"), margin)
    phase = phase_of(primary="revenue", mde=0.05, max_duration="8d", guardrails=guardrails, trigger="seen")
    data = [summary(control), summary(treatment)]
    report = report_of(data, phase, summary={"triggered": population(*data)})
    assert Report.model_validate_json(json.dumps(report.model_dump(mode="json"), allow_nan=False)) == report
    assert report.experiment in terminal.render(report)
    assert report.experiment in markdown.render(report)
