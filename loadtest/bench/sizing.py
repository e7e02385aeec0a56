"""What four weeks of traffic cost in disk and memory, and how long the slower answers take."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from statistics import median

import numpy as np

from loadtest.bench.heavy.config import DIMENSIONS, METRICS, running_name
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.deployment import Deployment, wait_for
from loadtest.bench.heavy.probes import probing
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row, WrongAnswer


def measure(bench: Bench) -> Iterator[Row]:
    dataset = settled(bench, four_weeks(bench.events))
    facts, units = dataset.facts, np.count_nonzero(dataset.counts())
    events = facts["records"]

    def size(name: str, size_bytes: float) -> Row:
        each = f"{size_bytes / events:.1f} bytes an event, or {size_bytes / units:,.0f} a unit"
        return Row(name, f"{size_bytes / 1e6:,.0f} MB: {each}")

    yield Row("Four weeks", f"{events:,} events of {units:,} units")
    yield size("The archive", facts["archive_bytes"])
    compaction = (
        f"{events / facts['compact_s']:,.0f} events/s, {facts['compact_cpu_s'] / events * 1e6:.1f} µs"
    )
    yield Row("Compacting it all, as a migration does", f"{compaction} of CPU each")
    rate = events / facts["rebuild_s"]
    yield Row("Full rebuild", f"{rate:,.0f} events/s", "1,000,000", rate >= 1e6)
    yield size("The consumer's peak memory in that rebuild", facts["rebuild_bytes"])
    yield Row("Until every report has all its metrics", f"{facts['settle_s']:.0f} s")
    yield size("Peak memory until then, with the history process", facts["settle_bytes"])

    with serving(bench, dataset) as deployment:
        with deployment.traffic.flowing():
            with deployment.sampling_memory() as memory, probing(deployment) as delays:
                time.sleep(2 * bench.rounds * bench.seconds)
            yield from delays.rows("with traffic")
            yield size("The consumer's memory, with traffic", median(memory.consumer))
            yield size("Local disk", deployment.local_bytes())
            with deployment.sampling_memory() as memory:
                for name, ask in {
                    "A fresh answer for all 20 metrics": _all_metrics,
                    "A breakdown by country": _breakdown,
                    "The final results of a phase that has just ended": _ended_phase,
                }.items():
                    deployment.wait_until_history_rests()
                    least = np.count_nonzero(deployment.traffic.counts)
                    deployment.catch_up()
                    began = time.monotonic()
                    found = ask(deployment)
                    seconds = time.monotonic() - began
                    if not least <= found <= (most := np.count_nonzero(deployment.traffic.counts)):
                        raise WrongAnswer(f"{name} has {found} units, and not from {least} to {most}")
                    yield Row(name, f"{seconds:.1f} s")
            yield size("Peak memory during those three, with the history process", max(memory.together))
        deployment.check_counts()


def _all_metrics(deployment: Deployment) -> int:
    """This and the next two return the units that the answer holds."""
    asked = datetime.now(UTC)

    def fresh() -> dict | None:
        report = deployment.report(running_name(0))
        as_of = report["exploratory_as_of"]
        return report if as_of and not report["pending"] and datetime.fromisoformat(as_of) > asked else None

    metrics = wait_for("a fresh answer", fresh, 0.2)["metrics"]
    if not metrics.keys() >= METRICS.keys():
        raise WrongAnswer(f"the report has only {list(metrics)}")
    return sum(metrics["revenue"]["units"].values())


def _breakdown(deployment: Deployment) -> int:
    def segments() -> dict | None:
        breakdown = deployment.report(running_name(1), by="country")["breakdown"]
        return None if breakdown["pending"] else breakdown["segments"]

    found = wait_for("the breakdown", segments, 0.2)
    if len(found) != DIMENSIONS["country"]:
        raise WrongAnswer(f"the breakdown has {len(found)} countries")
    return sum(sum(segment["units"].values()) for segment in found.values())


def _ended_phase(deployment: Deployment) -> int:
    deployment.server.admin.post(f"/v1/experiments/{running_name(2)}/halt").raise_for_status()
    return sum(arm["units"] for arm in deployment.complete_report(running_name(2))["arms"].values())
