"""Turns a generated dataset into that of a server which has long been running, and serves copies of it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.settings import Settings
from loadtest.bench.heavy.config import running_name
from loadtest.bench.heavy.datasets import Dataset, Shape, copy_data, generated, kept
from loadtest.bench.heavy.deployment import WATCHED, Deployment, on_copy, running, wait_for
from loadtest.bench.rig import LAYERS, Bench, WrongAnswer

_SETTLES_WITHIN_S = 6 * 3_600
_DRAIN_S = 240
"""Long enough to checkpoint every partition, as a server that has been up for some minutes has."""


def settled(bench: Bench, shape: Shape) -> Dataset:
    """Its facts gain the time that each step took, in the run that did it."""
    dataset = generated(bench, shape)

    def make(directory: Path) -> dict[str, Any]:
        copy_data(dataset.root / "raw" / "data", data_dir := directory / "data")
        bench.say(f"compacting {shape.name}")
        facts = _compact(dataset, data_dir)
        bench.say(f"rebuilding {shape.name}, after {facts['compact_s']:.0f} s")
        deployment = Deployment(data_dir, dataset.generator, dataset.counts())
        deployment.server.env["EVENHAND_DRAIN_S"] = str(_DRAIN_S)
        with running(bench, deployment), deployment.sampling_memory() as memory:
            began = time.monotonic()
            facts["rebuild_s"] = deployment.start()
            facts["rebuild_bytes"] = max(memory.consumer)
            bench.say(f"settling {shape.name}, after {facts['rebuild_s']:.0f} s")
            if bench.one_report:
                deployment.report_only_deciding_metrics(*range(1, LAYERS))
            elif shape.ended_phases:
                _wait_for_digests(bench, deployment)
            if not bench.one_report:
                settle(deployment)
            elif not shape.ended_phases:
                deployment.complete_report(running_name(0))
            facts |= {"settle_s": time.monotonic() - began, "settle_bytes": max(memory.together)}
            deployment.server.stop(_DRAIN_S)
        return facts

    return replace(dataset, facts=dataset.facts | kept(dataset.root / "settled", make))


@contextmanager
def serving(bench: Bench, dataset: Dataset, api_key: str | None = None) -> Iterator[Deployment]:
    """A started server, on a copy of a settled dataset."""
    with on_copy(bench, dataset, "settled", api_key) as deployment:
        bench.say(f"{dataset.shape.name} started in {deployment.start():.1f} s")
        deployment.report_only_deciding_metrics(*range(1, LAYERS) if bench.one_report else [WATCHED])
        deployment.catch_up()
        yield deployment


def _wait_for_digests(bench: Bench, deployment: Deployment) -> None:
    said_at = time.monotonic()

    def all_listed() -> bool:
        nonlocal said_at
        lacking = sum(not each["results"] for each in deployment.get("/v1/experiments")["experiments"])
        if time.monotonic() > said_at + 60:
            said_at = time.monotonic()
            bench.say(f"  {lacking:,} phases have no results yet")
        return not lacking

    wait_for("every phase's results", all_listed, 2, _SETTLES_WITHIN_S)


def settle(deployment: Deployment) -> None:
    """Until every running experiment's report has all its metrics."""

    def all_answered() -> bool:
        # A request asks for a newer answer too, so asking while one is computed would double the work.
        deployment.wait_until_history_rests()
        return not [layer for layer in range(LAYERS) if deployment.report(running_name(layer))["pending"]]

    wait_for("every metric", all_answered, 0, _SETTLES_WITHIN_S)


def _compact(dataset: Dataset, data_dir: Path) -> dict[str, Any]:
    archive = Archive(Settings(data_dir=data_dir))
    began, began_cpu_s = time.monotonic(), time.process_time()
    writer = ArchiveWriter(archive)
    # Once the inbox is empty, each date's files are merged, as in a server that has long been running.
    while writer.compact(force=True):
        pass
    facts = {"compact_s": time.monotonic() - began, "compact_cpu_s": time.process_time() - began_cpu_s}
    manifest = archive.manifest()
    kept_events, due = sum(file.records for file in manifest.files), int(dataset.counts().sum())
    if kept_events != due:
        raise WrongAnswer(f"{due} different events were written, and the compacted files hold {kept_events}")
    return facts | {"archive_bytes": sum(file.size_bytes for file in (*manifest.files, *manifest.repeats))}
