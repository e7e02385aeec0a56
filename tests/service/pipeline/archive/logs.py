"""Records for the archive's tests, and what they come to by a plain computation."""

import random
from collections import defaultdict
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from evenhand.protocol.records import unit_hash, unit_key
from evenhand_analysis.aggregates.measures import REPEAT_MS
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.pipeline.archive.schema import DATED, SCHEMA
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.runtime.settings import Settings

DAY_MS = 86_400_000
START_MS = 20_000 * DAY_MS
PARTITIONS = 2


def open_archive(directory, location=None, namespace="evenhand"):
    directory.mkdir(exist_ok=True)
    archive = Archive(Settings(data_dir=directory, archive=location, namespace=namespace))
    archive.pin(PARTITIONS)
    return archive


def record(seq, **fields):
    base = {"source": "a" * 16, "seq": seq, "type": "click", "unit_type": "user", "unit": "u1"}
    return base | {"time": START_MS + seq} | fields


def keys_of(*units):
    return pa.array([unit_key("user", unit) for unit in units]).to_numpy()


def random_records(seed, count, *, days=45, units=5):
    """Few units, ids and instants, so that repeats, ties and chains of repeats are common."""
    rng, records = random.Random(seed), []
    for seq in range(count):
        kind = rng.choice(["exposure", "exposure", "click", "purchase"])
        fields = {
            "source": rng.choice("abc") * 16,
            "type": kind,
            "unit": f"u{rng.randrange(units)}",
            "time": START_MS + rng.randrange(0, days, 1 + days // 45 * rng.choice([0, 6])) * DAY_MS,
            "id": rng.choice([None, "x", "y", f"only-{seq}"]),
            "value": rng.choice([None, 0.5, 2.0]),
        }
        fields["time"] += rng.choice([0, 0, 1, 5, DAY_MS - 1])
        for name in ("arms", "linked_arms") if kind == "exposure" else ():
            phases = rng.sample(["a:1", "a:2", "b:1"], rng.randrange(3))
            fields[name] = [f"{phase}:{rng.choice(['new', 'old'])}" for phase in phases] or None
        records.append(record(seq, **fields))
    return records


def table_of(records):
    return pa.Table.from_pylist(records, SCHEMA)


def by_partition(records):
    found = defaultdict(list)
    for each in records:
        found[unit_hash(each["unit"]) % PARTITIONS].append(each)
    return dict(found)


class Log:
    """Writes inbox files, as consumers do."""

    def __init__(self, archive):
        self.archive, self.records = archive, defaultdict(list)

    def append(self, records, *, overlap=0, write=True):
        """The new files. With `overlap`, each begins that many positions back."""
        files = []
        for partition, own in by_partition(records).items():
            start = max(0, len(self.records[partition]) - overlap)
            self.records[partition] += own
            files.append(EventFile(partition, start, len(self.records[partition])))
            if write:
                self.write(files[-1])
        return files

    def write(self, file):
        so_far = self.records[file.partition][: file.end]
        cursor = parquet.Cursor(anchor=file.end, latest_ms=max(each["time"] for each in so_far))
        self.archive.write(file, parquet.encode([table_of(so_far[file.start :])], cursor))


def claims(records):
    """What a record counts as: an event unless it is a repeat, and an exposure for each of its labels."""
    for each in records:
        who = each["unit"], each["type"], each.get("id") or ""
        if not each.get("repeat"):
            yield who, "event", each["time"], each.get("value") or 1
        for name in ("arms", "linked_arms"):
            for label in each.get(name) or ():
                yield who, f"{name} {label.rpartition(':')[0]}", each["time"], label


def expected(records):
    winners, previous = [], {}
    for claim in sorted(claims(records)):
        who, scope, time_ms, _ = claim
        if not who[2] or time_ms - previous.get((who, scope), -REPEAT_MS - 1) > REPEAT_MS:
            winners.append(claim)
        previous[who, scope] = time_ms
    return winners


def as_records(tables):
    table = pa.concat_tables([DATED.empty_table(), *tables])
    return table.set_column(5, "time", table["time"].cast(pa.int64())).to_pylist()


def rows_of(snapshot, *span):
    rows = []
    for shard in snapshot.shards(*span):
        gone = shard.superseded.to_pylist()
        stored = as_records(pq.ParquetFile(path).read() for path in shard.paths)
        rows += [row for row in stored if {"source": row["source"], "seq": row["seq"]} not in gone]
        rows += as_records([shard.tail])
    assert len({(row["source"], row["seq"]) for row in rows}) == len(rows)
    return rows


def counted(archive):
    return sorted(claims(rows_of(Snapshot(archive))))


def stored_rows(archive):
    """What the manifest's files hold, without the inbox."""
    files = (file for file in archive.manifest().files if not file.damaged)
    return as_records(table for file in files for table in archive.read_dated(file))


def names(archive, *folders):
    return sorted(entry.name for folder in folders for entry in archive.storage.list(folder, recursive=True))


def assert_tidy(archive):
    """The inbox is empty, and the folders hold exactly what the manifest lists."""
    manifest = archive.manifest()
    listed = sorted(file.name for file in (*manifest.files, *manifest.repeats))
    assert names(archive, "events", "repeats", "inbox", "gaps") == listed
    assert len([name for name in names(archive, "manifests") if name.endswith(".json")]) == 1


def traces(directory, text):
    """The files that hold the text, once decoded."""
    found = []
    for path in (path for path in directory.rglob("*") if path.is_file()):
        data = path.read_bytes()
        if path.suffix == ".parquet":
            with suppress(OSError, pa.ArrowInvalid):
                data += repr(pq.ParquetFile(path).read().to_pylist()).encode()
        if text.encode() in data:
            found.append(path)
    return found


def import_of(records, source="f" * 16):
    renumbered = [each | {"source": source, "seq": seq} for seq, each in enumerate(records)]
    return {partition: [table_of(own)] for partition, own in by_partition(renumbered).items()}
