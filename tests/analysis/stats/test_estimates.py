"""The formulas against known values, scipy and statsmodels."""

import math

import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep, proportions_ztest

from evenhand_analysis.stats import cuped
from evenhand_analysis.stats.estimates import Pair, diluted
from evenhand_analysis.stats.quantiles import QuantileSample
from evenhand_analysis.stats.sequential import Boundary, mixture, srm_evidence
from tests.analysis.builders import arm, binary, pair, quantile_sums, report_of, requests, sample, timed


def test_two_proportions_match_statsmodels():
    report = report_of([arm(200_000, binary(200_000, n)) for n in (9986, 10498)])
    test = report.metrics["bought"].comparisons["treatment"].fixed_horizon
    assert test.z == approx(3.673, abs=5e-4)
    assert (test.z, test.p_value) == approx(proportions_ztest([10498, 9986], [200_000] * 2))
    assert test.interval == approx(confint_proportions_2indep(10498, 200_000, 9986, 200_000, method="wald"))


def test_a_mean_matches_welch_and_its_skew_matches_scipy(rng):
    control, treatment = rng.lognormal(0, 1, 500), rng.lognormal(0.1, 1.2, 900)
    both = pair(control, treatment)
    assert both.absolute.z == approx(stats.ttest_ind(treatment, control, equal_var=False).statistic)
    assert both.pooled.skew == approx(stats.skew(np.concatenate([control, treatment])))


def test_a_ratio_matches_a_regression_clustered_by_unit(rng):
    unit = np.repeat(np.arange(2000), rng.integers(1, 30, 2000))
    clicked = 1.0 * (rng.random(len(unit)) < rng.beta(1, 9, 2000)[unit])
    fit = sm.OLS(clicked, sm.add_constant(1.0 * (unit >= 1000))).fit(
        cov_type="cluster", cov_kwds={"groups": unit}
    )
    effect = Pair(
        *map(sample, np.bincount(unit, clicked).reshape(2, -1), np.bincount(unit).reshape(2, -1))
    ).absolute
    assert effect.estimate == approx(fit.params[1])
    assert effect.se == approx(fit.bse[1], rel=1e-3)


@pytest.mark.parametrize("scale", [1, 1e9])
def test_cuped_matches_a_regression_on_history_in_any_units(rng, scale):
    has = 1.0 * (rng.random(4000) < 0.6)
    before, treated = has * rng.gamma(2, 5, 4000), np.arange(4000) >= 2000
    y = 5 + before + treated + rng.normal(0, 3, 4000)
    fit = sm.OLS(y, sm.add_constant(np.column_stack([treated, before, has]))).fit(cov_type="HC2")
    arms = (sample(y[a], history=[scale * before[a], has[a], has[a]]) for a in (~treated, treated))
    effect, _ = cuped.adjust(Pair(*arms))
    assert effect.estimate == approx(fit.params[1])
    assert effect.se == approx(fit.bse[1], rel=2e-3)


@pytest.mark.parametrize(("known", "used"), [(99, False), (100, True)])
def test_cuped_needs_a_hundred_units_with_history(rng, known, used):
    has = 1.0 * (np.arange(500) < known)
    arms = (sample(rng.random(500), history=[has * rng.random(500), 0 * has, has]) for _ in "ct")
    assert (cuped.adjust(Pair(*arms)) is not None) == used


@pytest.mark.parametrize(("progress", "multiplier"), [(0.25, 3.152), (1, 2.560), (2, 3.331)])
def test_the_planned_boundary_has_its_known_values(progress, multiplier):
    boundary = Boundary(effect=0.05)
    se = 0.05 / boundary.detectable(1) / math.sqrt(progress)
    assert boundary.detectable(1) == approx(3.11, abs=5e-3)
    assert (boundary.progress(se), boundary.multiplier(se)) == approx((progress, multiplier), abs=5e-4)


def test_the_mixture_has_its_known_value_and_serves_outside_the_table():
    assert mixture(1, math.sqrt(8), 0.05) == approx(3.035, abs=5e-4)
    assert Boundary(0.0005, 0.1).multiplier(0.02) == mixture(0.02, 0.1, 0.0005)


def test_sample_ratio_evidence_is_a_likelihood_ratio():
    counts, shares = [520, 300, 180], np.array([0.5, 0.3, 0.2])
    ratio = stats.dirichlet_multinomial.logpmf(counts, 1000 * shares, 1000) - stats.multinomial.logpmf(
        counts, 1000, shares
    )
    assert srm_evidence(counts, shares) == approx(ratio)
    assert srm_evidence([5200, 4800], [0.5, 0.5]) == approx(6.076, abs=5e-4)
    assert srm_evidence([10, 1], [1, 0]) == math.inf


@pytest.mark.parametrize("p", [0.5, 0.95, 0.99])
def test_a_quantile_is_within_two_percent_of_numpy(rng, p):
    units, values = requests(rng, 3000)
    sums = quantile_sums(timed(units, values))
    assert QuantileSample(sums, p).value == approx(np.quantile(values, p), rel=0.02)


def test_a_ratio_dilutes_its_numerator_and_denominator_separately():
    shown, clicks = np.array([10.0, 30]), np.array([1.0, 5])
    triggered = Pair(sample(clicks, shown), sample(clicks + 2, shown + 5))
    control = sample([*clicks, 1, 0, 0, 0, 0, 1], [*shown, 2, 2, 2, 2, 2, 2])
    assert diluted(triggered, control, 0.25, 16).estimate == approx(12 / 62 - 8 / 52)
