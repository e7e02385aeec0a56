"""The rollup's interface for the consumer: it takes records and config, and gives summary documents."""

import shutil
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.moments import AutomaticCap
from evenhand_analysis.aggregates.summary import Summary
from evenhand_service.pipeline.archive.predictions import Predictions
from evenhand_service.pipeline.rollup import serialization
from evenhand_service.pipeline.rollup.encoding import encode
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.incremental import IncrementalView
from evenhand_service.pipeline.rollup.layout import Gathered, Layout, PhaseCells
from evenhand_service.pipeline.rollup.summaries import Summaries
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import LISTED_TYPES, Vocabulary
from evenhand_service.state import summary_documents

_RECOMPUTE_PAUSE = 50
"""One unit could force a recomputation with every batch, so the next waits this many times as long."""
_MAX_ENDED = 200


class Rollup:
    """Not thread-safe. Until results are first asked for it only stores events, so a rebuild is quick."""

    def __init__(self, scratch_dir: Path) -> None:
        shutil.rmtree(scratch_dir, ignore_errors=True)
        scratch_dir.mkdir(parents=True)
        self._directory = scratch_dir
        self._vocabulary = Vocabulary()
        self._units = Units()
        self._events = EventIndex(scratch_dir)
        self._events_by_day: Counter[int] = Counter()
        self._phases: list[PhaseSpec] | None = None
        self._layout: Layout | None = None
        self._view: IncrementalView | None = None
        self._arrival = 0
        self._clock_ms = 0
        self._recompute_due_s = 0.0
        self._unwritten = _Unwritten()
        self.fits: dict[str, object] = {}
        """For each running phase, the token of the predictions and caps that it has. Empty for none."""
        self.lacks_measures = False
        """A running phase has gained a deciding metric, which only a rebuild can count."""
        self.counts_erased = False
        """An erased unit had so many events that only a rebuild can take it out of the sums."""

    def configure(self, running: list[PhaseSpec]) -> None:
        """It never stops to count old events for a new measure: that is left to a rebuild."""
        if running is not self._phases:
            self._lay_out(running)

    def _lay_out(self, running: list[PhaseSpec]) -> None:
        self._phases = running
        gathered = Gathered.following(self._view.scope.layout.gathered, running) if self._view else None
        if gathered is None:
            self._view, gathered = None, [Gathered(phase, phase.live) for phase in running]
        self._layout = layout = Layout(gathered, self._vocabulary, self._units)
        if self._view:
            renamed = layout.type_names.keys() ^ self._view.scope.layout.type_names.keys()
            # The sums so far have such a type's events on the other side of `(other)`.
            self._view.deferred |= any(code > LISTED_TYPES for code in renamed)
            self._view.follow(layout)
        self.fits = {phase.key: self.fits.get(phase.key, ()) if self._view else () for phase in running}
        self._unwritten.mark_all(layout)
        self.lacks_measures = any(len(cells.measures) < len(cells.phase.live) for cells in layout.phases)

    @property
    def worn(self) -> bool:
        """Whether some sums are waiting to be counted again, or many ended phases still hold cells."""
        if self._view is None:
            return False
        layout = self._view.scope.layout
        return self._view.deferred or len(layout.gathered) > len(layout.phases) + _MAX_ENDED

    def fold(self, table: pa.Table) -> None:
        """Count some records, which have their keys."""
        if not len(table):
            return
        self._arrival += 1
        unit_types = len(self._vocabulary.unit_types.names)
        batch = encode(table, self._vocabulary, self._units, self._arrival)
        # Excluded ids are excluded in each unit type, so also in one that is new.
        if self._phases and self._phases[0].excluded and len(self._vocabulary.unit_types.names) > unit_types:
            self._lay_out(self._phases)
        days, counts = np.unique(batch.time // DAY_MS, return_counts=True)
        self._events_by_day.update(dict(zip(days.tolist(), counts.tolist(), strict=True)))
        if self._view:
            self._view.add(batch)
        else:
            self._units.record(batch)
            self._events.append(batch)

    def adjust(
        self, phase_key: str, token: object, predictions: Predictions | None, caps: Mapping[str, AutomaticCap]
    ) -> None:
        """Take history's latest fit of a running phase. A member that it lacks has no covariates."""
        assert self._layout
        [cells] = (each for each in self._layout.phases if each.phase.key == phase_key)
        self._current(self._layout).adjust(cells, predictions, caps)
        self.fits[phase_key] = token

    def events_before(self, midnight_ms: float) -> int:
        return sum(count for day, count in self._events_by_day.items() if day * DAY_MS < midnight_ms)

    @property
    def first_midnight_ms(self) -> int | None:
        """The date of its oldest event."""
        return min(self._events_by_day) * DAY_MS if self._events_by_day else None

    def erase(self, unit_keys: Ints, until_ms: int) -> None:
        """These units' events up to that time leave the results at once, and the files through `purge`."""
        units = np.flatnonzero(np.isin(self._units["key"], unit_keys))
        if self._view:
            self.counts_erased |= not self._view.erase(units, until_ms)
        else:
            self._events.erase(units, until_ms)

    def purge(self) -> bool:
        """Rewrite one file that holds erased events. False if there was none."""
        return self._events.purge()

    def merge(self) -> bool:
        """Take one step towards fewer places to look for a unit's events. False if none is due."""
        return self._events.merge(everything=self._view is None)

    def refresh_due(self, now_ms: int) -> bool:
        if self._layout is None:
            return False
        return self._view is None or bool(self._unwritten.quantiles) or self._view.refresh_due(now_ms)

    def refresh(self, now_ms: int) -> None:
        """Recompute what is too costly to keep current: quantile metrics and windows."""
        self._clock_ms = max(self._clock_ms, now_ms)
        if self._layout:
            self._current(self._layout).refresh(self._clock_ms)
            self._unwritten.refreshed = True

    def documents(self, whole: bool) -> dict[str, bytes]:
        """The running phases' summary documents that have changed since the last call, or all."""
        layout, unwritten = self._layout, self._unwritten
        if layout is None:
            return {}
        aggregates = self._current(layout).aggregates
        if whole:
            unwritten.mark_all(layout)
        changed = aggregates.changed_views
        unwritten.mark({cells.view for cells in layout.phases if changed.intersection(cells.views)})
        changed.clear()

        def drain(views: set[int]) -> list[tuple[PhaseCells, Summaries]]:
            stale = [cells for cells in layout.phases if cells.view in views]
            views.clear()
            return [(cells, Summaries(aggregates, layout, cells, self._units)) for cells in stale]

        written = {}
        for cells, summaries in drain(unwritten.counts):
            written[summary_documents.counts_name(cells.phase)] = _dump(cells, summaries.counts())
        if unwritten.refreshed:
            unwritten.refreshed = False
            for cells, summaries in drain(unwritten.quantiles):
                written[summary_documents.quantiles_name(cells.phase)] = _dump(cells, summaries.refreshed())
        return written

    def save(self, directory: Path, companion: object) -> None:
        """Checkpoint this rollup, with whatever must stay consistent with it, in a new directory."""
        serialization.save((self, companion), self._directory, directory)

    @staticmethod
    def load(directory: Path, scratch_dir: Path) -> "tuple[Rollup, Any]":
        """Read a checkpoint of the current `serialization.LAYOUT`. Raises ValueError if it is damaged."""
        rollup, companion = serialization.load(directory, scratch_dir)
        return rollup, companion

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _current(self, layout: Layout) -> IncrementalView:
        eroded = self._view and any(each.eroded() for each in self._view.aggregates.accumulators())
        if self._view is None or (eroded and time.time() >= self._recompute_due_s):
            cpu_s = time.thread_time()
            self._view = IncrementalView(
                self._events, self._units, layout, self._clock_ms, self._arrival, self._view
            )
            self._unwritten.mark_all(layout)
            if eroded:
                self._recompute_due_s = time.time() + (time.thread_time() - cpu_s) * _RECOMPUTE_PAUSE
        return self._view


class _Unwritten:
    """The phases, by first view, whose documents are out of date."""

    def __init__(self) -> None:
        self.counts: set[int] = set()
        self.quantiles: set[int] = set()
        self.refreshed = False

    def mark(self, views: set[int]) -> None:
        self.counts |= views
        self.quantiles |= views

    def mark_all(self, layout: Layout) -> None:
        self.counts, self.quantiles = set(), set()
        self.mark({cells.view for cells in layout.phases})
        self.refreshed = True


def _dump(cells: PhaseCells, summary: Summary) -> bytes:
    return summary_documents.dump(summary, list(cells.measures))
