"""Data directories that hold a config's history and its events as inbox files, not yet compacted."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from loadtest.bench.heavy.config import DAY_MS, schedule, write_history
from loadtest.bench.heavy.events import Generator, Records, population
from loadtest.bench.rig import Bench

EVENTS_A_UNIT = 50
SLICE_RECORDS = 1_000_000
SMALL_EVENTS = 10_000_000
"""The most that a case takes if it needs data of its own."""


@dataclass(frozen=True)
class Shape:
    name: str
    events: int
    days: int
    units: int
    turnover_days: int
    ended_phases: int = 0
    hot_share: float = 0

    def generator(self, end_ms: int) -> Generator:
        layers = schedule(end_ms - self.days * DAY_MS, end_ms, self.ended_phases)
        return Generator(self.units, self.turnover_days * DAY_MS, layers, end_ms, self.hot_share)

    def slices(self, generator: Generator) -> Iterator[Records]:
        count = -(-self.events // SLICE_RECORDS)
        edges_ms = np.linspace(generator.end_ms - self.days * DAY_MS, generator.end_ms, count + 1)
        for begin_ms, end_ms in pairwise(edges_ms.astype(np.int64).tolist()):
            yield generator.records(begin_ms, end_ms, self.events / count)


def four_weeks(events: int) -> Shape:
    """Every event is in all ten experiments."""
    return Shape(f"four-weeks-{events}", events, 28, events // EVENTS_A_UNIT, 28)


def with_hot_id(events: int) -> Shape:
    return replace(four_weeks(events), name=f"hot-id-{events}", hot_share=0.3)


def year(events: int) -> Shape:
    """With a launch and two edits for each ended phase."""
    return Shape(f"year-{events}", events, 365, events // EVENTS_A_UNIT, 365, ended_phases=1_000)


def month(events: int) -> Shape:
    """The last 30 days of that year's traffic, with as many launches and edits a day."""
    return replace(year(events), name=f"month-{events}", events=events * 30 // 365, days=30, ended_phases=82)


@dataclass(frozen=True)
class Dataset:
    shape: Shape
    root: Path
    facts: dict[str, Any]

    @cached_property
    def generator(self) -> Generator:
        return self.shape.generator(self.facts["end_ms"])

    @property
    def raw_files(self) -> list[Path]:
        return sorted((self.root / "raw").rglob("*.parquet"))

    def counts(self) -> np.ndarray:
        """By unit, its records that are not repeats."""
        return np.load(self.root / "raw" / "counts.npy")


def generated(bench: Bench, shape: Shape) -> Dataset:
    def write(directory: Path) -> dict[str, Any]:
        bench.say(f"generating {shape.name}")
        began, generator = time.monotonic(), shape.generator(now_ms())
        settings = Settings(data_dir=directory / "data")
        versions = write_history(settings, generator.layers)
        counts = np.zeros(shape.units, np.int64)
        records = _write_inbox(settings, shape, generator, counts)
        np.save(directory / "counts.npy", counts)
        bench.say(f"{records:,} records and {versions:,} versions took {time.monotonic() - began:.0f} s")
        return {"end_ms": generator.end_ms, "records": records, "versions": versions}

    root = bench.data / shape.name
    if not (root / "raw" / "facts.json").exists():
        shutil.rmtree(root, ignore_errors=True)
    return Dataset(shape, root, kept(root / "raw", write))


def kept(directory: Path, make: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """What `make` returned when it filled the directory, in this run or an earlier one."""
    facts = directory / "facts.json"
    if not facts.exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        facts.write_text(json.dumps(make(directory)))
    return json.loads(facts.read_text())


def copy_data(source: Path, target: Path) -> None:
    """Parquet files never change, so they are linked."""

    def copy(old: str, new: str) -> None:
        (os.link if old.endswith(".parquet") else shutil.copy2)(old, new)

    shutil.copytree(source, target, copy_function=copy, ignore=shutil.ignore_patterns("scratch"))
    # Otherwise the kernel writes the copy out during the measurement.
    os.sync()


def _write_inbox(settings: Settings, shape: Shape, generator: Generator, counts: np.ndarray) -> int:
    archive, positions = Archive(settings), [0] * settings.partitions
    archive.pin(settings.partitions)
    homes = (population(shape.units).hashes % settings.partitions).astype(np.uint8)
    latest_ms = [0] * settings.partitions

    def write(partition: int, records: Records, rows: np.ndarray, first_seq: int) -> None:
        own = records.take(rows)
        latest_ms[partition] = max(latest_ms[partition], int(own.time_ms.max()))
        cursor = parquet.Cursor(base=None, latest_ms=latest_ms[partition])
        data = parquet.encode([generator.table(own, "0" * 16, first_seq + rows)], cursor)
        archive.write(EventFile(partition, positions[partition], positions[partition] + len(rows)), data)
        positions[partition] += len(rows)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        for records in shape.slices(generator):
            numbers, first_seq = homes[records.unit], sum(positions)
            writing = [
                threads.submit(write, partition, records, np.flatnonzero(numbers == partition), first_seq)
                for partition in range(settings.partitions)
            ]
            records.count_into(counts)
            for each in writing:
                each.result()
    return sum(positions)
