"""A server that is a year old against one that is a month old, at the same daily rate."""

import random
import time
from collections.abc import Callable, Iterator
from itertools import count
from statistics import median

import numpy as np

from loadtest.bench.heavy import plain_sql
from loadtest.bench.heavy.config import experiment, running_name
from loadtest.bench.heavy.datasets import Dataset, month, year
from loadtest.bench.heavy.deployment import WATCHED, Deployment, wait_for
from loadtest.bench.heavy.events import uuids
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row, WrongAnswer

TARGET = 1.25
EDITS_A_ROUND = 5
UNITS = {
    "the consumer's memory": "MB",
    "its memory with the history process": "MB",
    "their peak memory": "MB",
    "local disk": "MB",
    "an edit, until it is answered": "ms",
    "an edit, until results follow it": "ms",
    "a launch, until its first results": "ms",
    "a restart, until results are complete": "ms",
}
_numbers = count()


def measure(bench: Bench) -> Iterator[Row]:
    datasets = {"month": settled(bench, month(bench.events)), "year": settled(bench, year(bench.events))}
    for name, dataset in datasets.items():
        facts = dataset.facts
        held = f"{facts['records']:,} events, {dataset.shape.ended_phases:,} ended phases"
        settling = "still settling" if bench.one_report else f"settled in {facts['settle_s']:.0f} s"
        yield Row(f"A {name}: {held}, {facts['versions']:,} versions", settling)
    young, old = (_costs(bench, dataset) for dataset in datasets.values())
    for (name, unit), before, after in zip(UNITS.items(), young, old, strict=True):
        result = f"{after:,.0f} {unit} against {before:,.0f}: {after / before:.2f}×"
        yield Row(f"A year against a month: {name}", result, f"{TARGET}×", after <= TARGET * before)


def _costs(bench: Bench, dataset: Dataset) -> list[float]:
    """In the order of UNITS."""
    chance = random.Random(0)

    def typical_ms(rounds: int, action: Callable[[], tuple[float, ...]]) -> list[float]:
        found = []
        for _ in range(rounds):
            # Otherwise each would fall at the same point of the consumer's cycle.
            time.sleep(chance.random())
            found.append(action())
        return [1000 * median(times_s) for times_s in zip(*found, strict=True)]

    with serving(bench, dataset) as deployment:
        with deployment.traffic.flowing():
            with deployment.sampling_memory() as memory:
                time.sleep(2 * bench.rounds * bench.seconds)
            sizes = median(memory.consumer), median(memory.together), max(memory.together)
            costs = [size / 1e6 for size in (*sizes, deployment.local_bytes())]
            costs += typical_ms(EDITS_A_ROUND * bench.rounds, lambda: _edit(deployment))
            costs += typical_ms(EDITS_A_ROUND * bench.rounds, lambda: (_launch(deployment),))
            costs += typical_ms(bench.rounds, lambda: (deployment.restart(kill=False),))
        deployment.catch_up()
        runs = dataset.generator.layers[0]
        reports = {run: deployment.complete_report(run.name) for run in (runs[0], runs[-1])}
        files = [*dataset.raw_files, deployment.traffic.write(bench.scratch / "sent.parquet")]
    for run, report in reports.items():
        plain_sql.check(report, "ctr", plain_sql.per_exposure(files, run, "click", bench.scratch))
    return costs


def _edit(deployment: Deployment) -> tuple[float, float]:
    name, description = running_name(WATCHED), f"Edit {next(_numbers)}"
    began = time.monotonic()
    with deployment.editing() as config:
        config["layers"][f"layer-{WATCHED}"]["experiments"][name]["description"] = description
    answered_s, version = time.monotonic() - began, deployment.version

    def followed() -> bool:
        partitions = deployment.get("/v1/archive/location")["partitions"]
        return all(each and each["version"] >= version for each in partitions)

    wait_for("the edit", followed, 0.02)
    report = deployment.report(name)
    if report["description"] != description or not report["complete"]:
        raise WrongAnswer(f"after an edit, the report says {report['description']!r}. {report['freshness']}")
    return answered_s, time.monotonic() - began


def _launch(deployment: Deployment) -> float:
    """It takes all the traffic of an eleventh layer, from the last that was launched there."""
    name, began = f"new-{next(_numbers)}", time.monotonic()
    with deployment.editing() as config:
        config["layers"]["launches"] = {"experiments": {name: experiment(metrics=["ctr"])}}
    # The traffic is dated a few seconds back, so the busiest units are enrolled here.
    units = uuids(np.arange(100)).to_pylist()
    requests = [{"unit": unit, "layers": ["launches"]} for unit in units]
    deployment.server.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status()

    def counted() -> bool:
        report = deployment.report(name)
        return report["complete"] and sum(arm["units"] for arm in report["arms"].values()) >= len(units)

    wait_for("the launch", counted, 0.02)
    return time.monotonic() - began
