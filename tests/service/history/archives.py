"""Small archives of real files, and a comparison of two summaries."""

import tempfile
from contextlib import closing
from dataclasses import fields, is_dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.summary import Summary
from evenhand_service.history.breakdowns import breakdown
from evenhand_service.history.duckdb_engine import DuckDBEngine
from evenhand_service.history.export import tables
from evenhand_service.history.predicting import predict
from evenhand_service.pipeline.archive.manifest import Manifest
from evenhand_service.pipeline.archive.repeats import as_dated, remove_repeats
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from tests.service.pipeline.archive.logs import Log, open_archive
from tests.service.pipeline.rollup import world

AWKWARD = 'it\'s \\n "é" [a]*?{b} ${env:HOME} %20; --'


class Archived:
    """An archive that grows by inbox files which overlap, as they do after a consumer is killed."""

    def __init__(self, directory):
        self.archive, self._seq = open_archive(directory), count()
        self._log, self.writer = Log(self.archive), ArchiveWriter(self.archive)

    def add(self, records, *, compact=False):
        self._log.append([each | {"source": "s", "seq": next(self._seq)} for each in records], overlap=5)
        if compact:
            self.writer.compact(force=True)
        return Snapshot(self.archive)


def archived(directory, records, compacted=2):
    """A snapshot of the records, with so many thirds of them compacted and the rest in the inbox."""
    growing = Archived(directory)
    for third in range(3):
        part = records[len(records) * third // 3 : len(records) * (third + 1) // 3]
        snapshot = growing.add(part, compact=third < compacted)
    return snapshot


def awkward_phase(directory):
    """A snapshot and a phase in which every name and path is AWKWARD. One unit counts, with two events."""
    first = {"type": "exposure", "unit_type": "user", "unit": "u", "time": world.START_MS}
    first |= {"arms": [f"e:1:{AWKWARD}"], "dimensions": [f"{AWKWARD}={AWKWARD}"]}
    outcome = {"type": AWKWARD, "unit_type": "user", "unit": "u", "time": world.START_MS + 1}
    left_out = first | {"unit": f"{AWKWARD}\0"}
    linked = left_out | {"unit_type": "device", "arms": None, "linked_arms": first["arms"]}
    snapshot = Archived(directory / AWKWARD).add([first, outcome, outcome, left_out, linked], compact=True)
    metrics = {"m": Metric.model_construct(count=AWKWARD)}
    spec = PhaseSpec("e:1", "user", {AWKWARD: first["arms"][0]}, metrics, "m", world.START_MS)
    return snapshot, spec._replace(trigger=AWKWARD, excluded=(left_out["unit"],))


def every_measure(spec):
    found = dict(spec.deciding)
    for metric in spec.metrics.values():
        found |= Measure.all_for(metric)
    return found


def by_dimension(engine, snapshot, spec, measures, now_ms, name):
    found = breakdown(engine, snapshot, spec, measures, now_ms, name, dimensions=[name])
    return Summary(breakdowns={name: found})


def published_fit(engine, snapshot, spec, now_ms):
    """The predictions and caps of an archive that is small enough for one shard."""
    caps, by_shard = predict(engine, snapshot, spec, now_ms)
    [found] = [each for _, each in by_shard] or [None]
    return found, caps


class InMemory:
    """A snapshot of some keyed records, without an archive."""

    manifest = Manifest()

    def __init__(self, records):
        resolved = remove_repeats(as_dated(records.combine_chunks()), [], [], lambda _: {})
        self._shard = Shard([], [], resolved.rows, resolved.superseded.select(["source", "seq"]))

    def first_exposure_ms(self, phase_key):
        return None

    def shards(self, since_ms, until_ms):
        yield self._shard


def fit_on(records, spec, now_ms):
    with tempfile.TemporaryDirectory() as spill, closing(DuckDBEngine(Path(spill))) as engine:
        return published_fit(engine, InMemory(records), spec, now_ms)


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
