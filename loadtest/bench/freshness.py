"""How long after its acknowledgement an event shows in the results."""

import random
import time
from collections.abc import Iterator
from statistics import median

from loadtest.bench.rig import UNITS, Bench, Row, arms_of, request_for
from tests.support.evenhand import Server
from tests.support.waiting import eventually

BATCH = 5_000
PROBES_A_ROUND = 7


def measure(bench: Bench) -> Iterator[Row]:
    bench.say("event to results")
    with bench.evenhand() as server:
        for start in range(0, UNITS, BATCH):
            requests = [request_for(f"user-{number}") for number in range(start, start + BATCH)]
            server.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status()
        found = delays_s(server, bench.rounds * PROBES_A_ROUND)
    result = f"{median(found):.2f} s median, {max(found):.2f} s worst"
    yield Row(f"Event to results, {UNITS:,} units", result, "2 s", max(found) <= 2)


def delays_s(server: Server, probes: int) -> list[float]:
    chance, found = random.Random(0), []
    answer = server.client.post("/v1/assign", json=request_for("probe")).json()
    experiment = answer["layers"]["layer-0"]["experiment"]
    for _ in range(probes + 1):
        found.append(_click(server, experiment))
        # Otherwise each probe would fall at the same point of the consumer's cycle.
        time.sleep(chance.random())
    # The first probe waits behind the history.
    return found[1:]


def _click(server: Server, experiment: str) -> float:
    def shown() -> int:
        return sum(arm["events"].get("click", {}).get("count", 0) for arm in arms_of(server, experiment))

    clicks = shown() + 1
    server.client.post("/v1/events", json={"events": [{"type": "click", "unit": "probe"}]}).raise_for_status()
    acknowledged = time.monotonic()
    eventually(lambda: shown() == clicks)
    return time.monotonic() - acknowledged
