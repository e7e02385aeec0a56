"""What is gathered for a phase and its metrics. The live rollup and the SQL are both compiled from this."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from evenhand.bucketing import BUCKETS
from evenhand.config.metrics import Metric, Term
from evenhand.durations import DAY_MS, HOUR_MS
from evenhand.protocol.records import EXPOSURE
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.unit_variables import observation_rate, unranked_events, warm_key

REPEAT_MS = 14 * DAY_MS
"""An event is a repeat if one with the same unit, type and id is dated at most this much earlier."""
RECENT_MS = 14 * DAY_MS
"""A unit's recent events are those of the two weeks before its first exposure."""
HISTORY_SPANS = ((0, 14 * DAY_MS), (14 * DAY_MS, 28 * DAY_MS), (28 * DAY_MS, 84 * DAY_MS))
"""How long before the phase's start the covariates lie, or before a first exposure that is earlier still."""
HISTORY_GAP_MS = 60_000
"""Both end this much sooner, for clocks that disagree."""
MAX_SKEW_MS = HOUR_MS
"""Events up to this long before a first exposure may be outcomes with a wrong time."""
CREDIT_MS = 7 * DAY_MS
"""An event is credited to a bandit's decision for this long after it, and from MAX_SKEW_MS before it."""

Span = Literal["counted", "early", "recent", "history", "published"]
"""From a member's start on; the hour before its first exposure; its recent events; one of HISTORY_SPANS,
which is then the `window`; or no events, for a value that history publishes to the live tier."""


class Total(NamedTuple):
    """Something added up for each unit of a phase."""

    term: Term
    window: tuple[int, int] | None = None
    span: Span = "counted"
    warmup_ms: int = 0
    """Events this soon after the phase's start are left out."""
    grace_ms: int = 0
    """Events count for this long after the phase's end."""

    @property
    def of_values(self) -> bool:
        return self.term.aggregate == "sum"


ANY_RECENT = Total(Term(("(any type)",)), span="recent")
OTHER_ARMS = Total(Term(("(exposures to other arms)",)))
EXPOSURES = Term((EXPOSURE,))
PUBLISHED = ("earlier numerator", "prediction", "has covariates")


@dataclass(frozen=True)
class Measure:
    """A metric, with the totals that it reads."""

    key: str
    metric: Metric
    totals: tuple[Total, ...]
    adjusted: bool = False
    """Whether its moments have covariates."""
    capped: bool = False
    """Whether it gets an automatic cap."""

    @classmethod
    def all_for(cls, metric: Metric, warmup_ms: int = 0) -> dict[str, "Measure"]:
        """By key: the metric itself, its early events, and the metric that checks its events, if any."""
        window = (metric.window.from_ms, metric.window.to_ms) if metric.window else None
        terms, key = metric.terms, warm_key(metric, warmup_ms)
        counted = tuple(Total(term, window, "counted", warmup_ms, metric.grace_ms) for term in terms)
        capped = metric.kind == "sum" and metric.limit is None
        found = [cls(key, metric, counted, adjusted=not metric.quantile, capped=capped)]
        if not (window and window[0]) and all(term == _additive(term) for term in terms):
            early = tuple(Total(term, None, "early", warmup_ms) for term in terms)
            found.append(cls(early_key(key), metric, early))
        if metric.rank and not warmup_ms:
            unranked, checking = (
                counted[0]._replace(term=terms[0]._replace(aggregate="unranked")),
                unranked_events(metric),
            )
            found.append(cls(checking.key, checking, (unranked,)))
        rate = cls.all_for(observation_rate(metric)) if metric.quantile and not warmup_ms else {}
        return {each.key: each for each in found} | {key: each.plain for key, each in rate.items()}

    @property
    def live(self) -> bool:
        """Whether the live tier can keep it. That has each event's type and value, but not its properties."""
        plain = all(each.term == _additive(each.term) and not each.term.filters for each in self.totals)
        return plain and not (self.metric.quantile and len(self.metric.events) > 1)

    @property
    def early(self) -> bool:
        return self.totals[0].span == "early"

    @property
    def plain(self) -> "Measure":
        return replace(self, adjusted=False, capped=False)

    @cached_property
    def recent_totals(self) -> tuple[Total, ...]:
        """The first is a variable of the moments, by which the arms' balance is checked."""
        return tuple(Total(_additive(each.term), span="recent") for each in self.totals)

    @cached_property
    def covariates(self) -> tuple[Total, ...]:
        """In each span: its own terms, the numerator first; the counts of their events; and all requests."""
        own = [_additive(each.term) for each in self.totals]
        terms = dict.fromkeys([*own, *(each._replace(aggregate="count") for each in own), EXPOSURES])
        return tuple(Total(term, span, "history") for term in terms for span in HISTORY_SPANS)

    @property
    def inputs(self) -> tuple[Total, ...]:
        """What history reads for it."""
        return (*self.totals, self.recent_totals[0], *self.covariates) if self.adjusted else self.totals

    @cached_property
    def published(self) -> tuple[Total, ...]:
        """What the live tier holds in place of the covariates."""
        term = self.totals[0].term._replace(types=(self.key,))
        names = PUBLISHED if self.adjusted else ()
        return tuple(Total(term._replace(argument=name), span="published") for name in names)


