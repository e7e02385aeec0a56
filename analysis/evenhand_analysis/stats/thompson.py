"""Thompson sampling with a floor: a bandit's weights from its counts of decisions and rewards.

An arm's plain reward rate is biased twice. Its newest decisions still await their rewards, and the base rate
drifts while its share changes. Both act on all of a period's decisions alike, so the rate is modelled as the
arm's own times a factor for the period, and arms are in effect compared only within periods.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from evenhand.assign.weights import Buckets, Context
from evenhand.bucketing import BUCKETS
from evenhand_analysis.aggregates.arrays import Flags, Floats
from evenhand_analysis.aggregates.summary import OTHER

MIN_REWARDS_PER_ARM = 5
"""A context with fewer, on average, uses the overall weights."""
_MAX_ROUNDS, _TOLERANCE = 200, 1e-5
_GRID_POINTS, _MIN_POINTS_PER_ARM, _GRID_SDS = 1024, 33, 8


class Allocation(NamedTuple):
    overall: Buckets
    by_context: dict[Context, Buckets]


def allocate(
    counts: Iterable[tuple[Context, int, str, int, int]],
    arms: Sequence[str],
    floor_buckets: int,
    removed: Collection[str] = (),
) -> Allocation:
    """Each open arm gets the floor, and a share of the rest that is its chance of being the best.

    A row of `counts` is a context, a period, an arm, its decisions, and how many of them were rewarded.
    """
    column, is_open = (
        {arm: index for index, arm in enumerate(arms)},
        np.array([a not in removed for a in arms]),
    )
    periods = defaultdict[Context, defaultdict[int, Floats]](
        lambda: defaultdict(lambda: np.zeros((2, len(arms))))
    )
    for context, period, arm, decisions, rewarded in counts:
        periods[context][period][:, column[arm]] += decisions, rewarded
    tables = {context: np.stack(list(own.values()), axis=1) for context, own in periods.items()}

    def buckets(table: Floats) -> Buckets:
        return _with_floor(_chances(table[0], table[1], is_open), is_open, floor_buckets)

    overall = buckets(np.concatenate([np.zeros((2, 0, len(arms))), *tables.values()], axis=1))
    by_context = {
        context: buckets(table)
        for context, table in tables.items()
        if len(tables) > 1 and context != (OTHER,) and table[1].sum() >= MIN_REWARDS_PER_ARM * len(arms)
    }
    return Allocation(overall, by_context)


def _chances(decisions: Floats, rewarded: Floats, is_open: Flags) -> Floats:
    """For each open arm. The counts have a row for each period and a column for each arm."""
    if not (rewards := rewarded.sum(axis=0)).any():
        return np.full(is_open.sum(), 1 / is_open.sum())
    # The prior has the mean of all arms, and the weight of about one reward.
    prior_failures = max(decisions.sum() / rewards.sum() - 1, 1)
    trials = _effective_trials(decisions, rewarded, 1 + prior_failures)
    failures = np.maximum(trials - rewards, 0)
    return chance_of_being_best(1 + rewards[is_open], prior_failures + failures[is_open])


def _effective_trials(decisions: Floats, rewarded: Floats, prior_trials: float) -> Floats:
    """Each arm's decisions, weighted by their periods' factors, by iterative proportional fitting."""
    by_arm, by_period = rewarded.sum(axis=0), rewarded.sum(axis=1)
    trials: Floats = decisions.sum(axis=0)
    for _ in range(_MAX_ROUNDS):
        expected = decisions @ ((by_arm + 1) / (trials + prior_trials))
        factors = np.divide(by_period, expected, out=np.zeros_like(expected), where=expected > 0)
        before, trials = trials, factors @ decisions
        trials *= decisions.sum() / trials.sum()
        if np.allclose(trials, before, rtol=_TOLERANCE):
            break
    return trials


def chance_of_being_best(successes: Floats, failures: Floats) -> Floats:
    """The chance that each of these Beta distributions gives the largest draw, by numerical integration.

    It is over the log odds, on a grid that is fine wherever any of them has mass.
    """
    a, b = successes[:, None], failures[:, None]
    steps = np.linspace(-_GRID_SDS, _GRID_SDS, max(_MIN_POINTS_PER_ARM, _GRID_POINTS // len(a)))
    grid = np.unique(np.log(a / b) + np.sqrt(1 / a + 1 / b) * steps)
    middles = (grid[1:] + grid[:-1]) / 2
    log_density = a * middles - (a + b) * np.logaddexp(0, middles)
    mass = np.exp(log_density - log_density.max(axis=1, keepdims=True)) * np.diff(grid)
    mass /= mass.sum(axis=1, keepdims=True)
    log_below = np.log(np.maximum(mass.cumsum(axis=1) - mass / 2, 1e-300))
    chances: Floats = (mass * np.exp(log_below.sum(axis=0) - log_below)).sum(axis=1)
    return chances / float(chances.sum())


def _with_floor(chances: Floats, is_open: Flags, floor_buckets: int) -> Buckets:
    spare = BUCKETS - floor_buckets * len(chances)
    buckets = np.zeros(len(is_open), np.int64)
    buckets[is_open] = floor_buckets + np.diff(np.rint(spare * chances.cumsum()), prepend=0)
    return tuple(buckets.tolist())
