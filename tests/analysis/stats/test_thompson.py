"""Thompson sampling's weights: against SciPy, under late rewards and drift, and by their regret."""

import numpy as np
import pytest
from scipy import integrate, stats

from evenhand_analysis.stats.thompson import allocate, chance_of_being_best
from loadtest.bench import regret

ARMS = ["a", "b", "c"]


def rows(context, period, decisions, rates):
    return [(context, period, a, n, round(n * r)) for a, n, r in zip(ARMS, decisions, rates, strict=True)]


@pytest.mark.parametrize(
    "posteriors",
    [
        [(1, 1), (1, 1), (2, 1)],
        [(1, 300), (5, 900), (30, 9000)],
        [(400_000, 9_600_000), (38, 962), (3, 97)],
        [(990, 10), (95, 1)],
    ],
)
def test_the_chance_of_being_best_is_scipys_integral(posteriors):
    betas = [stats.beta(*each) for each in posteriors]

    def chance(own):
        def beats_all(q):
            return np.prod([other.cdf(own.ppf(q)) for other in betas if other is not own], axis=0)

        return integrate.trapezoid(beats_all(np.linspace(0, 1, 4001)), dx=1 / 4000)

    found = chance_of_being_best(*np.array(posteriors, float).T)
    assert found == pytest.approx(list(map(chance, betas)), abs=1e-3)


def test_without_rewards_the_split_is_even_however_the_decisions_fell():
    assert allocate([], ARMS, 100) == ((3333, 3334, 3333), {})
    assert allocate(rows((), 0, [9000, 10, 0], [0, 0, 0]), ARMS, 100).overall == (3333, 3334, 3333)


def test_every_open_arm_keeps_the_floor_and_a_removed_one_gets_nothing():
    counts = rows((), 0, [10**6] * 3, [0.02, 0.03, 1])
    assert allocate(counts, ARMS, 250).overall == (250, 250, 9500)
    assert allocate(counts, ARMS, 250, {"c"}).overall == (250, 9750, 0)
    assert allocate(counts, ARMS, 250, {"b", "c"}).overall == (10_000, 0, 0)


@pytest.mark.parametrize("factor", [0, 0.1, 0.5, 3])
def test_neither_rewards_still_to_come_nor_a_drifting_base_rate_changes_the_leader(factor):
    """In the second period one arm has nearly all requests, and every arm's rate is scaled by `factor`."""
    rates = np.array([0.04, 0.03, 0.03])
    latest = [1000, 98_000, 1000] if factor > 1 else [98_000, 1000, 1000]
    counts = rows((), 0, [10_000] * 3, rates) + rows((), 1, latest, rates * factor)
    assert allocate(counts, ARMS, 100).overall[0] > 9700
    pooled = [(context, 0, *rest) for context, _, *rest in counts]
    assert allocate(pooled, ARMS, 100).overall[0] < 1000


def test_each_context_with_enough_rewards_has_its_own_leader_and_none_distorts_the_overall_one():
    counts = rows(("country=DE",), 0, [50_000, 5000, 5000], [0.02, 0.01, 0.03])
    counts += rows(("country=US",), 0, [5000, 50_000, 5000], [0.30, 0.20, 0.20])
    counts += rows(("country=IS",), 0, [20] * 3, [0, 0.1, 0]) + rows(("(other)",), 0, [900] * 3, [0.1] * 3)
    overall, by_context = allocate(counts, ARMS, 100)
    assert {context: np.argmax(own) for context, own in by_context.items()} == {
        ("country=DE",): 2,
        ("country=US",): 0,
    }
    assert overall == (9800, 100, 100)  # Pooled, b's rate would be four times a's.


def test_eight_arms_lose_under_a_third_of_what_an_even_split_does(show):
    share = regret.evenhand(seed=1, interval=10_000) / regret.EVEN_REGRET
    show(f"A bandit's regret is {share:.2f} of an even split's")
    assert 0.1 < share < 1 / 3  # The floor alone costs a tenth.
