"""Builds a report from what both tiers have stored. It reads nothing itself, and never waits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from evenhand.config.kinds import kind_of
from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.measures import Measure
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.build import build_report
from evenhand_analysis.report.health_checks import MAX_AGE_MS, final_results_lost, final_results_pending
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_analysis.report.sources import Dated, Sources
from evenhand_service.results.live_summaries import LiveSummary, Published, add_up, statuses_in
from evenhand_service.results.queries import Query
from evenhand_service.state.history_answers import Answer, Part
from evenhand_service.state.history_status import Heartbeat
from evenhand_service.state.loss_log import Missing
from evenhand_service.state.partition_status import Status, assess


@dataclass(frozen=True)
class Inputs:
    query: Query
    answer: Answer | None
    published: Published
    losses: list[Missing]
    """The loss log."""
    heartbeat: Heartbeat
    monitor_state: MonitorState | None
    breakdown: tuple[Query, Answer | None] | None = None


def completeness_of(
    statuses: list[Status | None],
    losses: Iterable[Missing],
    archive: Iterable[Missing],
    phase: Phase | None,
    now_ms: int,
) -> Completeness:
    """The archive's losses include the gaps that consumers report, so the larger count is the right one."""
    losses = list(losses)
    found, archived = (
        assess(statuses, losses, phase, now_ms),
        assess([None], [*losses, *archive], phase, now_ms),
    )
    return replace(found, lost_events=max(found.lost_events, archived.lost_events))


def assemble(
    inputs: Inputs, now_ms: int, name_units: Callable[[list[str]], list[str]] = lambda _: []
) -> Report:
    """Without `name_units` the report holds no unit id, and may be stored."""
    query, answer, phase = inputs.query, inputs.answer, inputs.query.phase
    statuses = statuses_in(inputs.published)

    def assessed(found: list[Status | None]) -> Completeness:
        return completeness_of(found, inputs.losses, inputs.heartbeat.missing, phase, now_ms)

    consumers = assessed(statuses)

    def dated(asked: Query, found: Answer | None, part: Part) -> Dated:
        """A part is as fresh as the live tier while nothing has happened since it was computed."""
        assert found is not None
        unchanged = part.reaches([each.position for each in statuses if each]) and not asked.ages
        if found.settled or not unchanged or not found.follows(inputs.heartbeat):
            return Dated(part.summary, part.as_of_ms)
        return Dated(part.summary, max(part.as_of_ms, consumers.as_of_ms or 0))

    main, metrics, lacking = query.main_part(answer), dict(query.spec.metrics), query.lacking(answer)
    separate = {
        name: dated(query, answer, part) for name, part in query.parts(answer).items() if part is not main
    }
    sources = Sources(separate, frozenset(lacking), name_units=name_units)
    if answer and answer.frozen:
        metrics = {name: metric for name, metric in metrics.items() if name not in lacking}
        sources = replace(sources, pending=frozenset(), notes=_frozen_notes(answer, lacking if main else []))
    if inputs.breakdown:
        asked, found = inputs.breakdown
        part, absent = asked.main_part(found), frozenset(asked.lacking(found))
        if found and found.frozen:
            sources = replace(sources, absent_from_breakdown=absent)
        else:
            sources = replace(sources, pending_in_breakdown=absent if part else frozenset(metrics))
        sources = replace(sources, breakdown=dated(asked, found, part) if part else None)

    checked_ms = now_ms
    if answer and main:
        summary, as_of_ms = dated(query, answer, main)
        completeness = answer.completeness or consumers
        completeness = replace(
            completeness, as_of_ms=as_of_ms, quantiles_as_of_ms=as_of_ms, missing_partitions=()
        )
        # Well past the phase's end, an answer's age is no sign of lag. Only the consumers' own age is.
        if answer.settled:
            checked_ms = as_of_ms
        elif as_of_ms > (phase.ended_ms or 0) + MAX_AGE_MS and consumers.as_of_ms is not None:
            checked_ms = as_of_ms + now_ms - consumers.as_of_ms
    else:
        live = add_up(inputs.published, phase, query.deciding)
        summary, completeness = live.summary, assessed(live.statuses)
        sources = _with_live_pending(sources, query, live)
        if query.whole and all(live.statuses):
            sources = replace(sources, provisional=final_results_pending(stand_in=True))
        elif query.whole and answer and answer.frozen:
            summary, completeness = Summary(), consumers
            sources = Sources(provisional=final_results_lost(), absent_from_breakdown=frozenset(metrics))
        elif query.whole:
            summary, completeness = Summary(), consumers
            pending = frozenset(metrics if kind_of(phase.definition).uses_metrics else ())
            sources = replace(sources, provisional=final_results_pending(stand_in=False), pending=pending)
    by = inputs.breakdown[0].by if inputs.breakdown else None
    state = (answer and answer.monitor_state) or inputs.monitor_state
    return build_report(
        phase, metrics, summary, completeness, now_ms=checked_ms, by=by, monitor_state=state, sources=sources
    )


def _with_live_pending(sources: Sources, query: Query, live: LiveSummary) -> Sources:
    """A deciding metric is pending until every partition has all its measures."""
    spec = query.spec
    if not live.lacking or not kind_of(query.phase.definition).uses_metrics:
        return sources

    def lacks(name: str, warmup_ms: int = 0) -> bool:
        return not live.lacking.isdisjoint(Measure.all_for(spec.metrics[name], warmup_ms))

    pending = {name for name in spec.metrics if name not in query.metrics and lacks(name)}
    unguarded = {name for name in spec.guardrails if lacks(name, spec.warmup_ms)}
    return replace(sources, pending=sources.pending | pending, pending_guardrails=frozenset(unguarded))


def _frozen_notes(answer: Answer, lacking: list[str]) -> tuple[str, ...]:
    left_out = [*lacking, *["the imports and exclusions made since"] * answer.outdated]
    stand = "The phase's events are no longer all kept, so its stored results stand."
    return (f"{stand} They leave out {formatting.listed(left_out)}.",) if left_out else ()
