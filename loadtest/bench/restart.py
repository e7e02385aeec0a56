"""From a start after `kill -9`, which every process gets, until results are complete again."""

import time
from collections.abc import Iterator

from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row


def measure(bench: Bench) -> Iterator[Row]:
    times_s = []
    with serving(bench, settled(bench, four_weeks(bench.events))) as deployment:
        with deployment.traffic.flowing():
            for _ in range(bench.rounds):
                time.sleep(2 * bench.seconds)
                times_s.append(deployment.restart(kill=True))
                bench.say(f"restarted in {times_s[-1]:.1f} s")
        deployment.check_counts()
    result = f"{max(times_s):.1f} s at worst of {len(times_s)}"
    yield Row("Restart after `kill -9`, until results are complete", result, "30 s", max(times_s) <= 30)
