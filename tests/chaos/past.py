"""What predates a run: an archive of formats 1 and 2 with a long-ended phase, and files to import."""

import json
from collections import defaultdict
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from evenhand.config.loading import load_config
from evenhand.durations import DAY_MS
from evenhand.protocol.records import unit_hash
from evenhand.versions import edits
from evenhand_service.pipeline.archive.schema import COLUMNS_BY_FORMAT, SCHEMA
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store
from tests.chaos.fleet import PARTITIONS
from tests.chaos.traffic import EVENT_TYPES, UNITS

FORMER = """
metrics:
  revenue: {sum: purchase}
layers:
  ranking:
    experiments:
      former: {traffic: 1, arms: [{name: a}, {name: b}], status: %s}
"""
FORMER_DAYS = 5
REDELIVERED = 3
"""Each file begins with so many of the previous one's records."""


def write_former_phase(fleet, started_ms):
    """Into the store, before any process starts."""
    settings = fleet.settings.model_copy(update={"data_dir": fleet.nodes[0].data_dir})
    settings.data_dir.mkdir(parents=True)
    with closing(open_store(settings)) as store:
        config_sync = ConfigSync(settings, store)
        for status, time_ms in (("running", started_ms), ("stopped", started_ms + FORMER_DAYS * DAY_MS)):
            loaded = load_config(FORMER % status)
            config_sync.commit(
                lambda now, loaded=loaded, time_ms=time_ms: edits.apply(
                    now, loaded, author="chaos", now_ms=time_ms
                )
            )


def former_visits(rng, started_ms, units):
    """Those of the former phase. Its units do nothing else, so no import or erasure changes its results."""
    for number in range(units):
        unit, time_ms = f"former-{number}", started_ms + rng.randrange(DAY_MS)
        yield {"type": "exposure", "unit": unit, "time": time_ms, "arms": [f"former:1:{'ab'[number % 2]}"]}
        yield from events(rng, f"{unit}-", [unit] * 3, [range(time_ms, time_ms + DAY_MS)])


def events(rng, prefix, units, periods):
    """One for each of the units. Half have an id, and some of those come twice."""
    for number, unit in enumerate(units):
        kind, time_ms = rng.choice(EVENT_TYPES), rng.choice(rng.choice(periods))
        row = {"type": kind, "unit": unit, "time": time_ms, "value": rng.getrandbits(9)}
        if rng.random() < 0.5:
            row["id"] = f"{prefix}{number}"
            yield from [row] * (rng.random() < 0.05)
        yield row


def visitors(rng, count):
    return [f"u{number}" for number in rng.choices(range(UNITS), k=count)]


def days(ago):
    """A period of an hour for each of these numbers of days ago."""
    return [range(start := now_ms() - each * DAY_MS, start + 3_600_000) for each in ago]


def write_legacy_archive(root, rows, files):
    """Each partition gets so many files. The earlier half have format 1."""
    logs = defaultdict(list)
    for seq, row in enumerate(sorted(rows, key=lambda row: row["time"])):
        logs[unit_hash(row["unit"]) % PARTITIONS].append(
            row | {"source": "0123456789abcdef", "seq": seq, "unit_type": "user"}
        )
    for partition, log in logs.items():
        (folder := root / f"events/partition={partition:02d}").mkdir(parents=True)
        position = 0
        for number in range(files):
            first, last = (len(log) * each // files for each in (number, number + 1))
            held, version = log[max(0, first - REDELIVERED) : last], 1 + (2 * number >= files)
            cursor = json.dumps({"base": None, "latest_ms": held[-1]["time"]})
            table = pa.Table.from_pylist(held, SCHEMA).select(COLUMNS_BY_FORMAT[version])
            metadata = {"evenhand.format": str(version), "evenhand.cursor": cursor}
            name = f"{position:020d}-{position + len(held):020d}.parquet"
            pq.write_table(table.replace_schema_metadata(metadata), folder / name, compression="zstd")
            position += len(held)
    (root / "archive.json").write_text(json.dumps({"format": 2, "partitions": PARTITIONS}))


def write_import(path, rows):
    """Each row's `item` names the file."""
    table = pa.Table.from_pylist([row | {"item": path.stem} for row in rows], SCHEMA)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.select(["type", "unit", "time", "value", "id", "item"]), path)
