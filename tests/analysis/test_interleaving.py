"""Known truths, through the product's merge and analysis. With -s these print the documented figures."""

import numpy as np
import pytest

from evenhand_analysis.aggregates.preference import Preference, sum_preferences
from evenhand_analysis.interleaving import compare_rankers
from evenhand_analysis.report.kinds.interleaving import estimate_preference
from evenhand_analysis.stats.sequential import critical_z
from tests.analysis.builders import at_most, within_error
from tests.analysis.clicking import advantage, blind, cascade, catalogue, interleaved, position_based, split

Z = critical_z(0.05)
LOOKS = 50
SHARED = {"similar": 0.95, "dissimilar": 0}


@pytest.fixture(scope="module")
def lists():
    rng = np.random.default_rng(1)
    return {name: catalogue(rng, shared=shared, treatment_noise=0.9) for name, shared in SHARED.items()}


def verdicts(clicks):
    """Whether one look at the end finds a winner, and whether any of many does, without and with a plan."""
    rows = np.column_stack(clicks)
    sums = sum_preferences(
        np.arange(len(rows)) * LOOKS // len(rows), LOOKS, rows, np.zeros((len(rows), 6))
    ).cumsum(0)
    watched = [[estimate_preference(Preference(s), "ab", mde)[0] for s in sums] for mde in (None, 0.15)]
    last = watched[0][-1]
    found = (any(each.outcome in ("better", "worse") for each in looks) for looks in watched)
    return abs(last.preference) > Z * last.se, *found


@pytest.mark.parametrize("runs", [150, pytest.param(3000, marks=pytest.mark.calibrate)])
def test_a_random_clicker_finds_no_winner_though_one_ranker_is_better(lists, runs):
    rng = np.random.default_rng(2)
    rates = np.mean([verdicts(interleaved(rng, lists["similar"], blind, 2000)) for _ in range(runs)], axis=0)
    print("One look {:.1%}, watched {:.1%}, watched with a plan {:.1%}".format(*rates))
    assert within_error(rates[0], 0.05, runs)
    assert at_most(rates[1], 0.05, runs) and at_most(rates[2], 0.05, runs)


def test_with_a_stuck_coin_the_random_clicker_would_find_one(lists):
    rng = np.random.default_rng(3)
    found = [compare_rankers(*interleaved(rng, lists["similar"], blind, 2000, heads=1)) for _ in range(50)]
    assert sum(each.outcome == "better" for each in found) >= 48


@pytest.mark.parametrize("model", [position_based, cascade])
def test_similar_rankers_need_at_least_twenty_times_fewer_users(lists, model):
    lift, gain = advantage(np.random.default_rng(4), lists["similar"], model)
    assert 0 < lift < 0.05
    assert gain >= 20


@pytest.mark.calibrate
@pytest.mark.parametrize("model", [position_based, cascade])
def test_the_gain_is_smaller_for_dissimilar_rankers_and_for_identical_users(lists, model):
    rng, gains = np.random.default_rng(5), {}
    for rankers in SHARED:
        for varied in (True, False):
            lift, gain = advantage(rng, lists[rankers], model, heterogeneous=varied, users=200_000)
            print(f"{model.__name__}, {rankers} rankers, varied users {varied}: lift {lift:.1%}, {gain:.1f}×")
            gains[rankers, varied] = gain
    assert max(gains, key=gains.get) == ("similar", True)
    assert min(gains, key=gains.get) == ("dissimilar", False)
    assert min(gains.values()) > 1


@pytest.mark.calibrate
def test_it_finds_the_better_ranker_more_often_than_an_ab_test_with_twenty_times_the_users(lists):
    rng, similar, runs = np.random.default_rng(6), lists["similar"], 200
    merged = [compare_rankers(*interleaved(rng, similar, position_based, 1000)) for _ in range(runs)]
    power = np.mean([each.preference > Z * each.se for each in merged])
    ab_power = np.mean([split(rng, similar, position_based, 20_000).relative.z > Z for _ in range(runs)])
    print(f"Power at one look: {power:.0%} from 1,000 users, against {ab_power:.0%} from 20,000")
    assert power > ab_power + 0.15
