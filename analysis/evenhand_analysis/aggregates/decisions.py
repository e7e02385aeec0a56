"""Sums over a bandit's decisions, each weighted by the inverse of its propensity. Disjoint units' sums add.

A sum is kept for each policy that the log is used to evaluate: always serving one arm, for the arms in the
order of their names; then EVEN, an even split among the arms that were open; then SERVED, the bandit itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from evenhand.config.metrics import DEFAULT_CAP
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.histogram import BUCKETS, QuantileSums, quantile_steps

EVEN, SERVED = -2, -1
REWARD = "reward"
"""The key of the reward's sums. Every metric's key has a colon."""


def _nothing() -> Floats:
    return np.zeros(0)


@dataclass(frozen=True)
class WeightedSums:
    """Of a metric that has a numerator Y and a denominator D for each decision."""

    totals: Floats = field(default_factory=_nothing)
    """For each policy: ΣwY and ΣwD."""
    products: Floats = field(default_factory=_nothing)
    """The sums over units of the products of their own `totals`, flattened."""
    weights: Floats = field(default_factory=_nothing)
    """For each policy: Σw and Σw²."""
    plain: Floats = field(default_factory=_nothing)
    """For each arm, without the propensities: units, decisions, ΣY, ΣD, ΣY², ΣYD and ΣD²."""

    def __add__(self, other: "WeightedSums") -> "WeightedSums":
        if not (self.totals.size and other.totals.size):
            return self if self.totals.size else other
        return WeightedSums(*map(np.add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class WeightedQuantile:
    """Of one arm's observations."""

    sums: QuantileSums = field(default_factory=QuantileSums)
    observations: int = 0
    squared_weights: float = 0.0

    def __add__(self, other: "WeightedQuantile") -> "WeightedQuantile":
        return WeightedQuantile(
            self.sums + other.sums,
            self.observations + other.observations,
            self.squared_weights + other.squared_weights,
        )


