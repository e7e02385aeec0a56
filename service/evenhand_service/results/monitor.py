"""The monitor: builds each running phase's report, halts or ramps it, and stores its state."""

import math
import time
from dataclasses import dataclass, field, replace

from evenhand.versions.model import Phase, Version
from evenhand_analysis.report.history_check import HISTORY_PROCESS
from evenhand_analysis.report.monitor_state import MonitorState, restored, update_monitor_state
from evenhand_analysis.report.trends import AWAITING_TREND
from evenhand_service.results.assembly import assemble
from evenhand_service.results.halting import can_halt, commit_halt
from evenhand_service.results.overview import remove_unit_ids_from_digests, store_digest
from evenhand_service.results.queries import Query
from evenhand_service.results.ramping import commit_step
from evenhand_service.results.reports import MONITOR_STATE, Results
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state import partition_status
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.history_answers import ANSWERS
from evenhand_service.state.stores import Store

_GUARDED_EVERY_STEPS = 5
_SPARE_S = 0.02
"""What a step may spend on phases that cannot halt."""
_UNCHANGED_MS = 10_000
"""With no new events, time alone can still change a verdict, and the store can lose its notes."""


@dataclass
class _Look:
    time_ms: int = 0
    repeat_ms: int = 0
    """When to report again, even if the inputs stay the same."""
    inputs_hash: int | None = None
    """A hash of what the last complete report was made from."""
    monitor_state: MonitorState | None = None
    version: Version | None = None
    queries: list[Query] = field(default_factory=list)


class Monitor:
    """It runs in the consumer that owns partition 0. Two that overlap for a moment do no harm."""

    def __init__(self, store: Store, config_sync: ConfigSync) -> None:
        self._store, self._config_sync = store, config_sync
        self._results = Results(store, config_sync.partitions)
        self._looks: dict[str, _Look] = {}
        self._upgraded = False

    def step(self) -> None:
        if (version := self._config_sync.current) is None:
            return
        latest = version.running_phases
        self._looks = {phase.key: self._looks.get(phase.key) or _Look() for phase in latest}
        waiting = sorted(latest, key=lambda phase: self._looks[phase.key].time_ms)
        guarded = [phase for phase in waiting if can_halt(phase)]
        urgent = math.ceil(len(guarded) / _GUARDED_EVERY_STEPS)
        for phase in guarded[:urgent]:
            self._look(version, phase)
        deadline = time.thread_time() + _SPARE_S
        for phase in (*(each for each in waiting if not can_halt(each)), *guarded[urgent:]):
            if time.thread_time() > deadline:
                break
            self._look(version, phase)
        if not self._upgraded:
            self._remove_unit_ids()
            self._upgraded = True

    def _remove_unit_ids(self) -> None:
        """Earlier releases named outliers in what they stored."""
        remove_unit_ids_from_digests(self._store)
        for key in self._store.note_keys(MONITOR_STATE):
            if b"among them" in (note := self._store.note(MONITOR_STATE, key) or b""):
                state = MonitorState.model_validate_json(note).without_unit_ids()
                self._store.put_note(MONITOR_STATE, key, state.model_dump_json().encode())

    def _look(self, version: Version, phase: Phase) -> None:
        look = self._looks[phase.key]
        look.time_ms = now_ms()
        published = self._results.published(phase)
        summaries = [
            data for own in published for name, data in own.items() if name != partition_status.DOCUMENT
        ]
        if look.version is not version:
            look.version, look.queries = version, Query.standing(version, phase)
        notes = [self._store.note(ANSWERS, each.key) for each in look.queries]
        inputs_hash = hash((version.version, *notes, *summaries))
        for query in (each for each in look.queries if each.topic == "deciding"):
            self._results.freshness.keep_up(query)
        if inputs_hash == look.inputs_hash and look.time_ms < look.repeat_ms:
            return
        inputs = self._results.inputs(Query(version, phase), [q for q in look.queries if q.single], published)
        stored = inputs.monitor_state
        monitor_state = restored(stored, look.monitor_state)
        report = assemble(replace(inputs, monitor_state=monitor_state), look.time_ms, lists_days=False)
        if (
            AWAITING_TREND in report.verdict.reason
            and look.time_ms >= phase.started_ms + phase.definition.min_duration_ms
        ):
            self._results.freshness.keep_up(Query(version, phase, topic="trend"), urgent=True)
        if (history := report.health.get(HISTORY_PROCESS)) and history.delays:
            self._results.freshness.keep_up(Query(version, phase, topic="deciding"), urgent=True)
        if report.halts:
            commit_halt(self._config_sync, phase, report.halts)
        commit_step(self._config_sync, version, report)
        look.monitor_state = update_monitor_state(monitor_state, report)
        if look.monitor_state != stored:
            self._store.put_note(MONITOR_STATE, phase.key, look.monitor_state.model_dump_json().encode())
        store_digest(self._store, version, phase, report)
        look.repeat_ms, look.inputs_hash = (
            look.time_ms + _UNCHANGED_MS,
            inputs_hash if report.complete else None,
        )
        if report.ramp and report.ramp.due and report.as_of and report.as_of < report.ramp.due:
            look.repeat_ms = min(look.repeat_ms, round(1000 * report.ramp.due.timestamp()))
