"""How long after a metric is applied its first result shows, beside plain SQL over the raw files."""

import math
import time
from collections.abc import Iterator
from datetime import datetime
from statistics import median
from typing import Any

from loadtest.bench.heavy import plain_sql
from loadtest.bench.heavy.config import running_name
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.deployment import Deployment, wait_for
from loadtest.bench.heavy.probes import probing
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row, WrongAnswer

METRIC, EVENT = "view_rate", "view"
OTHER_EVENTS = ("purchase", "cart")
"""No metric of the config shares sums with theirs, as the quantile of `dwell` would."""
EXPERIMENT = running_name(0)
REST_S, PROBED_S = 120, 45
"""History may have hours of other phases to compute, and each probe ends another. So no wait is longer."""


def measure(bench: Bench) -> Iterator[Row]:
    dataset = settled(bench, four_weeks(bench.events))
    with serving(bench, dataset) as deployment:
        with deployment.traffic.flowing():
            cold_s, _ = _add(deployment, "share_rate", "share")
            yield Row("A new metric's first result, just after a restart", f"{cold_s:.1f} s")
            rested = deployment.history_rests_within(REST_S)
            first_s, first = _add(deployment, METRIC, EVENT)
            title = "A new metric's first result" + ("" if rested else ", with history still busy")
            yield Row(title, f"{first_s:.1f} s", "5 s", first_s <= 5)
            with probing(deployment) as delays:
                later_s = [_add(deployment, f"{event}s_per_exposure", event)[0] for event in OTHER_EVENTS]
                # The other experiments get the metrics too, and the first one's answers are refreshed.
                deployment.history_rests_within(PROBED_S)
            yield from delays.rows("during new metrics' queries")
            yield Row("Two more metrics in a row, during those probes", f"{median(later_s):.1f} s each")
        deployment.check_counts()
        bench.say("waiting for an answer that includes all the traffic")
        final, sent = _final_report(deployment), deployment.traffic.sent
        files = [*dataset.raw_files, deployment.traffic.write(bench.scratch / "sent.parquet")]

    bench.say("plain SQL")
    began = time.monotonic()
    sums = plain_sql.per_exposure(files, dataset.generator.layers[0][-1], EVENT, bench.scratch)
    ratio = (plain_s := time.monotonic() - began) / first_s
    plain_sql.check(final, METRIC, sums)
    # The first result lacks some of the traffic, which is like the rest and so can hardly move it.
    for arm, own in sums.items():
        if not math.isclose(first["values"][arm], own.ratio, rel_tol=sent / dataset.facts["records"]):
            raise WrongAnswer(f"the first result was {first['values']}, and {arm} ended at {own.ratio}")
    result = f"{plain_s:.1f} s: {ratio:.1f}× as long"
    yield Row("The same metric in plain SQL over the raw files", result, "10×", ratio >= 10)


def _add(deployment: Deployment, name: str, event: str) -> tuple[float, dict[str, Any]]:
    def result() -> dict[str, Any] | None:
        report = deployment.report(EXPERIMENT)
        return None if name in report["pending"] else report["metrics"][name]

    began = time.monotonic()
    with deployment.editing() as config:
        config["metrics"][name] = {"ratio": [event, "exposure"]}
    found = wait_for(name, result, 0.1)
    return time.monotonic() - began, found


def _final_report(deployment: Deployment) -> dict[str, Any]:
    """One whose exploratory metrics include all the traffic."""
    stopped = deployment.report(EXPERIMENT)["as_of"]

    def fresh() -> dict[str, Any] | None:
        report = deployment.report(EXPERIMENT)
        as_of = datetime.fromisoformat(report["exploratory_as_of"])
        return report if as_of >= datetime.fromisoformat(stopped) else None

    return wait_for("an answer that includes all the traffic", fresh, 1)
