"""The task that moves each running bandit's weights, and publishes them beside the config."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

from evenhand.assign.weights import ContextWeights, PhaseWeights
from evenhand.errors import Unavailable
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.stats.thompson import allocate
from evenhand_service.history.answering.runners import Runner
from evenhand_service.history.answering.views import Views
from evenhand_service.history.bandit_counts import RewardCounts
from evenhand_service.pipeline.archive.files import VanishedFile
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.threads import RetryLog
from evenhand_service.state.bandit_weights import WEIGHTS, put_weights, read_weights
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import Store, StoreUnavailable

MAX_SHARE = 0.5
"""Of the time. If updates would take more, they come less often than `every`."""
_RETRY_S = 5.0


@dataclass
class _Progress:
    retry_log: RetryLog
    counts: RewardCounts = field(default_factory=RewardCounts)
    updated_s: float = -math.inf
    failed_s: float = -math.inf
    rules: object = None
    """The floor and the open arms at the last update. A change to them does not wait for `every`."""


class Reweigher:
    """One thread calls `step`. Weights follow from the archive alone, so a restart loses nothing."""

    def __init__(self, store: Store, config_sync: ConfigSync, views: Views, runner: Runner) -> None:
        self._store, self._config_sync, self._views, self._runner = store, config_sync, views, runner
        self._progress: dict[str, _Progress] = {}
        self._version: Version | None = None
        self._resume_s = 0.0

    def step(self) -> None:
        """Updates the bandit that has been due the longest, if any."""
        if (version := self._config_sync.current) is None:
            return
        # Others already log an unavailable store, and consumers that are not ready.
        with suppress(StoreUnavailable, Unavailable):
            if version is not self._version:
                self._follow(version)
            phase = min(version.running_bandits, key=self._due_s, default=None)
            if phase and time.monotonic() >= max(self._due_s(phase), self._resume_s):
                self._attempt(version, phase)
        self._runner.rest()

    def _follow(self, version: Version) -> None:
        keys = [phase.key for phase in version.running_bandits]
        self._progress = {
            key: self._progress.get(key) or _Progress(RetryLog(f"Moving the weights of {key}"))
            for key in keys
        }
        for key in self._store.note_keys(WEIGHTS).difference(keys):
            self._store.drop_note(WEIGHTS, key)
        self._version = version

    def _due_s(self, phase: Phase) -> float:
        progress = self._progress[phase.key]
        wait_s = phase.definition.every_ms / 1000 if progress.rules == _rules(phase) else 0
        return max(progress.updated_s + wait_s, progress.failed_s + _RETRY_S)

    def _attempt(self, version: Version, phase: Phase) -> None:
        progress, started_s = self._progress[phase.key], time.monotonic()
        try:
            self._update(version, phase, progress.counts)
        except (VanishedFile, DamagedFile):
            self._views.forget()
        except (StoreUnavailable, Unavailable):
            progress.failed_s = time.monotonic()
        except Exception as error:
            progress.failed_s = time.monotonic()
            progress.retry_log.failed(error)
        else:
            progress.retry_log.succeeded()
            progress.updated_s, progress.rules = started_s, _rules(phase)
        self._resume_s = started_s + (time.monotonic() - started_s) / MAX_SHARE

    def _update(self, version: Version, phase: Phase, counts: RewardCounts) -> None:
        view, experiment = self._views.current(), phase.definition
        with self._runner.running(view.snapshot) as (engine, snapshot):
            rows = counts.update(engine, snapshot, PhaseSpec.of(phase, version), view.time_ms)
        arms = [arm.name for arm in experiment.arms]
        found = allocate(rows, arms, experiment.floor_buckets, phase.removed_arms)
        # Workers take only later weights, and the last ones may be from a clock that is ahead of this one.
        last = read_weights(self._store).get(phase.key)
        weights = PhaseWeights(
            started_ms=phase.started_ms,
            time_ms=max(now_ms(), last.time_ms + 1 if last else 0),
            buckets=found.overall,
            contexts=tuple(ContextWeights(context=key, buckets=own) for key, own in found.by_context.items()),
        )
        put_weights(self._store, phase.key, weights)


def _rules(phase: Phase) -> object:
    return phase.definition.floor_buckets, phase.open_arms
