"""The rollup's layout: a config version's phases, arms and metrics as arrays.

A *view* is a way to count a phase. The first counts its units from first exposure. Where there is a trigger,
a second splits them into the triggered, counted from the trigger on, and the untriggered. The last has the
linked units: those of other types that its requests named, with their events that lack its unit type.
A *cell* is one arm of one view. Phases are only ever appended, so both keep their numbers.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.config.model import DEFAULT_UNIT_TYPE, Config
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.arrays import Flags, Ints
from evenhand_analysis.aggregates.unit_variables import observation_rate, warm_key
from evenhand_service.pipeline.rollup.encoding import number_units
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary, unit_type_bits

NEVER = 1 << 62
VIEW_BITS = 24
NO_TRIGGER = -1


Span = Literal["counted", "early", "history"]
"""From a member's start on; the hour before its first exposure; or its history."""


class Total(NamedTuple):
    """Something added up for each unit in each view."""

    type: int
    of_values: bool = False
    window: tuple[int, int] | None = None
    span: Span = "counted"
    warmup_ms: int = 0
    """Events this soon after the phase's start are left out."""


ANY_EARLIER = Total(-1, span="history")
OTHER_ARMS = Total(-2)


@dataclass(frozen=True)
class Measure:
    """A metric, with the totals that it reads."""

    key: str
    metric: Metric
    totals: tuple[Total, ...]
    earlier_totals: tuple[Total, ...]

    @classmethod
    def all_for(cls, metric: Metric, vocabulary: Vocabulary, warmup_ms: int = 0) -> dict[str, "Measure"]:
        """By key: the metric itself, its early events, and a quantile's observation rate."""
        window = (metric.window.from_ms, metric.window.to_ms) if metric.window else None
        types, of_values = [vocabulary.type_code(name) for name in metric.events], metric.kind == "sum"
        key = warm_key(metric, warmup_ms)
        counted = tuple(Total(code, of_values, window, "counted", warmup_ms) for code in types)
        found = [cls(key, metric, counted, tuple(Total(code, of_values, span="history") for code in types))]
        if not (window and window[0]):
            early = tuple(Total(code, of_values, None, "early", warmup_ms) for code in types)
            found.append(cls(early_key(key), metric, early, ()))
        rate = cls.all_for(observation_rate(metric), vocabulary) if metric.quantile and not warmup_ms else {}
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
    """All that the rollup needs to know of a phase."""

    key: str
    unit_type: str
    labels: dict[str, str]
    """Each arm's exposure label, by the arm's name."""
    metrics: dict[str, Metric]
    started_ms: int
    ended_ms: int | None = None
    trigger: str | None = None
    guardrails: tuple[str, ...] = ()
    warmup_ms: int = 0
    merges_rankings: bool = False
    overridden: tuple[str, ...] = ()

    @classmethod
    def of(cls, phase: Phase, version: Version) -> "PhaseSpec":
        experiment = phase.definition
        return cls(
            phase.key,
            phase.unit_type,
            {arm.name: phase.label(arm.name) for arm in experiment.arms},
            version.metrics_of(phase),
            phase.started_ms,
            phase.ended_ms,
            experiment.trigger,
            tuple(experiment.guardrails),
            experiment.warmup_ms,
            bool(phase.rankers),
            phase.overridden,
        )


@dataclass(frozen=True)
class PhaseCells:
    phase: PhaseSpec
    views: range
    exposed: range
    triggered: range
    untriggered: range
    linked: range
    measures: dict[str, Measure]
    """By key."""

    @property
    def view(self) -> int:
        return self.views[0]


