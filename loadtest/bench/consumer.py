"""A consumer on one core, working off a backlog in Kafka that a real node wrote.

The clock runs from the consumer's release to the moment that the published results hold every record.
"""

import random
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson

from evenhand_service.runtime.clock import now_ms
from loadtest.bench.rig import (
    UNITS,
    Bench,
    Row,
    WrongAnswer,
    counted,
    five_metrics,
    is_whole,
    journalled,
    on_core,
    request_for,
    ten_layers,
    unit_id,
)
from loadtest.bench.servers import Namespace, Servers, servers
from tests.support.evenhand import Consumer, Server
from tests.support.waiting import eventually

MANY_UNITS = 1_000_000
RECORDS = 2_000_000
BATCH = 5_000
_TITLE = "Consumer from Kafka, one core"


def measure(bench: Bench) -> Iterator[Row]:
    with servers(bench) as shared:
        (plain,) = _rates(bench, shared, ten_layers(), UNITS, history=False, outcomes=[{}])
        mixed, exposures = _rates(
            bench, shared, five_metrics(), MANY_UNITS, history=True, outcomes=[{}, None]
        )
    yield Row(f"{_TITLE}, ten layers", f"{plain:,.0f} events/s", "150,000", plain >= 150_000)
    heavy = f"{_TITLE}, with CUPED, five metrics, guardrails and a million units"
    yield Row(heavy, f"{mixed:,.0f} events/s")
    workers = exposures / worker if (worker := bench.found.get("worker to Kafka")) else None
    result = f"{exposures:,.0f} events/s" + (f" ({workers:.1f} workers)" if workers else "")
    yield Row("The same, exposures alone", result, "4 saturated workers", workers and workers >= 4)


def _rates(
    bench: Bench,
    shared: Servers,
    config: dict[str, Any],
    units: int,
    *,
    history: bool,
    outcomes: list[dict[str, Any] | None],
) -> Iterator[float]:
    """A rate for each backlog in turn: exposures with their outcomes, or without them for None."""
    chance, due, names = random.Random(0), 0, [*map(unit_id, range(units))]
    # The node writes and reports from the load generator's core.
    elsewhere = replace(bench, server_core=max(bench.all_cores))
    with shared.namespace() as namespace, namespace.node(elsewhere, config) as node:
        earlier = {"time": now_ms() - 86_400_000}
        for start in range(0, units if history else 0, BATCH):
            _visit(node, names[start : start + BATCH], {"layers": []} | earlier, chance, earlier)
        with on_core(bench.server_core):
            directory = bench.scratch / secrets.token_hex(4)
            consumer = Consumer(directory, **namespace.settings, kafka_session_s=120).start()
        with consumer:
            _wait(node, namespace)
            for each in outcomes:
                bench.say(f"consumer: {units:,} units")
                consumer.freeze()
                sent = 0
                while sent < RECORDS:
                    sent += _visit(node, chance.choices(names, k=BATCH), {}, chance, each)
                eventually(lambda: namespace.records() == journalled(node), timeout_s=120)
                began, due = time.monotonic(), due + sent
                consumer.thaw()
                _wait(node, namespace)
                yield sent / (time.monotonic() - began)
                if counted(node) != due:
                    raise WrongAnswer(f"{due} records were sent, and {counted(node)} counted")


def _visit(
    node: Server,
    units: list[str],
    extra: dict[str, Any],
    chance: random.Random,
    outcomes: dict[str, Any] | None,
) -> int:
    """Assign these units, then send their outcomes unless that is None. Returns the records made."""
    body = {"requests": [request_for(unit) | extra for unit in units]}
    node.client.post("/v1/assign/batch", content=orjson.dumps(body)).raise_for_status()
    sent = len(units)
    for kind, share in (("latency", 1), ("click", 0.15), ("purchase", 0.03)) if outcomes is not None else ():
        chosen = chance.sample(units, round(share * len(units)))
        events = [
            {"type": kind, "unit": u, "value": chance.lognormvariate(3.5, 0.4), **outcomes} for u in chosen
        ]
        node.client.post("/v1/events", content=orjson.dumps({"events": events})).raise_for_status()
        sent += len(events)
    return sent


def _wait(node: Server, namespace: Namespace) -> None:
    """Until the results are as of a moment at which Kafka held everything."""
    eventually(lambda: namespace.records() == journalled(node), timeout_s=120)
    whole_ms = now_ms()
    eventually(lambda: is_whole(node, whole_ms), timeout_s=300, interval_s=0.1)
