"""The embedded service over a large archive: rebuild, memory, freshness and restart, on both cores.

There is a unit for every ten events, each in ten experiments, with five metrics. The archive is written
directly, since HTTP would take an hour over it. Its events are 45% exposures, each followed by outcomes.
"""

import json
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles

import numpy as np
import pyarrow as pa

from evenhand.protocol.records import unit_hash
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from loadtest.bench import freshness
from loadtest.bench.rig import (
    EXPERIMENTS,
    LAYERS,
    Bench,
    Row,
    WrongAnswer,
    counted,
    five_metrics,
    is_whole,
    on_cores,
)
from tests.support.children import children
from tests.support.evenhand import Server
from tests.support.waiting import eventually

SIZES = (10_000_000, 100_000_000)
FILE_RECORDS = 1_000_000
SPAN_MS = 6 * 86_400_000
_TYPES = {"exposure": 0.45, "latency": 0.45, "click": 0.08, "purchase": 0.015, "error": 0.005}


def measure(bench: Bench) -> Iterator[Row]:
    config = bench.scratch / "five-metrics.json"
    config.write_text(json.dumps(five_metrics()))
    for size in SIZES if bench.large else SIZES[:1]:
        at, data_dir = f"{size // 10**6} million events", bench.scratch / f"history-{size}"
        bench.say(f"writing {at}")
        written = _write_archive(Settings(data_dir=data_dir), size)
        bench.say(f"rebuilding {at}")
        server = Server(data_dir, config=config)
        with on_cores(bench.all_cores):
            rebuild_s, peak_gb = _start(server, written)
            with server:
                delays_s = freshness.delays_s(server, bench.rounds * freshness.PROBES_A_ROUND)
                written = counted(server)
                server.stop()
                restart_s, _ = _start(server, written)
        p95_s = quantiles(delays_s, n=20, method="inclusive")[-1]
        yield Row(
            f"Full rebuild, {at}", f"{size / rebuild_s:,.0f} events/s", "1,000,000", size >= 1e6 * rebuild_s
        )
        yield Row(f"Consumer's peak own memory, {at}", f"{peak_gb:.2f} GB", "6 GB", peak_gb <= 6)
        yield Row(f"Event to results, {at}", f"{p95_s:.2f} s at p95", "2 s", p95_s <= 2)
        yield Row(f"Restart until results are whole, {at}", f"{restart_s:.1f} s", "30 s", restart_s <= 30)
        shutil.rmtree(data_dir)


def _start(server: Server, records: int) -> tuple[float, float]:
    """Seconds until results are whole again, and the consumer's peak memory apart from mapped files."""
    began, began_ms, peak_gb, done = time.monotonic(), now_ms(), [0.0], threading.Event()
    server.start()
    consumer = eventually(lambda: children(server, "consumer"))[0]

    def watch() -> None:
        while not done.wait(0.05):
            status = Path(f"/proc/{consumer.pid}/status").read_text()
            peak_gb.append(int(status.partition("RssAnon:")[2].split()[0]) * 1024 / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    try:
        eventually(lambda: is_whole(server, began_ms), timeout_s=1800, interval_s=0.2)
        seconds = time.monotonic() - began
        if counted(server) != records:
            raise WrongAnswer(f"the archive holds {records} records, and {counted(server)} were counted")
    except BaseException:
        server.kill()
        raise
    finally:
        done.set()
    return seconds, max(peak_gb)


def _write_archive(settings: Settings, size: int) -> int:
    archive, rng = Archive(settings), np.random.default_rng(0)
    archive.pin(settings.partitions)
    names = [f"user-{number}" for number in range(size // 10)]
    homes = np.fromiter(map(unit_hash, names), np.uint32, len(names)) % settings.partitions
    everyone, written, source = pa.array(names), 0, secrets.token_hex(8)
    del names
    for partition in range(settings.partitions):
        units = everyone.filter(homes == partition)
        arms = rng.integers(2 * EXPERIMENTS, size=(len(units), LAYERS), dtype=np.int8)
        total = 10 * len(units)
        for start in range(0, total, FILE_RECORDS):
            seq = np.arange(start, min(start + FILE_RECORDS, total))
            table = _records(rng, units, arms, seq, now_ms() - SPAN_MS + seq * SPAN_MS // total, source)
            data = parquet.encode([table], parquet.Cursor(base=None))
            archive.write(EventFile(partition, start, start + len(seq)), data)
        written += total
    return written


def _records(
    rng: np.random.Generator,
    units: pa.Array,
    arms: np.ndarray,
    seq: np.ndarray,
    time_ms: np.ndarray,
    source: str,
) -> pa.Table:
    kind = rng.choice(len(_TYPES), len(seq), p=list(_TYPES.values()))
    kind[0] = 0
    exposures = kind == 0
    # Exposures go round all the units in a scattered order, and an outcome is the last exposed unit's.
    unit = (int(0.45 * seq[0]) + np.cumsum(exposures)) * 1_000_003 % len(units)
    offsets = np.append(0, np.cumsum(exposures)).astype(np.int32)
    labels = [
        f"exp-{layer}-{number}:1:{arm}"
        for layer in range(LAYERS)
        for number in range(EXPERIMENTS)
        for arm in ("control", "treatment")
    ]
    chosen = arms[unit[exposures]] + 2 * EXPERIMENTS * np.arange(LAYERS)
    countries = pa.array(["country=US", "country=DE"]).take(unit[exposures] % 2)
    columns = {
        "source": pa.repeat(source, len(seq)),
        "seq": seq,
        "type": pa.array(list(_TYPES)).take(kind),
        "unit_type": pa.repeat("user", len(seq)),
        "unit": units.take(unit),
        "time": time_ms,
        "value": pa.array(rng.lognormal(3.5, 0.4, len(seq)), mask=exposures),
        "arms": pa.ListArray.from_arrays(LAYERS * offsets, pa.array(labels).take(chosen.ravel())),
        "dimensions": pa.ListArray.from_arrays(offsets, countries),
    }
    return pa.table({f.name: columns.get(f.name, pa.nulls(len(seq), f.type)) for f in SCHEMA}).cast(SCHEMA)
