"""The whole history of some units, put through the rollup's deduplication, enrolment and attribution."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_service.pipeline.rollup.attribution import Attribution
from evenhand_service.pipeline.rollup.duplicate_event_ids import deduplicate
from evenhand_service.pipeline.rollup.encoding import encode
from evenhand_service.pipeline.rollup.enrolment import enrol
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.layout import NEVER, Layout, PhaseSpec, Scope, Total
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary


class _UncappedVocabulary(Vocabulary):
    """A shard is small enough to keep every value of a dimension."""

    def value_code(self, pair: str) -> int:
        return self.values.code(pair)


class Shard:
    def __init__(self, records: pa.Table, version: Version) -> None:
        self._records, self.version = records.combine_chunks(), version
        self.vocabulary, self.units = _UncappedVocabulary(), Units()
        # As if each record had come in a batch of its own, so that an event's arrival is its row.
        rows: Any = np.arange(len(records))
        encoded = encode(self._records.drop_columns("linked_arms"), self.vocabulary, self.units, rows)
        self.events = deduplicate(encoded, self.vocabulary)
        phases = [PhaseSpec.of(phase, version) for phase in version.phases]
        self.layout = Layout(phases, version.config, self.vocabulary, self.units)

    def records(self, events: Events, chosen: Ints, columns: list[str]) -> pa.Table:
        return self._records.select(columns).take(events.arrival[chosen])


class View:
    """A shard's units and events in one phase, from each unit's first exposure or from its trigger."""

    def __init__(self, shard: Shard, phase: Phase, triggered: bool, now_ms: int) -> None:
        layout = shard.layout
        self.cells = next(cells for cells in layout.phases if cells.phase.key == phase.key)
        running = phase.ended_ms is None
        self._own = self.cells.triggered if triggered else self.cells.exposed
        views = np.isin(
            np.arange(len(layout.end)), [self.cells.view, self.cells.view + bool(self.cells.triggered)]
        )
        self.scope = Scope(layout, views, self.cells.measures, now_ms if running else NEVER, live=running)
        self.members = enrol(shard.events, self.scope)
        self._attribution = Attribution(shard.events, self.members, self.scope)
        self.credited = [
            (events, row[own], event[own])
            for events, row, event in self._attribution.credited()
            for own in [np.isin(self.members.cell[row], self._own)]
        ]
        """Blocks of events, each with the member's row that it counts for."""

    @cached_property
    def rows(self) -> Ints:
        """The indices of the enrolled units that are in this view."""
        return np.flatnonzero(np.isin(self.members.cell, self._own))

    def arms(self, rows: Ints) -> pa.Array:
        names = pa.array(list(self.cells.phase.labels))
        return names.take(self.members.cell[rows] - self._own.start)

    def total(self, total: Total) -> Floats:
        """The value of this total for each of `rows`."""
        found = self._attribution.totals.get(total)
        return np.zeros(len(self.rows)) if found is None else found[self.rows]
