"""Coverage and concentration: their values, their jackknife, and how often their intervals hold."""

import numpy as np
import pytest

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.catalogue import catalogue_of
from evenhand_analysis.report.catalogue_results import catalogue_results

METRIC = Metric(coverage="item", of="click")


def clicks(rng, units, skew, items=5000):
    """Distinct (unit, item) pairs. A few units click hundreds of items, and a few items get most clicks."""
    unit = np.repeat(np.arange(units), rng.poisson(rng.lognormal(0, 1.2, units)))
    popularity = np.arange(1, items + 1) ** -skew
    item = np.searchsorted(np.cumsum(popularity) / popularity.sum(), rng.random(len(unit)))
    return np.divmod(np.unique(unit * (items + 1) + item), items + 1)


def gini(item, size):
    counts = np.zeros(size)
    found = np.unique(item, return_counts=True)[1]
    counts[: len(found)] = found
    return np.abs(counts[:, None] - counts).sum() / (2 * size * counts.sum())


def test_the_figures_equal_their_definitions_and_the_variances_a_plain_jackknife():
    rng = np.random.default_rng(1)
    pairs = {"a": clicks(rng, 300, 1.0, 400), "b": clicks(rng, 300, 0.5, 400)}
    found = catalogue_of(300, pairs)
    assert found.items == len({*pairs["a"][1], *pairs["b"][1]})
    for arm, (unit, item) in pairs.items():
        own, without = found.arms[arm], [item[unit != left_out] for left_out in range(300)]
        assert (own.items, 1 - own.evenness) == (len(set(item)), pytest.approx(gini(item, found.items)))
        assert own.items_variance == pytest.approx(
            300 * np.var([len(set(each)) for each in without]), rel=0.2
        )
        assert own.evenness_variance == pytest.approx(
            300 * np.var([gini(x, found.items) for x in without]), rel=0.2
        )


@pytest.mark.parametrize("runs", [100, pytest.param(2000, marks=pytest.mark.calibrate)])
@pytest.mark.parametrize(("units", "skews"), [(500, (1.0, 1.0)), (3000, (1.1, 0.9)), (3000, (0.3, 0.3))])
def test_the_interval_for_one_look_covers_the_expected_difference(runs, units, skews):
    rng, found = np.random.default_rng(2), []
    for _ in range(runs):
        pairs = {arm: clicks(rng, units, skew) for arm, skew in zip("ab", skews, strict=True)}
        results = catalogue_results("m", METRIC, ["a", "b"], catalogue_of(units, pairs))
        found.append(
            [
                (c.difference, *c.fixed_horizon.interval)
                for r in results.values()
                for c in r.comparisons.values()
            ]
        )
    estimates, low, high = np.moveaxis(np.array(found), 2, 0)
    truth = estimates.mean(axis=0)
    covered, width = (
        ((low <= truth) & (truth <= high)).mean(axis=0),
        (high - low).mean(axis=0) / (3.92 * estimates.std(axis=0)),
    )
    print(
        f"{units} units, {skews}: coverage and Gini cover {covered}, at {width.round(2)} of the exact width"
    )
    assert (covered >= 0.95 - 2.5 * (0.05 * 0.95 / runs) ** 0.5).all() and (width < 1.7).all()


@pytest.mark.calibrate
def test_equal_arms_seldom_differ_however_often_they_are_watched():
    rng, runs, differed = np.random.default_rng(3), 500, np.zeros(2)
    for _ in range(runs):
        pairs, seen = {arm: clicks(rng, 6000, 1.0) for arm in "ab"}, np.zeros(2, bool)
        for units in range(200, 6001, 200):
            so_far = {arm: (unit[unit < units], item[unit < units]) for arm, (unit, item) in pairs.items()}
            results = catalogue_results("m", METRIC, ["a", "b"], catalogue_of(units, so_far))
            seen |= [each.comparisons["b"].outcome in ("better", "worse") for each in results.values()]
        differed += seen
    print(f"A/A, 30 looks: coverage and Gini differ in {differed / runs}")
    assert (differed / runs <= 0.05).all()
