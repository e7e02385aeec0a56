"""The manifest's one writer. Each of its operations can be killed at any point, and repeated."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive import backlog, schedule
from evenhand_service.pipeline.archive.commits import Committer, Fenced
from evenhand_service.pipeline.archive.draft import THREADS
from evenhand_service.pipeline.archive.erasing import Eraser, clean_set_aside
from evenhand_service.pipeline.archive.files import Archive, EventFile, VanishedFile
from evenhand_service.pipeline.archive.importing import import_partition
from evenhand_service.pipeline.archive.intake import Intake, SetAside
from evenhand_service.pipeline.archive.manifest import Erasure, Gap, Import, Manifest
from evenhand_service.pipeline.archive.scrubbing import Scrubber
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.runtime.clock import now_ms

__all__ = ["ArchiveWriter", "Fenced"]

log = logging.getLogger(__name__)

STEP_RECORDS = 1_000_000
STEP_FILES = 500
"""A step ends with the inbox file, or the merge, that takes it past either."""
MERGE_CHECK_MS = 60_000


class _Waiting(NamedTuple):
    """What can be compacted of one partition's inbox."""

    partition: int
    file_gaps: list[tuple[EventFile, list[Gap]]]
    put_back: list[EventFile]

    @property
    def files(self) -> list[EventFile]:
        return [*(file for file, _ in self.file_gaps), *self.put_back]


