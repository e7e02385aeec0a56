"""An embedded server on a copy of a dataset, with every core, and what the cases ask of it."""

import json
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from loadtest.bench.heavy.config import ARMS, heavy_config, running_name
from loadtest.bench.heavy.datasets import Dataset, copy_data
from loadtest.bench.heavy.events import Generator, population
from loadtest.bench.heavy.traffic import Traffic
from loadtest.bench.rig import LAYERS, Bench, WrongAnswer, is_whole, pipeline
from tests.support.evenhand import Server

T = TypeVar("T")
PATIENCE_S = 1_200
WATCHED = LAYERS - 1
"""The layer whose report is polled. It has only deciding metrics, so polling asks nothing of history."""


def wait_for(what: str, check: Callable[[], T], interval_s: float = 0.05, within_s: float = PATIENCE_S) -> T:
    deadline = time.monotonic() + within_s
    while not (found := check()):
        if time.monotonic() > deadline:
            raise WrongAnswer(f"after {within_s:g} s, still waiting for {what}")
        time.sleep(interval_s)
    return found


@dataclass
class Memory:
    """Samples of anonymous memory in bytes. Mapped files, which the kernel can evict, are left out."""

    consumer: list[int] = field(default_factory=list)
    together: list[int] = field(default_factory=list)
    """With the history process."""


class Deployment:
    def __init__(
        self, data_dir: Path, generator: Generator, counts: np.ndarray, api_key: str | None = None
    ) -> None:
        self.server = Server(data_dir, api_key=api_key)
        self.server.admin.timeout = self.server.client.timeout = 120
        self.data_dir, self.generator = data_dir, generator
        self.archive = Archive(Settings(data_dir=data_dir))
        self.traffic = Traffic(self.server.client, generator, counts)
        self._config = heavy_config()
        self._editing = threading.Lock()
        self.version = 0
        """That of the last edit."""

    def start(self, stop: Callable[[], object] = lambda: None) -> float:
        """Returns the seconds until results are complete. Traffic waits while no server answers."""
        with self.traffic.paused:
            stop()
            began, began_ms = time.monotonic(), now_ms()
            self.server.start()
        self.catch_up(began_ms)
        return time.monotonic() - began

    def restart(self, *, kill: bool) -> float:
        return self.start(self.server.kill if kill else self.server.stop)

    def catch_up(self, time_ms: int | None = None) -> None:
        """Until results include what was acknowledged by then, or by now."""
        time_ms = time_ms or now_ms()
        wait_for("complete results", lambda: is_whole(self.server, time_ms))

    @contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        """Gives the config file, and applies it afterwards."""
        with self._editing:
            yield self._config
            self.version = self.server.apply(json.dumps(self._config))["version"]

    def report_only_deciding_metrics(self, *layers: int) -> None:
        with self.editing() as config:
            for layer in layers:
                config["layers"][f"layer-{layer}"]["experiments"][running_name(layer)]["metrics"] = ["ctr"]

    def get(self, path: str, **params: object) -> Any:
        return self.server.admin.get(path, params=params).raise_for_status().json()

    def report(self, experiment: str, **params: object) -> dict[str, Any]:
        return self.get(f"/v1/experiments/{experiment}/results", **params)

    def complete_report(self, experiment: str) -> dict[str, Any]:
        def complete() -> dict[str, Any] | None:
            report = self.report(experiment)
            return report if report["complete"] and not report["pending"] else None

        return wait_for(f"a complete report of {experiment}", complete, 0.2)

    def check_counts(self) -> None:
        """With no traffic flowing, for the watched experiment, if it has held every record."""
        self.catch_up()
        report, counts = self.complete_report(running_name(WATCHED)), self.traffic.counts
        for number, name in enumerate(ARMS):
            own, arm = counts[population(len(counts)).arms[WATCHED] == number], report["arms"][name]
            found = arm["units"], sum(e["count"] for kind, e in arm["events"].items() if kind != "probe")
            if found != (due := (int(np.count_nonzero(own)), int(own.sum()))):
                raise WrongAnswer(f"{name} has {found} units and records, and was sent {due}")

    def inbox(self) -> list[Path]:
        return [
            Path(self.archive.storage.uri(f.name)) for own in self.archive.all_files().values() for f in own
        ]

    def wait_until_history_rests(self) -> None:
        if not self.history_rests_within(3 * PATIENCE_S):
            raise WrongAnswer(f"after {3 * PATIENCE_S} s, still waiting for the history process to rest")

    def history_rests_within(self, seconds: float) -> bool:
        (process,) = wait_for("the history process", lambda: pipeline(self.server)[1:])
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if process.cpu_percent(1) < 20:
                return True
        return False

    @contextmanager
    def sampling_memory(self) -> Iterator[Memory]:
        memory, done = Memory(), threading.Event()

        def sample() -> None:
            processes: list[psutil.Process] = []
            while not done.wait(0.025):
                with suppress(psutil.Error, AttributeError):
                    if len(processes) < 2 or not all(each.is_running() for each in processes):
                        processes = pipeline(self.server)
                    if sizes := [(info := each.memory_info()).rss - info.shared for each in processes]:
                        memory.consumer.append(sizes[0])
                        memory.together.append(sum(sizes))

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield memory
        finally:
            done.set()
            thread.join()

    def local_bytes(self) -> int:
        """The data directory, without the archive, and without the journal, which holds recent traffic."""
        archived = _bytes_by_inode(self.data_dir / "archive").keys()
        others = (top for top in self.data_dir.iterdir() if top.name not in ("archive", "journal"))
        sizes = {inode: size for top in others for inode, size in _bytes_by_inode(top).items()}
        return sum(size for inode, size in sizes.items() if inode not in archived)


def _bytes_by_inode(top: Path) -> dict[int, int]:
    """A file with several links takes its space once."""
    sizes = {}
    for path in (top, *(Path(parent, name) for parent, _, names in os.walk(top) for name in names)):
        with suppress(FileNotFoundError):
            stat = path.stat()
            sizes[stat.st_ino] = 512 * stat.st_blocks
    return sizes


@contextmanager
def running(bench: Bench, deployment: Deployment) -> Iterator[Deployment]:
    """It is not started yet. Its log's warnings are shown afterwards."""
    try:
        yield deployment
    finally:
        deployment.server.__exit__()
        log = deployment.server.log_path
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        expected = ('"level": "info"', "Halting canary")
        for line in [each for each in lines if not any(text in each for text in expected)][-20:]:
            bench.say(f"  the server logged: {line[:600]}")
        log.unlink(missing_ok=True)


@contextmanager
def on_copy(bench: Bench, dataset: Dataset, stage: str, api_key: str | None = None) -> Iterator[Deployment]:
    """On a copy of the dataset's `raw` or `settled` data directory."""
    data_dir = bench.data / f"copy-{secrets.token_hex(4)}"
    try:
        copy_data(dataset.root / stage / "data", data_dir)
        with running(bench, Deployment(data_dir, dataset.generator, dataset.counts(), api_key)) as deployment:
            yield deployment
    finally:
        shutil.rmtree(data_dir, ignore_errors=True)
