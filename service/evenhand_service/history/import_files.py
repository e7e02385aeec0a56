"""The command's side of an import: checking and staging the files, and following the writer."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evenhand.bucketing import murmur
from evenhand.durations import DAY_MS
from evenhand.errors import InvalidInput, Unavailable
from evenhand.versions.model import Version
from evenhand_service.history.catch_up import POLL_S
from evenhand_service.history.import_rows import EventTable, event_tables
from evenhand_service.history.imports import apply, apply_staged
from evenhand_service.history.installation import Installation, Show
from evenhand_service.history.staging import Outcome, Staging
from evenhand_service.people.audit import ImportNotice
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.horizon import horizon_ms
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from evenhand_service.tables.options import ReadOptions

BUFFER_BYTES = 32 << 20
"""Rows are staged whenever this many are held. Two such buffers are in memory at a time."""
PATIENCE_S = 60


@dataclass
class Counts:
    read: int = 0
    new: int = 0
    already_present: int = 0
    erased: int = 0
    older_than_retention: int = 0


def import_files(
    installation: Installation,
    paths: Sequence[Path],
    ignored: Collection[str],
    wait_s: float,
    show: Show,
    **options: Unpack[ReadOptions],
) -> Counts:
    if installation.running:
        installation.catch_up(wait_s, show)
    version, counts = installation.version(), Counts()
    tables = [table for path in paths for table in event_tables(path, version, ignored, options)]
    oldest_ms = _oldest_kept_ms(installation.archive, version)
    staging = Staging.new(installation.archive)
    try:
        files = _stage(_rows(tables, oldest_ms, counts, show), staging, installation.partitions)
        if files:
            # First, so that no import can happen without its entry.
            name = paths[0].name.encode(errors="replace").decode()
            installation.server.record_import(
                ImportNotice(rows=counts.read, files=len(paths), first_file=name)
            )
    except BaseException:
        staging.remove()
        raise
    if files:
        staging.complete(files)
        outcome = (
            _follow(installation, staging, wait_s or PATIENCE_S, show)
            if installation.running
            else _write(installation, staging, show)
        )
        staging.forget_outcome()
        if outcome.error:
            raise InvalidInput(f"Nothing was imported. {outcome.error.rstrip('.')}.")
        counts.new, counts.already_present = outcome.new, outcome.rows - outcome.new
        counts.erased = counts.read - counts.older_than_retention - outcome.rows
    return counts


def _oldest_kept_ms(archive: Archive, version: Version | None) -> int:
    """What retention has trimmed, or will trim as soon as a server runs."""
    trimmed_ms = archive.manifest().trimmed_before_ms
    if version is None or (retention_ms := version.config.retention_ms) is None:
        return trimmed_ms
    snapshot = Snapshot(archive)
    horizons = (
        horizon_ms(phase.started_ms, snapshot.first_exposure_ms(phase.key)) for phase in version.phases
    )
    return max(trimmed_ms, min([now_ms() - retention_ms, *horizons]) // DAY_MS * DAY_MS)


def _rows(tables: Sequence[EventTable], oldest_ms: int, counts: Counts, show: Show) -> Iterator[pa.Table]:
    sizes = [table.size_bytes for table in tables]
    for number, table in enumerate(tables):
        for rows in table.records(now_ms()):
            counts.read += len(rows)
            done_bytes = sum(sizes[:number]) + sizes[number] * (table.share_read or 0)
            known = table.share_read is not None or len(tables) > 1
            show(f"Checked {counts.read:,} rows", done_bytes / sum(sizes) if known else None)
            kept = pc.greater_equal(rows["time"].cast(pa.int64()), oldest_ms).combine_chunks()
            counts.older_than_retention += kept.false_count
            if kept.true_count:
                yield rows.filter(kept) if kept.false_count else rows


def _stage(tables: Iterable[pa.Table], staging: Staging, partitions: int) -> int:
    """Returns the number of files. One buffer is written while the next is read."""
    files, writing = 0, list[Future[None]]()
    with ThreadPoolExecutor(1) as thread:
        for buffer in _buffers(tables, partitions):
            while writing:
                writing.pop().result()
            for partition, parts in buffer.items():
                rows = pa.concat_tables(parts, promote_options="default")
                writing.append(thread.submit(staging.write, partition, files, rows))
                files += 1
    for last in writing:
        last.result()
    return files


def _buffers(tables: Iterable[pa.Table], partitions: int) -> Iterator[dict[int, list[pa.Table]]]:
    """By partition. A batch is split while it is still in the processor's cache."""
    held, size_bytes = defaultdict[int, list[pa.Table]](list), 0
    for table in tables:
        numbers = _partition_numbers(table["unit"], partitions)
        ordered, start = table.take(np.argsort(numbers, kind="stable")), 0
        for partition, rows in enumerate(np.bincount(numbers).tolist()):
            if rows:
                held[partition].append(ordered.slice(start, rows))
                start += rows
        if (size_bytes := size_bytes + table.nbytes) >= BUFFER_BYTES:
            yield held
            held, size_bytes = defaultdict(list), 0
    yield held


