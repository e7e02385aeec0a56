"""Warnings of underpowered experiments, which earlier results suggest will not reach their goal in time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise

from evenhand.config.fields import canonical
from evenhand.config.kinds import kind_of
from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand.errors import InvalidInput
from evenhand.versions.model import Phase, Version
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.summary import ArmSummary, Summary
from evenhand_analysis.sizing.duration import days_on_ramp
from evenhand_analysis.sizing.sample_size import days_needed
from evenhand_analysis.stats.estimates import MIN_UNITS, NO_UNITS
from evenhand_service.results.reports import Results

_PRECEDENTS = 3
"""How many earlier phases are tried, so that a plan's cost does not grow with the history."""


def power_warnings(
    current: Version, proposed: Version, results: Results, version: Callable[[int], Version], now_ms: int
) -> Iterator[str]:
    """For the phases that `proposed` starts or edits. `version` gives an earlier config by its number."""

    @cache
    def summary_of(index: int, key: str) -> Summary | None:
        return results.summary_with(current, current.phases[index], key)

    for phase in proposed.latest_phases.values():
        experiment, touched = phase.definition, phase.changes[-1].version > current.version
        sized = experiment.mde or experiment.goal == "no_harm"
        if not (touched and phase.status == "running" and sized and experiment.max_duration_ms):
            continue
        if not kind_of(experiment).uses_metrics:
            continue
        metric = proposed.metrics_of(phase)[experiment.lead_metric]
        key = metric.key
        alike = [index for index, other in enumerate(current.phases) if _alike(phase, other, key, current)]
        # Those that gathered most come first.
        alike.sort(key=lambda i: -current.phases[i].share * _duration_ms(current.phases[i], now_ms))
        for index in alike[:_PRECEDENTS]:
            if not (summary := summary_of(index, key)):
                continue
            with suppress(InvalidInput):
                precedent = current.phases[index]
                days = _days(phase, metric, summary, _traffic_days(precedent, version, now_ms))
                if days * DAY_MS > experiment.max_duration_ms:
                    yield _warning(phase, days, precedent, now_ms)
                break


def _alike(phase: Phase, other: Phase, key: str, current: Version) -> bool:
    """Whether `other` measured the same thing on the same kind of traffic."""

    def audience(each: Phase) -> bytes:
        definition = each.definition
        return canonical([each.unit_type, definition.kind, definition.trigger, definition.targeting])

    measured = (metric.key for metric in current.metrics_of(other).values())
    return other.layer is not None and audience(other) == audience(phase) and key in measured


def _duration_ms(phase: Phase, now_ms: int) -> int:
    return (phase.ended_ms or now_ms) - phase.started_ms


def _traffic_days(phase: Phase, version: Callable[[int], Version], now_ms: int) -> float:
    """The days of full traffic that the phase amounts to, allowing for its ramp."""
    end_ms = phase.ended_ms or now_ms
    times = [min(end_ms, change.time_ms) for change in phase.changes]
    shares = (
        (version(change.version).phase(phase.experiment, phase.phase) or phase).share
        for change in phase.changes
    )
    spans = (later - earlier for earlier, later in pairwise([*times, end_ms]))
    return sum(share * span for share, span in zip(shares, spans, strict=True)) / DAY_MS


def _days(phase: Phase, metric: Metric, summary: Summary, traffic_days: float) -> float:
    analysed = summary.triggered if phase.definition.trigger else summary.exposed
    everyone = sum(analysed.arms.values(), ArmSummary())
    moments = everyone.moments.get(metric.key, NO_UNITS)
    if moments.units < MIN_UNITS or traffic_days <= 0:
        raise InvalidInput("It has too little data.")
    experiment, guardrails = phase.definition, {}
    if experiment.goal == "no_harm":
        automatic = moments.cap and not metric.cap
        guardrails[experiment.lead_metric] = (metric, moments.uncapped() if automatic else moments)
    share = experiment.final_traffic if experiment.ramp else phase.share
    daily = everyone.units / traffic_days * share
    days = days_needed(experiment, moments, daily, guardrails).sequential_total / daily
    if ramp := experiment.ramp:
        shares = [experiment.traffic, *ramp.steps_above(experiment.traffic)]
        return days_on_ramp(days, shares, ramp.every_ms / DAY_MS)
    return days


def _warning(phase: Phase, days: float, precedent: Phase, now_ms: int) -> str:
    experiment, seen = phase.definition, formatting.span(_duration_ms(precedent, now_ms))
    needed = formatting.span(days * DAY_MS)
    if experiment.goal == "no_harm":
        margin = formatting.percent(experiment.guardrails[experiment.lead_metric].margin)
        return (
            f"{phase.experiment} is unlikely to show {experiment.lead_metric} within {margin} in its "
            f"max_duration of {experiment.max_duration}. Going by {seen} of {precedent.experiment}, phase "
            f"{precedent.phase}, it needs about {needed}. "
            "Raise `traffic`, the margin or `max_duration`, or see `evenhand size --from-metric`."
        )
    return (
        f"{phase.experiment} is unlikely to detect {formatting.percent(experiment.mde or 0)} in "
        f"{experiment.primary} within its max_duration of {experiment.max_duration}. Going by {seen} of "
        f"{precedent.experiment}, phase {precedent.phase}, it needs about {needed}, "
        "after regression adjustment and any automatic cap. "
        "Raise `traffic`, `mde` or `max_duration`, or see `evenhand size --from-metric`."
    )
