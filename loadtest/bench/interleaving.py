"""What merging two lists of 100 costs over HTTP, beside an assignment, on one worker in interleaved rounds.

Costs are the worker's CPU time a request, so they hold even where the load generator is the slower side.
"""

import json
import random
from collections.abc import Iterator
from statistics import median
from typing import Any

from loadtest.bench import wrk
from loadtest.bench.rig import (
    Bench,
    Row,
    WrongAnswer,
    arms_of,
    cpu_s,
    pipeline_suspended,
    request_for,
    ten_layers,
    unit_id,
)
from tests.support.children import children
from tests.support.waiting import eventually

REQUESTS = 5_000
ITEMS = 100
PAGES = {10: "the first page of 10", 100: "a page of 100"}
TARGET = 2


def measure(bench: Bench) -> Iterator[Row]:
    units = [*map(unit_id, range(REQUESTS))]
    assigns = wrk.write_bodies(bench.scratch / "assigns", map(request_for, units))
    loads = {0: wrk.Load("/v1/assign", assigns, 200, '"reason":"assigned"')}
    for k in PAGES:
        bodies = wrk.write_bodies(bench.scratch / f"pages-{k}", (_request(unit, k) for unit in units))
        loads[k] = wrk.Load("/v1/interleave", bodies, 200, '"reason":"interleave"')
    costs_us: dict[int, list[float]] = {k: [] for k in loads}
    for number in range(1, bench.rounds + 1):
        for k, load in loads.items():
            costs_us[k].append(_cost_us(bench, load))
            bench.say(f"round {number}, {PAGES.get(k, 'assign')}: {costs_us[k][-1]:.1f} µs")
    assign_us = median(costs_us[0])
    yield Row("Assign, ten layers: the worker's CPU time", f"{assign_us:.1f} µs")
    for k, page in PAGES.items():
        cost_us = median(costs_us[k])
        result = f"{cost_us:.1f} µs ({cost_us / assign_us:.2f}×)"
        met = cost_us <= TARGET * assign_us
        yield Row(f"Interleave two lists of {ITEMS}, {page}", result, f"at most {TARGET}× assign", met)


def _request(unit: str, k: int) -> dict[str, Any]:
    """The second ranker moves each item by about ten places."""
    rng = random.Random(unit)
    control = [f"item-{number}" for number in rng.sample(range(1_000_000), ITEMS)]
    moved = sorted(range(ITEMS), key=lambda place: rng.gauss(place, 10))
    rankings = {"control": control, "treatment": [control[place] for place in moved]}
    return request_for(unit) | {"experiment": "merged", "request": f"r-{unit}", "rankings": rankings, "k": k}


def _cost_us(bench: Bench, load: wrk.Load) -> float:
    config = ten_layers()
    if merging := load.path == "/v1/interleave":
        arms = [{"name": "control"}, {"name": "treatment"}]
        merged = {"kind": "interleaving", "traffic": 1, "targeting": {"country": ["US", "DE"]}, "arms": arms}
        config["layers"]["search"] = {"experiments": {"merged": merged}}
    with bench.evenhand() as server:
        server.apply(json.dumps(config))
        (worker,) = children(server, "worker")
        with pipeline_suspended(server):
            before_s = cpu_s(worker)
            run = wrk.run(server.url, load, bench.seconds)
            spent_s = cpu_s(worker) - before_s
        # The load goes round its pages many times, and each must count once.
        try:
            if merging and run.requests > REQUESTS + load.connections:
                eventually(lambda: arms_of(server, "merged")[0]["exposures"] == REQUESTS, timeout_s=300)
        except AssertionError:
            raise WrongAnswer(f"{REQUESTS} pages were served, and the report disagrees") from None
    return spent_s / run.requests * 1e6
