"""Small archives of real files, and a comparison of two summaries."""

from dataclasses import fields, is_dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from evenhand.protocol.records import unit_hash
from evenhand_analysis.aggregates.measures import Measure
from evenhand_service.history.export import tables
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.runtime.settings import Settings
from tests.service.pipeline.rollup import world


def archived(directory, records, *, partitions=2, files=3):
    """A snapshot of inbox files that overlap, as they do after a consumer is killed."""
    archive = Archive(Settings(data_dir=directory))
    archive.pin(partitions)
    logs = [[] for _ in range(partitions)]
    for seq, record in enumerate(records):
        logs[unit_hash(record["unit"]) % partitions].append(record | {"source": "s", "seq": seq})
    for index in range(files):
        for partition, log in enumerate(logs):
            start, end = list(pairwise(np.linspace(0, len(log), files + 1).astype(int).tolist()))[index]
            if start < end:
                start = max(0, start - 5)
                cursor = parquet.Cursor(latest_ms=max(record["time"] for record in log[:end]))
                data = parquet.encode([world.table(log[start:end])], cursor)
                archive.write(EventFile(partition, start, end), data)
    return Snapshot(archive)


def every_measure(spec):
    found = dict(spec.deciding)
    for metric in spec.metrics.values():
        found |= Measure.all_for(metric)
    return found


def exported(engine, snapshot, request):
    return pa.concat_tables(tables(engine, snapshot, world.versions()[-1], request, world.NOW_MS))


def assert_close(found, expected, path="summary"):
    """Equal but for the rounding error of sums that were added in another order."""
    if is_dataclass(found):
        for field in fields(found):
            assert_close(getattr(found, field.name), getattr(expected, field.name), f"{path}.{field.name}")
    elif isinstance(found, dict):
        assert found.keys() == expected.keys(), path
        for key in found:
            assert_close(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(found, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"{path}[{index}]")
    elif isinstance(found, float | np.ndarray):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-7, err_msg=path)
    else:
        assert found == expected, path
