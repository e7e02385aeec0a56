"""The Python client beside its peers: ten layers decided, their ten values read, and the exposure queued."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median
from typing import Any

import evenhand
from loadtest.bench import peers
from loadtest.bench.rig import API_KEY, EXPERIMENTS, LAYERS, Bench, Row, WrongAnswer, arms_of
from tests.support.waiting import eventually

UNITS = 10_000
REMOTE_UNITS = 1_000


def measure(bench: Bench) -> Iterator[Row]:
    bench.say("the Python client")
    log: deque[Any] = deque(maxlen=2 * LAYERS)
    costs_us = defaultdict(list)
    with (
        bench.evenhand() as server,
        evenhand.Client(server.url, API_KEY, local=True) as local,
        evenhand.Client(server.url, API_KEY, deadline_s=5) as remote,
    ):
        local.wait_until_ready()
        sdks, targets = {}, {}
        for job, experiments in (("the same layers", EXPERIMENTS), ("ten plain flags", 1)):
            eppo, growthbook = f"Eppo's SDK, {job}", f"GrowthBook's SDK, {job}"
            sdks[eppo], targets[eppo] = peers.eppo(log, experiments, server.url), 2
            sdks[growthbook], targets[growthbook] = peers.growthbook(log, experiments), 20
        for name, decide in sdks.items():
            log.clear()
            decide("first")
            if len(log) != LAYERS:
                raise WrongAnswer(f"{name} logged {len(log)} exposures for {LAYERS} layers")
        for number in range(bench.rounds):
            units = [f"unit-{number}-{index}" for index in range(UNITS)]
            for name, decide in sdks.items():
                costs_us[name].append(_caller_us(name, decide, units))
            others_s = _other_threads_s()
            costs_us["local"].append(_caller_us("Evenhand", _decider(local), units))
            local.flush(60)
            costs_us["background"].append((_other_threads_s() - others_s) / UNITS * 1e6)
            eventually(lambda done=number + 1: _exposures(server) == done * UNITS)
        waits_us = [_wait_us(remote, f"remote-{index}") for index in range(REMOTE_UNITS)]

    ours_us, background_us = median(costs_us["local"]), median(costs_us["background"])
    yield Row("Local client: ten layers and the exposure, caller's CPU", f"{ours_us:.1f} µs")
    yield Row("Local client: background CPU for each exposure", f"{background_us:.1f} µs")
    for name, target in targets.items():
        theirs_us = median(costs_us[name])
        result = f"{theirs_us:.1f} µs, {theirs_us / ours_us:.1f}× ours"
        yield Row(name, result, f"{target}×", theirs_us >= target * ours_us)
    yield Row("Remote client: ten layers over loopback, median wait", f"{median(waits_us):.0f} µs")


def _decider(client: evenhand.Client) -> peers.Decide:
    def decide(unit: str) -> list[Any]:
        params = client.assign(unit, attributes={"country": "DE"})
        return [params[name] for name in peers.PARAMETERS]

    return decide


def _caller_us(name: str, decide: peers.Decide, units: list[str]) -> float:
    treated, began_s = 0, time.thread_time()
    for unit in units:
        treated += decide(unit)[-1] == "new"
    spent_s = time.thread_time() - began_s
    if not 0.48 < treated / len(units) < 0.52:
        raise WrongAnswer(f"{name} treated {treated} of {len(units)} units, and not about half")
    return spent_s / len(units) * 1e6


def _wait_us(client: evenhand.Client, unit: str) -> float:
    began_s = time.perf_counter()
    if why := client.assign(unit, attributes={"country": "DE"}).fallback:
        raise WrongAnswer(why)
    return (time.perf_counter() - began_s) * 1e6


def _other_threads_s() -> float:
    return time.process_time() - time.thread_time()


def _exposures(server: Any) -> int:
    """The exposures that the results count in the first layer."""
    return sum(arm["exposures"] for n in range(EXPERIMENTS) for arm in arms_of(server, f"exp-0-{n}"))
