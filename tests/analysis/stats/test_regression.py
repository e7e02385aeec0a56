"""The cross-fitted regression and the automatic cap, against statsmodels and in simulation."""

import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx

from evenhand_analysis.report.comparisons import compare_means
from evenhand_analysis.stats.caps import automatic_cap
from evenhand_analysis.stats.estimates import Pair
from evenhand_analysis.stats.regression import Covariates, fit, linearised, random_effects, ridge
from evenhand_analysis.stats.sequential import Boundary
from tests.analysis.builders import METRICS, at_most, sample


def covariates(rng, units, history=None, exposed_ms=None, **dimensions):
    history = np.zeros((units, 3)) if history is None else np.column_stack(history).astype(float)
    times = np.zeros(units, np.int64) if exposed_ms is None else exposed_ms
    return Covariates(rng.integers(-(2**63), 2**63 - 1, units), history, times, dimensions)


def explained(known, outcomes, arms=None):
    model = fit(known, outcomes, np.arange(len(outcomes)) % 2 if arms is None else arms)
    return np.corrcoef(model.predict(known), outcomes)[0, 1] ** 2 if model else 0


@pytest.mark.parametrize("penalty", [1e-9, 0.3])
def test_ridge_matches_statsmodels(rng, penalty):
    features = rng.normal(3, 1, (500, 4))
    outcomes = features @ [1, -2, 0, 0.5] + rng.normal(9, 1, 500)
    table = np.column_stack([np.ones(500), features, outcomes])
    expected = sm.OLS(outcomes, table[:, :-1]).fit_regularized(alpha=np.r_[0, [penalty] * 4], L1_wt=0)
    assert ridge(table.T @ table, np.array([penalty])) == approx(expected.params[1:], rel=1e-6)


def test_random_effects_match_a_mixed_model(rng):
    codes = np.arange(400) % 40
    values = rng.normal(0, 0.5, 40)[codes] + rng.normal(5, 1, 400)
    mixed = sm.MixedLM(values, np.ones((400, 1)), codes).fit()
    expected = [mixed.random_effects[level].iloc[0] for level in range(40)]
    assert random_effects(codes, values, 40) == approx(expected, abs=1e-3)


def test_a_prediction_does_not_depend_on_the_units_own_outcome(rng):
    known = covariates(rng, 400, [rng.random(400)], city=rng.integers(1, 9, 400))
    outcomes, arms = known.history[:, 0] + known.dimensions["city"] / 9 + rng.random(400), np.arange(400) % 2
    swapped, own = outcomes.copy(), np.flatnonzero(known.folds == 0)
    swapped[own] = outcomes[own[::-1]]
    before, after = (fit(known, each, arms).predict(known) for each in (outcomes, swapped))
    assert after[own] == approx(before[own])
    assert after != approx(before)


def test_new_users_gain_by_dimensions_and_useless_ones_cost_nothing(rng):
    city = rng.integers(1, 300, 6000)
    outcomes = rng.normal(0, 1, 300)[city] + rng.normal(0, 1, 6000)
    useless = {"session": np.arange(6000), "colour": rng.integers(1, 900, 6000)}
    assert explained(covariates(rng, 6000, city=city, **useless), outcomes) == approx(0.47, abs=0.04)
    assert explained(covariates(rng, 6000, **useless), outcomes) == 0


def test_a_dimension_that_the_arm_sets_is_left_out(rng):
    arms = rng.integers(2, size=2000)
    upgraded = 1 + arms * (rng.random(2000) < 0.5)
    known, outcomes = covariates(rng, 2000, app=upgraded), upgraded + rng.normal(0, 1, 2000)
    assert (explained(known, outcomes, arms), explained(known, outcomes) > 0.1) == (0, True)


def test_late_arrivals_are_predicted_less_and_bots_do_not_steer_the_fit(rng):
    rates, arrival = rng.lognormal(1, 0.7, 5000), rng.random(5000)
    earlier, clicks = rng.poisson(20 * rates), rng.poisson(20 * rates * (1 - arrival)).astype(float)
    earlier[:2], clicks[2:4] = 10**7, 10**7
    known = covariates(rng, 5000, [earlier], (arrival * 1e9).astype(np.int64))
    model = fit(known, linearised(clicks, np.ones(5000)), np.arange(5000) % 2)
    assert np.corrcoef(model.predict(known)[4:], clicks[4:])[0, 1] ** 2 > 0.9


def test_the_cap_comes_from_the_shortest_span_that_is_long_enough_and_fits_the_present(rng):
    short = rng.lognormal(0, 1, 4000)
    earlier, now = {14: np.append(short, np.zeros(9000)), 28: 2 * short, 84: 6 * short}, short[:1000]
    percentile = np.percentile(short, 99.9)
    for elapsed, sums, times in [(1, now, 1), (15, now, 2), (84, now, 6), (85, now, 12), (1, 8 * now, 6)]:
        assert automatic_cap(earlier, len(short), elapsed, sums).limit == approx(times * percentile, rel=1e-5)
    assert automatic_cap(earlier, len(short), 1, 50 * now) is None
    assert automatic_cap({14: short[:199]}, 199, 1, now / 9) is None


@pytest.mark.calibrate
@pytest.mark.parametrize("lift", [0, 0.2])
def test_many_valued_dimensions_leave_a_small_experiments_error_rate_as_it_is(rng, show, lift):
    """One look, where any excess would show most. Of the nine dimensions, one matters."""
    misses, units, runs, adjusted = 0, 400, 2000, 0
    for _ in range(runs):
        levels = (2, 5, 20, 50, 100, 200, 400, 5000)
        dimensions = {f"of {count}": rng.integers(count, size=units) for count in levels}
        city, arms = rng.integers(40, size=units), rng.permutation(units) % 2
        known = covariates(rng, units, rng.poisson(1, (9, units)), city=city, **dimensions)
        outcomes = 5 + rng.normal(0, 0.7, 40)[city] + rng.normal(0, 1, units) + lift * arms
        model = fit(known, outcomes, arms)
        given = [known.history[:, 0], model.predict(known) if model else np.zeros(units), np.ones(units)]
        pair = Pair(
            *(sample(outcomes[arms == a], history=[each[arms == a] for each in given]) for a in (0, 1))
        )
        low, high = compare_means(pair, METRICS["revenue"], Boundary()).comparison.fixed_horizon.interval
        misses, adjusted = misses + (not low <= lift <= high), adjusted + bool(model)
    show(f"400 units, effect {lift}: {misses / runs:.1%} miss; a model in {adjusted / runs:.0%}")
    assert at_most(misses / runs, 0.05, runs)
    assert adjusted > runs / 2