class ArchiveWriter:
    """Claims the manifest. For one thread. Every method raises Fenced once another writer has claimed it."""

    def __init__(self, archive: Archive) -> None:
        archive.partitions()
        self._archive, self._committer = archive, Committer(archive)
        self._scrubber = Scrubber(self._committer)
        self.needs_repair: dict[int, int] = {}
        """By partition, a position from which the inbox lacks records that no consumer has declared lost."""
        self._set_aside: dict[int, EventFile] = {}
        self._known_tombstones = 0, Tombstones()
        self._merged: tuple[Manifest | None, int] = None, 0
        """The manifest that last had no merge due, and when."""

    def compact(self, force: bool = False) -> bool:
        """A bounded step of what is due, or with `force` the whole inbox. Says whether it did anything."""
        before = self._committer.manifest
        while self._step(force) and force:
            pass
        if force and (tombstones := self._tombstones()):
            clean_set_aside(self._archive, tombstones)
        return self._committer.manifest is not before

    def trim(self, before_ms: int) -> None:
        """Delete the events before the last midnight up to `before_ms`, and refuse them from now on."""
        before_ms -= before_ms % DAY_MS
        try:
            self._trim(before_ms)
        except OSError as error:
            if not self._archive.storage.is_full(error):
                raise
            # The manifest needs room too. If this is cut short, the files count as lost until the next trim.
            self._committer.make_room(before_ms)
            self._trim(before_ms)

    def make_room(self) -> None:
        """For a full disk: delete the files that are kept only for readers, who then start again."""
        self._committer.make_room()

    def _trim(self, before_ms: int) -> None:
        self._committer.check()
        if before_ms <= self._committer.manifest.trimmed_before_ms:
            return
        for entry in self._archive.storage.list("set-aside", recursive=True):
            if entry.mtime_ns // 1_000_000 < before_ms:
                self._archive.storage.delete(entry.name)
        with self._committer.draft() as draft:
            for file in draft.files():
                if file.last_ms < before_ms:
                    draft.remove(file)
            self._committer.commit(draft, keep_replaced=False, trimmed_before_ms=before_ms)
        self._committer.sweep(self._committer.stored())

    def admit_from(self, time_ms: int) -> None:
        """Stop refusing the events of this date and later ones, if a trim has reached beyond it."""
        if (midnight_ms := time_ms - time_ms % DAY_MS) < self._committer.manifest.trimmed_before_ms:
            log.error("Retention had deleted dates that are still to come. Check this machine's clock")
            self._committer.check()
            with self._committer.draft() as draft:
                self._committer.commit(draft, trimmed_before_ms=midnight_ms)

    def scrub(self) -> bool:
        """Verify a bounded amount, and delete what is no longer needed. Says whether more is due at once."""
        self._committer.check()
        return self._scrubber.step()

    def erase(self, id: str, keys: Ints | Iterable[int], requested_ms: int) -> Erasure:
        """Remove every record of the units with these keys. An erasure that is done is not done again."""
        self._compact_inbox()
        for erasure in self._committer.manifest.erasures:
            if erasure.id == id:
                return erasure
        return Eraser(self._committer, id, np.fromiter(keys, np.int64), requested_ms).run()

    def add_import(self, id: str, tables_by_partition: Mapping[int, Iterable[pa.Table]]) -> Import:
        """Add the rows that the archive lacks, in one commit. Two partitions are read at a time, by threads.

        The rows have the schema SCHEMA, and a `source` and `seq` that no other row has. An import that is
        done is not done again.
        """
        self._compact_inbox()
        for done in self._committer.manifest.imports:
            if done.id == id:
                return done
        tombstones = self._tombstones()
        with self._committer.draft() as draft:

            def add(partition: int) -> list[Import]:
                return import_partition(draft, id, partition, tables_by_partition[partition], tombstones)

            with ThreadPoolExecutor(THREADS) as pool:
                changes = [change for each in pool.map(add, tables_by_partition) for change in each]
            done = Import(
                id=id,
                first_ms=min((change.first_ms for change in changes), default=0),
                last_ms=max((change.last_ms for change in changes), default=0),
                records=sum(change.records for change in changes),
            )
            self._committer.commit(draft, imports=(*draft.base.imports, done))
        return done

    def _tombstones(self) -> Tombstones:
        manifest = self._committer.manifest
        if self._known_tombstones[0] != len(manifest.erasures):
            self._known_tombstones = len(manifest.erasures), Tombstones.of(self._archive, manifest)
        return self._known_tombstones[1]

    def _compact_inbox(self) -> None:
        while self._step(force=True, merge=False):
            pass

    def _step(self, force: bool, merge: bool = True) -> bool:
        """Whether the inbox has more that is due."""
        while True:
            self._committer.check()
            listed = self._archive.all_files()
            batch, more = _batch(self._due(listed, force))
            try:
                self._commit(batch, merge, more)
            except SetAside as error:
                log.error("%s", error)
                self._set_aside[error.file.partition] = error.file
            except VanishedFile:
                pass
            else:
                self._committer.clear_inbox(listed)
                if any(gaps for waiting in batch for _, gaps in waiting.file_gaps):
                    self._committer.clear_gaps()
                return more

    def _due(self, listed: dict[int, list[EventFile]], force: bool) -> list[_Waiting]:
        """The longest wait first. When one has waited long enough, all share its commit."""
        partitions = listed.keys() | self._set_aside.keys()
        needs_repair: dict[int, int] = {}
        found = [self._waiting(each, listed.get(each, []), needs_repair) for each in sorted(partitions)]
        self.needs_repair = needs_repair
        found = sorted((each for each in found if each.files), key=lambda each: each.files[0].written_ms)
        if force or any(each.put_back or schedule.is_overdue(each.files, now_ms()) for each in found):
            return found
        manifest = self._committer.manifest
        return [
            each
            for each in found
            if schedule.is_full(
                each.files,
                (file for file in manifest.files if file.partition == each.partition),
                manifest.compacted(each.partition).cursor.latest_ms,
            )
        ]

    def _waiting(self, partition: int, files: list[EventFile], needs_repair: dict[int, int]) -> _Waiting:
        compacted = self._committer.manifest.compacted(partition)
        waiting, position = _Waiting(partition, [], backlog.put_back(compacted, files)), compacted.position
        for file, hole in backlog.steps(compacted, files):
            gaps = backlog.declared(hole, self._archive.declared_gaps(partition) if hole else ())
            if gaps is None:
                needs_repair[partition] = position
                return waiting
            waiting.file_gaps.append((file, gaps))
            position = file.end
        # If the last file was damaged, no later one shows the gap.
        if (damaged := self._set_aside.get(partition)) and (hole := range(position, damaged.end)):
            if backlog.declared(hole, self._archive.declared_gaps(partition)) is None:
                needs_repair[partition] = position
        else:
            self._set_aside.pop(partition, None)
        return waiting

    def _commit(self, batch: list[_Waiting], merge: bool, more: bool) -> None:
        manifest, merged_ms = self._merged
        at_rest = manifest is self._committer.manifest and 0 <= now_ms() - merged_ms < MERGE_CHECK_MS
        if not batch and (at_rest or not merge):
            return
        with self._committer.draft() as draft:
            for waiting in batch:
                Intake(draft, waiting.partition, self._tombstones()).take(waiting.file_gaps, waiting.put_back)
            records = files = 0
            for group in schedule.merges(draft.files() if merge else (), now_ms(), backlog=more):
                draft.merge(group)
                records, files = records + sum(file.records for file in group), files + len(group)
                if records >= STEP_RECORDS or files >= STEP_FILES:
                    break
            self._committer.commit(draft)
        if merge and not files and not more:
            self._merged = self._committer.manifest, now_ms()


def _batch(due: list[_Waiting]) -> tuple[list[_Waiting], bool]:
    """The start of what is due, and whether there is more."""
    batch: list[_Waiting] = []
    records = files = 0
    for waiting in due:
        taken = 0
        for file in waiting.files:
            if records >= STEP_RECORDS or files >= STEP_FILES:
                break
            records, files, taken = records + file.end - file.start, files + 1, taken + 1
        if taken:
            recovered = waiting.put_back[: max(0, taken - len(waiting.file_gaps))]
            batch.append(_Waiting(waiting.partition, waiting.file_gaps[:taken], recovered))
    return batch, files < sum(len(waiting.files) for waiting in due)
