"""The task that judges each running bandit's guardrails on its last hour or two.

A report reads the whole phase, so it grows rarer as the phase grows, and harm that begins late is diluted in
it. A window's cost and power do not depend on the phase's age.
"""

import time
from contextlib import suppress

from evenhand.errors import Unavailable
from evenhand.versions.model import Phase, Version
from evenhand_analysis import formatting
from evenhand_analysis.report.bandit_metrics import recent_harms
from evenhand_analysis.report.build import plan_of
from evenhand_analysis.report.halting import fit_to_halt
from evenhand_service.history.answering.runners import Runner
from evenhand_service.history.answering.views import Views
from evenhand_service.history.bandit_summaries import summarize_bandit
from evenhand_service.pipeline.archive.files import VanishedFile
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.results.halting import can_halt, commit_halt
from evenhand_service.results.queries import Query
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import StoreUnavailable

WINDOW_STEP_MS = 3_600_000
"""A window begins this often, and is watched from this age until the next one is as old."""
EVERY_S = 30.0
MAX_SHARE = 0.25
"""Of the time. If looks would take more, they are rarer."""


class RecentHarm:
    """One thread calls `step`. Windows follow from the phase's start, so a restart loses nothing."""

    def __init__(self, config_sync: ConfigSync, views: Views, runner: Runner) -> None:
        self._config_sync, self._views, self._runner = config_sync, views, runner
        self._looked_s: dict[str, float] = {}
        self._resume_s = 0.0

    def step(self) -> None:
        """Looks at the bandit that has waited the longest, if it is due."""
        self._runner.rest()
        started_s = time.monotonic()
        if (version := self._config_sync.current) is None or started_s < self._resume_s:
            return
        guarded = {phase.key: phase for phase in version.running_bandits if can_halt(phase)}
        self._looked_s = looked_s = {key: self._looked_s.get(key, started_s) for key in guarded}
        key = min(looked_s, key=looked_s.__getitem__, default=None)
        if key is None or started_s < looked_s[key] + EVERY_S:
            return
        looked_s[key] = started_s
        try:
            # Others already log an unavailable store, and consumers that are not ready.
            with suppress(StoreUnavailable, Unavailable):
                self._look(version, guarded[key])
        except (VanishedFile, DamagedFile):
            self._views.forget()
        self._resume_s = started_s + (time.monotonic() - started_s) / MAX_SHARE

    def _look(self, version: Version, phase: Phase) -> None:
        view, query = self._views.recent(), Query(version, phase)
        elapsed_ms = (as_of_ms := view.as_of_ms(phase)) - phase.started_ms
        # Until then the whole phase is no longer than a window.
        if (window := elapsed_ms // WINDOW_STEP_MS - 1) < 1:
            return
        since_ms = phase.started_ms + window * WINDOW_STEP_MS
        with self._runner.running(view.snapshot) as (engine, snapshot):
            sums = summarize_bandit(engine, snapshot, query.spec, as_of_ms, since_ms).bandit
        if not fit_to_halt(view.completeness(phase), round(sums.draws.decisions.sum())):
            return
        harms = recent_harms(plan_of(phase, query.spec.metrics, query.defaults), sums, elapsed_ms, window)
        since = f"That is in the requests since {formatting.clock(formatting.instant(since_ms))}."
        dated = [harm.model_copy(update={"reason": f"{harm.reason} {since}"}) for harm in harms]
        commit_halt(self._config_sync, phase, dated)
