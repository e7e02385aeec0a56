"""How long after the evidence is acknowledged a guardrail's halt is being served."""

import random
import time
from collections.abc import Iterator

from evenhand_service.runtime.clock import now_ms
from loadtest.bench.rig import UNITS, Bench, Row, five_metrics, is_whole, request_for
from tests.support.waiting import eventually

BATCH = 5_000


def measure(bench: Bench) -> Iterator[Row]:
    bench.say("automatic halts")
    chance, delays_s = random.Random(0), []
    with bench.evenhand(five_metrics()) as server:
        served = {}
        for start in range(0, UNITS, BATCH):
            units = [f"user-{number}" for number in range(start, start + BATCH)]
            reply = server.client.post("/v1/assign/batch", json={"requests": [*map(request_for, units)]})
            served |= zip(units, (each["layers"]["layer-0"] for each in reply.json()["results"]), strict=True)
        for number in range(min(bench.rounds, 5)):
            began_ms = now_ms()
            eventually(lambda after_ms=began_ms: is_whole(server, after_ms))
            members = [unit for unit, answer in served.items() if answer["experiment"] == f"exp-0-{number}"][
                :BATCH
            ]
            slowdown = {"control": 1, "treatment": 2}
            events = [
                {
                    "type": "latency",
                    "unit": unit,
                    "value": slowdown[served[unit]["arm"]] * chance.lognormvariate(3.5, 0.3),
                }
                for unit in members
            ]
            server.client.post("/v1/events", json={"events": events}).raise_for_status()
            began, probe = time.monotonic(), request_for(members[0]) | {"expose": False}
            eventually(
                lambda probe=probe: (
                    server.client.post("/v1/assign", json=probe).json()["layers"]["layer-0"]["reason"]
                    == "halted"
                )
            )
            delays_s.append(time.monotonic() - began)
    yield Row(
        "Evidence to a halt served, 50 guarded experiments",
        f"{max(delays_s):.1f} s at worst",
        "10 s",
        max(delays_s) <= 10,
    )
