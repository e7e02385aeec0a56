"""A config version as arrays.

A *view* is a way to count a phase: from first exposure, and where there is a trigger, a second from the
trigger on. A *cell* is one arm of one view. Phases are only ever appended, so both keep their numbers.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evenhand.config import Metric
from evenhand.versions import Phase, Version
from evenhand_analysis.arrays import Flags, Ints
from evenhand_service.rollup.encoding import number_units
from evenhand_service.rollup.events import Events
from evenhand_service.rollup.units import Units
from evenhand_service.rollup.vocabulary import Vocabulary

NEVER = 1 << 62
VIEW_BITS = 24
NO_TRIGGER = -1


class Total(NamedTuple):
    """Something added up for each unit in each view."""

    type: int
    of_values: bool = False
    window: tuple[int, int] | None = None
    earlier: bool = False
    """Is it of the time before the unit's first exposure?"""


ANY_EARLIER = Total(-1, earlier=True)
OTHER_ARMS = Total(-2)


@dataclass(frozen=True)
class Measure:
    """A metric, with the totals that it reads."""

    metric: Metric
    totals: tuple[Total, ...]
    earlier_totals: tuple[Total, ...]

    @classmethod
    def of(cls, metric: Metric, vocabulary: Vocabulary) -> "Measure":
        window = (metric.window.from_ms, metric.window.to_ms) if metric.window else None
        types, of_values = [vocabulary.type_code(name) for name in metric.events], metric.kind == "sum"
        return cls(
            metric,
            tuple(Total(code, of_values, window) for code in types),
            tuple(Total(code, of_values, earlier=True) for code in types),
        )

    @property
    def inputs(self) -> tuple[Total, ...]:
        return (*self.totals, *self.earlier_totals, ANY_EARLIER)


@dataclass(frozen=True)
class PhaseCells:
    phase: Phase
    view: int
    exposed: range
    triggered: range
    measures: dict[str, Measure]
    """By `Metric.key`."""
    guarded: set[str]
    """The keys of its guardrails' metrics."""


class Layout:
    def __init__(self, version: Version, vocabulary: Vocabulary, units: Units) -> None:
        self.vocabulary = vocabulary
        self.dimensions = version.config.dimensions
        self.phases: list[PhaseCells] = []
        # Running phases gather every metric, so that listing another costs no pass over the history.
        measures = {each.key: Measure.of(each, vocabulary) for each in version.config.metrics.values()}
        self.defined = dict(measures)
        views: list[tuple[Phase, int]] = []
        view_of_cell: list[int] = []
        cell_of_label: dict[int, int] = {}
        overridden = [np.zeros(0, dtype=np.int64)]
        for phase in version.phases:
            arms, trigger = phase.definition.arms, phase.definition.trigger
            view, cell = len(views), len(view_of_cell)
            for code in [NO_TRIGGER] + ([vocabulary.type_code(trigger)] if trigger else []):
                view_of_cell += [len(views)] * len(arms)
                views.append((phase, code))
            exposed = range(cell, cell + len(arms))
            for arm, arm_cell in zip(arms, exposed, strict=True):
                cell_of_label[vocabulary.labels.code(phase.label(arm.name))] = arm_cell
            if phase.overridden:
                numbers = number_units(list(phase.overridden), phase.unit_type, vocabulary, units)
                overridden.append(numbers << VIEW_BITS | view)
            metrics = version.metrics_of(phase)
            for metric in metrics.values():
                if metric.key not in measures:
                    measures[metric.key] = Measure.of(metric, vocabulary)
            reported = {metric.key: measures[metric.key] for metric in metrics.values()}
            guarded = {metrics[name].key for name in phase.definition.guardrails}
            triggered = range(exposed.stop, len(view_of_cell))
            self.phases.append(PhaseCells(phase, view, exposed, triggered, reported, guarded))
        self.overridden = np.concatenate(overridden)
        self.view_of_cell = np.array(view_of_cell, dtype=np.int64)
        self.start = np.array([phase.started_ms for phase, _ in views], dtype=np.int64)
        self.end = np.array([phase.ended_ms or NEVER for phase, _ in views], dtype=np.int64)
        self.trigger = np.array([code for _, code in views], dtype=np.int64)
        self.arm_count = np.array([len(phase.definition.arms) for phase, _ in views], dtype=np.int64)
        self.unit_type = np.array([vocabulary.unit_type_code(phase.unit_type) for phase, _ in views])
        self.interleaves = np.array([phase.definition.interleaves for phase, _ in views], bool)
        self.is_triggered: Flags = self.trigger != NO_TRIGGER
        self.has_triggered: Flags = np.append(self.is_triggered, False)[1:]
        # The last entry stands for every label that is first seen later.
        self.cell_of_label = np.full(len(vocabulary.labels.names) + 1, -1)
        self.cell_of_label[list(cell_of_label)] = list(cell_of_label.values())
        self.type_names = {
            total.type: name
            for measure in measures.values()
            for total, name in zip(measure.totals, measure.metric.events, strict=True)
        }

    def extends(self, old: "Layout") -> bool:
        """Does all that was gathered under the old layout still hold, but for phases starting and ending?"""
        return (
            (self.dimensions, self.defined.keys()) == (old.dimensions, old.defined.keys())
            and len(self.phases) >= len(old.phases)
            and all(
                _frame(before) == _frame(now)
                and before.phase.ended_ms in (None, now.phase.ended_ms)
                and now.measures.keys() <= (before.measures if before.phase.ended_ms else old.defined).keys()
                for before, now in zip(old.phases, self.phases, strict=False)
            )
        )

    def running(self, clock_ms: int) -> "Scope":
        return Scope(self, self.end == NEVER, self.defined, clock_ms, live=True)

    def ended(self, views: Flags) -> "Scope":
        """Those of these views that have ended."""
        views = views & (self.end != NEVER)
        measures = {key: m for each in self.phases if views[each.view] for key, m in each.measures.items()}
        return Scope(self, views, measures, NEVER, live=False)

    def knows(self, labels: Ints) -> Flags:
        return self.cell_of_label.take(labels, mode="clip") >= 0


def _frame(cells: PhaseCells) -> tuple[object, ...]:
    phase = cells.phase
    arms = [arm.name for arm in phase.definition.arms]
    return phase.key, phase.unit_type, phase.started_ms, phase.definition.trigger, arms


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
    def quantiles(self) -> list[Measure]:
        return [each for each in self.measures.values() if each.metric.kind == "quantile"]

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
        if self.live and not len(self.layout.overridden):
            return event, cell, key
        wanted = (events.time[event] < self.layout.end[view]) & ~np.isin(key, self.layout.overridden)
        return event[wanted], cell[wanted], key[wanted]

    def closed(self, since: Ints, view: Ints, window_end_ms: int) -> Flags:
        return since + window_end_ms <= np.minimum(self.layout.end, self.clock_ms)[view]
