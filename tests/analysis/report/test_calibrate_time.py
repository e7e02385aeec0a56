"""Error rates of the rule on fading effects, and of the tests across segments, watched daily."""

import numpy as np
import pytest

from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.report.interactions import interactions_of
from evenhand_analysis.report.segments import breakdown_result
from tests.analysis.builders import at_most, phase_of, within_error
from tests.analysis.segmented import PLAN, by_others, concurrent, of_events, surfaces
from tests.analysis.visitors import Visitors, novelty, steady

pytestmark = [pytest.mark.calibrate, pytest.mark.timeout(900)]


def ships(runs, users, days, effect, experiment, **traffic):
    """The shares of runs that ship without the rule and with it."""
    phase = phase_of(**{"primary": "ctr"} | experiment)
    sites = (
        Visitors(np.random.default_rng([1, seed]), users, days, effect, **traffic) for seed in range(runs)
    )
    plain, ruled = np.array([site.ships(phase, days) for site in sites], float).T
    print(
        f"\n{users:,} users an arm, {days} days, {experiment} {traffic}: {np.mean(plain > 0):.1%} ship",
        end="",
    )
    delay = np.nansum(ruled - plain) / max(1, (ruled > 0).sum())
    print(f" without the rule and {np.mean(ruled > 0):.1%} with it, {delay:.2f} days later")
    return np.mean(plain > 0), np.mean(ruled > 0)


@pytest.mark.parametrize(
    ("users", "experiment", "traffic"),
    [
        (1_500, {"mde": 0.1, "min_duration": "2d"}, {}),
        (4_000, {"mde": 0.1, "min_duration": "2d"}, {}),
        (4_000, {"mde": 0.1, "min_duration": "7d"}, {}),
        (12_000, {"mde": 0.05, "min_duration": "3d"}, {}),
        (3_000, {"min_duration": "2d"}, {}),
        (3_000, {"mde": 0.1, "min_duration": "2d"}, {"returns": 0.15}),
        (1_500, {"mde": 0.1, "min_duration": "2d"}, {"cohort": True}),
        (6_000, {"mde": 0.1, "min_duration": "3d", "primary": "clicks"}, {}),
    ],
)
def test_a_novelty_effect_seldom_ships(users, experiment, traffic):
    plain, ruled = ships(400, users, 10, novelty, experiment, **traffic)
    assert plain > 0.15 and ruled <= 0.05


@pytest.mark.parametrize(
    ("users", "days", "lift", "experiment", "traffic"),
    [
        (8_000, 14, 0.1, {"mde": 0.1, "min_duration": "2d"}, {}),
        (11_000, 7, 0.1, {"mde": 0.1, "min_duration": "3d"}, {"returns": 0.1}),
        (10_000, 4, 0.1, {"mde": 0.1, "min_duration": "3d"}, {}),
        (2_500, 14, 0.2, {"mde": 0.2, "min_duration": "7d"}, {}),
        (8_000, 14, 0.1, {"min_duration": "7d"}, {}),
    ],
)
def test_a_steady_effect_loses_little_power(users, days, lift, experiment, traffic):
    plain, ruled = ships(500, users, days, steady(lift), experiment, **traffic)
    assert plain > 0.7 and plain - ruled <= 0.03


def test_a_plan_for_a_very_large_effect_pays_for_its_safety_in_power():
    """Its sample barely tells a steady +20% from a novelty effect, so no rule meets both limits above."""
    experiment = {"mde": 0.2, "min_duration": "3d"}
    assert at_most(ships(400, 3_000, 10, novelty, experiment)[1], 0.05, 400)
    plain, ruled = ships(500, 2_800, 7, steady(0.2), experiment, returns=0.1)
    assert plain > 0.7 and plain - ruled <= 0.08


@pytest.mark.parametrize(("count", "runs"), [(3, 600), (20, 300)])
def test_equal_lifts_in_segments_that_share_units_seldom_differ(count, runs):
    ever, at_the_end = 0, 0
    for seed in range(runs):
        arms = list(surfaces(np.random.default_rng(seed), 3000, [0.2] * count))
        looks = (of_events(arms, 300 * look) for look in range(1, 11))
        results = (breakdown_result(PLAN, each, "property:s", By("property", "s")) for each in looks)
        tests = [each.heterogeneity["ctr"]["treatment"] for each in results if each.heterogeneity]
        ever, at_the_end = ever + any(each.differs for each in tests), at_the_end + (tests[-1].p_value < 0.05)
    print(
        f"\n{count} segments: {ever / runs:.1%} ever differ; {at_the_end / runs:.1%} have p < 0.05 at the end"
    )
    assert ever / runs <= 0.05 and within_error(at_the_end / runs, 0.05, runs)


def found_at(seed, users, experiments, interaction, owners):
    """The pairs that any of ten looks finds."""
    arms, clicks, exposures = concurrent(np.random.default_rng(seed), users, experiments, interaction)
    return {
        (own, each.experiment)
        for seen in range(users // 10, users + 1, users // 10)
        for own in owners
        for each in interactions_of(PLAN, by_others(arms[:, :seen], clicks[:seen], exposures[:seen], own))
        if each.test.differs
    }


def test_experiments_that_do_not_interact_are_seldom_said_to():
    share = np.mean([bool(found_at(seed, 10_000, 4, 0, range(4))) for seed in range(200)])
    print(f"\nFour experiments with no interaction: any is reported in {share:.1%}")
    assert at_most(share, 0.05, 200)


def test_an_interaction_of_twelve_percent_is_found():
    found = [found_at(seed, 30_000, 4, 0.12, [0]) for seed in range(100)]
    share, wrong = (
        np.mean([check(each) for each in found])
        for check in (lambda f: (0, "e1") in f, lambda f: bool(f - {(0, "e1")}))
    )
    print(
        f"\n±12% among four experiments, 30,000 users: found in {share:.1%}, and a wrong pair in {wrong:.1%}"
    )
    assert share >= 0.9 and wrong <= 0.05
