"""Checkpoints of partitions on the local disk, so that a restart need not replay the whole archive.

A checkpoint is only a cache. It is validated against the archive before use, and may be deleted at any time.
"""

import hashlib
import logging
import math
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import pairwise
from pathlib import Path

import pyarrow.compute as pc

from evenhand_service.pipeline.archive.files import Archive, EventFile, chain
from evenhand_service.pipeline.archive.manifest import Erasure, Import, Manifest
from evenhand_service.pipeline.consumer.archiver import Archiver
from evenhand_service.pipeline.consumer.coverage import Coverage
from evenhand_service.pipeline.consumer.partition import Partition, Progress
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.pipeline.rollup.serialization import LAYOUT
from evenhand_service.runtime.disk import sync
from evenhand_service.runtime.threads import JobThread

log = logging.getLogger(__name__)

MIN_RECORDS = 100_000
"""Fewer than this are as quickly read from the archive."""
TIME_SHARE = 0.04
_STEP_S = 0.3
_BEHIND_SHARE = 0.4
"""Catching up is slower than a full rebuild, so a checkpoint may be behind by this share of its events."""


class Checkpoints:
    def __init__(self, root: Path, scratch: Path, archiver: Archiver) -> None:
        self._directory = root / f"layout-{LAYOUT}"
        self._scratch, self._archiver = scratch, archiver
        self._thread = JobThread("checkpoints")
        self._thread.submit(lambda: _remove(path for path in root.glob("*") if path != self._directory))
        self._due_at = 0.0
        self._trimmed_before_ms = 0

    def offer(self, partitions: Iterable[Partition], manifest: Manifest) -> None:
        """Checkpoint partitions, the most outdated first, using at most TIME_SHARE of the time."""
        if (started := time.monotonic()) >= self._due_at:
            self.save(partitions, manifest, _STEP_S)
            self._due_at = started + (time.monotonic() - started) / TIME_SHARE

    def save(self, partitions: Iterable[Partition], manifest: Manifest, within_s: float) -> None:
        deadline = time.monotonic() + within_s
        clean = (each for each in partitions if each.erasures_done == each.coverage.erasures)
        known = (each for each in clean if not _is_ahead(each.coverage, manifest))
        added = {each: each.position - each.checkpointed_position for each in known}
        for partition, records in Counter(added).most_common():
            if records < MIN_RECORDS or time.monotonic() > deadline:
                return
            partition.flush()
            partition.checkpointed_position = partition.position
            staging = self._scratch / secrets.token_hex(8)
            try:
                partition.rollup.save(staging, partition.progress)
            except OSError as error:
                log.warning("Cannot write the checkpoint of partition %d: %s", partition.number, error)
                _remove([staging])
                return
            applied, first_ms = _applied(partition.coverage, manifest), partition.rollup.first_midnight_ms
            name = f"{partition.position:020d}-{applied}-{first_ms or 0}-{staging.name}"
            self._finish(staging, partition.number, name)

    def load(
        self, number: int, archive: Archive, manifest: Manifest, horizon_ms: int
    ) -> tuple[Rollup, Progress] | None:
        for path in sorted(self._directory.glob(f"{number}/*"))[-1:]:
            scratch = self._scratch / secrets.token_hex(8)
            try:
                rollup, progress = Rollup.load(path, scratch)
                behind = _records_since(progress, number, archive, manifest)
                reaches = progress.coverage.advanced(manifest, number, horizon_ms).horizon_ms <= horizon_ms
                same_past = f"-{_applied(progress.coverage, manifest)}-" in path.name
                if same_past and reaches and behind <= _BEHIND_SHARE * rollup.events_before(math.inf):
                    return rollup, progress
            except Exception as error:
                log.warning("Cannot use the checkpoint of partition %d: %r", number, error)
            _remove([scratch])
        return None

    def discard_before(self, erasures: tuple[Erasure, ...]) -> Future[None]:
        """Delete those that lack one of these erasures. It also waits for the files flushed so far."""
        archived, digest = self._archiver.barrier(), _digest(erasures)

        def discard() -> None:
            _remove(path for path in self._directory.glob("*/*") if path.name.split("-")[1] != digest)
            archived.result()

        return self._thread.submit(discard)

    def trim(self, before_ms: int) -> None:
        """Delete those with earlier events. Nothing else would replace one of a partition that has moved."""

        def discard() -> None:
            _remove(path for path in self._directory.glob("*/*") if int(path.name.split("-")[-2]) < before_ms)

        if before_ms != self._trimmed_before_ms:
            self._trimmed_before_ms = before_ms
            self._thread.submit(discard)

    def close(self, wait_s: float) -> None:
        self._thread.stop(wait_s)

    def _finish(self, staging: Path, number: int, name: str) -> None:
        """Rename a checkpoint into place once it is synced and the archive holds all of its records."""
        archived = self._archiver.barrier()

        def finish() -> None:
            archived.result()
            directory = self._directory / str(number)
            older = list(directory.glob("*"))
            try:
                for path in (*staging.iterdir(), staging):
                    sync(path)
                directory.mkdir(parents=True, exist_ok=True)
                staging.rename(directory / name)
            except OSError as error:
                log.warning("Cannot write the checkpoint of partition %d: %s", number, error)
                older = [staging]
            _remove(older)

        self._thread.submit(finish)


def _is_ahead(coverage: Coverage, manifest: Manifest) -> bool:
    return coverage.imports > len(manifest.imports) or coverage.erasures > len(manifest.erasures)


def _applied(coverage: Coverage, manifest: Manifest) -> str:
    """Which erasures and imports it has. After a restore, the same numbers can stand for others."""
    erasures, imports = manifest.erasures[: coverage.erasures], manifest.imports[: coverage.imports]
    return f"{_digest(erasures)}-{_digest(imports)}"


def _digest(changes: Iterable[Erasure | Import]) -> str:
    return hashlib.sha256("".join(each.model_dump_json() for each in changes).encode()).hexdigest()[:16]


def _records_since(progress: Progress, number: int, archive: Archive, manifest: Manifest) -> float:
    """How far the archive has come since. Infinite unless it has the checkpoint's gaps and last record."""
    compacted = manifest.compacted(number)
    files = chain(archive.files(number), compacted.position)
    behind = max([compacted.position, *(file.end for file in files)]) - progress.position
    if behind < 0 or _is_ahead(progress.coverage, manifest) or not progress.last_record:
        return math.inf
    source, seq = progress.last_record
    lost, archived_lost = (sum(gap.records for gap in each.gaps) for each in (progress, compacted))
    files = [file for file in files if file.start < progress.position]
    archived_lost += sum(
        max(0, b.start - a.end) for a, b in pairwise([EventFile(0, 0, compacted.position), *files])
    )
    wanted = (pc.field("seq") == seq) & (pc.field("source") == source)
    holds_last = compacted.high_water_marks.get(source, -1) >= seq or any(
        table.filter(wanted).num_rows for file in reversed(files) for table in archive.read(file).tables()
    )
    return behind if holds_last and lost == archived_lost else math.inf


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
