"""Finds the compacted files that are damaged, and those that have been put back."""

import logging
import random
from typing import NamedTuple

from evenhand_service.pipeline.archive import dated
from evenhand_service.pipeline.archive.commits import Committer
from evenhand_service.pipeline.archive.draft import Draft, chunks
from evenhand_service.pipeline.archive.manifest import DatedFile
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.storage import Entry
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.runtime.clock import now_ms

log = logging.getLogger(__name__)

STEP_BYTES = 128 << 20
STEP_FILES = 200
RECHECK_MS = 20 * 3_600_000
LISTED_PER_S = 100
"""A longer listing is made less often, so its cost does not grow with the archive."""


class _Checked(NamedTuple):
    entry: Entry | None
    time_ms: int


class Scrubber:
    def __init__(self, committer: Committer) -> None:
        self._committer, self._archive = committer, committer.archive
        self._checked: dict[str, _Checked] = {}
        self._queue: list[tuple[str, Entry | None]] = []
        self._list_at_ms = 0

    def step(self) -> bool:
        """Whether more files are due."""
        committer, suspects = self._committer, set(self._archive.copies.damaged)
        if now_ms() >= self._list_at_ms or suspects:
            committer.repair_manifest()
            committer.sweep(stored := committer.stored())
            self._plan({entry.name: entry for entry in stored}, suspects)
            self._list_at_ms = now_ms() + len(stored) // LISTED_PER_S * 1000
        if not self._queue:
            return False
        with committer.draft() as draft:
            files, returned, size_bytes = {file.name: file for file in draft.files()}, [], 0
            checked: dict[str, _Checked] = {}
            while self._queue and size_bytes < STEP_BYTES and len(checked) < STEP_FILES:
                name, entry = self._queue.pop()
                if file := files.get(name):
                    sound = self._is_sound(file)
                    if not sound and not file.damaged:
                        draft.mark_damaged(file)
                    returned += [file] if sound and file.damaged else []
                    checked[name], size_bytes = _Checked(entry, now_ms()), size_bytes + file.size_bytes
            for file in returned:
                self._take_back(draft, file)
            committer.commit(draft)
        self._checked |= checked
        self._archive.copies.damaged.difference_update(checked)
        return bool(self._queue)

    def _plan(self, entries: dict[str, Entry], suspects: set[str]) -> None:
        files = (*self._committer.manifest.files, *self._committer.manifest.repeats)
        self._checked = {file.name: self._checked[file.name] for file in files if file.name in self._checked}
        urgent, routine, now = [], [], now_ms()
        for file in files:
            entry, checked = entries.get(file.name), self._checked.get(file.name)
            if checked:
                changed = checked.entry != entry
            else:
                changed = entry is None or entry.size_bytes != file.size_bytes or file.damaged
            if changed or file.name in suspects:
                urgent.append((file.name, entry))
            elif not checked or now - checked.time_ms >= RECHECK_MS:
                routine.append((file.name, entry))
        # A process that restarts often must not check the same files each time.
        random.shuffle(routine)
        self._queue = routine + urgent

    def _is_sound(self, file: DatedFile) -> bool:
        try:
            self._archive.copies.verify_original(file)
        except (FileNotFoundError, DamagedFile):
            return False
        return True

    def _take_back(self, draft: Draft, file: DatedFile) -> None:
        """Its rows enter again, since erasures and later repeats have passed it by."""
        tombstones = Tombstones.of(self._archive, draft.base)
        if path := draft.locate([file.model_copy(update={"damaged": False})]).get(file.name):
            log.info("The archive file %s has been put back", self._archive.storage.uri(file.name))
            rows = map(tombstones.filter, dated.row_groups(path))
            if file.has_events:
                for chunk in chunks(rows):
                    draft.add(file.partition, chunk, file.position)
                draft.remove(file)
            else:
                draft.replace([file], rows)
