"""A bandit's assignments over HTTP, beside those of an A/B test with the same arms, in interleaved rounds.

The config has one layer, so nothing else dilutes the draw's cost. Rates are by the worker's CPU time.
"""

import json
from collections.abc import Iterator
from statistics import median
from typing import Any

from loadtest.bench import wrk
from loadtest.bench.rig import UNITS, Bench, Row, cpu_s, pipeline_suspended
from tests.support.children import children
from tests.support.evenhand import Server
from tests.support.waiting import eventually

TARGET = 0.85
COUNTRIES = ("DE", "US", "FR", "JP")
KINDS: dict[str, dict[str, Any]] = {
    "A/B test": {},
    "bandit": {"kind": "bandit", "every": "1s"},
    "bandit with a context": {"kind": "bandit", "every": "1s", "context": ["country"]},
}


def measure(bench: Bench) -> Iterator[Row]:
    bodies = wrk.write_bodies(bench.scratch / "draws", map(_request, range(UNITS)))
    rates: dict[str, list[float]] = {name: [] for name in KINDS}
    for number in range(1, bench.rounds + 1):
        for name, fields in KINDS.items():
            load = wrk.Load("/v1/assign", bodies, 200, '"propensity":' if fields else '"reason":"assigned"')
            rates[name].append(_rate(bench, fields, load))
            bench.say(f"round {number}, {name}: {rates[name][-1]:,.0f}/s")
    plain, *others = map(median, rates.values())
    yield Row("Assign, one A/B test of eight arms", f"{plain:,.0f} requests/s")
    for name, rate in zip(list(KINDS)[1:], others, strict=True):
        result = f"{rate:,.0f} requests/s ({rate / plain:.2f}×)"
        yield Row(f"Assign, one {name}", result, f"{TARGET}× the A/B test", rate >= TARGET * plain)


def _request(number: int) -> dict[str, Any]:
    country = COUNTRIES[number % len(COUNTRIES)]
    return {"unit": f"user-{number}", "id": f"request-{number}", "attributes": {"country": country}}


def _rate(bench: Bench, fields: dict[str, Any], load: wrk.Load) -> float:
    arms = [{"name": f"arm-{number}", "params": {"model": number}} for number in range(8)]
    layer = {"defaults": {"model": 0}, "experiments": {"rankers": {"traffic": 1, "arms": arms} | fields}}
    with bench.evenhand() as server:
        server.apply(json.dumps({"dimensions": ["country"], "layers": {"ranking": layer}}))
        if "context" in fields:
            _teach(server)
        (worker,) = children(server, "worker")
        with pipeline_suspended(server):
            before_s = cpu_s(worker)
            run = wrk.run(server.url, load, bench.seconds)
            return run.requests / (cpu_s(worker) - before_s)


def _teach(server: Server) -> None:
    """Until every country has weights of its own."""
    requests = [_request(UNITS + number) for number in range(1000)]
    clicks = [{"type": "click", "unit": each["unit"], "request": each["id"]} for each in requests[::3]]
    server.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status()
    server.client.post("/v1/events", json={"events": clicks}).raise_for_status()

    def contexts() -> int:
        return sum(
            len(each["contexts"]) for each in server.client.get("/v1/weights").json()["phases"].values()
        )

    eventually(lambda: contexts() == len(COUNTRIES))
