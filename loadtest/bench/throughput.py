"""What one core serves, beside an empty ASGI app, in interleaved rounds.

"One worker" has the core to itself: the consumer is suspended during the round, and then has to count
every record. "The whole service" shares the core, and the processor time that the consumer needs
afterwards, until the results are complete, is added to the round.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from statistics import median

from evenhand_service.runtime.clock import now_ms
from loadtest.bench import wrk
from loadtest.bench.rig import (
    LAYERS,
    UNITS,
    Bench,
    Row,
    WrongAnswer,
    counted,
    cpu_s,
    is_whole,
    journalled,
    on_core,
    pipeline,
    pipeline_suspended,
    request_for,
    unit_id,
)
from tests.support.children import children
from tests.support.process import Process, free_port, listens
from tests.support.waiting import eventually

BATCH = 500


@dataclass(frozen=True)
class Round:
    rate: float
    p99_ms: float
    worker_mb: float = 0


def measure(bench: Bench) -> Iterator[Row]:
    single, batches, events, described = _loads(bench)
    contenders = {
        "empty": lambda: _empty(bench, single),
        "worker": lambda: embedded_round(bench, single, 1),
        "whole": lambda: embedded_round(bench, single, 1, whole=True),
        "batch": lambda: embedded_round(bench, batches, BATCH),
        "events": lambda: embedded_round(bench, events, BATCH, enrolling=batches),
        "described": lambda: embedded_round(bench, described, BATCH, enrolling=batches),
    }
    rounds: dict[str, list[Round]] = {name: [] for name in contenders}
    for number in range(1, bench.rounds + 1):
        for name, contender in contenders.items():
            rounds[name].append(contender())
            bench.say(f"round {number}, {name}: {rounds[name][-1].rate:,.0f}/s")

    rate = {name: median(each.rate for each in found) for name, found in rounds.items()}
    yield Row("Empty ASGI app", f"{rate['empty']:,.0f} requests/s")
    for name, title, target in (("worker", "one worker", 1.0), ("whole", "the whole service", 0.7)):
        ratio = rate[name] / rate["empty"]
        result = f"{rate[name]:,.0f} requests/s ({ratio:.2f}×)"
        yield Row(
            f"Assign, ten layers, journalled: {title}", result, f"{target}× the empty app", ratio >= target
        )
    yield Row(
        "Assign p99 at saturation, one worker", f"{median(each.p99_ms for each in rounds['worker']):.2f} ms"
    )
    for name, title, noun, least in (
        ("batch", "Batch assign", "units", 100_000),
        ("events", "Batched events", "events", 200_000),
    ):
        yield Row(f"{title}, one worker", f"{rate[name]:,.0f} {noun}/s", f"{least:,}", rate[name] >= least)
    ratio = rate["described"] / rate["events"]
    result = f"{rate['described']:,.0f} events/s ({ratio:.2f}×)"
    yield Row("Batched events with four properties, one worker", result, "0.8× without them", ratio >= 0.8)
    peak_mb = max(each.worker_mb for found in rounds.values() for each in found)
    yield Row("The worker's peak resident memory", f"{peak_mb:.0f} MB", "under 150 MB", peak_mb < 150)


def assign_load(bench: Bench, layers: int) -> wrk.Load:
    bodies = (request_for(unit_id(number)) for number in range(UNITS))
    return wrk.Load("/v1/assign", wrk.write_bodies(bench.scratch / "singles", bodies), 200, _last_of(layers))


def _last_of(layers: int) -> str:
    return f'"layer-{layers - 1}":{{"experiment":"exp-{layers - 1}-'


def _loads(bench: Bench) -> tuple[wrk.Load, wrk.Load, wrk.Load, wrk.Load]:
    units = [*map(unit_id, range(UNITS))]
    groups = [units[start : start + BATCH] for start in range(0, UNITS, BATCH)]
    batches = wrk.write_bodies(
        bench.scratch / "batches", ({"requests": [*map(request_for, g)]} for g in groups)
    )

    def events(name: str, fields: Callable[[int], dict[str, object]]) -> wrk.Load:
        def event(number: int, unit: str) -> dict[str, object]:
            return {"type": "latency", "unit": unit, "value": 41.7} | fields(number)

        bodies = ({"events": [*starmap(event, enumerate(group))]} for group in groups)
        path = wrk.write_bodies(bench.scratch / name, bodies)
        return wrk.Load("/v1/events", path, 202, f'{{"accepted":{BATCH}}}', connections=4)

    return (
        assign_load(bench, LAYERS),
        wrk.Load("/v1/assign/batch", batches, 200, _last_of(LAYERS), connections=4),
        events("events", lambda _: {}),
        events("described", lambda number: {"properties": _properties(number)}),
    )


def _properties(number: int) -> dict[str, object]:
    """One of each type. No two events of a batch have the same."""
    surface = ("search", "home", "feed")[number % 3]
    return {"surface": surface, "position": number % 20, "score": (number + 1) / 1000, "new": number % 4 == 0}


def _empty(bench: Bench, load: wrk.Load) -> Round:
    port = free_port()
    with on_core(bench.server_core):
        app = Process(
            [sys.executable, "-m", "loadtest.bench.empty", port], bench.scratch / "empty.log"
        ).start()
    with app:
        eventually(lambda: listens(port))
        run = wrk.run(f"http://127.0.0.1:{port}", replace(load, text="{}"), bench.seconds)
    return Round(run.rate, run.p99_ms)


def embedded_round(
    bench: Bench, load: wrk.Load, size: int, *, whole: bool = False, enrolling: wrk.Load | None = None
) -> Round:
    """A request makes `size` records. Events count only for the units that `enrolling` exposes."""
    with bench.evenhand() as server:
        for body in enrolling.bodies.read_bytes().splitlines() if enrolling else ():
            server.client.post("/v1/assign/batch", content=body).raise_for_status()
        before = journalled(server)
        (worker,), behind = children(server, "worker"), pipeline(server)
        with nullcontext() if whole else pipeline_suspended(server):
            run = wrk.run(server.url, load, bench.seconds)
            busy_s = cpu_s(*behind)
            worker_mb = _peak_mb(worker.pid)

        # wrk hangs up on the requests in flight, which may be journalled though it never saw their replies.
        written = journalled(server)
        if not 0 <= written - before - run.requests * size <= load.connections * size:
            raise WrongAnswer(
                f"{run.requests * size} records were acknowledged, and {written - before} written"
            )
        ended_ms = now_ms()
        eventually(lambda: is_whole(server, ended_ms), timeout_s=300, interval_s=0.1)
        # Before any report is read, since that starts queries.
        seconds = run.seconds + (cpu_s(*behind) - busy_s if whole else 0)
        try:
            eventually(lambda: counted(server) == journalled(server), interval_s=0.2)
        except AssertionError:
            raise WrongAnswer(f"{written} records were written, and {counted(server)} counted") from None
    return Round(run.requests * size / seconds, run.p99_ms, worker_mb)


def _peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