class Layout:
    def __init__(
        self, phases: Sequence[PhaseSpec], config: Config, vocabulary: Vocabulary, units: Units
    ) -> None:
        self.vocabulary = vocabulary
        self.dimensions = config.dimensions
        self.phases: list[PhaseCells] = []
        gathered: dict[tuple[str, int], dict[str, Measure]] = {}

        def measures(metrics: Iterable[Metric], warmup_ms: int = 0) -> dict[str, Measure]:
            found: dict[str, Measure] = {}
            for metric in metrics:
                if (key := (metric.key, warmup_ms)) not in gathered:
                    gathered[key] = Measure.all_for(metric, vocabulary, warmup_ms)
                found |= gathered[key]
            return found

        def add_cells(view: int, count: int) -> range:
            view_of_cell.extend([view] * count)
            return range(len(view_of_cell) - count, len(view_of_cell))

        # Running phases gather every metric, so that listing another costs no pass over the history.
        self.defined = measures(config.metrics.values())
        self.warm_views: dict[str, list[int]] = defaultdict(list)
        """The views that each measure with a warm-up is gathered for."""
        views: list[tuple[PhaseSpec, int]] = []
        view_of_cell: list[int] = []
        cell_of_label: dict[int, int] = {}
        overridden = [np.zeros(0, dtype=np.int64)]
        for phase in phases:
            view, arms, trigger = len(views), phase.labels, phase.trigger
            views += [(phase, NO_TRIGGER), *([(phase, vocabulary.type_code(trigger))] if trigger else [])]
            views.append((phase, NO_TRIGGER))
            exposed = add_cells(view, len(arms))
            triggered = add_cells(view + 1, len(arms) if trigger else 0)
            untriggered = add_cells(view + 1, len(triggered))
            linked = add_cells(len(views) - 1, len(arms))
            for label, exposed_cell, linked_cell in zip(arms.values(), exposed, linked, strict=True):
                cell_of_label[vocabulary.labels.code(label)] = exposed_cell
                cell_of_label[vocabulary.linked_label_code(label)] = linked_cell
            if phase.overridden:
                numbers = number_units(list(phase.overridden), phase.unit_type, vocabulary, units)
                overridden.append(numbers << VIEW_BITS | view)
            warm = measures(
                (phase.metrics[name] for name in phase.guardrails if phase.warmup_ms), phase.warmup_ms
            )
            for key in warm:
                self.warm_views[key] += range(view, len(views) - 1)
            own_views, own = range(view, len(views)), measures(phase.metrics.values()) | warm
            self.phases.append(PhaseCells(phase, own_views, exposed, triggered, untriggered, linked, own))
        self.overridden = np.concatenate(overridden)
        unit_types = {DEFAULT_UNIT_TYPE, *(phase.unit_type for phase in phases)}
        ids = list(config.exclude_units)
        excluded = [number_units(ids, each, vocabulary, units) for each in sorted(unit_types) if ids]
        self.excluded = np.unique(np.concatenate([overridden[0], *excluded]))
        self.view_of_cell = np.array(view_of_cell, dtype=np.int64)
        self.start = np.array([phase.started_ms for phase, _ in views], dtype=np.int64)
        self.end = np.array([phase.ended_ms or NEVER for phase, _ in views], dtype=np.int64)
        self.trigger = np.array([code for _, code in views], dtype=np.int64)
        self.arm_count = np.array([len(phase.labels) for phase, _ in views], dtype=np.int64)
        self.unit_type = np.array([vocabulary.unit_type_code(phase.unit_type) for phase, _ in views])
        self.unit_type_bit = unit_type_bits(self.unit_type)
        self.is_exposed: Flags = np.isin(np.arange(len(views)), [each.view for each in self.phases])
        self.is_triggered: Flags = self.trigger != NO_TRIGGER
        self.is_linked: Flags = ~self.is_exposed & ~self.is_triggered
        self.has_triggered: Flags = np.append(self.is_triggered, False)[1:]
        self.interleaves = self.is_exposed & np.array([phase.merges_rankings for phase, _ in views], bool)
        untriggered_cells = [cell for each in self.phases for cell in each.untriggered]
        self.untriggered = np.isin(np.arange(len(view_of_cell)), untriggered_cells)
        """By cell."""
        # The last entry stands for every label that is first seen later.
        self.cell_of_label = np.full(len(vocabulary.labels.names) + 1, -1)
        self.cell_of_label[list(cell_of_label)] = list(cell_of_label.values())
        self.type_names = {
            total.type: name
            for some in gathered.values()
            for measure in some.values()
            for total, name in zip(measure.totals, measure.metric.events, strict=True)
        }

    def extends(self, old: "Layout") -> bool:
        """Whether the old layout's aggregates stay valid, apart from phases that start or end."""
        return (
            (self.dimensions, self.defined.keys()) == (old.dimensions, old.defined.keys())
            and len(self.phases) >= len(old.phases)
            and all(
                _identity(before.phase) == _identity(now.phase)
                and before.phase.ended_ms in (None, now.phase.ended_ms)
                and now.measures.keys()
                <= (before.measures | ({} if before.phase.ended_ms else old.defined)).keys()
                for before, now in zip(old.phases, self.phases, strict=False)
            )
        )

    def running(self, clock_ms: int) -> "Scope":
        views = self.end == NEVER
        return Scope(self, views, self.defined | self._measures(views), clock_ms, live=True)

    def ended(self, views: Flags) -> "Scope":
        """Those of these views that have ended."""
        views = views & (self.end != NEVER)
        return Scope(self, views, self._measures(views), NEVER, live=False)

    def _measures(self, views: Flags) -> dict[str, Measure]:
        return {key: m for each in self.phases if views[each.view] for key, m in each.measures.items()}

    def knows(self, labels: Ints) -> Flags:
        return self.cell_of_label.take(labels, mode="clip") >= 0


