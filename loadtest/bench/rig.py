"""What benchmarks share: the cores, the rows, and an embedded server with ten layers of five experiments."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.evenhand import Server
from tests.support.waiting import eventually

API_KEY = secrets.token_urlsafe(32)
LAYERS = 10
EXPERIMENTS = 5


class WrongAnswer(Exception):
    """The server was wrong, so its speed means nothing."""


@dataclass(frozen=True)
class Row:
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


@dataclass(frozen=True)
class Bench:
    """The benchmark's own process, and all that it starts unless told otherwise, is on the other core."""

    scratch: Path
    server_core: int
    rounds: int
    seconds: int

    def say(self, progress: str) -> None:
        print(progress, file=sys.stderr, flush=True)

    @contextmanager
    def evenhand(self) -> Iterator[Server]:
        """A fresh embedded server, all of it on the server's core, with its consumer at work."""
        data_dir = self.scratch / secrets.token_hex(4)
        with on_core(self.server_core):
            server = Server(data_dir, api_key=API_KEY).start()
        with server:
            server.apply(json.dumps(ten_layers()))
            eventually(lambda: not server.admin.get("/v1/status").json()["consumers"]["missing_partitions"])
            yield server
        shutil.rmtree(data_dir, ignore_errors=True)


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """Processes started inside inherit the core, and keep it."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def ten_layers() -> dict[str, Any]:
    """Every layer is full, so a unit from DE is in exactly one experiment of each."""
    layers = {
        f"layer-{layer}": {
            "defaults": {f"model-{layer}": "current"},
            "experiments": {
                f"exp-{layer}-{number}": {
                    "traffic": 1 / EXPERIMENTS,
                    "targeting": {"country": ["US", "DE"]},
                    "arms": [{"name": "control"}, {"name": "treatment", "params": {f"model-{layer}": "new"}}],
                }
                for number in range(EXPERIMENTS)
            },
        }
        for layer in range(LAYERS)
    }
    return {"dimensions": ["country"], "layers": layers}


def request_for(unit: str) -> dict[str, Any]:
    return {"unit": unit, "attributes": {"country": "DE"}}


def arms_of(server: Server, experiment: str) -> list[dict[str, Any]]:
    reply = server.admin.get(f"/v1/experiments/{experiment}/results").raise_for_status()
    return list(reply.json()["arms"].values())
