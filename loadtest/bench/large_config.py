"""1,000 experiments in 50 layers: what an apply takes, and whether the layers not asked for cost anything."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from loadtest.bench import wrk
from loadtest.bench.rig import LAYERS, UNITS, Bench, Row, pipeline_suspended, request_for, ten_layers, unit_id
from loadtest.bench.throughput import assign_load


def measure(bench: Bench) -> Iterator[Row]:
    bench.say("1,000 experiments")
    asked = {"layers": [f"layer-{number}" for number in range(LAYERS)]}
    bodies = (request_for(unit_id(number)) | asked for number in range(UNITS))
    load = replace(assign_load(bench, LAYERS), bodies=wrk.write_bodies(bench.scratch / "asked", bodies))
    large = ten_layers(50, experiments=20)
    rates: dict[bool, list[float]] = {False: [], True: []}
    applies_s = []
    for _ in range(bench.rounds):
        for is_large, found in rates.items():
            with bench.evenhand(config={} if is_large else None) as server:
                if is_large:
                    began = time.monotonic()
                    server.apply(json.dumps(large))
                    applies_s.append(time.monotonic() - began)
                with pipeline_suspended(server):
                    found.append(wrk.run(server.url, load, bench.seconds).rate)
    ratio, apply_s = median(rates[True]) / median(rates[False]), median(applies_s)
    result = f"{median(rates[True]):,.0f} requests/s ({ratio:.2f}× ten of ten)"
    yield Row("Ten layers asked for, of 50 with 1,000 experiments", result, "0.9× ten of ten", ratio >= 0.9)
    yield Row("Applying 1,000 experiments", f"{apply_s:.2f} s", "1 s", apply_s < 1)
