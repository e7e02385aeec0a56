"""p99 at a steady 5,000 requests a second: with the consumer on the worker's core, and then suspended."""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from itertools import count
from statistics import median, quantiles

from loadtest.bench import paced
from loadtest.bench.rig import LAYERS, Bench, Row, WrongAnswer, pipeline_suspended, ten_layers
from loadtest.bench.throughput import assign_load
from loadtest.bench.wrk import Load
from tests.support.evenhand import Server

RATE = 5_000


def measure(bench: Bench) -> Iterator[Row]:
    load = assign_load(bench, LAYERS)
    with bench.evenhand() as server:
        paced.delays_ms(server.url, load, RATE, 1)
        yield from _rows(bench, server, load, "the whole service")
        with pipeline_suspended(server):
            yield from _rows(bench, server, load, "one worker")


def _rows(bench: Bench, server: Server, load: Load, who: str) -> Iterator[Row]:
    for during, background_job in (
        ("", _do_nothing),
        (", a config swap a second", _apply_config),
        (", dashboard open", _read_dashboard),
    ):
        bench.say(title := f"p99 at {RATE:,} requests/s, {who}{during}")
        # A process of its own, since a thread would hold up the spinning generator.
        beside = multiprocessing.get_context("fork").Process(target=_repeat, args=(background_job, server))
        beside.start()
        try:
            runs = [paced.delays_ms(server.url, load, RATE, bench.seconds) for _ in range(bench.rounds)]
            if not beside.is_alive():
                raise WrongAnswer(f"{background_job.__name__} failed")
        finally:
            beside.kill()
            beside.join()
        p50, p99 = (median(quantiles(run, n=100)[place] for run in runs) for place in (49, 98))
        yield Row(title, f"{p99:.2f} ms (p50 {p50:.2f})", "2 ms", p99 <= 2)


def _repeat(background_job: Callable[[Server, int], None], server: Server) -> None:
    for turn in count():
        background_job(server, turn)
        time.sleep(1)


def _do_nothing(server: Server, turn: int) -> None:
    pass


def _apply_config(server: Server, turn: int) -> None:
    config = ten_layers()
    config["layers"]["layer-0"]["experiments"]["exp-0-0"]["description"] = f"edit {turn}"
    server.apply(json.dumps(config))


def _read_dashboard(server: Server, turn: int) -> None:
    for path in ("/", f"/experiments/exp-{turn % LAYERS}-0"):
        server.admin.get(path).raise_for_status()
