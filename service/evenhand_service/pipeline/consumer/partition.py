"""One partition in a consumer: its rollup, its position in the log, and the records not yet archived."""

import logging
import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from evenhand_analysis.aggregates.measures import RECENT_MS, PhaseSpec
from evenhand_service.pipeline.archive.files import EventFile
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.manifest import Compacted
from evenhand_service.pipeline.archive.parquet import Contents, Cursor
from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.pipeline.consumer.archiver import Archiver, PendingFile
from evenhand_service.pipeline.consumer.coverage import Coverage
from evenhand_service.pipeline.consumer.manifest_watch import Archived
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.loss_log import Missing
from evenhand_service.state.partition_status import Status

log = logging.getLogger(__name__)

FOLD_RECORDS = 65_536


class Progress(NamedTuple):
    """What a checkpoint holds beside the rollup."""

    position: int
    cursor: Cursor
    gaps: list[Missing]
    redeliveries: HighWaterMarks
    last_record: tuple[str, int] | None
    """Its source and seq."""
    coverage: Coverage


class Partition:
    """The rollup holds the new records before `position`, less the `gaps`, as far back as `coverage` says."""

    def __init__(self, number: int, rollup: Rollup, archiver: Archiver, tombstones: Tombstones) -> None:
        self.number = number
        self.rollup = rollup
        self.writer = secrets.token_hex(8)
        self.position = 0
        self.cursor = Cursor()
        self.gaps: list[Missing] = []
        self.pending: PendingFile | None = None
        self.fence = 0
        """The highest position that any consumer is known to have published. The store refuses lower ones."""
        self.lag: int | None = None
        self.as_of_ms: int | None = None
        self.refreshed_ms = 0
        self.checkpointed_position = 0
        self.coverage = Coverage()
        self.compacted_position = 0
        """How far compaction had come when the rollup last read compacted files."""
        self.erasures_done = 0
        """How many erasures have left its files and checkpoints too."""
        self.fits_ms = 0
        """It has loaded every fit that history had published by then."""
        self.withheld = False
        """A running phase needs older events than the rollup has."""
        self.redeliveries = HighWaterMarks()
        self._tombstones = tombstones
        self._last_record: tuple[str, int] | None = None
        self._archiver = archiver

    @property
    def progress(self) -> Progress:
        return Progress(
            self.position, self.cursor, self.gaps, self.redeliveries, self._last_record, self.coverage
        )

    def resume(self, progress: Progress) -> None:
        self.position, self.cursor, self.gaps, self.redeliveries, self._last_record, self.coverage = progress
        self.checkpointed_position = self.position

    def configure(self, running: list[PhaseSpec]) -> None:
        self.rollup.configure(running)
        started_ms = min((phase.started_ms for phase in running), default=math.inf)
        self.withheld = started_ms - RECENT_MS < self.coverage.horizon_ms

    def pass_compacted(self, compacted: Compacted) -> None:
        """Move to the end of what has been compacted, once the rollup has those events."""
        gaps: list[Missing] = list(compacted.gaps)
        still_lost = sum(len(range(gap.start, min(gap.end, self.position))) for gap in compacted.gaps)
        if still_lost < sum(gap.records for gap in self.gaps):
            # A file that it skipped has been put back. Keeping the gap brings about a rebuild.
            gaps = [*self.gaps, *(gap for gap in compacted.gaps if gap.end > self.position)]
        self.position, self.cursor, self.gaps = compacted.position, compacted.cursor, gaps
        self.compacted_position = compacted.position
        self.redeliveries = HighWaterMarks(compacted.high_water_marks)
        self._last_record = next(iter(compacted.high_water_marks.items()), None)
        self.coverage = self.coverage._replace(gaps=tuple(gaps))

    def replay(self, file: EventFile, contents: Contents) -> None:
        """Count a file of the inbox, which must begin at or before `position`."""
        for table in contents.tables(coded=True):
            self._fold(self._unerased(self.redeliveries.admit(table)))
        self.position, self.cursor = file.end, contents.cursor

    @property
    def flushed_position(self) -> int:
        return self.pending.start if self.pending else self.position

    def adopt(self, rebuilt: "Partition") -> None:
        """Take the rollup of a copy that has read the archive at least up to `flushed_position`."""
        if self.pending and self.pending.tables:
            # Batch by batch, a busy unit would be recomputed many times.
            table = pa.concat_tables(self.pending.tables).combine_chunks()
            rebuilt._fold(rebuilt._unerased(rebuilt.redeliveries.admit(table)))
        self.rollup.close()
        self.rollup, self.coverage, self.gaps = rebuilt.rollup, rebuilt.coverage, rebuilt.gaps
        self.compacted_position = rebuilt.compacted_position
        self.checkpointed_position = 0
        # As a new writer it must publish everything, which clears ended phases from the store.
        self.writer = rebuilt.writer

    def erase(self, archived: Archived) -> None:
        """Apply the erasures that are new to it."""
        erasures, applied = archived.manifest.erasures, self.coverage.erasures
        if len(erasures) <= applied:
            return
        for erasure, keys in zip(erasures[applied:], archived.erased_keys[applied:], strict=True):
            self.rollup.erase(keys, erasure.until_ms)
        self._tombstones = archived.tombstones
        self.coverage = self.coverage._replace(erasures=len(erasures))
        self.checkpointed_position = 0
        if pending := self.pending:
            pending.tables[:] = (self._unerased(table).select(table.column_names) for table in pending.tables)
            pending.set_aside[:] = (line for line in pending.set_aside if not self._tombstones.holds(line))

    def ingest(self, table: pa.Table, set_aside: Sequence[bytes] = (), *, end: int | None = None) -> None:
        """Count and archive what is new, and move to `end`. Without one, positions count the records."""
        table = self.redeliveries.admit(table)
        if end is None:
            end = self.position + table.num_rows + len(set_aside)
        if end == self.position:
            return
        pending = self.pending = self.pending or PendingFile(self.position)
        self.position = end
        if set_aside:
            if not pending.set_aside:
                log.warning(
                    "Partition %d holds records that are not its own: setting them aside", self.number
                )
            pending.set_aside += (line for line in set_aside if not self._tombstones.holds(line))
            pending.size_bytes += sum(map(len, set_aside)) + 64 * len(set_aside)
            self.update_cursor(set_aside=self.cursor.set_aside + len(set_aside), set_aside_ms=now_ms())
        if (keyed := self._unerased(table)).num_rows:
            pending.tables.append(table := keyed.select(table.column_names))
            pending.size_bytes += table.nbytes
            self.update_cursor(latest_ms=max(self.cursor.latest_ms, pc.max(table["time"]).value))
            self._fold(keyed)

    def update_cursor(self, **fields: int | None) -> None:
        self.cursor = self.cursor.model_copy(update=fields)

    def skip_to(self, position: int, until_ms: int | None = None) -> None:
        """Report the records before `position` as lost, and let compaction pass over them."""
        lost = position - self.position
        if lost <= 0:
            return
        log.error(
            "Partition %d has lost %d records: positions %d to %d are in neither its archive nor its log",
            *(self.number, lost, self.position, position),
        )
        self.flush()
        until_ms = until_ms or now_ms()
        since_ms = min(self.cursor.latest_ms, until_ms)
        self.gaps.append(gap := Missing(kind="lost", records=lost, since_ms=since_ms, until_ms=until_ms))
        self._archiver.submit_gap(EventFile(self.number, self.position, position), gap)
        self.position = position

    def switch_log(self, offset: int | None) -> None:
        """Continue from `offset` of a different log, such as a recreated topic.

        Positions never go back, so files stay in order and the fence is cleared. An empty file, one position
        long, persists the change.
        """
        self.flush()
        self.skip_to(max(self.fence, self.position + (self.lag or 0)))
        self.pending = PendingFile(self.position)
        self.position += 1
        self.lag = None
        self.update_cursor(base=None if offset is None else self.position - offset, anchor=None)
        self.flush()

    def measure(self, lag: int, time_ms: int) -> None:
        """At `time_ms`, the log held `lag` records beyond the present position."""
        self.lag = lag
        if not lag:
            self.as_of_ms = time_ms

    def refresh(self, time_ms: int) -> None:
        """Windows close by a watermark, how far the log has been read, so none closes before its events."""
        read_ms = min(time_ms, self.cursor.latest_ms if self.as_of_ms is None else self.as_of_ms)
        if self.rollup.refresh_due(read_ms):
            self.rollup.refresh(read_ms)
        self.refreshed_ms = time_ms

    def flush(self) -> None:
        if pending := self.pending:
            self.update_cursor(opened_ms=pending.opened_ms)
            self._archiver.submit(EventFile(self.number, pending.start, self.position), pending, self.cursor)
            self.pending = None

    def close(self) -> None:
        self.flush()
        self.rollup.close()

    @property
    def publishable(self) -> bool:
        """Whether it has caught up with its log, or at least with what was published before."""
        if self.lag is None or self.position < self.fence or self.withheld:
            return False
        return self.as_of_ms is not None or self.fence > 0

    def status(self, version: int) -> Status:
        return Status(
            position=self.position,
            version=version,
            as_of_ms=self.as_of_ms,
            refreshed_ms=self.refreshed_ms,
            lag=self.lag or 0,
            gaps=(*self.gaps, *self.coverage.losses()),
            set_aside=self.cursor.set_aside,
            set_aside_ms=self.cursor.set_aside_ms,
            imports=self.coverage.imports,
            erasures=self.erasures_done,
            fits_ms=self.fits_ms,
        )

    def _unerased(self, table: pa.Table) -> pa.Table:
        """With their keys."""
        return self._tombstones.filter(with_keys(table))

    def _fold(self, table: pa.Table) -> None:
        if table.num_rows:
            self._last_record = table["source"][-1].as_py(), table["seq"][-1].as_py()
        for start in range(0, table.num_rows, FOLD_RECORDS):
            self.rollup.fold(table.slice(start, FOLD_RECORDS))
