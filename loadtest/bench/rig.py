"""What benchmarks share: the cores, the rows, and an embedded server with ten layers of five experiments."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_OID, uuid5
from zlib import crc32

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.children import children, consumer_suspended
from tests.support.evenhand import Server
from tests.support.waiting import eventually

API_KEY = secrets.token_urlsafe(32)
LAYERS = 10
EXPERIMENTS = 5
UNITS = 100_000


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
    all_cores: frozenset[int]
    flagr: Path | None = None
    events: int = 0
    """The size of the cases of age and scale."""
    keep: Path | None = None
    one_report: bool = False
    """Only the first experiment lists all the metrics, and no other phase is waited for."""
    found: dict[str, float] = field(default_factory=dict)
    """Figures that a later module compares its own with."""

    @property
    def data(self) -> Path:
        """Where generated datasets go."""
        return self.keep or self.scratch

    def say(self, progress: str) -> None:
        print(progress, file=sys.stderr, flush=True)

    @contextmanager
    def evenhand(self, config: dict[str, Any] | None = None) -> Iterator[Server]:
        """A fresh embedded server, all of it on the server's core, with its pipeline at work."""
        data_dir = self.scratch / secrets.token_hex(4)
        with on_core(self.server_core):
            server = Server(data_dir, api_key=API_KEY).start()
        with server:
            server.apply(json.dumps(ten_layers() if config is None else {"layers": {}} | config))
            eventually(lambda: not server.admin.get("/v1/status").json()["consumers"]["missing_partitions"])
            # The history process would otherwise load its libraries during the first round.
            eventually(lambda: server.admin.get("/v1/archive/status").json()["archive"])
            yield server
        shutil.rmtree(data_dir, ignore_errors=True)


def pipeline(server: Server) -> list[psutil.Process]:
    """An embedded server's consumer and then its history process, of those that have started."""
    return [each for consumer in children(server, "consumer") for each in (consumer, *consumer.children())]


@contextmanager
def pipeline_suspended(server: Server) -> Iterator[None]:
    _, history = pipeline(server)
    with consumer_suspended(server):
        history.suspend()
        try:
            yield
        finally:
            history.resume()


def cpu_s(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def on_core(core: int) -> AbstractContextManager[None]:
    return on_cores({core})


@contextmanager
def on_cores(cores: Set[int]) -> Iterator[None]:
    """Processes started inside inherit the cores, and keep them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def ten_layers(count: int = LAYERS, experiments: int = EXPERIMENTS) -> dict[str, Any]:
    """Every layer is full, so a unit from DE is in exactly one experiment of each."""
    layers = {
        f"layer-{layer}": {
            "defaults": {f"model-{layer}": "current"},
            "experiments": {
                f"exp-{layer}-{number}": {
                    "traffic": 1 / experiments,
                    "targeting": {"country": ["US", "DE"]},
                    "arms": [{"name": "control"}, {"name": "treatment", "params": {f"model-{layer}": "new"}}],
                }
                for number in range(experiments)
            },
        }
        for layer in range(count)
    }
    return {"dimensions": ["country"], "layers": layers}


def five_metrics() -> dict[str, Any]:
    """Ten layers, with three metrics beside the two built in, and a latency guardrail on every experiment."""
    config = ten_layers()
    for layer in config["layers"].values():
        for experiment in layer["experiments"].values():
            experiment["guardrails"] = {"latency_p95": 0.1}
    errors = {"ratio": ["error", "exposure"], "better": "lower"}
    return config | {
        "metrics": {"errors": errors, "revenue": {"sum": "purchase"}, "clicked": {"any": "click"}}
    }


def unit_id(number: int) -> str:
    return str(uuid5(NAMESPACE_OID, str(number)))


def request_for(unit: str) -> dict[str, Any]:
    return {"unit": unit, "attributes": attributes_of(unit)}


def attributes_of(unit: str) -> dict[str, Any]:
    """Eight, of which the config reads one."""
    number = crc32(unit.encode())
    return {
        "country": "DE",
        "platform": ("ios", "android", "web")[number % 3],
        "app_version": f"7.{number % 23}.{number % 4}",
        "language": ("de-DE", "en-GB", "tr-TR", "pl-PL", "fr-FR")[number % 5],
        "plan": ("free", "plus")[number % 7 == 0],
        "signed_in": number % 11 > 2,
        "account_days": number % 2_003,
        "basket_value": number % 19_997 / 100,
    }


def arms_of(server: Server, experiment: str) -> list[dict[str, Any]]:
    reply = server.admin.get(f"/v1/experiments/{experiment}/results").raise_for_status()
    return list(reply.json()["arms"].values())


def counted(server: Server) -> int:
    """The records in the results. Each is in exactly one experiment of the first layer."""
    arms = [arm for number in range(EXPERIMENTS) for arm in arms_of(server, f"exp-0-{number}")]
    return sum(total["count"] for arm in arms for total in arm["events"].values())


def is_whole(server: Server, after_ms: int) -> bool:
    """Whether the results include everything that was acknowledged by then."""
    return (server.admin.get("/v1/status").json()["consumers"]["as_of_ms"] or 0) > after_ms


def journalled(server: Server) -> int:
    return counter(server, "records_journalled")


def counter(server: Server, name: str) -> int:
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return next(int(each.samples[0].value) for each in families if each.name == f"evenhand_{name}")
