"""An adjusted lift says so wherever it is shown, and sizing expects the same precision."""

import json

import numpy as np
import pytest
from pytest import approx

from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.sizing.sample_size import days_needed
from evenhand_analysis.stats.caps import automatic_cap
from evenhand_service.dashboard.rendering import standalone
from tests.analysis.builders import METRICS, arm, measured, phase_of, report_of, sample


@pytest.mark.parametrize(("cap", "words"), [(None, "adjusted"), (70.0, "adjusted and capped")])
def test_values_stay_raw_and_every_form_says_how_the_lift_differs(rng, cap, words):
    habits = rng.lognormal(3, 0.5, (2, 3000))
    spend = habits * rng.lognormal(0, 0.2, habits.shape) * [[1], [1.1]]
    arms = [
        arm(3000, measured(METRICS["revenue"], own, earlier=[before], cap=cap))
        for own, before in zip(spend, habits, strict=True)
    ]
    report = report_of(arms, phase_of(primary="revenue"))
    result = json.loads(report.model_dump_json())["metrics"]["revenue"]
    comparison, means = result["comparisons"]["treatment"], spend.mean(axis=1)
    assert (list(result["values"].values()), result["automatic_cap"]) == (approx(means), cap)
    assert comparison["cuped"]["unadjusted"]["lift"] == approx(means[1] / means[0] - 1)
    assert comparison["summary"].endswith(f"), {words}")
    for text in (terminal.render(report, 200), markdown.render(report), standalone("report", report=report)):
        assert text.count(f"), {words}") == 2, "the verdict and the metric's row"
    assert f"{words}: better" in terminal.render(report, 200)


def test_a_plans_days_take_credit_for_the_precedents_covariates(rng):
    before, noise = rng.normal(10, 3, (2, 20_000))
    experiment, history = phase_of(mde=0.01).definition, [before, np.zeros(20_000), np.ones(20_000)]
    plain, adjusted = (
        days_needed(experiment, sample(before + noise, history=each).moments, 100).days
        for each in (None, history)
    )
    assert adjusted == approx(plain / 2, rel=0.03)


@pytest.mark.parametrize(("largest", "ships"), [([], True), ([800] * 4, False), ([1e6], True)])
def test_a_win_waits_while_large_units_that_history_knows_could_reverse_it(rng, largest, ships):
    """They are not in the control, and in the treatment they stay below the cap. A lone bot is an outlier."""
    habits = rng.lognormal(3, 0.5, (2, 3000))
    spend = habits * rng.lognormal(0, 0.1, habits.shape) * [[1], [1.02]]
    habits[1, : len(largest)], spend[1, : len(largest)] = largest, 90
    cap = automatic_cap({14: habits.ravel()}, habits.size, 14, spend.ravel())
    arms = [
        arm(
            3000,
            measured(
                METRICS["revenue"], own, earlier=[before.clip(0, cap.limit)], cap=cap.limit, tail=cap.tail
            ),
        )
        for own, before in zip(spend, habits, strict=True)
    ]
    comparison = report_of(arms, phase_of(primary="revenue")).metrics["revenue"].comparisons["treatment"]
    assert comparison.lift_interval[0] > 0
    assert (comparison.withheld is None) == ships
