"""A summary: the sufficient statistics of a phase's events. Summaries of disjoint units add."""

from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.catalogue import Catalogue
from evenhand_analysis.aggregates.decisions import BanditSums
from evenhand_analysis.aggregates.histogram import EMPTY, Histogram, QuantileSums
from evenhand_analysis.aggregates.moments import Moments
from evenhand_analysis.aggregates.outliers import MomentsBySize
from evenhand_analysis.aggregates.preference import Preference

OTHER = "(other)"
"""Stands for the event types or dimension values that a summary had no room to list."""
NO_VALUE = "(none)"
"""In a breakdown, the units or events that have no value to be split by."""


class _Addable(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


_T = TypeVar("_T", bound=_Addable)


def add_by_key(left: dict[str, _T], right: dict[str, _T]) -> dict[str, _T]:
    return left | {key: left[key] + value if key in left else value for key, value in right.items()}


def _add_listed(left: dict[str, _T], right: dict[str, _T]) -> dict[str, _T]:
    """Add, but move a key into OTHER unless its total is complete: a side's OTHER may hold part of it."""
    total = add_by_key(left, right)
    for key in list(total):
        if any(OTHER in side and key not in side for side in (left, right)):
            total[OTHER] += total.pop(key)
    return total


@dataclass(frozen=True)
class EventTotals:
    count: int
    sum: float

    def __add__(self, other: "EventTotals") -> "EventTotals":
        return EventTotals(self.count + other.count, self.sum + other.sum)


@dataclass(frozen=True)
class ArmSummary:
    units: int = 0
    mixed_units: int = 0
    """Units that were later exposed to another arm as well."""
    events: dict[str, EventTotals] = field(default_factory=dict)
    """By event type, `exposure` included. Never capped."""
    latency: Histogram = EMPTY
    moments: dict[str, Moments] = field(default_factory=dict)
    """By `Metric.key`. A metric with no units in this arm may be absent, here and in `quantiles`."""
    moments_by_size: dict[str, MomentsBySize] = field(default_factory=dict)
    """The same sums again. Where they are absent, no outlier is set aside."""
    quantiles: dict[str, dict[str, QuantileSums]] = field(default_factory=dict)
    """By key, and then by the `size_band` of a unit's number of observations."""

    @property
    def exposures(self) -> int:
        return self.count("exposure")

    def count(self, event: str) -> int:
        return self.events[event].count if event in self.events else 0

    def __add__(self, other: "ArmSummary") -> "ArmSummary":
        return ArmSummary(
            self.units + other.units,
            self.mixed_units + other.mixed_units,
            _add_listed(self.events, other.events),
            self.latency + other.latency,
            add_by_key(self.moments, other.moments),
            add_by_key(self.moments_by_size, other.moments_by_size),
            {
                key: add_by_key(self.quantiles.get(key, {}), other.quantiles.get(key, {}))
                for key in self.quantiles | other.quantiles
            },
        )


@dataclass(frozen=True)
class Population:
    """Some units, by arm name. An arm with no units may be absent."""

    arms: dict[str, ArmSummary] = field(default_factory=dict)

    def __add__(self, other: "Population") -> "Population":
        return Population(add_by_key(self.arms, other.arms))


@dataclass(frozen=True)
class Correlations:
    """How a metric's errors in some segments go together, since the same units are in several of them."""

    places: dict[str, int]
    """Each segment's row and column."""
    arms: dict[str, Floats]


@dataclass(frozen=True)
class Breakdown:
    """The analysed units, or their events, in segments that have `units` and `moments` alone."""

    values: dict[str, Population] = field(default_factory=dict)
    correlations: dict[str, Correlations] = field(default_factory=dict)
    """By `Metric.key`, where events are split. They are of all units, and do not add."""

    def __add__(self, other: "Breakdown") -> "Breakdown":
        return Breakdown(_add_listed(self.values, other.values), self.correlations or other.correlations)


@dataclass(frozen=True)
class Periods:
    """An arm's units that have lived to some day since their exposure: before that day, and from it on."""

    earlier: Moments
    later: Moments
    """Its PRE_Y and PRE_D are the earlier period's Y and D, which gives the periods' covariance."""


@dataclass(frozen=True)
class Trend:
    """The primary metric over event time. It is of all units, and does not add."""

    key: str = ""
    """The metric's."""
    units: int = 0
    by_date: Breakdown = field(default_factory=Breakdown)
    by_day: Breakdown = field(default_factory=Breakdown)
    periods: dict[str, dict[str, Periods]] = field(default_factory=dict)
    """By the number of days in the earlier period, and then by arm. Outliers are set aside."""

    def __add__(self, other: "Trend") -> "Trend":
        return self if self.key else other


Interactions = dict[str, Breakdown]
"""By the key of each concurrent phase: the primary metric's sums by the units' arm in that phase."""


@dataclass(frozen=True)
class Summary:
    exposed: Population = field(default_factory=Population)
    """Every unit, counted from its first exposure."""
    triggered: Population = field(default_factory=Population)
    """Where the phase has a trigger: the units that fired it, counted from then."""
    breakdowns: dict[str, Breakdown] = field(default_factory=dict)
    events: int = 0
    """Events other than exposures during the phase, of all units of its type, in it or not."""
    unmatched_events: int = 0
    """Those among `events` whose unit has never been assigned or exposed to anything."""
    preference: Preference = field(default_factory=Preference)
    """Only an interleaving has any."""
    untriggered: Population = field(default_factory=Population)
    """Where the phase has a trigger: the units that never fired it, counted from their first exposure."""
    early: Population = field(default_factory=Population)
    """The events in the hour before the units' first exposures. Only units with any are in its sums."""
    linked: Population = field(default_factory=Population)
    """The other units that the arms' requests named, and their events that lack the phase's unit type."""
    lacking: dict[str, int] = field(default_factory=dict)
    """By type, all events during the phase that lack its unit type, once for each unit that they name."""
    lacking_unassigned: dict[str, int] = field(default_factory=dict)
    """Those among `lacking` whose unit has never been assigned or exposed to anything."""
    shared_events: int = 0
    """Events during the phase that name its unit type beside another, once for each other unit."""
    trend: Trend = field(default_factory=Trend)
    interactions: Interactions = field(default_factory=dict)
    catalogues: dict[str, Catalogue] = field(default_factory=dict)
    """By `Metric.key`."""
    bandit: BanditSums = field(default_factory=BanditSums)
    """Only history computes these last four."""

    def __add__(self, other: "Summary") -> "Summary":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        sums: list[Any] = [add_by_key(a, b) if isinstance(a, dict) else a + b for a, b in pairs]
        return Summary(*sums)
