"""The archive as the manual describes it to other programs, read with none of the product's code."""

import json
from contextlib import suppress

import duckdb

from tests.support.waiting import eventually

NO_ROWS = """
select '' as source, 0::bigint as seq, '' as type, '' as unit, now() as time, 0::double as value, '' as id,
       [''] as arms, '' as item, false as repeat, '' as filename
limit 0
"""
NOTHING_COMPACTED = {"files": [], "repeats": [], "partitions": {}, "trimmed_before_ms": 0, "erasures": []}


class Outsider:
    """It may look while the archive changes, except in `load`."""

    def __init__(self, root):
        self.root = root

    def names(self, pattern):
        """The paths within the archive. `*` matches hidden files too."""
        found = eventually(lambda: [list(self.root.glob(pattern))], ignoring=(FileNotFoundError,))[0]
        return sorted(str(path.relative_to(self.root)) for path in found)

    def stamp(self):
        """The current manifest's name, which begins with its writer's epoch."""
        return max(self.names("manifests/[0-9]*.json"), default="").removeprefix("manifests/")

    def epoch(self):
        return int(self.stamp()[:8] or 0)

    def manifest(self):
        while stamp := self.stamp():
            with suppress(FileNotFoundError):
                return json.loads((self.root / "manifests" / stamp).read_bytes())["content"]
        return NOTHING_COMPACTED

    def legacy_files(self):
        return self.names("events/partition=*/*.parquet")

    def inbox(self):
        """For each file, its partition, start and end."""
        return {
            name: (int(name.split("/")[1].partition("=")[2]), *map(int, name[-49:-8].split("-")))
            for name in (*self.legacy_files(), *self.names("inbox/*/*.parquet"))
        }

    def spent_files(self):
        """The inbox files whose records have all been compacted."""
        inbox, manifest = self.inbox(), self.manifest()
        return [name for name, (partition, _, end) in inbox.items() if end <= _position(manifest, partition)]

    def stray_files(self):
        """What lies among the compacted files, and is not in the manifest."""
        present, listed = self.names("events/date=*/*"), {file["name"] for file in self.manifest()["files"]}
        return [name for name in present if name not in listed]

    def archived_to(self, partition):
        """The position up to which no record is lacking."""
        ranges = sorted(self.inbox().values())
        position = _position(self.manifest(), partition)
        for number, start, end in ranges:
            if number == partition and start <= position:
                position = max(position, end)
        return position

    def compacted_records(self):
        return sum(file["records"] for file in self.manifest()["files"])

    def load(self, db):
        """Makes the views `compacted` and `inbox`."""
        _view(db, "compacted", [self.root / file["name"] for file in self.manifest()["files"]])
        _view(db, "inbox", [self.root / name for name in self.inbox().keys() - self.spent_files()])

    def query(self, sql, since_ms=0):
        """Over `compacted`, as one manifest has it. Files with only earlier rows are left out."""

        def attempt():
            files = [self.root / f["name"] for f in self.manifest()["files"] if f["last_ms"] >= since_ms]
            with duckdb.connect(config={"threads": 1}) as db:
                _view(db, "compacted", files)
                return [db.sql(sql).fetchall()]

        return eventually(attempt, ignoring=(duckdb.IOException,))[0]


def _position(manifest, partition):
    return manifest["partitions"].get(str(partition), {"position": 0})["position"]


def _view(db, name, paths):
    if paths:
        db.read_parquet(list(map(str, paths)), filename=True, union_by_name=True).create_view(name)
    else:
        db.sql(NO_ROWS).create_view(name)
