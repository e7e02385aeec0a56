"""How long after its acknowledgement an event shows in the results."""

import random
import time
from collections.abc import Iterator
from statistics import median

from loadtest.bench.rig import Bench, Row, arms_of, request_for
from tests.support.evenhand import Server
from tests.support.waiting import eventually

HISTORY_UNITS = 100_000
BATCH = 5_000
PROBES_A_ROUND = 7


def measure(bench: Bench) -> Iterator[Row]:
    bench.say("event to results")
    chance = random.Random(0)
    delays_s = []
    with bench.evenhand() as server:
        for start in range(0, HISTORY_UNITS, BATCH):
            requests = [request_for(f"user-{number}") for number in range(start, start + BATCH)]
            server.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status()
        answer = server.client.post("/v1/assign", json=request_for("probe")).json()
        experiment = answer["layers"]["layer-0"]["experiment"]
        for clicks in range(1, bench.rounds * PROBES_A_ROUND + 2):
            delays_s.append(_click(server, experiment, clicks))
            # Otherwise each probe would fall at the same point of the consumer's cycle.
            time.sleep(chance.random())
    # The first probe waits behind the history.
    worst_s = max(delays_s[1:])
    result = f"{median(delays_s[1:]):.2f} s median, {worst_s:.2f} s worst"
    yield Row(f"Event to results, {HISTORY_UNITS:,} units", result, "2 s", worst_s <= 2)


def _click(server: Server, experiment: str, clicks: int) -> float:
    def shown() -> int:
        return sum(arm["events"].get("click", {}).get("count", 0) for arm in arms_of(server, experiment))

    server.client.post("/v1/events", json={"events": [{"type": "click", "unit": "probe"}]}).raise_for_status()
    acknowledged = time.monotonic()
    eventually(lambda: shown() == clicks)
    return time.monotonic() - acknowledged
