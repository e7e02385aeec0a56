"""The CPU time that a record costs from the journal to a compacted file, and results during compactions."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from evenhand_service.pipeline.archive.schedule import DUE_AFTER_MS
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.deployment import Deployment, wait_for
from loadtest.bench.heavy.probes import probing
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import LAYERS, Bench, Row, WrongAnswer, cpu_s, pipeline, pipeline_suspended

BACKLOG = 2_000_000
TARGET_US = 7


def measure(bench: Bench) -> Iterator[Row]:
    with serving(bench, settled(bench, four_weeks(bench.events))) as deployment:
        # That leaves the history process no queries to run. The consumer keeps only deciding metrics anyway.
        deployment.report_only_deciding_metrics(*range(LAYERS))
        deployment.wait_until_history_rests()
        yield _cpu_time(bench, deployment)
        with deployment.traffic.flowing(), probing(deployment) as delays:
            compactions, until = 0, time.monotonic() + bench.rounds * bench.seconds
            while time.monotonic() < until:
                flush(deployment)
                compact(deployment)
                compactions += 1
        yield from delays.rows(f"during {compactions} compactions in a row")
        deployment.check_counts()


def _cpu_time(bench: Bench, deployment: Deployment) -> Row:
    consumer, history = pipeline(deployment.server)
    bench.say("writing a backlog")
    with pipeline_suspended(deployment.server):
        records = deployment.traffic.burst(min(BACKLOG, bench.events))
        before_s = cpu_s(consumer), cpu_s(history)
    deployment.catch_up()
    flush(deployment)
    consumer_us = (cpu_s(consumer) - before_s[0]) / records * 1e6
    compact(deployment)
    history_us = (cpu_s(history) - before_s[1]) / records * 1e6
    deployment.check_counts()
    due = int(deployment.traffic.counts.sum())
    try:
        wait_for("it", lambda: deployment.get("/v1/archive/status")["archive"]["events"] == due, within_s=60)
    except WrongAnswer:
        raise WrongAnswer(f"{due} events were sent, and {deployment.get('/v1/archive/status')}") from None
    total_us = consumer_us + history_us
    result = f"{total_us:.1f} µs: {consumer_us:.1f} in the consumer, {history_us:.1f} in compaction"
    return Row(f"CPU time a record, in a backlog of {records:,}", result, "7 µs", total_us <= TARGET_US)


def flush(deployment: Deployment) -> None:
    """Until the inbox holds all that the consumer had read."""
    standing = deployment.server.admin.post("/v1/archive/flush").raise_for_status().json()
    positions = [each["position"] for each in standing["partitions"]]
    reached = deployment.archive.position
    wait_for("the flush", lambda: all(reached(number) >= each for number, each in enumerate(positions)))


def compact(deployment: Deployment) -> None:
    """Makes the inbox's files look old enough to be due, and waits until they have gone."""
    files, long_ago = deployment.inbox(), time.time() - DUE_AFTER_MS / 1000
    for path in files:
        with suppress(FileNotFoundError):
            os.utime(path, (long_ago, long_ago))
    wait_for("the compaction", lambda: not any(path.exists() for path in files))
