"""How long each kind of metric that only history can compute takes, when a reader tries it."""

import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from loadtest.bench.heavy.config import running_name
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.deployment import Deployment, wait_for
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row, WrongAnswer

METRICS = {
    "a count of exposures with a filter": {"count": "exposure", "where": {"platform": {"not_in": ["tv"]}}},
    "a funnel": {"funnel": ["click", "cart", "purchase"], "within": "1d"},
    "distinct values": {"distinct": "request", "of": "click"},
    "a mean": {"mean": "purchase"},
    "a quantile": {"quantile": 0.9, "of": "purchase"},
}


def measure(bench: Bench) -> Iterator[Row]:
    with serving(bench, settled(bench, four_weeks(bench.events))) as deployment:
        deployment.complete_report(running_name(0))
        for title, metric in METRICS.items():
            began = time.monotonic()
            values = wait_for(title, partial(_result, deployment, metric), 0.1)["values"]
            seconds, (control, treatment) = time.monotonic() - began, values.values()
            # The arms differ only by chance.
            if not 0.5 * treatment < control < 2 * treatment:
                raise WrongAnswer(f"{title} gave {values}")
            yield Row(f"Trying {title}", f"{seconds:.1f} s")


def _result(deployment: Deployment, metric: dict[str, Any]) -> dict[str, Any] | None:
    report = deployment.report(running_name(0), metric=f"tried: {json.dumps(metric)}")
    return None if "tried" in report["pending"] else report["metrics"]["tried"]
