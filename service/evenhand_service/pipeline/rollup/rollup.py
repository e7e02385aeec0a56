"""The rollup's interface for the consumer: it takes records and config, and gives summary documents."""

import shutil
import time
from pathlib import Path
from typing import Any

import pyarrow as pa

from evenhand.config.model import Config
from evenhand.versions.model import Version
from evenhand_analysis.aggregates.summary import Summary
from evenhand_service.pipeline.rollup import serialization
from evenhand_service.pipeline.rollup.encoding import encode
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.incremental import IncrementalView
from evenhand_service.pipeline.rollup.layout import Layout, PhaseCells, PhaseSpec
from evenhand_service.pipeline.rollup.outlier_ids import UnitIds
from evenhand_service.pipeline.rollup.summaries import Summaries
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary
from evenhand_service.state import summary_documents

_BREAKDOWN_PAUSE = 500
"""Breakdowns are large, so after writing them out a partition waits this many times as long."""
_RECOMPUTE_PAUSE = 50
"""The same for recomputing to regain precision, which one unit could otherwise force with every batch."""


class Rollup:
    """Not thread-safe. Until results are first asked for it only stores events, so a rebuild is quick."""

    def __init__(self, scratch_dir: Path) -> None:
        shutil.rmtree(scratch_dir, ignore_errors=True)
        scratch_dir.mkdir(parents=True)
        self._directory = scratch_dir
        self._vocabulary = Vocabulary()
        self._units = Units(UnitIds(scratch_dir))
        self._events = EventIndex(scratch_dir)
        self._version: Version | None = None
        self._layout: Layout | None = None
        self._view: IncrementalView | None = None
        self._arrival = 0
        self._clock_ms = 0
        self._recompute_due_s = 0.0
        self._unwritten = _Unwritten()

    def configure(self, version: Version) -> None:
        if version is not self._version:
            self.lay_out([PhaseSpec.of(phase, version) for phase in version.phases], version.config)
            self._version = version

    def lay_out(self, phases: list[PhaseSpec], config: Config) -> None:
        """Of the config, only the metrics, dimensions and excluded units are read."""
        old, layout = self._layout, Layout(phases, config, self._vocabulary, self._units)
        self._layout = layout
        self._unwritten.mark_all(layout)
        if self._view and old and layout.extends(old):
            self._view.follow(layout)
        else:
            self._view = None

    def fold(self, table: pa.Table) -> None:
        if not len(table):
            return
        self._arrival += 1
        batch = encode(table, self._vocabulary, self._units, self._arrival)
        if self._view:
            self._view.add(batch)
        else:
            self._units.record(batch)
            self._events.append(batch)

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
        """The summary documents that have changed since the last call, or all."""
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
        if (started_s := time.monotonic()) >= unwritten.breakdowns_due_s and unwritten.breakdowns:
            cpu_s = time.thread_time()
            for cells, summaries in drain(unwritten.breakdowns):
                for dimension in layout.dimensions:
                    name = summary_documents.breakdown_name(cells.phase, dimension)
                    written[name] = _dump(cells, summaries.breakdown(dimension))
            unwritten.breakdowns_due_s = started_s + (time.thread_time() - cpu_s) * _BREAKDOWN_PAUSE
        return written

    def save(self, directory: Path, companion: object) -> None:
        """Checkpoint this rollup, with whatever must stay consistent with it, in a new directory."""
        serialization.save((self, companion), self._directory, directory)

    @staticmethod
    def load(directory: Path, scratch_dir: Path) -> "tuple[Rollup, Any]":
        """Read a checkpoint. Only code of the same `serialization.code_digest` may read it."""
        rollup, companion = serialization.load(directory, scratch_dir)
        return rollup, companion

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _current(self, layout: Layout) -> IncrementalView:
        eroded = self._view and any(each.eroded() for each in self._view.aggregates.accumulators())
        if self._view is None or (eroded and time.time() >= self._recompute_due_s):
            cpu_s = time.thread_time()
            self._view = None  # Frees the old one's memory first.
            self._view = IncrementalView(self._events, self._units, layout, self._clock_ms, self._arrival)
            self._unwritten.mark_all(layout)
            if eroded:
                self._recompute_due_s = time.time() + (time.thread_time() - cpu_s) * _RECOMPUTE_PAUSE
        return self._view


class _Unwritten:
    """The phases, by first view, whose documents are out of date."""

    def __init__(self) -> None:
        self.counts: set[int] = set()
        self.quantiles: set[int] = set()
        self.breakdowns: set[int] = set()
        self.refreshed = False
        self.breakdowns_due_s = 0.0

    def mark(self, views: set[int]) -> None:
        for pending in (self.counts, self.quantiles, self.breakdowns):
            pending |= views

    def mark_all(self, layout: Layout) -> None:
        self.counts, self.quantiles, self.breakdowns = set(), set(), set()
        self.mark({cells.view for cells in layout.phases})
        self.refreshed, self.breakdowns_due_s = True, 0.0


def _dump(cells: PhaseCells, summary: Summary) -> bytes:
    return summary_documents.dump(summary, list(cells.measures))