def _partition_numbers(units: pa.ChunkedArray, partitions: int) -> NDArray[np.uint16]:
    """As `records.unit_hash`, once for each unit."""
    coded = units.combine_chunks().dictionary_encode()
    distinct = coded.dictionary.cast(pa.binary()).to_numpy(zero_copy_only=False).tolist()
    hashes = np.fromiter(map(murmur, distinct), np.uint32, len(distinct))
    numbers: NDArray[np.uint16] = (hashes % partitions).astype(np.uint16)[coded.indices.to_numpy()]
    return numbers


def _write(installation: Installation, staging: Staging, show: Show) -> Outcome:
    writer = ArchiveWriter(installation.archive)
    apply(writer, staging, partial(show, "Adding the events"))
    # This finishes or sweeps what any command that was killed has left.
    apply_staged(writer, installation.archive)
    return staging.outcome()


def _follow(installation: Installation, staging: Staging, patience_s: float, show: Show) -> Outcome:
    """Waits for as long as something moves. A server that restarts meanwhile is waited for too."""
    last, share_done, failure = None, 0.0, ""
    began_at = moved_at = time.monotonic()
    while True:
        outcome, manifest = staging.outcome(), installation.archive.manifest()
        if outcome.finished and outcome.error:
            return outcome
        share_done = max(share_done, outcome.share_done or 0)
        failure = f" ({outcome.error})" if outcome.error else failure
        awaited, updated = f"the server has not added them{failure}", None
        try:
            state = installation.state()
        except (InvalidInput, Unavailable) as error:
            awaited = f"the server cannot be followed ({error})"
        else:
            if outcome.finished:
                needed = [each.id for each in manifest.imports].index(staging.id) + 1
                updated = sum(each is not None and each.imports >= needed for each in state.partitions)
                if updated == installation.partitions or not state.configured:
                    return outcome
                awaited = "they are in the archive, but not yet in every partition's results"
        if updated is None:
            show("Adding the events", share_done)
        else:
            show("Updating the results", updated / installation.partitions)
        # Until it begins, the import is queued behind other work on the manifest, which counts as moving.
        queued = outcome == Outcome()
        if (now := (share_done, outcome.finished, updated, manifest if queued else None)) != last:
            last, moved_at = now, time.monotonic()
        # The last steps of a large import report nothing, and take time in proportion to the first.
        elif (still_s := time.monotonic() - moved_at) > patience_s + (moved_at - began_at):
            raise InvalidInput(
                f"The rows are checked and staged, but after {still_s:.0f} s {awaited}. The import goes on "
                "by itself: see `evenhand status`. Running it again is safe."
            )
        time.sleep(min(1, max(POLL_S, (time.monotonic() - began_at) / 20)))
