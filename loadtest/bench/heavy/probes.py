"""Times events to the verdict, and harm to its halt, while something else goes on."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from statistics import median

import numpy as np

from loadtest.bench.heavy.config import experiment, running_name
from loadtest.bench.heavy.deployment import WATCHED, Deployment, wait_for
from loadtest.bench.heavy.events import uuids
from loadtest.bench.rig import Row, WrongAnswer

CANARY_UNITS = 2_000
_PATIENCE_S = 300
_phases = count(1)


@dataclass
class Delays:
    verdicts_s: list[float] = field(default_factory=list)
    halts_s: list[float] = field(default_factory=list)

    def rows(self, when: str) -> Iterator[Row]:
        for name, found, target_s in (
            ("Event to verdict", self.verdicts_s, 2),
            ("Harm to halt", self.halts_s, 10),
        ):
            result = f"{median(found):.2f} s median, {max(found):.2f} s worst of {len(found)}"
            yield Row(f"{name}, {when}", result, f"{target_s} s", max(found) <= target_s)


@contextmanager
def probing(deployment: Deployment) -> Iterator[Delays]:
    """One probe of each kind is sent as the block begins, and then another as soon as each is answered."""
    delays, done = Delays(), threading.Event()
    canary = _Canary(deployment)
    canary.launch()

    def repeat(probe: Callable[[], float], found: list[float], prepare: Callable[[], None]) -> None:
        chance = random.Random(len(found))
        found.append(probe())
        # Without a pause of random length, each probe would fall at the same point of the consumer's cycle.
        while not done.wait(chance.random() / 2):
            prepare()
            if not done.is_set():
                found.append(probe())

    with ThreadPoolExecutor(2) as threads:
        probes = [
            threads.submit(repeat, lambda: _event_to_verdict(deployment), delays.verdicts_s, lambda: None),
            threads.submit(repeat, canary.harm_to_halt, delays.halts_s, canary.launch),
        ]
        try:
            yield delays
        finally:
            done.set()
    for each in probes:
        each.result()


def _event_to_verdict(deployment: Deployment) -> float:
    """From an event's acknowledgement to a complete report of a full experiment that counts it."""

    def shown() -> int | None:
        report = deployment.report(running_name(WATCHED))
        counts = (arm["events"].get("probe", {}).get("count", 0) for arm in report["arms"].values())
        return 1 + sum(counts) if report["complete"] else None

    before = wait_for("a complete report", shown, within_s=_PATIENCE_S)
    (unit,) = uuids(np.array([deployment.traffic.counts.argmax()])).to_pylist()
    event = {"type": "probe", "unit": unit}
    deployment.server.client.post("/v1/events", json={"events": [event]}).raise_for_status()
    began = time.monotonic()
    wait_for("the probe's event", lambda: shown() == before + 1, 0.1, _PATIENCE_S)
    return time.monotonic() - began


class _Canary:
    """A small experiment in a layer of its own, since no batch of events could harm one of millions."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._post = deployment, deployment.server.client.post
        self._arms: dict[str, str] = {}

    def launch(self) -> None:
        canary = experiment(phase=next(_phases), targeting={"canary": True}, metrics=["ctr"])
        with self._deployment.editing() as config:
            config["layers"]["canary"] = {"experiments": {"canary": canary}}
        units = [f"canary-{canary['phase']}-{number}" for number in range(CANARY_UNITS)]
        reply = self._post("/v1/assign/batch", json={"requests": [*map(_request, units)]}).raise_for_status()
        arms = (each["layers"]["canary"]["arm"] for each in reply.json()["results"])
        self._arms = dict(zip(units, arms, strict=True))
        self._deployment.catch_up()

    def harm_to_halt(self) -> float:
        """From the acknowledgement of latencies that have doubled, to an assignment that says `halted`."""
        chance, slowdown = random.Random(0), {"control": 1, "treatment": 2}
        events = [
            {"type": "latency", "unit": unit, "value": slowdown[arm] * chance.lognormvariate(3.5, 0.3)}
            for unit, arm in self._arms.items()
        ]
        if self._is_halted():
            raise WrongAnswer("the canary was halted before any harm")
        self._post("/v1/events", json={"events": events}).raise_for_status()
        began = time.monotonic()
        wait_for("the halt", self._is_halted, within_s=_PATIENCE_S)
        return time.monotonic() - began

    def _is_halted(self) -> bool:
        reply = self._post("/v1/assign", json=_request(next(iter(self._arms))) | {"expose": False})
        return reply.raise_for_status().json()["layers"]["canary"]["reason"] == "halted"


def _request(unit: str) -> dict[str, object]:
    return {"unit": unit, "attributes": {"canary": True}, "layers": ["canary"]}
