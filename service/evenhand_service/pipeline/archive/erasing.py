"""Removes units from every kind of file in the archive."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive import dated, parquet
from evenhand_service.pipeline.archive.commits import Committer
from evenhand_service.pipeline.archive.draft import THREADS, Draft
from evenhand_service.pipeline.archive.files import Archive, EventFile, VanishedFile
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.manifest import DatedFile, Erasure
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.tombstones import Tombstones

log = logging.getLogger(__name__)

BATCH_RECORDS = 8_000_000
_EVER_MS = 2**62


class Removed(NamedTuple):
    records: int = 0
    latest_ms: int = 0
    units: frozenset[str] = frozenset()

    def plus(self, other: "Removed") -> "Removed":
        return Removed(
            self.records + other.records, max(self.latest_ms, other.latest_ms), self.units | other.units
        )


class Eraser:
    """Its progress is in the manifest, so an erasure that is cut short goes on when it is repeated."""

    def __init__(self, committer: Committer, id: str, keys: Ints, requested_ms: int) -> None:
        self._committer, self._archive = committer, committer.archive
        self._keys, self._doomed = keys, Tombstones([(keys, _EVER_MS)])
        begun = (each for each in committer.manifest.unfinished_erasures if each.id == id)
        self._erasure = next(begun, Erasure(id=id, until_ms=requested_ms, records=0))

    def run(self) -> Erasure:
        committer, storage = self._committer, self._archive.storage
        self._archive.write_erased_keys(self._erasure, self._keys)
        # From this commit on, slow queries wait, since their answers would be discarded.
        with committer.draft() as draft:
            self._record(draft, Removed())
        with ThreadPoolExecutor(THREADS) as pool:
            for batch in _batches([*committer.manifest.files, *committer.manifest.repeats]):
                with committer.draft() as draft:
                    removed = Removed()
                    for each in pool.map(self._rewrite, [draft] * len(batch), batch):
                        removed = removed.plus(each)
                    self._record(draft, removed)
        for files in self._archive.all_files().values():
            for file in files:
                self._rewrite_inbox(file)
        clean_set_aside(self._archive, self._doomed)
        # What cannot be read cannot be cleaned. The manifest goes on counting it as lost.
        unreadable = [
            e.name for e in storage.list("set-aside", recursive=True) if e.name.endswith(".damaged")
        ]
        unreadable += (f.name for f in (*committer.manifest.files, *committer.manifest.repeats) if f.damaged)
        for name in unreadable:
            log.warning("Deleting %s, which is damaged and may hold an erased unit", storage.uri(name))
            storage.delete(name)
        committer.check()
        committer.sweep(committer.stored(), everything=True)
        self._archive.copies.clear_abandoned()
        with committer.draft() as draft:
            committer.commit(
                draft, erasures=(*draft.base.erasures, self._erasure), unfinished_erasures=self._others()
            )
        return self._erasure

    def _others(self) -> tuple[Erasure, ...]:
        return tuple(e for e in self._committer.manifest.unfinished_erasures if e.id != self._erasure.id)

    def _record(self, draft: Draft, removed: Removed) -> None:
        # Only the records tell the units' ids, so the search for those cannot wait until they are gone.
        if removed.units:
            clean_set_aside(self._archive, self._doomed, removed.units)
        self._erasure = Erasure(
            id=self._erasure.id,
            until_ms=max(self._erasure.until_ms, removed.latest_ms),
            records=self._erasure.records + removed.records,
        )
        self._committer.commit(
            draft, keep_replaced=False, unfinished_erasures=(*self._others(), self._erasure)
        )

    def _rewrite(self, draft: Draft, file: DatedFile) -> Removed:
        removed = Removed()

        def kept(path: str) -> Iterator[pa.Table]:
            nonlocal removed
            for table in dated.row_groups(path, coded=True):
                rest, found = self._split(table)
                removed = removed.plus(found)
                yield rest

        keys = (table["unit_key"].to_numpy() for table in draft.read([file], ["unit_key"]))
        if any(self._doomed.covers(each, np.zeros_like(each)).any() for each in keys):
            for path in draft.locate([file], afresh=True).values():
                draft.replace([file], kept(path))
        draft.held.drop(file.name)
        return removed

    def _rewrite_inbox(self, file: EventFile) -> None:
        """It arrived meanwhile, or lies beyond a gap that compaction cannot pass yet."""
        removed = Removed()

        def kept(contents: parquet.Contents) -> Iterator[pa.Table]:
            nonlocal removed
            for table in contents.tables():
                rest, found = self._split(with_keys(table))
                removed = removed.plus(found)
                yield rest.select(SCHEMA.names)

        with suppress(VanishedFile, DamagedFile), self._archive.reading(file) as contents:
            data = parquet.encode(kept(contents), contents.cursor)
            if removed.records:
                with self._committer.draft() as draft:
                    self._record(draft, removed)
                self._archive.write(file, data)

    def _split(self, table: pa.Table) -> tuple[pa.Table, Removed]:
        times = dated.times_ms(table)
        doomed = self._doomed.covers(table["unit_key"].to_numpy(), times)
        if not doomed.any():
            return table, Removed()
        removed = Removed(latest_ms=int(times[doomed].max()))
        if "unit" in table.column_names:
            units = frozenset(table["unit"].filter(doomed).unique().to_pylist())
            removed = Removed(int(doomed.sum()), removed.latest_ms, units)
        return table.filter(~doomed), removed


def clean_set_aside(archive: Archive, tombstones: Tombstones, units: Collection[str] = ()) -> None:
    """Removes the lines that parse to an erased unit, or have one of the ids as a whole word."""
    for entry in archive.storage.list("set-aside", recursive=True):
        if entry.name.endswith(".txt"):
            data = archive.storage.read(entry.name)
            lines = data.removesuffix(b"\n").split(b"\n")
            named = [tombstones.units_in(line) for line in lines]
            kept = [line for line, found in zip(lines, named, strict=True) if not found]
            if ids := [text for unit in set(units).union(*named) if (text := unit.encode()) in data]:
                word = re.compile(rb"(?<![^\W_])(?:%b)(?![^\W_])" % b"|".join(map(re.escape, ids)))
                kept = [line for line in kept if not word.search(line)]
            if not kept:
                archive.storage.delete(entry.name)
            elif len(kept) < len(lines):
                archive.storage.write(entry.name, b"\n".join([*kept, b""]))


def _batches(files: Iterable[DatedFile]) -> Iterator[list[DatedFile]]:
    batch, records = [], 0
    for file in files:
        batch.append(file)
        if (records := records + file.records) >= BATCH_RECORDS:
            yield batch
            batch, records = [], 0
    if batch:
        yield batch
