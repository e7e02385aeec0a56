"""The whole archive at one moment, with the inbox as compaction would write it. It only reads."""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from evenhand_service.pipeline.archive import backlog
from evenhand_service.pipeline.archive.dated import times_ms
from evenhand_service.pipeline.archive.files import Archive, EventFile, VanishedFile
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.local_copies import Held
from evenhand_service.pipeline.archive.manifest import DatedFile, Erasure
from evenhand_service.pipeline.archive.parquet import Contents, Cursor, DamagedFile, as_coded, coded
from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks
from evenhand_service.pipeline.archive.repeats import as_dated, remove_repeats
from evenhand_service.pipeline.archive.schema import DATED, KEYED
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.state.loss_log import Missing

SHARD_RECORDS = 10_000_000
SHARD_TAIL_RECORDS = 500_000
"""A tail is in memory, so a long inbox makes for smaller shards."""
IN_MEMORY_BYTES = 32 << 20
"""An inbox that is larger, as during a migration, waits on the local disk."""
_NO_ROWS = coded(KEYED).empty_table()


@dataclass(frozen=True)
class Shard:
    """Some whole partitions. Their events are those of the files, less `superseded`, plus `tail`."""

    paths: list[str]
    """Verified local files, which last for as long as this object is referenced."""
    uris: list[str]
    """The same files in the archive, until a compaction replaces them."""
    tail: pa.Table
    superseded: pa.Table
    """The `source` and `seq` of the rows in the files that rows of the tail replace."""
    held: Held | None = field(default=None, repr=False, compare=False)
    partitions: tuple[int, ...] = ()


@dataclass(frozen=True)
class _InboxFile:
    cursor: Cursor
    records: int
    first_exposures_ms: dict[str, int]
    rows: pa.Table | None


