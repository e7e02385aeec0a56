"""Reports, from the consumers' live summaries and the history process's answers."""

import time
from collections.abc import Callable
from functools import partial

from evenhand.config.kinds import kind_of
from evenhand.errors import NotFound
from evenhand.formatting import show, suggest
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_service.results.assembly import Inputs, assemble, completeness_of
from evenhand_service.results.freshness import Freshness
from evenhand_service.results.live_summaries import Published, add_up, read_published
from evenhand_service.results.queries import Query
from evenhand_service.state import partition_status
from evenhand_service.state.history_status import read_heartbeat
from evenhand_service.state.history_unit_ids import read_unit_ids
from evenhand_service.state.loss_log import read_missing
from evenhand_service.state.stores import Store

MONITOR_STATE = "findings"
"""The kind of note that holds a phase's `MonitorState`, until the phase has settled."""


def find_phase(version: Version, experiment: str, number: int | None) -> Phase:
    """Raises `NotFound` with a message for the user."""
    if phase := version.phase(experiment, number):
        return phase
    if numbers := [phase.phase for phase in version.phases if phase.experiment == experiment]:
        raise NotFound(f"{experiment} has no phase {number}. It has {show(numbers)}.")
    if any(entry.name == experiment for entry in version.config.entries()):
        raise NotFound(f"{experiment} has never run, so it has no results. Give it `status: running`.")
    raise NotFound(f"No experiment is named {show(experiment)}. {suggest(experiment, version.latest_phases)}")


class Results:
    """Its methods read the store, so they block and may raise `StoreUnavailable`."""

    def __init__(self, store: Store, partitions: Callable[[], int]) -> None:
        self._store, self._partitions = store, partitions
        self._freshness = Freshness(store, partitions)

    def report(
        self,
        version: Version,
        experiment: str,
        phase: int | None = None,
        by: str | None = None,
        *,
        now_ms: int,
        polling: bool = False,
    ) -> Report:
        """A report for a person, which names outliers. It may wait some seconds for history."""
        found, started_s = find_phase(version, experiment, phase), time.monotonic()
        if by is not None and by not in version.config.dimensions:
            declared = show(list(version.config.dimensions))
            raise NotFound(f"{show(by)} is not a dimension. The config's `dimensions` are {declared}.")
        query, breakdown = Query(version, found), None if by is None else Query(version, found, by)
        # A kind that uses no metrics has no breakdown, and building its report says so.
        refused = breakdown and not kind_of(found.definition).uses_metrics
        queries, read = (
            [] if refused else [query, *filter(None, [breakdown])],
            partial(self.inputs, query, breakdown),
        )

        inputs = self._freshness.read(queries, read, polling=polling)

        def build() -> tuple[Report, list[str]]:
            unknown = list[str]()

            def name_units(keys: list[str]) -> list[str]:
                ids = read_unit_ids(self._store, inputs.heartbeat.erasures).ids if keys else {}
                unknown.extend(key for key in keys if key not in ids and key.lstrip("-").isdecimal())
                return [unit for key in keys if (unit := ids.get(key)) is not None]

            return assemble(
                inputs, now_ms + round(1000 * (time.monotonic() - started_s)), name_units
            ), unknown

        report, unknown = build()
        named = unknown and self._freshness.await_unit_ids(query, unknown, polling=polling)
        return build()[0] if named else report

    def summary_with(self, version: Version, phase: Phase, key: str) -> Summary | None:
        """A summary of all the phase's units that holds this measure, if either tier has one in time."""
        query = Query(version, phase)
        if phase.ended_ms is None and key in query.deciding:
            live = add_up(self.published(phase), phase, [key])
            return live.summary if all(live.statuses) and not live.lacking else None
        note = self._freshness.read([query], partial(query.note, self._store))
        answer = query.answer_in(note, read_heartbeat(self._store))
        part = answer and answer.part_with([key])
        return part.summary if part else None

    def completeness(self, now_ms: int) -> Completeness:
        """The completeness of all phases together."""
        statuses, losses = (
            partition_status.statuses(self._store, self._partitions()),
            read_missing(self._store),
        )
        return completeness_of(statuses, losses.values(), read_heartbeat(self._store).missing, None, now_ms)

    def monitor_state(self, phase: Phase) -> MonitorState | None:
        stored = self._store.note(MONITOR_STATE, phase.key)
        return MonitorState.model_validate_json(stored).without_unit_ids() if stored else None

    def published(self, phase: Phase) -> Published:
        return read_published(self._store, self._partitions(), phase)

    def inputs(
        self, query: Query, breakdown: Query | None = None, published: Published | None = None
    ) -> Inputs:
        """What the store holds now."""
        store, heartbeat = self._store, read_heartbeat(self._store)
        return Inputs(
            query,
            query.answer_in(query.note(store), heartbeat) if query.needed else None,
            published or self.published(query.phase),
            list(read_missing(store).values()),
            heartbeat,
            self.monitor_state(query.phase),
            (breakdown, breakdown.answer_in(breakdown.note(store), heartbeat)) if breakdown else None,
        )
