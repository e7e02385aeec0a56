"""Builds a report from what both tiers have stored. It reads nothing itself, and never waits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from evenhand.config.kinds import kind_of
from evenhand.config.metrics import Metric
from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.measures import Measure
from evenhand_analysis.aggregates.summary import ArmSummary, Population, Summary
from evenhand_analysis.report import metric_notes
from evenhand_analysis.report.bandit_checks import results_pending
from evenhand_analysis.report.build import build_report
from evenhand_analysis.report.catalogue_results import catalogue_results
from evenhand_analysis.report.health_checks import MAX_AGE_MS, final_results_lost, final_results_pending
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_analysis.report.sources import Dated, Sources
from evenhand_service.results.live_summaries import LiveSummary, Published, add_up, statuses_in
from evenhand_service.results.queries import Query, Topic
from evenhand_service.results.ramping import with_refusal
from evenhand_service.state.history_answers import Answer, Part
from evenhand_service.state.history_status import Heartbeat
from evenhand_service.state.loss_log import Missing
from evenhand_service.state.partition_status import Status, assess


class Answered(NamedTuple):
    query: Query
    answer: Answer | None

    @property
    def part(self) -> Part | None:
        return self.query.main_part(self.answer)

    @property
    def frozen(self) -> bool:
        """Whether what it lacks can no longer be computed."""
        return bool(self.answer and self.answer.frozen)

    @property
    def lacking(self) -> frozenset[str]:
        return frozenset(self.query.lacking(self.answer))


@dataclass(frozen=True)
class Inputs:
    query: Query
    answer: Answer | None
    published: Published
    losses: list[Missing]
    """The loss log."""
    heartbeat: Heartbeat
    monitor_state: MonitorState | None
    others: dict[Topic, Answered] = field(default_factory=dict)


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
    inputs: Inputs,
    now_ms: int,
    name_units: Callable[[list[str]], list[str]] = lambda _: [],
    *,
    lists_days: bool = True,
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
        unchanged = part.reaches([each.position if each else 0 for each in statuses]) and not asked.ages
        if found.settled or not unchanged or not found.follows(inputs.heartbeat):
            return Dated(part.summary, part.as_of_ms)
        return Dated(part.summary, max(part.as_of_ms, consumers.as_of_ms or 0))

    main, metrics, lacking = query.main_part(answer), dict(query.spec.metrics), query.lacking(answer)
    separate = {
        name: dated(query, answer, part) for name, part in query.parts(answer).items() if part is not main
    }
    sources = Sources(separate, frozenset(lacking), name_units=name_units)
    frozen = bool(answer and answer.frozen)
    if answer and frozen:
        metrics = {name: metric for name, metric in metrics.items() if name not in lacking}
        sources = replace(sources, pending=frozenset(), notes=_frozen_notes(answer, lacking if main else []))
    others = inputs.others
    parts = {topic: dated(*each, part) for topic, each in others.items() if (part := each.part)}
    if trying := others.get("tried") or others.get("catalogue"):
        metrics, sources = _with_tried(metrics, sources, trying, parts.get("tried"))
    if broken_down := others.get("by"):
        if broken_down.frozen:
            sources = replace(sources, absent_from_breakdown=broken_down.lacking)
        else:
            absent = broken_down.lacking if "by" in parts else frozenset(metrics)
            sources = replace(sources, pending_in_breakdown=absent)
    sources = replace(
        sources,
        breakdown=parts.get("by"),
        dimensions=query.version.config.dimensions,
        trend=parts.get("trend"),
        expects_trend="trend" in parts or ("trend" in others and not (others["trend"].frozen or frozen)),
        history_is_up=inputs.heartbeat.alive(now_ms),
        history_decides="deciding" in others,
        history_fails=any(
            each.key in inputs.heartbeat.failing for each in (query, *(own.query for own in others.values()))
        ),
        catalogues_as_of_ms=parts["catalogue"].as_of_ms if "catalogue" in parts else None,
        interactions=parts.get("interactions"),
        lists_days=lists_days,
    )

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
    elif query.spec.bandit and not query.whole:
        live = add_up(inputs.published, phase, ())
        summary, completeness = live.summary, assessed(live.statuses)
        summary, sources = _with_bandit(summary, sources, parts.get("deciding"))
    else:
        live = add_up(inputs.published, phase, query.spec.live)
        live, sources = _with_deciding(live, sources, query, others.get("deciding"), parts.get("deciding"))
        summary, completeness = live.summary, assessed(live.statuses)
        sources = _with_live_pending(sources, query, live)
        if query.whole and all(live.statuses) and not query.spec.bandit:
            sources = replace(sources, provisional=final_results_pending(stand_in=True))
        elif query.whole and frozen:
            summary, completeness = Summary(), consumers
            sources = Sources(provisional=final_results_lost(), absent_from_breakdown=frozenset(metrics))
        elif query.whole:
            summary, completeness = Summary(), consumers
            pending = frozenset(metrics if kind_of(phase.definition).uses_metrics else ())
            sources = replace(sources, provisional=final_results_pending(stand_in=False), pending=pending)
    by = broken_down.query.by if broken_down else None
    state = (answer and answer.monitor_state) or inputs.monitor_state
    if query.defined:
        notes = _metric_notes(metrics, summary, sources, phase, completeness.as_of_ms or 0)
        sources = replace(sources, notes=(*sources.notes, *notes))
    report = build_report(
        phase,
        metrics,
        summary,
        completeness,
        now_ms=checked_ms,
        by=by,
        monitor_state=state,
        sources=sources,
        defaults=query.defaults,
    )
    report = with_refusal(query.version, report)
    return _with_catalogues(report, others["catalogue"]) if "catalogue" in others else report


def _with_tried(
    metrics: dict[str, Metric], sources: Sources, trying: Answered, part: Dated | None
) -> tuple[dict[str, Metric], Sources]:
    """A tried metric takes the place of any that has its name."""
    tried = trying.query.tried
    shown = {name: metric for name, metric in tried.items() if not (metric.coverage or trying.frozen)}
    separate = {name: each for name, each in sources.separate.items() if name not in tried}
    notes = [f"{name} is only tried here: the config does not define it so." for name in tried]
    if tried and trying.frozen:
        notes = ["The phase's events are no longer all kept, so no metric can be tried on it."]
    return {name: metric for name, metric in metrics.items() if name not in tried} | shown, replace(
        sources,
        separate=separate | (dict.fromkeys(shown, part) if part else {}),
        pending=sources.pending.difference(tried).union(() if part else shown),
        notes=(*sources.notes, *notes),
    )


def _with_deciding(
    live: LiveSummary, sources: Sources, query: Query, asked: Answered | None, part: Dated | None
) -> tuple[LiveSummary, Sources]:
    """Adds to the live summary the deciding sums that history computes. Sums have their own units."""
    lacking = query.deciding.keys() - query.spec.live.keys() if query.defined else set()
    if not (asked and asked.part and part):
        return live._replace(lacking=live.lacking | lacking), sources

    def merged(own: Population, other: Population) -> Population:
        arms = dict(own.arms)
        for name, sums in other.arms.items():
            arm = arms.get(name, ArmSummary())
            arms[name] = replace(
                arm,
                moments=sums.moments | arm.moments,
                moments_by_size=sums.moments_by_size | arm.moments_by_size,
                quantiles=sums.quantiles | arm.quantiles,
            )
        return Population(arms)

    populations: dict[str, Any] = {
        name: merged(own, getattr(part.summary, name))
        for name, own in vars(live.summary).items()
        if isinstance(own, Population)
    }
    names, time = list(asked.query.metrics), formatting.clock(formatting.instant(part.as_of_ms))
    note = (
        f"{formatting.listed(names)} {'is' if len(names) == 1 else 'are'} computed from the archive, and so "
        f"judged at its pace: as of {time}."
    )
    return (
        LiveSummary(
            replace(live.summary, **populations), live.statuses, live.lacking | lacking - asked.part.measures
        ),
        replace(sources, judged_until_ms=part.as_of_ms, notes=(*sources.notes, note)),
    )


def _with_bandit(live: Summary, sources: Sources, part: Dated | None) -> tuple[Summary, Sources]:
    """The live tier cannot credit events to requests, so all of a bandit's results come from history."""
    if part is None:
        return live, replace(sources, provisional=results_pending())
    time = formatting.clock(formatting.instant(part.as_of_ms))
    notes = (*sources.notes, f"A bandit's results are computed from the archive, and are as of {time}.")
    return replace(live, bandit=part.summary.bandit), replace(
        sources, judged_until_ms=part.as_of_ms, notes=notes
    )


def _metric_notes(
    metrics: dict[str, Metric], summary: Summary, sources: Sources, phase: Phase, as_of_ms: int
) -> Iterator[str]:
    for name, metric in metrics.items():
        own = sources.separate.get(name, Dated(summary, as_of_ms))
        yield from metric_notes.counts_not_values(name, metric, summary)
        yield from metric_notes.unranked(name, metric, own.summary)
        yield from metric_notes.still_counting(name, metric, phase.ended_ms, own.as_of_ms)


def _with_catalogues(report: Report, asked: Answered) -> Report:
    results, pending = dict(report.metrics), list(report.pending)
    found = asked.part.summary.catalogues if asked.part else {}
    for name in asked.query.metrics:
        metric = asked.query.defined[name]
        if metric.key in found or not asked.frozen:
            results |= catalogue_results(name, metric, list(report.arms), found.get(metric.key))
            pending += [name] * (metric.key not in found)
    return report.model_copy(update={"metrics": results, "pending": pending})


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
