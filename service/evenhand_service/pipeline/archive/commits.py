"""Commits by the manifest's one writer, fenced without a compare-and-swap, which Arrow's S3 client lacks.

A writer claims an epoch above all that it sees, and only then reads the manifest. After writing a manifest it
lists the claims. If its own is still the highest, every later writer will read that manifest or one made from
it, so what the manifest does not need can be deleted, however long the writer sleeps first. Otherwise it
deletes nothing, and the successor's first manifest outranks all of its own.
"""

import itertools
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from evenhand_service.pipeline.archive import backlog
from evenhand_service.pipeline.archive.dated import is_dated_before, replaced_name
from evenhand_service.pipeline.archive.draft import THREADS, Draft
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.pipeline.archive.manifest_files import STAMP, manifest_name
from evenhand_service.pipeline.archive.sealed import is_intact
from evenhand_service.pipeline.archive.storage import Entry
from evenhand_service.runtime.clock import now_ms

KEEP_REPLACED_MS = 6 * 3_600_000
"""How long a query or an export can go on reading the files of its snapshot."""
ABANDONED_AFTER_MS = 3_600_000
KEEP_CLAIMS = 8
"""A listing can miss files that come and go while it is made, so the latest few claims stay."""
_STAMPED = re.compile(rf"({STAMP})\.(parquet|json|json\.copy)$")
_EPOCH = re.compile(r"(\d{8})-[0-9a-f]{8}[-.]")


class Fenced(Exception):
    """Another writer has claimed the manifest. This one can do nothing more."""


class Committer:
    def __init__(self, archive: Archive) -> None:
        self.archive, self._storage = archive, archive.storage
        # A restored archive has no claims, but its files keep their epochs.
        names = (entry.base_name for entry in (*self._storage.list("manifests"), *self.stored()))
        seen = [int(match[1]) for name in names if (match := _EPOCH.search(name))]
        self._epoch = f"{max(seen, default=0) + 1:08d}-{secrets.token_hex(4)}"
        self._sequence = itertools.count()
        self._claim = f"manifests/{self._epoch}.claim"
        self._storage.write(self._claim, b"")
        self.manifest = archive.manifest()
        self._stamp = ""
        self._settled = False
        """False from the start of a commit until it has cleaned up."""
        try:
            self.check()
        except OSError as error:
            # Only a writer can make room, and each of its operations checks again.
            if not self._storage.is_full(error):
                raise

    def check(self) -> None:
        """Raises Fenced. After a commit that failed, it makes sure which manifest counts, and cleans up."""
        self._require_claim()
        if not self._settled:
            self._write_manifest()
            self.sweep(self.stored())
            self._settled = True

    @contextmanager
    def draft(self) -> Iterator[Draft]:
        draft = Draft(self.archive, self.manifest, self._next_stamp)
        try:
            yield draft
        except Exception:
            # A file may have gone bad since it was verified.
            self.archive.copies.distrust()
            raise
        finally:
            draft.held.release()

    def commit(self, draft: Draft, *, keep_replaced: bool = True, **changes: Any) -> None:
        manifest = draft.manifest(**changes)
        if manifest == self.manifest:
            return
        self._require_claim()
        self._settled = False
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self._storage.upload, draft.new.values(), draft.new))
        # Readers may see it even if the write seems to fail, so there is no going back from here.
        self.manifest = manifest
        self._write_manifest()
        for file in draft.removed:
            self._retire(file.name, keep_replaced and not file.damaged)
        self._settled = True

    def stored(self) -> list[Entry]:
        """Everything in the folders of compacted files."""
        return [entry for top in ("events", "repeats") for entry in self._storage.list(top, recursive=True)]

    def clear_inbox(self, listed: dict[int, list[EventFile]]) -> None:
        for partition, files in listed.items():
            for file in backlog.spent(self.manifest.compacted(partition), files):
                self.archive.delete(file)

    def sweep(self, stored: list[Entry], *, everything: bool = False) -> None:
        """Delete what killed or fenced writers left, and replaced files that are old or trimmed.

        With `everything`, also what readers and consumers may be using. They try again.
        """
        listed = {file.name for file in (*self.manifest.files, *self.manifest.repeats)}
        for entry in stored:
            if entry.name not in listed and self._is_own_or_older(entry):
                self._retire(entry.name, keep=not self.manifest.erasures)
        now = now_ms()
        for entry in self._storage.list("replaced"):
            expired = now - entry.mtime_ns // 1_000_000 > KEEP_REPLACED_MS
            if everything or expired or is_dated_before(entry.name, self.manifest.trimmed_before_ms):
                self._storage.delete(entry.name)
        others = ("inbox", "gaps", "set-aside", "manifests", "erasures")
        for entry in itertools.chain(stored, *(self._storage.list(top, recursive=True) for top in others)):
            age_ms = now - entry.mtime_ns // 1_000_000
            if entry.name.endswith(".partial") and (everything or age_ms > ABANDONED_AFTER_MS):
                self._storage.delete(entry.name)
        self._clear_manifests(self._storage.list("manifests"))
        self.clear_gaps()
        self._storage.prune("events", "repeats")

    def make_room(self, before_ms: int = 0) -> None:
        """Without writing anything, delete the replaced files, and those dated before this midnight."""
        self._require_claim()
        old = (entry for entry in self.stored() if is_dated_before(entry.name, before_ms))
        for entry in (*self._storage.list("replaced"), *old):
            self._storage.delete(entry.name)

    def clear_gaps(self) -> None:
        for folder in self._storage.directories("gaps"):
            partition = int(folder.partition("=")[2])
            for gap in self.archive.declared_gaps(partition):
                if gap.end <= self.manifest.compacted(partition).position:
                    self.archive.delete_gap(partition, gap)

    def repair_manifest(self) -> None:
        if not is_intact(self._storage, manifest_name(self._stamp)):
            self._settled = False
            self.check()

    def _next_stamp(self) -> str:
        return f"{self._epoch}-{next(self._sequence):010d}"

    def _is_own_or_older(self, entry: Entry) -> bool:
        return bool((match := _STAMPED.search(entry.name)) and match[1][: len(self._epoch)] <= self._epoch)

    def _retire(self, name: str, keep: bool) -> None:
        if keep:
            self._storage.move(name, replaced_name(name))
        else:
            self._storage.delete(name)

    def _write_manifest(self) -> None:
        self._stamp = self._next_stamp()
        self.archive.manifests.write(self.manifest, self._stamp)
        self._clear_manifests(self._require_claim())
        self.archive.copies.follow(self.manifest)

    def _clear_manifests(self, entries: list[Entry]) -> None:
        claims = sorted(entry.name for entry in entries if entry.name.endswith(".claim"))
        older = [e.name for e in entries if self._is_own_or_older(e) and self._stamp not in e.name]
        for name in (*older, *claims[:-KEEP_CLAIMS]):
            self._storage.delete(name)

    def _require_claim(self) -> list[Entry]:
        entries = self._storage.list("manifests")
        if max((entry.name for entry in entries if entry.name.endswith(".claim")), default="") != self._claim:
            raise Fenced(f"Another process now writes the manifest of the archive {self._storage.root}")
        return entries