@dataclass(frozen=True)
class Draws:
    """Counts for each arm, in a period or a context."""

    decisions: Floats = field(default_factory=_nothing)
    inverses: Floats = field(default_factory=_nothing)
    """The sum of 1 / propensity."""
    rewarded: Floats = field(default_factory=_nothing)

    def __add__(self, other: "Draws") -> "Draws":
        if not (self.decisions.size and other.decisions.size):
            return self if self.decisions.size else other
        return Draws(*map(np.add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class ContextSums:
    """Of the reward."""

    draws: Draws
    sums: WeightedSums

    def __add__(self, other: "ContextSums") -> "ContextSums":
        return ContextSums(self.draws + other.draws, self.sums + other.sums)


@dataclass(frozen=True)
class BanditSums:
    units: int = 0
    capped_units: int = 0
    draws: Draws = field(default_factory=Draws)
    periods: dict[str, Draws] = field(default_factory=dict)
    """By their start, in epoch milliseconds."""
    measures: dict[str, WeightedSums] = field(default_factory=dict)
    quantiles: dict[str, dict[str, WeightedQuantile]] = field(default_factory=dict)
    """Both by `Measure.key`, and the second then by arm. A key is present once it has been computed."""
    contexts: dict[str, ContextSums] = field(default_factory=dict)
    """Only the largest."""
    unweighted: int = 0
    """Exposures that name an arm, but have no propensity."""
    rewards: int = 0
    """The reward events of its units, from their first decisions on."""
    unmatched_rewards: int = 0
    """Those among them whose `request` is the id of none of the unit's assignments."""

    def __add__(self, other: "BanditSums") -> "BanditSums":
        return BanditSums(*map(_added, vars(self).values(), vars(other).values()))


def _added(left: Any, right: Any) -> Any:
    if not isinstance(left, dict):
        return left + right
    return left | {key: _added(left[key], each) if key in left else each for key, each in right.items()}


@dataclass(frozen=True)
class Rows:
    """All the decisions, or all the observations, of some units. Those of a unit lie together."""

    units: Ints
    arms: Ints
    propensities: Floats
    arm_count: int

    @cached_property
    def starts(self) -> Ints:
        return run_starts(self.units)

    @cached_property
    def lengths(self) -> Ints:
        return run_lengths(self.starts, len(self.units))

    @cached_property
    def numbers(self) -> Ints:
        """Each row's unit, numbered from 0."""
        return np.repeat(np.arange(len(self.starts)), self.lengths)

    @cached_property
    def scales(self) -> Floats:
        """A unit with more rows than the cap weighs as the cap. Its number of rows is the same in any arm."""
        return np.repeat(np.minimum(1.0, DEFAULT_CAP / self.lengths), self.lengths)

    @cached_property
    def weights(self) -> Floats:
        return self.scales / self.propensities

    def take(self, chosen: Ints) -> "Rows":
        return Rows(self.units[chosen], self.arms[chosen], self.propensities[chosen], self.arm_count)

    def by_arm(self, values: Floats | None = None) -> Floats:
        return np.bincount(self.arms, values, self.arm_count).astype(float)


def decision_sums(
    rows: Rows, open_arms: Ints, rewards: Floats, periods: Ints, contexts: Mapping[str, Flags]
) -> BanditSums:
    """All that needs only each decision's reward, the start of its period, and the contexts' rows."""

    def of_reward(chosen: Ints) -> ContextSums:
        own, earned = rows.take(chosen), rewards[chosen]
        return ContextSums(
            _draws(own, earned), weighted_sums(own, open_arms[chosen], earned, np.ones(len(earned)))
        )

    whole = of_reward(np.arange(len(rewards)))
    starts, numbers = np.unique(periods, return_inverse=True)
    count = rows.arm_count
    cells = _draws(replace(rows, arms=numbers * count + rows.arms, arm_count=len(starts) * count), rewards)
    by_period = zip(*(each.reshape(-1, count) for each in vars(cells).values()), strict=True)
    return BanditSums(
        units=len(rows.starts),
        capped_units=int((rows.lengths > DEFAULT_CAP).sum()),
        draws=whole.draws,
        periods={str(start): Draws(*own) for start, own in zip(starts.tolist(), by_period, strict=True)},
        measures={REWARD: whole.sums},
        contexts={name: of_reward(np.flatnonzero(own)) for name, own in contexts.items()},
    )


def _draws(rows: Rows, rewards: Floats) -> Draws:
    return Draws(rows.by_arm(), rows.by_arm(1 / rows.propensities), rows.by_arm(rewards))


def weighted_sums(rows: Rows, open_arms: Ints, y: Floats, d: Floats) -> WeightedSums:
    """`open_arms` is how many arms each decision was drawn from."""
    count, units, weights = rows.arm_count, len(rows.starts), rows.weights
    cells, others = rows.numbers * count + rows.arms, (weights / np.maximum(open_arms, 1), rows.scales)
    by_unit = np.empty((units, count + 2, 2))
    for index, values in enumerate((y, d)):
        by_unit[:, :count, index] = np.bincount(cells, weights * values, units * count).reshape(units, count)
        for policy, own in zip((EVEN, SERVED), others, strict=True):
            by_unit[:, policy, index] = np.bincount(rows.numbers, own * values, units)
    flat = by_unit.reshape(units, 2 * count + 4)
    powers = [[*rows.by_arm(weights**n), *((own**n).sum() for own in others)] for n in (1, 2)]
    reached = np.bincount(cells, minlength=units * count).reshape(units, count).astype(bool).sum(0)
    plain = [rows.by_arm(rows.scales * each) for each in (1, y, d, y * y, y * d, d * d)]
    return WeightedSums(by_unit.sum(0), flat.T @ flat, np.array(powers).T, np.array([reached, *plain]).T)


def weighted_quantiles(rows: Rows, buckets: Ints) -> list[WeightedQuantile]:
    """For each arm, from each observation's histogram bucket."""
    found, order = [], np.argsort(rows.numbers * BUCKETS + buckets, kind="stable")
    for arm in range(rows.arm_count):
        if not len(own := order[rows.arms[order] == arm]):
            found.append(WeightedQuantile())
            continue
        steps = quantile_steps(rows.numbers[own], rows.weights[own], np.inf)
        sums = QuantileSums.of(np.array([np.bincount(buckets[own], each, BUCKETS) for each in steps]))
        found.append(WeightedQuantile(sums, len(own), float((rows.weights[own] ** 2).sum())))
    return found
