"""Peak memory when one id holds 30% of the traffic, against the same traffic without it.

Each server starts on raw files, and so compacts them, builds its live results and answers every metric.
"""

from collections.abc import Iterator

from loadtest.bench.heavy.datasets import SMALL_EVENTS, Shape, four_weeks, generated, with_hot_id
from loadtest.bench.heavy.deployment import Memory, on_copy, wait_for
from loadtest.bench.heavy.settling import settle
from loadtest.bench.rig import Bench, Row

TARGET = 1.25


def measure(bench: Bench) -> Iterator[Row]:
    events = min(bench.events, SMALL_EVENTS)
    even, hot = (_memory(bench, shape(events)) for shape in (four_weeks, with_hot_id))
    for name, without, peak in (
        ("the consumer", max(even.consumer), max(hot.consumer)),
        ("with the history process", max(even.together), max(hot.together)),
    ):
        result = f"{peak / 1e6:,.0f} MB against {without / 1e6:,.0f}: {peak / without:.2f}×"
        title = f"Peak memory with 30% of {events:,} events from one id, {name}"
        yield Row(title, result, f"{TARGET}×", peak <= TARGET * without)


def _memory(bench: Bench, shape: Shape) -> Memory:
    with on_copy(bench, generated(bench, shape), "raw") as deployment, deployment.sampling_memory() as memory:
        raw = deployment.inbox()
        bench.say(f"{shape.name} was rebuilt in {deployment.start():.0f} s")
        with deployment.traffic.flowing():
            wait_for("the compaction", lambda: not any(path.exists() for path in raw), 0.5)
            settle(deployment)
        deployment.check_counts()
    return memory
