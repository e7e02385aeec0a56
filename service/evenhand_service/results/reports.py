"""Reports, from the consumers' live summaries and the history process's answers."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from evenhand.config.kinds import kind_of
from evenhand.config.metrics import Metric
from evenhand.errors import InvalidInput, NotFound
from evenhand.formatting import show, suggest
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_service.results.assembly import Answered, Inputs, assemble, completeness_of
from evenhand_service.results.breakdown_names import other_phase
from evenhand_service.results.freshness import Freshness
from evenhand_service.results.live_summaries import Published, add_up, read_published
from evenhand_service.results.queries import Query
from evenhand_service.results.tried_metrics import parse_tried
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
        self.freshness = Freshness(store, partitions)

    def report(
        self,
        version: Version,
        experiment: str,
        phase: int | None = None,
        by: str | None = None,
        *,
        now_ms: int,
        tried: Sequence[str] = (),
        polling: bool = False,
    ) -> Report:
        """A report for a person, which names outliers. It may wait some seconds for history.

        Each of `tried` defines a metric that the config need not have.
        """
        found, started_s = find_phase(version, experiment, phase), time.monotonic()
        query, others = Query(version, found), _other_queries(version, found, by, parse_tried(tried))
        # A kind that uses no metrics has no breakdown, and building its report says so.
        refused = by is not None and not kind_of(found.definition).uses_metrics
        queries = [] if refused else [query, *others]
        inputs = self.freshness.read(
            queries, partial(self.inputs, query, others), polling=polling, adjusted=True
        )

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
        named = unknown and self.freshness.await_unit_ids(query, unknown, polling=polling)
        return build()[0] if named else report

    def summary_with(self, version: Version, phase: Phase, key: str) -> Summary | None:
        """A summary of all the phase's units that holds this measure, if either tier has one in time."""
        query = Query(version, phase)
        if query.spec.bandit:
            return None
        if phase.ended_ms is None and key in query.spec.live:
            live = add_up(self.published(phase), phase, [key])
            return live.summary if all(live.statuses) and not live.lacking else None
        if phase.ended_ms is None and key in query.deciding:
            query = Query(version, phase, topic="deciding")
        note = self.freshness.read([query], partial(query.note, self._store))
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
        self, query: Query, others: Sequence[Query] | None = None, published: Published | None = None
    ) -> Inputs:
        """What the store holds now. By default the `others` are those that every report needs."""
        store, heartbeat = self._store, read_heartbeat(self._store)
        if others is None:
            others = _other_queries(query.version, query.phase, None, {})
        return Inputs(
            query,
            query.answer_in(query.note(store), heartbeat) if query.needed else None,
            published or self.published(query.phase),
            list(read_missing(store).values()),
            heartbeat,
            self.monitor_state(query.phase),
            {each.topic: Answered(each, each.answer_in(each.note(store), heartbeat)) for each in others},
        )


def _other_queries(version: Version, phase: Phase, by: str | None, tried: dict[str, Metric]) -> list[Query]:
    """All but the phase's `metrics`. Raises `NotFound` or `InvalidInput`."""
    found = {each.topic: each for each in Query.standing(version, phase) if each.single}
    experiment, defined = phase.definition, version.metrics_of(phase)
    if tried and not kind_of(experiment).uses_metrics:
        shared = "several arms" if phase.draws_per_request else "both rankers"
        raise InvalidInput(f"{phase.experiment} gives every unit {shared}, so it has no metrics to try.")
    for name in tried.keys() & {experiment.lead_metric, *experiment.guardrails}:
        raise InvalidInput(f"{name} decides {phase.experiment}'s verdict. Try the metric under another name.")
    found["tried"] = Query(version, phase, topic="tried", tried=tried)
    if any(metric.coverage or defined.get(name, metric).coverage for name, metric in tried.items()):
        found["catalogue"] = Query(version, phase, topic="catalogue", tried=tried)
    if by is not None:
        other_phase(version, phase, by)
        found["by"] = Query(version, phase, by, tried=tried)
    return [each for each in found.values() if each.needed]
