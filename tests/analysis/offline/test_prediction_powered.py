"""Prediction-powered inference, against references and over resampled topics."""

import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import stats

from evenhand_analysis.offline.prediction_powered import powered_mean, rank_sum_p_value, trusted_mean
from evenhand_analysis.offline.trusted import MIN_DIFFERING

TOPICS = 225
DIFFERENCES = {
    "continuous": lambda rng: rng.normal(0.02, 0.1, TOPICS),
    "heavy tails, 60% ties": lambda rng: rng.laplace(0.05, 0.1, TOPICS) * (rng.random(TOPICS) < 0.4),
    "steps": lambda rng: rng.choice([-0.2, -0.1, 0, 0.1, 0.2], TOPICS, p=[0.05, 0.15, 0.45, 0.25, 0.1]),
}
"""Each has a mean of 0.02."""
JUDGES = {
    "good": lambda rng, y: y + rng.normal(0, 0.04, TOPICS),
    "biased": lambda rng, y: y / 2 - 0.2 + rng.normal(0, 0.05, TOPICS),
    "random": lambda rng, y: rng.normal(0, 0.1, TOPICS),
    "contrary": lambda rng, y: -y,
    "rarely but badly wrong": lambda rng, y: y + 0.3 * (rng.random(TOPICS) < 0.1),
}


def only_first(values, count):
    return np.where(np.arange(len(values)) < count, values, np.nan)


def simulate(differences, judge, count, runs):
    """The coverage of the intervals that a report would give, and their widths over the trusted labels'."""
    rng, covered, widths = np.random.default_rng(0), [], []
    while len(covered) < runs:
        human = DIFFERENCES[differences](rng)
        if np.count_nonzero(human[:count]) >= MIN_DIFFERING:
            trusted = only_first(human, count)
            mean = powered_mean(trusted, JUDGES[judge](rng, human))
            covered.append(abs(mean.estimate - 0.02) <= mean.margin)
            widths.append(mean.margin / trusted_mean(trusted).margin)
    return np.mean(covered), np.array(widths)


@pytest.mark.parametrize("judge", JUDGES)
@pytest.mark.parametrize("count", [10, 40])
def test_any_judge_leaves_the_interval_honest_and_no_wider(judge, count):
    coverage, widths = simulate("continuous", judge, count, 2000)
    assert coverage >= 0.93
    assert widths.max() <= 1
    if judge == "good":
        assert widths.mean() < 0.75


@pytest.mark.calibrate
@pytest.mark.parametrize("differences", DIFFERENCES)
@pytest.mark.parametrize("count", [10, 20, 50, 100])
def test_coverage_over_resampled_topics(differences, count):
    results = {judge: simulate(differences, judge, count, 5000) for judge in JUDGES}
    print(differences, count, {j: f"{c:.1%}, width {w.mean():.2f}" for j, (c, w) in results.items()})
    assert min(coverage for coverage, _ in results.values()) >= 0.93
    assert max(widths.max() for _, widths in results.values()) <= 1


def test_the_estimate_is_the_regression_s_prediction_at_the_model_s_mean():
    rng = np.random.default_rng(1)
    human = DIFFERENCES["continuous"](rng)
    model = JUDGES["biased"](rng, human)
    fit = sm.OLS(human[:50], sm.add_constant(model[:50])).fit()
    mean = powered_mean(only_first(human, 50), model)
    assert mean.estimate == approx(fit.predict([1, model.mean()])[0])
    assert mean.estimate == approx(human[:50].mean() + mean.weight * (model[50:].mean() - model[:50].mean()))


def test_a_large_sample_gives_the_interval_of_ppi_python():
    """The reference is `ppi_mean_ci(human[:2000], model[:2000], model[2000:], alpha=0.05)`, in 0.2.3.

    It estimates λ from the model's variance over all inputs, so the two agree only as the sample grows.
    """
    steps = np.arange(20_000)
    human = np.sin(steps**2.0) + 0.1
    model = human + np.cos(steps**2.0 * 3) - 0.5
    low, high = 0.07153, 0.120005
    assert powered_mean(only_first(human, 2000), model).interval == approx(
        (low, high), abs=0.03 * (high - low)
    )


def test_the_rank_sum_test_is_scipy_s():
    values = np.random.default_rng(0).integers(6, size=80).astype(float)
    theirs = stats.mannwhitneyu(values[:25], values[25:], use_continuity=False).pvalue
    assert rank_sum_p_value(values, np.arange(80) < 25) == approx(theirs)