@dataclass
class _Reusable:
    """What one snapshot of an archive leaves for the next."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    inbox: dict[EventFile, _InboxFile] = field(default_factory=dict)
    erasures: tuple[Erasure, ...] = ()
    trimmed_before_ms: int = 0
    tombstones: Tombstones = field(default_factory=Tombstones)


_REUSABLE: weakref.WeakKeyDictionary[Archive, _Reusable] = weakref.WeakKeyDictionary()


class Snapshot:
    """Raises DamagedFile if the manifest is damaged."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._partitions = archive, archive.partitions() or 0
        reusable = _REUSABLE.setdefault(archive, _Reusable())
        with reusable.lock:
            while not self._capture(reusable):
                pass
        manifest = self.manifest
        self._files, self._repeats = (
            _by_partition(file for file in listed if self._is_sound(file))
            for listed in (manifest.files, manifest.repeats)
        )
        self.missing += [
            Missing(kind="lost", records=file.records, since_ms=file.first_ms, until_ms=file.last_ms)
            for file in manifest.files
            if not self._is_sound(file)
        ]
        inbox = self._inbox.values()
        self.records = sum(file.records for file in manifest.files) + sum(file.records for file in inbox)
        """About how many there are, since the inbox still has its repeats."""
        self.latest_ms = max(
            [0, *(file.last_ms for file in manifest.files), *(file.cursor.latest_ms for file in inbox)]
        )
        self._tails: dict[tuple[int, ...], tuple[pa.Table, pa.Table]] = {}

    def first_exposure_ms(self, phase_key: str) -> int | None:
        firsts = (each.first_exposures_ms for each in self._inbox.values())
        return min(
            (each[phase_key] for each in (self.manifest.first_exposures_ms, *firsts) if phase_key in each),
            default=None,
        )

    def shards(self, since_ms: int = 0, until_ms: int = 2**62) -> Iterator[Shard]:
        """With every event of the range, and perhaps others. There is none if the archive is empty.

        Raises VanishedFile if an erasure or a trim has removed a file since the snapshot was taken, and
        DamagedFile for damage that was not known then. A new snapshot gets past both.
        """
        partitions: list[int] = []
        files: list[DatedFile] = []
        records = tail_records = 0
        for partition in sorted(self._files.keys() | self._waiting.keys()):
            own = [file for file in self._files.get(partition, ()) if file.overlaps(since_ms, until_ms)]
            own_tail = sum(self._inbox[file].records for file in self._waiting.get(partition, ()))
            own_records = own_tail + sum(file.records for file in own)
            if partitions and (
                records + own_records > SHARD_RECORDS or tail_records + own_tail > SHARD_TAIL_RECORDS
            ):
                yield self._shard(tuple(partitions), files)
                partitions, files, records, tail_records = [], [], 0, 0
            partitions.append(partition)
            files += own
            records, tail_records = records + own_records, tail_records + own_tail
        if partitions:
            yield self._shard(tuple(partitions), files)

    def _is_sound(self, file: DatedFile) -> bool:
        return not file.damaged and file.name not in self._known_damaged

    def _capture(self, reusable: _Reusable) -> bool:
        """False if a compaction got in the way."""
        # In this order, the manifest holds whatever a compaction had removed from the listing.
        listed = self._archive.all_files()
        self.manifest = manifest = self._archive.manifest()
        self._known_damaged = set(self._archive.copies.damaged)
        if (manifest.erasures, manifest.trimmed_before_ms) != (reusable.erasures, reusable.trimmed_before_ms):
            reusable.tombstones, reusable.inbox = Tombstones.of(self._archive, manifest), {}
            reusable.erasures, reusable.trimmed_before_ms = manifest.erasures, manifest.trimmed_before_ms
        self._tombstones = reusable.tombstones
        size_bytes = sum(file.size_bytes for files in listed.values() for file in files)
        self._held = self._archive.copies.hold() if size_bytes > IN_MEMORY_BYTES else None
        self._inbox: dict[EventFile, _InboxFile] = {}
        self._waiting: dict[int, list[EventFile]] = {}
        self._put_back: set[EventFile] = set()
        self.positions: dict[int, int] = {}
        self.missing: list[Missing] = []
        for partition in sorted({*range(self._partitions), *manifest.partitions, *listed}):
            try:
                if not self._capture_partition(partition, listed.get(partition, []), reusable.inbox):
                    return False
            except (VanishedFile, FileNotFoundError):
                return False
        reusable.inbox = dict(self._inbox)
        return True

    def _capture_partition(
        self, partition: int, listed: list[EventFile], known: dict[EventFile, _InboxFile]
    ) -> bool:
        compacted, sound = self.manifest.compacted(partition), set(listed)
        while True:
            steps, put_back = list(backlog.steps(compacted, sound)), backlog.put_back(compacted, sound)
            files = [*(step.file for step in steps), *put_back]
            if not (damaged := {file for file in files if not self._load(file, known)}):
                break
            sound -= damaged
        # A listing made while a consumer writes can have a file and yet miss the one before it.
        if any(step.hole for step in steps) and any(
            file not in listed and file.start < steps[-1].file.start
            for file in self._archive.files(partition)
        ):
            return False
        if files:
            self._waiting[partition] = files
        self._put_back.update(put_back)
        self.missing += (gap.missing for gap in functools.reduce(backlog.without, put_back, compacted.gaps))
        position, latest_ms = compacted.position, compacted.cursor.latest_ms
        for file, hole in steps:
            cursor = self._inbox[file].cursor
            if hole:
                self._lose(len(hole), latest_ms, cursor.opened_ms)
            position, latest_ms = file.end, cursor.latest_ms
        last = max(listed, key=lambda file: file.end, default=None)
        if last and last.end > position:
            self._lose(last.end - position, latest_ms, last.written_ms)
            position = last.end
        self.positions[partition] = position
        return True

    def _lose(self, records: int, since_ms: int, until_ms: int) -> None:
        self.missing.append(
            Missing(kind="lost", records=records, since_ms=min(since_ms, until_ms), until_ms=until_ms)
        )

    def _load(self, file: EventFile, known: dict[EventFile, _InboxFile]) -> bool:
        """False if it is damaged."""
        if file in self._inbox:
            return True
        found = known.get(file)
        if self._held and not (found and found.rows is not None):
            path = self._held.path_for(file.name)
            path.unlink(missing_ok=True)
            self._archive.copies.fetch(file.name, path)
        if found is None or (found.rows is None and not self._held):
            firsts: dict[str, int] = {}
            tables, records = [_NO_ROWS], 0
            try:
                contents = self._contents(file)
                for table in self._allowed(contents):
                    backlog.lower_first_exposures(firsts, table)
                    records += len(table)
                    tables += [] if self._held else [table]
            except DamagedFile:
                return False
            rows = None if self._held else pa.concat_tables(tables)
            found = known[file] = _InboxFile(contents.cursor, records, firsts, rows)
        self._inbox[file] = found
        return True

    def _contents(self, file: EventFile) -> Contents:
        if self._held:
            return Contents(file.name, self._held.path_for(file.name).read_bytes())
        return self._archive.read(file)

    def _allowed(self, contents: Contents) -> Iterator[pa.Table]:
        for table in map(as_coded, contents.tables(coded=True)):
            yield backlog.allowed(with_keys(table), self._tombstones, self.manifest.trimmed_before_ms)

    def _rows(self, file: EventFile) -> pa.Table:
        if (rows := self._inbox[file].rows) is not None:
            return rows
        return pa.concat_tables([_NO_ROWS, *self._allowed(self._contents(file))])

    def _new_rows(self, partition: int) -> pa.Table:
        files, compacted = self._waiting.get(partition, []), self.manifest.compacted(partition)
        in_order = [self._rows(file) for file in dict.fromkeys(files) if file.end > compacted.position]
        rows = HighWaterMarks(compacted.high_water_marks).admit(pa.concat_tables([_NO_ROWS, *in_order]))
        for recovered in filter(len, map(self._rows, sorted(self._put_back.intersection(files)))):
            times = times_ms(recovered)
            span = int(times.min()), int(times.max())
            stored = (
                table
                for file in self._files.get(partition, ())
                if file.overlaps(*span)
                for table in self._archive.read_dated(file, ["source", "seq"])
            )
            rows = pa.concat_tables([rows, backlog.not_among(backlog.not_among(recovered, [rows]), stored)])
        return rows

    def _shard(self, partitions: tuple[int, ...], files: list[DatedFile]) -> Shard:
        held = self._archive.copies.hold()

        def locate(wanted: list[DatedFile]) -> dict[str, str]:
            return self._archive.locate(wanted, held)

        if not (found := self._tails.get(partitions)):
            new = as_dated(pa.concat_tables(map(self._new_rows, partitions)).combine_chunks())
            waiting = [partition for partition in partitions if partition in self._waiting]
            stored, repeats = (
                [file for partition in waiting for file in listed.get(partition, ())]
                for listed in (self._files, self._repeats)
            )
            resolved = remove_repeats(new, stored, repeats, locate)
            del new  # Decoding takes memory of its own.
            found = resolved.rows.cast(DATED), resolved.superseded.select(["source", "seq"])
            if not self._held:
                self._tails[partitions] = found
        uris = [self._archive.storage.uri(file.name) for file in files]
        return Shard(list(locate(files).values()), uris, *found, held, partitions)


def _by_partition(files: Iterable[DatedFile]) -> dict[int, list[DatedFile]]:
    found = defaultdict(list)
    for file in files:
        found[file.partition].append(file)
    return dict(found)
