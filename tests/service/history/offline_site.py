"""An embedded server's data directory with no server running, and failures to inject into its storage."""

import itertools
from collections import Counter
from contextlib import closing, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from evenhand.config.loading import load_file
from evenhand.protocol.records import unit_hash, unit_key
from evenhand.versions.apply_file import apply_file
from evenhand_service.history.import_files import import_files
from evenhand_service.history.installation import ThroughStore, stopped_installation
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings

DAY_MS = 86_400_000
NOW_MS = now_ms()
CONFIG = "layers: {ranking: {experiments: {tower: {traffic: 1, arms: [{name: old}, {name: new}]}}}}"


def quiet(*_):
    pass


def clicks(units, days_ago=(30, 31), kind="click"):
    return [(kind, f"u{unit}", NOW_MS - days * DAY_MS) for unit in units for days in days_ago]


class Offline:
    def __init__(self, data_dir, partitions=2, **settings):
        self.settings = Settings(data_dir=data_dir, partitions=partitions, **settings)
        self._numbers = itertools.count()

    @property
    def archive(self):
        return Archive(self.settings)

    def site(self):
        return stopped_installation(self.settings)

    def configure(self, text=CONFIG):
        with closing(ThroughStore(self.settings)) as server:
            sync = server.config_sync
            sync.commit(
                lambda now: (
                    apply_file(now, load_file(text), sync.history, author="t", now_ms=now_ms()).version
                )
            )
        with self.site():
            return self

    def file(self, events):
        path = self.settings.data_dir.with_name(
            f"{self.settings.data_dir.name}-{next(self._numbers)}.parquet"
        )
        pq.write_table(pa.table(list(zip(*events, strict=True)), ["type", "unit", "time"]), path)
        return path

    def run_import(self, *paths):
        with self.site() as site:
            return import_files(site, paths, (), 60, quiet)

    def add(self, events):
        return self.run_import(self.file(events))

    def consume(self, events):
        """Writes inbox files, as a consumer does."""
        archive, source = self.archive, f"s{next(self._numbers)}"
        for partition in range(self.settings.partitions):
            own = [
                {"source": source, "seq": seq, "type": kind, "unit_type": "user", "unit": unit, "time": time}
                for seq, (kind, unit, time) in enumerate(events)
                if unit_hash(unit) % self.settings.partitions == partition
            ]
            ends = [file.end for file in archive.files(partition)]
            start = max([*ends, archive.manifest().compacted(partition).position])
            if own:
                data = parquet.encode([pa.Table.from_pylist(own, SCHEMA)], parquet.Cursor(base=None))
                archive.write(EventFile(partition, start, start + len(own)), data)

    def erase(self, *units):
        keys = [unit_key("user", unit) for unit in units]
        return ArchiveWriter(self.archive).erase(f"erasure-{next(self._numbers)}", keys, now_ms())

    def events(self):
        """Every event that the archive holds, none of which has an id."""
        snapshot, found = Snapshot(self.archive), Counter()
        assert not snapshot.missing
        for shard in snapshot.shards(0, 2**48):
            for table in (*map(pq.read_table, shard.paths), shard.tail):
                columns = table["type"], table["unit"], table["time"].cast(pa.int64())
                found.update(zip(*(column.to_pylist() for column in columns), strict=True))
        return found


class Killed(BaseException):
    pass


@contextmanager
def intercepting(monkeypatch, before, methods=("write", "delete", "move")):
    """Calls `before(storage, name)` ahead of each of these operations on any storage."""

    def intercepted(original):
        def call(storage, name, *arguments):
            before(storage, name)
            return original(storage, name, *arguments)

        return call

    with monkeypatch.context() as patch:
        for method in methods:
            patch.setattr(Storage, method, intercepted(getattr(Storage, method)))
        yield


def survives(monkeypatch, changes, action):
    """Runs the action as a process that is killed after this many changes to storage. False if it was."""
    count = itertools.count()

    def check(*_):
        if next(count) >= changes:
            raise Killed

    with intercepting(monkeypatch, check):
        try:
            action()
        except Killed:
            return False
    return True
