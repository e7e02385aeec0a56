"""Guardrails pass, fail and halt on the evidence, whatever one bot does."""

import numpy as np
import pytest

from evenhand_analysis.aggregates.summary import ArmSummary
from tests.analysis.builders import (
    METRICS,
    START_MS,
    arm,
    binary,
    measured,
    phase_of,
    report_of,
    requests,
    timed,
)

N = 4000


def guarded(name, margin, control, treatment, **options):
    arms = [arm(N, binary(N, 400), control), arm(N, binary(N, 600), treatment)]
    report = report_of(arms, phase_of(guardrails={name: margin}), **options)
    return report, report.metrics[name].comparisons["treatment"]


def latency(rng, slowdown=1.0):
    return timed(*requests(rng, N, slowdown))


def constant(ms):
    return timed(np.arange(N), np.full(N, ms))


@pytest.mark.parametrize(
    ("slowdown", "status", "decision"),
    [(0.8, "pass", "ship"), (1, "pass", "ship"), (2, "halt", "hold"), (500, "halt", "hold")],
)
def test_latency_is_tested_against_its_margin(rng, slowdown, status, decision):
    report, comparison = guarded("latency_p95", 0.2, latency(rng), latency(rng, slowdown))
    assert (comparison.guardrail.status, report.verdict.decision) == (status, decision)
    assert bool(report.halts) == (status == "halt")


@pytest.mark.parametrize(("ms", "status"), [(50, "pass"), (500, "halt"), (1e9, "halt")])
def test_latency_with_no_spread_or_off_the_scale_falls_back_to_shares(ms, status):
    _, comparison = guarded("latency_p95", 0.1, constant(50), constant(ms))
    assert (comparison.guardrail.status, comparison.lift_interval) == (status, None)
    assert (comparison.tail.control, comparison.tail.treatment) == (0, ms > 50)
    assert (comparison.timeouts is not None) == (ms == 1e9)


def test_a_pile_of_timeouts_halts(rng):
    units, values = requests(rng, N)
    report, _ = guarded(
        "latency_p95", 0.1, latency(rng), timed(units, np.where(rng.random(len(units)) < 0.2, 1000, values))
    )
    assert report.halts[0].statistics["treatment"] == pytest.approx(1000, rel=0.02)


def test_a_win_that_fails_a_guardrail_is_held_before_it_halts():
    errors = [measured(METRICS["errors"], np.arange(N) < count) for count in (1000, 1255)]
    report, comparison = guarded("errors", 0.12, *errors)
    assert (comparison.guardrail.status, report.halts) == ("fail", [])
    assert report.verdict.decision == "hold"
    assert "But errors is beyond its margin of 12%" in report.verdict.reason


@pytest.mark.parametrize("control", [N // 20, N])
def test_an_arm_at_zero_halts(control):
    clicks = [measured(METRICS["ctr"], np.arange(N) < count, np.ones(N)) for count in (control, 0)]
    assert guarded("ctr", 0.1, *clicks)[0].halts


def test_old_data_gives_no_verdict_but_clear_harm_in_it_still_halts():
    report = guarded("latency_p95", 0.1, constant(50), constant(500), coverage={"as_of_ms": START_MS})[0]
    assert not report.complete
    assert [harm.metric for harm in report.halts] == ["latency_p95"]


@pytest.mark.parametrize("coverage", [{"missing_partitions": (0,)}, {"lag_events": 10**6}])
def test_partial_or_lagging_data_halts_nothing(coverage):
    assert guarded("latency_p95", 0.1, constant(50), constant(500), coverage=coverage)[0].halts == []


def population(rng, name, harmed):
    if name == "latency_p95":
        return latency(rng, 1 + harmed)
    if name == "ctr":
        shown = rng.integers(1, 10, N)
        return measured(METRICS[name], rng.binomial(shown, 0.02 if harmed else 0.05), shown)
    rate = {"errors": (0.1, 0.3), "revenue": (0.3, 0.1)}[name][harmed]
    return measured(METRICS[name], rng.poisson(rate, N) * (19.9 if name == "revenue" else 1))


BOTS = [
    *(("ctr", totals) for totals in ([1e7, 1], [0, 1e7], [1e7, 1e7], [300, 300])),
    *(("errors", [count]) for count in (100, 1e7)),
    *(("revenue", [value]) for value in (1e4, 1e15, -1e15)),
    *(("latency_p95", sent) for sent in ((1, 5000), (9000, 5000), (9000, 900))),
]


@pytest.mark.parametrize("harmed", [False, True])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("name", "sent"), BOTS)
def test_one_bot_neither_prevents_nor_causes_a_halt(rng, name, sent, side, harmed):
    arms: list[ArmSummary] = [population(rng, name, False), population(rng, name, harmed)]
    if name == "latency_p95":
        arms[side] += timed(np.zeros(sent[1], int), np.full(sent[1], sent[0]))
    else:
        arms[side] += measured(METRICS[name], *([total] for total in sent))
    report, _ = guarded(name, 0.1, *arms)
    assert bool(report.halts) == harmed


def test_a_capped_unit_is_reported():
    clicks = measured(METRICS["ctr"], [1, 1e7], [5, 1e7])
    check = guarded("ctr", 0.1, clicks, clicks)[0].health["capped_units"]
    assert (check.status, check.observed) == ("warn", {"ctr": 2})


@pytest.mark.parametrize("units", [800, 4000])
def test_a_heavy_tail_with_no_gap_has_no_outliers(rng, units):
    comments = [np.ceil(rng.pareto(0.7, units).clip(0, 1000)) for _ in range(2)]
    arms = [arm(units, measured(METRICS["errors"], each)) for each in comments]
    report = report_of(arms, phase_of(primary="errors"))
    assert list(report.metrics["errors"].values.values()) == pytest.approx([each.mean() for each in comments])