def _additive(term: Term) -> Term:
    """The term if it is a count or a sum, and otherwise the count of its events."""
    last = term.steps[-1] if term.steps else term
    return last if last.aggregate in ("count", "sum") else Term(last.types, filters=last.filters)


def early_key(key: str) -> str:
    return f"early {key}"


class BanditSpec(NamedTuple):
    context: tuple[str, ...]
    every_ms: int
    floor: float
    removed_ms: dict[str, int]
    """When each removed arm was last drawn."""

    @classmethod
    def of(cls, phase: Phase) -> "BanditSpec | None":
        if not phase.draws_per_request:
            return None
        own, removed_ms = phase.definition, {arm: each.time_ms for arm, each in phase.removed_arms.items()}
        return cls(own.context, own.every_ms, own.floor_buckets / BUCKETS, removed_ms)


class PhaseSpec(NamedTuple):
    """All that is needed of a phase in order to count its events."""

    key: str
    unit_type: str
    labels: dict[str, str]
    """Each arm's exposure label, by the arm's name."""
    metrics: dict[str, Metric]
    """Those that are measured for each unit."""
    primary: str
    started_ms: int
    ended_ms: int | None = None
    trigger: str | None = None
    guardrails: tuple[str, ...] = ()
    warmup_ms: int = 0
    merges_rankings: bool = False
    overridden: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    """The config's `exclude_units`, which apply to every unit type."""
    credited_event: str = "click"
    grace_ms: int = 0
    """The longest of its metrics'."""
    bandit: BanditSpec | None = None

    @classmethod
    def of(cls, phase: Phase, version: Version) -> "PhaseSpec":
        experiment, metrics = phase.definition, version.metrics_of(phase)
        return cls(
            phase.key,
            phase.unit_type,
            {arm.name: phase.label(arm.name) for arm in experiment.arms},
            {name: metric for name, metric in metrics.items() if not metric.coverage},
            experiment.lead_metric,
            phase.started_ms,
            phase.ended_ms,
            experiment.trigger,
            tuple(experiment.guardrails),
            experiment.warmup_ms,
            bool(phase.rankers),
            phase.overridden,
            tuple(version.config.exclude_units),
            experiment.credited_event,
            max(metric.grace_ms for metric in metrics.values()),
            BanditSpec.of(phase),
        )

    @property
    def per_request(self) -> dict[str, Measure]:
        """A bandit's guardrails, by key."""
        keys = {warm_key(self.metrics[name], self.warmup_ms): self.metrics[name] for name in self.guardrails}
        return {key: Measure.all_for(metric, self.warmup_ms)[key] for key, metric in keys.items()}

    @property
    def deciding(self) -> dict[str, Measure]:
        """What the verdict reads, by key: the primary, the guardrails, and those again after the warm-up."""
        guarded = [self.metrics[name] for name in self.guardrails]
        found = _measures([self.metrics[self.primary], *guarded]) | _measures(guarded, self.warmup_ms)
        # A guardrail must hold for the largest units too.
        return {
            key: replace(each, capped=False) if each.metric.key in {own.key for own in guarded} else each
            for key, each in found.items()
        }

    @property
    def live(self) -> dict[str, Measure]:
        """The deciding measures that the live tier keeps. History computes the others, and a bandit's."""
        return {} if self.bandit else {key: each for key, each in self.deciding.items() if each.live}

    @property
    def exploratory(self) -> dict[str, Measure]:
        """The other metrics' measures, by key. No check reads their early events."""
        deciding = self.deciding
        others = _measures(self.metrics.values()).items()
        return {key: each for key, each in others if not each.early and key not in deciding}


def _measures(metrics: Iterable[Metric], warmup_ms: int = 0) -> dict[str, Measure]:
    every = (each for metric in metrics for each in Measure.all_for(metric, warmup_ms).values())
    # A metric may be the very one that checks another's events.
    return {each.key: each for each in sorted(every, key=lambda each: each.adjusted)}
