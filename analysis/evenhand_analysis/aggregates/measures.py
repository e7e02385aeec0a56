"""What is gathered for a phase and its metrics. The live rollup and the SQL are both compiled from this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from evenhand.config.metrics import Metric
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.unit_variables import observation_rate, warm_key

_DAY_MS = 86_400_000
REPEAT_MS = 14 * _DAY_MS
"""An event is a repeat if one with the same unit, type and id is dated at most this much earlier."""
HISTORY_MS = 14 * _DAY_MS
HISTORY_GAP_MS = 60_000
"""A unit's history is the two weeks before its first exposure, less a minute for clocks that disagree."""
MAX_SKEW_MS = 3_600_000
"""Events up to this long before a first exposure may be outcomes with a wrong time."""

Span = Literal["counted", "early", "history"]
"""From a member's start on; the hour before its first exposure; or its history."""


class Total(NamedTuple):
    """Something added up for each unit of a phase."""

    type: str
    of_values: bool = False
    window: tuple[int, int] | None = None
    span: Span = "counted"
    warmup_ms: int = 0
    """Events this soon after the phase's start are left out."""


ANY_EARLIER = Total("(any type)", span="history")
OTHER_ARMS = Total("(exposures to other arms)")


@dataclass(frozen=True)
class Measure:
    """A metric, with the totals that it reads."""

    key: str
    metric: Metric
    totals: tuple[Total, ...]
    earlier_totals: tuple[Total, ...]

    @classmethod
    def all_for(cls, metric: Metric, warmup_ms: int = 0) -> dict[str, "Measure"]:
        """By key: the metric itself, its early events, and a quantile's observation rate."""
        window = (metric.window.from_ms, metric.window.to_ms) if metric.window else None
        types, of_values, key = metric.events, metric.kind == "sum", warm_key(metric, warmup_ms)
        counted = tuple(Total(name, of_values, window, "counted", warmup_ms) for name in types)
        found = [cls(key, metric, counted, tuple(Total(name, of_values, span="history") for name in types))]
        if not (window and window[0]):
            early = tuple(Total(name, of_values, None, "early", warmup_ms) for name in types)
            found.append(cls(early_key(key), metric, early, ()))
        rate = cls.all_for(observation_rate(metric)) if metric.quantile and not warmup_ms else {}
        return {each.key: each for each in found} | rate

    @property
    def early(self) -> bool:
        return self.totals[0].span == "early"

    @property
    def inputs(self) -> tuple[Total, ...]:
        return self.totals if self.early else (*self.totals, *self.earlier_totals, ANY_EARLIER)


def early_key(key: str) -> str:
    return f"early {key}"


class PhaseSpec(NamedTuple):
    """All that is needed of a phase in order to count its events."""

    key: str
    unit_type: str
    labels: dict[str, str]
    """Each arm's exposure label, by the arm's name."""
    metrics: dict[str, Metric]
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

    @classmethod
    def of(cls, phase: Phase, version: Version) -> "PhaseSpec":
        experiment = phase.definition
        return cls(
            phase.key,
            phase.unit_type,
            {arm.name: phase.label(arm.name) for arm in experiment.arms},
            version.metrics_of(phase),
            experiment.primary,
            phase.started_ms,
            phase.ended_ms,
            experiment.trigger,
            tuple(experiment.guardrails),
            experiment.warmup_ms,
            bool(phase.rankers),
            phase.overridden,
            tuple(version.config.exclude_units),
        )

    @property
    def deciding(self) -> dict[str, Measure]:
        """What the verdict reads, by key: the primary, the guardrails, and those again after the warm-up."""
        guarded = [self.metrics[name] for name in self.guardrails]
        return _measures([self.metrics[self.primary], *guarded]) | _measures(guarded, self.warmup_ms)

    @property
    def exploratory(self) -> dict[str, Measure]:
        """The other metrics' measures, by key. No check reads their early events."""
        deciding = self.deciding
        others = _measures(self.metrics.values()).items()
        return {key: each for key, each in others if not each.early and key not in deciding}


def _measures(metrics: Iterable[Metric], warmup_ms: int = 0) -> dict[str, Measure]:
    return {key: each for metric in metrics for key, each in Measure.all_for(metric, warmup_ms).items()}