def _identity(phase: PhaseSpec) -> tuple[object, ...]:
    return phase.key, phase.unit_type, phase.started_ms, phase.trigger, list(phase.labels)


@dataclass(frozen=True)
class Scope:
    """The views and metrics that a pass over events is about."""

    layout: Layout
    views: Flags
    measures: dict[str, Measure]
    clock_ms: int
    """Windows that end after this are still open."""
    live: bool
    """Running phases keep a row for each unit. Ended ones keep only their sums."""

    @cached_property
    def means(self) -> list[Measure]:
        return [each for each in self.measures.values() if each.metric.kind != "quantile"]

    @cached_property
    def quantiles(self) -> dict[int, list[Measure]]:
        """By event type."""
        found = defaultdict(list)
        for each in self.measures.values():
            if each.metric.kind == "quantile":
                found[each.totals[0].type].append(each)
        return found

    @cached_property
    def totals(self) -> list[Total]:
        return list(dict.fromkeys([OTHER_ARMS, *(total for each in self.means for total in each.inputs)]))

    @cached_property
    def interleaves(self) -> bool:
        return bool(self.layout.interleaves[self.views].any())

    @cached_property
    def window_ends_ms(self) -> set[int]:
        return {each.metric.window.to_ms for each in self.measures.values() if each.metric.window}

    @cached_property
    def _cell_of_label(self) -> Ints:
        cells = self.layout.cell_of_label
        return np.where(np.append(self.views[self.layout.view_of_cell], False)[cells], cells, -1)

    def exposures(self, events: Events) -> tuple[Ints, Ints, Ints]:
        """For each exposure to one of these phases: its event, its cell and its member's key."""
        event, cell = events.labels.owners, self._cell_of_label.take(events.labels.items, mode="clip")
        if not (wanted := cell >= 0).all():
            event, cell = event[wanted], cell[wanted]
        view = self.layout.view_of_cell[cell]
        key = events.unit[event] << VIEW_BITS | view
        if self.live and not len(self.layout.overridden) + len(self.layout.excluded):
            return event, cell, key
        wanted = (events.time[event] < self.layout.end[view]) & ~np.isin(key, self.layout.overridden)
        wanted &= ~np.isin(events.unit[event], self.layout.excluded)
        return event[wanted], cell[wanted], key[wanted]

    def measured(self, measure: Measure, since: Ints, view: Ints, rows: Ints) -> Flags | None:
        """Which of these rows of members the measure covers. None if it covers all."""
        kept = None
        if window := measure.metric.window:
            kept = self.closed(since[rows], view[rows], window.to_ms)
        if measure.totals[0].warmup_ms:
            own = np.isin(view[rows], self.layout.warm_views[measure.key])
            kept = own if kept is None else kept & own
        return kept

    def closed(self, since: Ints, view: Ints, window_end_ms: int) -> Flags:
        return since + window_end_ms <= np.minimum(self.layout.end, self.clock_ms)[view]
