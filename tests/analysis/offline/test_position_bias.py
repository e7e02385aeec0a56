"""The harvested curve is the true one, or the log is said not to identify it."""

import numpy as np
import pytest
from pytest import approx

from evenhand_analysis.offline.click_labels import Unidentified, label
from evenhand_analysis.offline.position_bias import harvest, harvest_all
from tests.analysis.offline.simulated_clicks import CURVE, World, interleaved, summed

FOLD = np.array([1, 0.8, 0.75, 0.3, 0.28, 0.25, 0.2, 0.18, 0.18, 0.3])
"""Three items fit the screen, and the last is seen more than the one before."""


def ab_test(world, shares=(0.5, 0.5), searches=400_000, **options):
    return world.counts([world.ranker(1.2), world.ranker(0.8)], shares, searches, **options)


def error(curve, truth=CURVE):
    return np.abs(curve.examination / truth[curve.positions - 1] - 1).max()


def ramp(world):
    """The treatment's share rises on the day that its own favourites become three times as popular."""
    old, new = world.scores(1.2), world.scores(0.8)
    rankers = [np.argsort(-each, axis=1)[:, :10] for each in (old, new)]
    quiet = world.counts(rankers, (0.9, 0.1), 600_000, boost=np.where(new > old, 1 / 3, 1))
    return np.concatenate([quiet, world.counts(rankers, (0.1, 0.9), 600_000, block=1)])


LOGS = {
    "even split": ab_test,
    "95 to 5": lambda world: ab_test(world, (0.95, 0.05), 2_000_000),
    "three rankers": lambda world: world.counts([world.ranker(1) for _ in "abc"], (0.8, 0.1, 0.1), 600_000),
    "interleaving": lambda world: world.counts(
        interleaved(world.ranker(1.2), world.ranker(0.8)), (0.5, 0.5), 2_000_000
    ),
    "ramp": ramp,
}


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("runs", [2, pytest.param(100, marks=pytest.mark.calibrate)])
def test_the_curve_is_within_a_tenth_at_every_position(log, runs):
    curves = [harvest(summed(LOGS[log](World.seeded(seed)))).curve for seed in range(runs)]
    errors = np.array([error(each) for each in curves])
    covered = np.mean(
        [np.abs(np.log(each.examination / CURVE))[1:] < np.log(each.margin[1:]) for each in curves]
    )
    print(f"{log}: worst position: median {np.median(errors):.3f}, most {errors.max():.3f}, {covered=:.3f}")
    assert {len(each.positions) for each in curves} == {10}
    assert np.mean(errors < 0.1) >= 0.95
    assert covered >= 0.93 or runs < 100


def test_a_curve_need_not_be_smooth_or_falling():
    assert error(harvest(summed(ab_test(World.seeded(0), curve=FOLD))).curve, FOLD) < 0.1


def test_steady_rankers_give_the_poisson_regression_with_an_effect_for_each_pair():
    import statsmodels.api as sm

    counts = summed(ab_test(World.seeded(0, queries=12, items=11), (0.8, 0.2), 3_000_000))
    design = np.column_stack(
        [np.eye(10)[counts.position - 1][:, 1:], np.eye(counts.pair.max() + 1)[counts.pair]]
    )
    fit = sm.GLM(counts.clicks, design, sm.families.Poisson(), exposure=counts.impressions).fit()
    curve = harvest(counts).curve
    assert curve.examination[1:] == approx(np.exp(fit.params[:9]), rel=1e-4)
    assert np.log(curve.margin[1:]) == approx(1.96 * fit.bse[:9], rel=0.2)


def test_a_ramp_would_mislead_if_its_days_were_pooled():
    rows = ramp(World.seeded(0))
    rows[:, 2] = 0
    assert error(harvest(summed(rows)).curve) > 0.2


def test_positions_that_follow_the_user_are_not_taken_for_interventions():
    world = World.seeded(0, queries=100, items=10)
    counts = summed(world.personalised([world.scores(2), world.scores(0.7)], 100_000))
    curve, variation = harvest(counts)
    assert (variation, len(curve.positions)) == ("confounded", 10)
    assert error(curve) < 0.25 < 0.5 < error(harvest_all(counts))


def test_random_moves_are_used_once_the_rankers_bear_them_out():
    world = World.seeded(0, queries=100)
    curve, variation = harvest(
        summed(world.personalised([world.scores(2), world.scores(0.7)], 100_000, 0, 1))
    )
    assert variation == "checked" and not curve.interpolated.any()
    assert error(curve) < 0.1


def test_a_thin_log_interpolates_between_the_positions_that_it_can_measure():
    curve = harvest(summed(ab_test(World.seeded(0), searches=10_000))).curve
    assert curve.interpolated.any() and not curve.interpolated[[0, 1, 4, 9]].any()
    assert (np.abs(np.log(curve.examination / CURVE)) <= np.log(curve.margin)).all()


def swapped_in_pairs(world):
    ranking = world.ranker(1)
    return world.counts([ranking, ranking[:, np.arange(10) ^ 1]], (0.5, 0.5), 100_000)


def one_after_the_other(world):
    rows = ab_test(world)
    rows[:, 2] = rows[:, 3]
    return rows


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (lambda world: world.counts([world.ranker(1)] * 2, (0.5, 0.5), 100_000), "no item was shown at two"),
        (lambda world: ab_test(world, searches=100), "too few clicked items"),
        (swapped_in_pairs, "links only 2 positions, from 1 to 2"),
        (one_after_the_other, "no two rankers served .* --pool-days"),
        (lambda world: world.personalised([world.scores(1)], 3000), "no two rankers served .* --randomised"),
        (lambda world: world.personalised([world.scores(1)] * 2, 10_000), "within a ranker's own lists"),
    ],
)
def test_a_log_that_cannot_identify_the_curve_says_why(log, reason):
    with pytest.raises(Unidentified, match=reason):
        label(summed(log(World.seeded(0))))
