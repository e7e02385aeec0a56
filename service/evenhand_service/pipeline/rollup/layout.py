"""The rollup's layout: the running phases, their arms and their deciding metrics, as arrays.

A *view* is a way to count a phase. The first counts its units from first exposure. Where there is a trigger,
a second splits them into the triggered, counted from the trigger on, and the untriggered. The last has the
linked units: those of other types that its requests named, with their events that lack its unit type.
A *cell* is one arm of one view. Phases are only ever appended, so both keep their numbers: a phase that ends
leaves its numbers unused until the rollup is next rebuilt.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from evenhand.protocol.records import EXPOSURE, unit_key
from evenhand_analysis.aggregates.arrays import Flags, Ints
from evenhand_analysis.aggregates.measures import OTHER_ARMS, RECENT_MS, Measure, PhaseSpec, Total
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary, unit_type_bits

NEVER = 1 << 62
VIEW_BITS = 24
NO_TRIGGER = -1


class Gathered(NamedTuple):
    """A phase, and the measures that are gathered for it. One that has ended has none."""

    phase: PhaseSpec
    measures: dict[str, Measure]
    running: bool = True

    @classmethod
    def following(cls, before: Sequence["Gathered"], running: Sequence[PhaseSpec]) -> list["Gathered"] | None:
        """What can be gathered without counting old events again. None if the phases have another past."""
        waiting, kept = {phase.key: phase for phase in running}, []
        for old in before:
            if (phase := waiting.pop(old.phase.key, None)) is None:
                kept.append(cls(old.phase, {}, running=False))
            elif old.running and _identity(phase) == _identity(old.phase):
                kept.append(cls(phase, {k: each for k, each in phase.live.items() if k in old.measures}))
            else:
                return None
        return kept + [cls(phase, phase.live) for phase in waiting.values()]


def _identity(phase: PhaseSpec) -> tuple[object, ...]:
    return phase.unit_type, phase.started_ms, phase.trigger, list(phase.labels), phase.credited_event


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
    def __init__(self, gathered: list[Gathered], vocabulary: Vocabulary, units: Units) -> None:
        self.gathered, self.vocabulary = gathered, vocabulary
        self.phases: list[PhaseCells] = []
        """The running ones."""

        def add_cells(view: int, count: int) -> range:
            view_of_cell.extend([view] * count)
            return range(len(view_of_cell) - count, len(view_of_cell))

        def numbers(unit_type: str, ids: Sequence[str]) -> Ints:
            keys = np.array([unit_key(unit_type, each) for each in ids], dtype=np.int64)
            return units.numbers(keys)

        views: list[tuple[PhaseSpec, int]] = []
        view_of_cell: list[int] = []
        cell_of_label: dict[int, int] = {}
        overridden = [np.zeros(0, dtype=np.int64)]
        for phase, measures, running in gathered:
            view, arms, trigger = len(views), phase.labels, phase.trigger
            views += [(phase, NO_TRIGGER), *([(phase, vocabulary.type_code(trigger))] if trigger else [])]
            views.append((phase, NO_TRIGGER))
            exposed = add_cells(view, len(arms))
            triggered = add_cells(view + 1, len(arms) if trigger else 0)
            untriggered = add_cells(view + 1, len(triggered))
            linked = add_cells(len(views) - 1, len(arms))
            if not running:
                continue
            for label, exposed_cell, linked_cell in zip(arms.values(), exposed, linked, strict=True):
                cell_of_label[vocabulary.labels.code(label)] = exposed_cell
                cell_of_label[vocabulary.linked_label_code(label)] = linked_cell
            if phase.overridden:
                overridden.append(numbers(phase.unit_type, phase.overridden) << VIEW_BITS | view)
            own = range(view, len(views))
            self.phases.append(PhaseCells(phase, own, exposed, triggered, untriggered, linked, measures))
        self.overridden = np.concatenate(overridden)
        self.unit_type = np.array([vocabulary.unit_type_code(phase.unit_type) for phase, _ in views])
        ids = self.phases[0].phase.excluded if self.phases else ()
        unit_types = (
            {*vocabulary.unit_types.names, *(each.phase.unit_type for each in gathered)} if ids else ()
        )
        self.excluded = np.unique(np.concatenate([overridden[0], *(numbers(t, ids) for t in unit_types)]))
        self.view_of_cell = np.array(view_of_cell, dtype=np.int64)
        self.start = np.array([phase.started_ms for phase, _ in views], dtype=np.int64)
        self.assigned_since = np.maximum(self.start - RECENT_MS, 1)
        """A unit with no exposure record from then on counts as unassigned."""
        self.trigger = np.array([code for _, code in views], dtype=np.int64)
        self.credited = np.array([vocabulary.type_code(phase.credited_event) for phase, _ in views], np.int64)
        self.arm_count = np.array([len(phase.labels) for phase, _ in views], dtype=np.int64)
        self.unit_type_bit = unit_type_bits(self.unit_type)
        self.running = self._flags([view for each in self.phases for view in each.views])
        self.is_exposed = self._flags([each.view for each in self.phases])
        self.is_triggered: Flags = self.running & (self.trigger != NO_TRIGGER)
        self.is_linked = self._flags([each.views[-1] for each in self.phases])
        self.has_triggered: Flags = np.append(self.is_triggered, False)[1:]
        self.interleaves = self._flags([each.view for each in self.phases if each.phase.merges_rankings])
        untriggered_cells = [cell for each in self.phases for cell in each.untriggered]
        self.untriggered = np.isin(np.arange(len(view_of_cell)), untriggered_cells)
        """By cell."""
        # The last entry stands for every label that is first seen later.
        self.cell_of_label = np.full(len(vocabulary.labels.names) + 1, -1)
        self.cell_of_label[list(cell_of_label)] = list(cell_of_label.values())
        every = (measure for each in self.phases for measure in each.measures.values())
        self.measures = {each.key: each for each in sorted(every, key=lambda each: each.adjusted)}
        # Exploratory metrics' types are named too, so that none hides among a flood of others.
        metrics = [metric for each in self.phases for metric in each.phase.metrics.values()]
        names = [EXPOSURE, *(name for metric in metrics for name in metric.events)]
        names += [each.phase.credited_event for each in self.phases if each.phase.merges_rankings]
        self.type_codes = {name: vocabulary.type_code(name) for name in dict.fromkeys(names)}
        self.type_names = {code: name for name, code in self.type_codes.items()}

    def _flags(self, views: list[int]) -> Flags:
        return np.isin(np.arange(len(self.start)), views)

    @cached_property
    def partial_measures(self) -> dict[str, Flags]:
        """The views of each measure that is not gathered for all of them."""
        views: dict[str, list[int]] = defaultdict(list)
        for cells in self.phases:
            for key, measure in cells.measures.items():
                views[key] += cells.views[:-1] if measure.totals[0].warmup_ms else cells.views
        return {key: self._flags(own) for key, own in views.items() if len(own) < self.running.sum()}

    @cached_property
    def means(self) -> list[Measure]:
        return [each for each in self.measures.values() if each.metric.kind != "quantile"]

    @cached_property
    def quantiles(self) -> dict[int, list[Measure]]:
        """By event type."""
        found = defaultdict(list)
        for each in self.measures.values():
            if each.metric.kind == "quantile":
                found[self.type_codes[each.totals[0].term.types[0]]].append(each)
        return found

    @cached_property
    def totals(self) -> list[Total]:
        return list(dict.fromkeys([OTHER_ARMS, *(total for each in self.means for total in each.totals)]))

    @cached_property
    def published(self) -> list[Total]:
        return [total for each in self.means for total in each.published]

    @cached_property
    def window_ends_ms(self) -> set[int]:
        return {each.metric.window.to_ms for each in self.measures.values() if each.metric.window}

    def is_of(self, total: Total, types: Ints) -> Flags:
        """Which of these codes are of an event type that the total reads."""
        found: Flags = reduce(np.logical_or, (types == self.type_codes[name] for name in total.term.types))
        return found

    def cells_of(self, labels: Ints) -> Ints:
        """-1 for an arm of no running phase."""
        return self.cell_of_label.take(labels, mode="clip")

    def exposures(self, events: Events) -> tuple[Ints, Ints, Ints]:
        """For each exposure to a running phase: its event, its cell and its member's key."""
        event, cell = events.labels.owners, self.cells_of(events.labels.items)
        if not (wanted := cell >= 0).all():
            event, cell = event[wanted], cell[wanted]
        key = events.unit[event] << VIEW_BITS | self.view_of_cell[cell]
        if not len(self.overridden) + len(self.excluded):
            return event, cell, key
        wanted = ~np.isin(key, self.overridden) & ~np.isin(events.unit, self.excluded)[event]
        return event[wanted], cell[wanted], key[wanted]


class Scope(NamedTuple):
    """A layout at a moment."""

    layout: Layout
    clock_ms: int
    """Windows that end after this are still open."""

    def measured(self, measure: Measure, since: Ints, view: Ints, rows: Ints) -> Flags | None:
        """Which of these rows of members the measure covers. None if it covers all."""
        kept = None
        if window := measure.metric.window:
            kept = since[rows] + window.to_ms <= self.clock_ms
        if (views := self.layout.partial_measures.get(measure.key)) is not None:
            kept = views[view[rows]] if kept is None else kept & views[view[rows]]
        return kept
