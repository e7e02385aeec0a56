"""How long `evenhand serve` takes to be ready, with all its processes on one core, and `--help` to print."""

import json
import subprocess
import time
from collections.abc import Iterator
from statistics import median

from loadtest.bench.rig import Bench, Row, on_core, ten_layers
from tests.support.evenhand import EVENHAND, Server


def measure(bench: Bench) -> Iterator[Row]:
    bench.say("start-up")
    config = bench.scratch / "ten-layers.json"
    config.write_text(json.dumps(ten_layers()))
    times_s = []
    for number in range(bench.rounds):
        server = Server(bench.scratch / f"startup-{number}", config=config)
        began = time.monotonic()
        with on_core(bench.server_core):
            server.start(wait=False)
        with server:
            server.wait_until_ready().client.get("/readyz").raise_for_status()
            times_s.append(time.monotonic() - began)
    yield Row("`serve` until ready, one core", f"{median(times_s):.2f} s", "2 s", median(times_s) <= 2)
    times_s = []
    for _ in range(3 * bench.rounds):
        began = time.monotonic()
        subprocess.run([EVENHAND, "--help"], check=True, stdout=subprocess.DEVNULL)
        times_s.append(time.monotonic() - began)
    yield Row("`evenhand --help`", f"{median(times_s):.2f} s", "0.3 s", median(times_s) <= 0.3)
