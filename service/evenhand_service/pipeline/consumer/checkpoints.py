"""Partitions saved on the local disk, so that a restart need not count the whole archive again.

A save is only a shortcut. It is used if the archive bears it out, and deleting it costs nothing but time.
"""

import logging
import secrets
import shutil
import time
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

WORTH_RECORDS = 100_000
"""Fewer than this are as quickly read from the archive."""
TIME_SHARE = 0.04
_STEP_S = 0.3
_FRESH_SHARE = 0.7
"""Counting onto a save is slower than counting from nothing, so it must hold this much of the archive."""


class Checkpoints:
    def __init__(self, root: Path, scratch: Path, archiver: Archiver) -> None:
        self._directory = root / code_digest()
        self._scratch, self._archiver = scratch, archiver
        self._thread = JobThread("saver")
        self._thread.submit(lambda: _remove(path for path in root.glob("*") if path != self._directory))
        self._due_at = 0.0

    def offer(self, partitions: Iterable[Partition]) -> None:
        """Save the most unsaved of those that have just been flushed, as far as TIME_SHARE allows."""
        if (started := time.monotonic()) >= self._due_at:
            self.save(partitions, _STEP_S)
            self._due_at = started + (time.monotonic() - started) / TIME_SHARE

    def save(self, partitions: Iterable[Partition], within_s: float) -> None:
        deadline = time.monotonic() + within_s
        for partition in sorted(
            (each for each in partitions if not each.draft),
            key=lambda each: each.checkpointed_position - each.position,
        ):
            if (
                partition.position - partition.checkpointed_position < WORTH_RECORDS
                or time.monotonic() > deadline
            ):
                return
            partition.checkpointed_position = partition.position
            draft = self._scratch / secrets.token_hex(8)
            try:
                partition.rollup.save(draft, partition.progress)
            except OSError as error:
                log.warning("Cannot save partition %d: %s", partition.number, error)
                _remove([draft])
                return
            self._finish(draft, partition.number, partition.position)

    def load(self, number: int, archive: Archive) -> tuple[Rollup, Progress] | None:
        for path in sorted(self._directory.glob(f"{number}/*"))[-1:]:
            files, scratch = chain(archive.files(number)), self._scratch / secrets.token_hex(8)
            if not files or not _FRESH_SHARE * files[-1].end <= int(path.name) <= files[-1].end:
                return None
            try:
                rollup, progress = Rollup.load(path, scratch)
                if _bears_out(archive, files, progress):
                    return rollup, progress
            except Exception as error:
                log.warning("Cannot use the save of partition %d: %r", number, error)
            _remove([scratch])
        return None

    def close(self, wait_s: float) -> None:
        self._thread.stop(wait_s)

    def _finish(self, draft: Path, number: int, position: int) -> None:
        """A save gets its name only once it is on the disk, and the archive holds all that it has counted."""
        archived = self._archiver.barrier()

        def finish() -> None:
            archived.result()
            home = self._directory / str(number)
            older = list(home.glob("*"))
            try:
                for path in (*draft.iterdir(), draft):
                    sync(path)
                home.mkdir(parents=True, exist_ok=True)
                draft.rename(home / f"{position:020d}")
            except OSError as error:
                log.warning("Cannot save partition %d: %s", number, error)
                older = [draft]
            _remove(older)

        self._thread.submit(finish)


def _bears_out(archive: Archive, files: list[EventFile], progress: Progress) -> bool:
    """Has the archive the same gaps up to the save's position, and the same last record before it?"""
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
