"""p99 at 5,000 requests a second, while history queries, compactions and the dashboard run.

The whole embedded service and the load generator share every core.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from statistics import quantiles

from loadtest.bench import paced, wrk
from loadtest.bench.compaction import compact, flush
from loadtest.bench.heavy.config import running_name
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.deployment import Deployment, wait_for
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.latency import RATE
from loadtest.bench.rig import (
    API_KEY,
    LAYERS,
    UNITS,
    Bench,
    Row,
    WrongAnswer,
    journalled,
    request_for,
    unit_id,
)

SECONDS = 30
_EVENTS = ("view", "dwell", "cart", "share", "like")


def measure(bench: Bench) -> Iterator[Row]:
    bodies = wrk.write_bodies(bench.scratch / "busy", (request_for(unit_id(n)) for n in range(UNITS)))
    load = wrk.Load("/v1/assign", bodies, 200, f'"experiment":"{running_name(LAYERS - 1)}"')
    jobs = {"queries": _query, "compactions": _compact, "dashboard views": _view}
    with (
        # Forked before any thread starts. A thread would wait for the others' turns in the interpreter.
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as generator,
        ThreadPoolExecutor(len(jobs)) as threads,
    ):
        generator.submit(int).result()
        with serving(bench, settled(bench, four_weeks(bench.events)), api_key=API_KEY) as deployment:
            server = deployment.server
            generator.submit(paced.delays_ms, server.url, load, RATE, 1).result()
            sending = generator.submit(paced.delays_ms, server.url, load, RATE, SECONDS)
            turns = {name: threads.submit(_repeat, job, deployment, sending) for name, job in jobs.items()}
            delays = sending.result()
            done = ", ".join(f"{each.result()} {name}" for name, each in turns.items())
            if (written := journalled(server)) != RATE * (SECONDS + 1):
                raise WrongAnswer(f"{RATE * (SECONDS + 1)} requests were answered, and {written} written")
    p50, p99 = (quantiles(delays, n=100)[place] for place in (49, 98))
    title = f"p99 at {RATE:,} requests/s for {SECONDS} s, during {done}"
    yield Row(title, f"{p99:.2f} ms (p50 {p50:.2f})", "2 ms", p99 <= 2)


def _repeat(job: Callable[[Deployment, int], None], deployment: Deployment, sending: Future[object]) -> int:
    """Returns how many times the job began."""
    turns = 0
    while not sending.done():
        job(deployment, turns)
        turns += 1
    return turns


def _query(deployment: Deployment, turn: int) -> None:
    name = f"tried_{turn}"
    with deployment.editing() as config:
        config["metrics"].pop(f"tried_{turn - 1}", None)
        config["metrics"][name] = {"count": _EVENTS[turn % len(_EVENTS)], "window": {"to": f"{turn + 2}d"}}
    wait_for(name, lambda: name not in deployment.report(running_name(0))["pending"], 0.5)


def _compact(deployment: Deployment, turn: int) -> None:
    flush(deployment)
    compact(deployment)


def _view(deployment: Deployment, turn: int) -> None:
    for path in ("/", f"/experiments/{running_name(turn % LAYERS)}"):
        deployment.server.admin.get(path).raise_for_status()
    time.sleep(1)
