"""A consumer on one core, working off a backlog in Kafka that a real node wrote.

A million units have history for CUPED. There are five metrics, and every experiment has a latency guardrail.
The clock runs from the consumer's release to the moment that the published results hold every record.
"""

import random
import secrets
import time
from collections.abc import Iterator
from typing import Any

import orjson

from evenhand_service.clock import now_ms
from loadtest.bench.rig import (
    Bench,
    Row,
    WrongAnswer,
    counted,
    five_metrics,
    is_whole,
    journalled,
    on_core,
    request_for,
)
from loadtest.bench.servers import Namespace, servers
from tests.support.evenhand import Consumer, Server
from tests.support.waiting import eventually

UNITS = 1_000_000
RECORDS = 2_000_000
BATCH = 5_000


def measure(bench: Bench) -> Iterator[Row]:
    chance = random.Random(0)
    with (
        servers(bench) as shared,
        shared.namespace() as namespace,
        namespace.node(bench, five_metrics()) as node,
    ):
        bench.say("consumer: history")
        earlier = {"time": now_ms() - 86_400_000}
        for start in range(0, UNITS, BATCH):
            _visit(
                node,
                [f"user-{n}" for n in range(start, start + BATCH)],
                {"layers": []} | earlier,
                chance,
                earlier,
            )
        with on_core(bench.server_core):
            consumer = Consumer(
                bench.scratch / secrets.token_hex(4), **namespace.settings, kafka_session_s=120
            )
            consumer.start()
        with consumer:
            _wait(node, namespace)
            rates, due = {}, 0
            for name, outcomes in (("a mix of exposures and outcomes", {}), ("exposures alone", None)):
                bench.say(f"consumer: {name}")
                consumer.freeze()
                sent = 0
                while sent < RECORDS:
                    sent += _visit(
                        node, [f"user-{chance.randrange(UNITS)}" for _ in range(BATCH)], {}, chance, outcomes
                    )
                eventually(lambda: namespace.records() == journalled(node), timeout_s=120)
                began, due = time.monotonic(), due + sent
                consumer.thaw()
                _wait(node, namespace)
                rates[name] = sent / (time.monotonic() - began)
                if counted(node) != due:
                    raise WrongAnswer(f"{due} records were sent, and {counted(node)} counted")
    mixed, exposures = rates.values()
    yield Row(
        "Consumer from Kafka, one core: exposures and outcomes",
        f"{mixed:,.0f} events/s",
        "150,000",
        mixed >= 150_000,
    )
    workers = exposures / worker if (worker := bench.found.get("worker to Kafka")) else None
    result = f"{exposures:,.0f} events/s" + (f" ({workers:.1f} workers)" if workers else "")
    yield Row(
        "Consumer from Kafka, one core: ten-layer exposures",
        result,
        "3 saturated workers",
        workers and workers >= 3,
    )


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
