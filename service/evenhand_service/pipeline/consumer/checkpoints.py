"""Checkpoints of partitions on the local disk, so that a restart need not replay the whole archive.

A checkpoint is only a cache. It is validated against the archive before use, and may be deleted at any time.
"""

import logging
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import pyarrow.compute as pc

from evenhand_service.pipeline.archive.files import Archive, EventFile, chain
from evenhand_service.pipeline.consumer.archiver import Archiver
from evenhand_service.pipeline.consumer.partition import Partition, Progress
from evenhand_service.pipeline.rollup import Rollup
from evenhand_service.pipeline.rollup.serialization import code_digest
from evenhand_service.runtime.disk import sync
from evenhand_service.runtime.threads import JobThread

log = logging.getLogger(__name__)

MIN_RECORDS = 100_000
"""Fewer than this are as quickly read from the archive."""
TIME_SHARE = 0.04
_STEP_S = 0.3
_FRESH_SHARE = 0.7
"""Catching up is slower than a full rebuild, so a checkpoint must cover this share of the archive."""


class Checkpoints:
    def __init__(self, root: Path, scratch: Path, archiver: Archiver) -> None:
        self._directory = root / code_digest()
        self._scratch, self._archiver = scratch, archiver
        self._thread = JobThread("checkpoints")
        self._thread.submit(lambda: _remove(path for path in root.glob("*") if path != self._directory))
        self._due_at = 0.0

    def offer(self, partitions: Iterable[Partition]) -> None:
        """Checkpoint flushed partitions, the most outdated first, using at most TIME_SHARE of the time."""
        if (started := time.monotonic()) >= self._due_at:
            self.save(partitions, _STEP_S)
            self._due_at = started + (time.monotonic() - started) / TIME_SHARE

    def save(self, partitions: Iterable[Partition], within_s: float) -> None:
        deadline = time.monotonic() + within_s
        added = {each: each.position - each.checkpointed_position for each in partitions if not each.pending}
        for partition, records in Counter(added).most_common():
            if records < MIN_RECORDS or time.monotonic() > deadline:
                return
            partition.checkpointed_position = partition.position
            staging = self._scratch / secrets.token_hex(8)
            try:
                partition.rollup.save(staging, partition.progress)
            except OSError as error:
                log.warning("Cannot write the checkpoint of partition %d: %s", partition.number, error)
                _remove([staging])
                return
            self._finish(staging, partition.number, partition.position)

    def load(self, number: int, archive: Archive) -> tuple[Rollup, Progress] | None:
        for path in sorted(self._directory.glob(f"{number}/*"))[-1:]:
            files, scratch = chain(archive.files(number)), self._scratch / secrets.token_hex(8)
            if not files or not _FRESH_SHARE * files[-1].end <= int(path.name) <= files[-1].end:
                return None
            try:
                rollup, progress = Rollup.load(path, scratch)
                if _matches_archive(archive, files, progress):
                    return rollup, progress
            except Exception as error:
                log.warning("Cannot use the checkpoint of partition %d: %r", number, error)
            _remove([scratch])
        return None

    def close(self, wait_s: float) -> None:
        self._thread.stop(wait_s)

    def _finish(self, staging: Path, number: int, position: int) -> None:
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
                staging.rename(directory / f"{position:020d}")
            except OSError as error:
                log.warning("Cannot write the checkpoint of partition %d: %s", number, error)
                older = [staging]
            _remove(older)

        self._thread.submit(finish)


def _matches_archive(archive: Archive, files: list[EventFile], progress: Progress) -> bool:
    """Whether the archive has the same gaps and the same last record as the checkpoint."""
    files = [file for file in files if file.start < progress.position]
    gaps = sum(max(0, b.start - a.end) for a, b in pairwise([EventFile(0, 0, 0), *files]))
    if not files or not progress.last_record or gaps != sum(gap.records for gap in progress.gaps):
        return False
    source, seq = progress.last_record
    wanted = (pc.field("seq") == seq) & (pc.field("source") == source)
    return any(table.filter(wanted).num_rows for table in archive.read(files[-1]).tables())


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
