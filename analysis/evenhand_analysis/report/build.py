"""From a phase's summary to its report."""

from evenhand.config.metrics import Metric
from evenhand.errors import NotFound
from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.summary import Breakdown, Summary
from evenhand_analysis.report import health_checks
from evenhand_analysis.report.kinds import arms_of, history_is_treated, read_ab, read_interleaving
from evenhand_analysis.report.metric_results import Question, segment_result
from evenhand_analysis.report.model import (
    BreakdownResult,
    ConfigChange,
    Halted,
    Harm,
    MetricResult,
    Report,
    Segment,
    Timeline,
)
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_analysis.report.preference import NOT_LIFT, PREFERENCE
from evenhand_analysis.report.verdict import decide
from evenhand_analysis.stats.sequential import ALPHA, Boundary


def build_report(
    phase: Phase,
    metrics: dict[str, Metric],
    summary: Summary,
    coverage: Completeness,
    *,
    now_ms: int,
    by: str | None = None,
    monitor_state: MonitorState | None = None,
    shares: dict[str, float] | None = None,
) -> Report:
    """`metrics` must hold the primary and the guardrails. `by` names a dimension to break results down by.

    `shares` are the arms' expected shares of units, where buckets did not decide them.
    """
    monitor_state = monitor_state or MonitorState()
    counted = summary.events + sum(arm.exposures for arm in summary.exposed.arms.values())
    data = health_checks.completeness_checks(coverage, counted, now_ms, phase.ended_ms)
    if data["lag"].status != "fail" and _rests_on_refreshes(phase, metrics):
        data["lag"] = health_checks.refresh_lag(coverage, phase.started_ms, phase.ended_ms) or data["lag"]
    incomplete = [check for check in data.values() if check.status == "fail"]
    as_of_ms, quantiles_ms = coverage.as_of_ms, coverage.quantiles_as_of_ms
    elapsed_ms = max(
        0, min(as_of_ms or 0, now_ms if phase.ended_ms is None else phase.ended_ms) - phase.started_ms
    )
    if phase.definition.interleaves:
        if by:
            raise NotFound(f"{phase.experiment} is an interleaving, which has no breakdown. Leave out `by`.")
        phase = phase.model_copy(
            update={"definition": phase.definition.model_copy(update={"primary": PREFERENCE})}
        )
        reading = read_interleaving(phase, summary, monitor_state.alarms, complete=not incomplete)
    else:
        reading = read_ab(
            phase,
            metrics,
            summary,
            monitor_state.alarms,
            complete=not incomplete,
            elapsed_ms=elapsed_ms,
            shares=shares,
        )
    experiment, results = phase.definition, reading.results
    checks = reading.checks | {
        "unmatched_events": health_checks.unmatched_events(summary),
        "lost_events": health_checks.lost_events(coverage, counted),
        "unlogged_exposures": health_checks.unlogged_exposures(coverage, counted),
        "dropped_events": health_checks.dropped_events(coverage, counted),
        "set_aside": health_checks.set_aside(coverage, counted),
        **data,
    }
    halts = _halts(results) if not incomplete or health_checks.fit_to_halt(coverage, counted) else []
    verdict = decide(
        phase,
        results,
        checks,
        halts,
        incomplete=incomplete,
        elapsed_ms=elapsed_ms,
        points=monitor_state.points,
    )
    changes = [
        ConfigChange(
            time=formatting.instant(c.time_ms), version=c.version, author=c.author, summary=c.summary
        )
        for c in phase.changes
    ]
    return Report(
        experiment=phase.experiment,
        phase=phase.phase,
        layer=phase.layer,
        unit_type=phase.unit_type,
        status=phase.status,
        description=experiment.description,
        hypothesis=experiment.hypothesis,
        started=formatting.instant(phase.started_ms),
        ended=None if phase.ended_ms is None else formatting.instant(phase.ended_ms),
        as_of=None if as_of_ms is None else formatting.instant(as_of_ms),
        quantiles_as_of=None if quantiles_ms is None else formatting.instant(quantiles_ms),
        complete=not incomplete,
        freshness=_freshness(coverage),
        control=experiment.arms[0].name,
        primary=experiment.primary,
        population=reading.population,
        verdict=verdict,
        health=checks,
        arms=reading.arms,
        metrics=results,
        interleaving=reading.interleaving,
        halts=halts,
        halt=Halted(**dict(phase.halt)) if phase.halt else None,
        breakdown=_breakdown(phase, metrics, by, summary.breakdowns.get(by, Breakdown())) if by else None,
        timeline=Timeline(points=monitor_state.points, decisions=monitor_state.decisions, changes=changes),
        notes=_notes(phase, results, verdict.decision == "ship"),
    )


def _rests_on_refreshes(phase: Phase, metrics: dict[str, Metric]) -> bool:
    experiment = phase.definition
    deciding = (experiment.primary, *experiment.guardrails)
    return experiment.interleaves or any(metrics[name].quantile for name in deciding)


def _halts(results: dict[str, MetricResult]) -> list[Harm]:
    return [
        Harm(metric=name, arm=arm, reason=f"{name} in {arm} is {found.reason}.", statistics=found.statistics)
        for name, result in results.items()
        for arm, comparison in result.comparisons.items()
        if (found := comparison.guardrail) and found.status == "halt"
    ]


def _breakdown(phase: Phase, metrics: dict[str, Metric], by: str, breakdown: Breakdown) -> BreakdownResult:
    groups = {value: arms_of(phase, population) for value, population in breakdown.values.items()}
    boundary = Boundary(ALPHA / (max(1, len(groups)) * (len(phase.definition.arms) - 1)))
    asked = {
        name: Question(metric, "exploratory", boundary, cuped=not history_is_treated(phase))
        for name, metric in metrics.items()
        if not metric.quantile
    }
    segments = {
        value: Segment(
            units={name: arm.units for name, arm in arms.items()},
            metrics={name: segment_result(each, arms) for name, each in asked.items()},
        )
        for value, arms in groups.items()
    }
    return BreakdownResult(
        dimension=by,
        note="Exploratory: the intervals are widened for the number of segments, and decide nothing. "
        "Outliers are not set aside. Confirm a difference in an experiment that targets it.",
        segments=dict(sorted(segments.items(), key=lambda item: (-sum(item[1].units.values()), item[0]))),
    )


def _freshness(coverage: Completeness) -> str:
    if coverage.as_of_ms is None:
        return "The events are still being read."
    older_ms = coverage.as_of_ms - (coverage.quantiles_as_of_ms or coverage.as_of_ms)
    older = (
        f" Quantile metrics and breakdowns are {formatting.span(older_ms)} older." if older_ms > 2000 else ""
    )
    return f"Data as of {formatting.clock(formatting.instant(coverage.as_of_ms))}.{older}"


def _notes(phase: Phase, results: dict[str, MetricResult], ships: bool) -> list[str]:
    notes = ["Intervals are safe to look at any time. Fixed-horizon p-values hold for one planned look only."]
    if phase.definition.interleaves:
        notes.append(NOT_LIFT)
    if phase.definition.warmup_ms and phase.definition.guardrails:
        notes.append(f"Guardrails leave out the phase's first {phase.definition.warmup}, its warm-up.")
    if history_is_treated(phase):
        notes.append("CUPED is not used: an earlier phase held out the same units, so their history differs.")
    if any(result.role == "exploratory" for result in results.values()):
        notes.append("Exploratory metrics are not corrected for their number, and decide nothing.")
    primary = results[phase.definition.primary].comparisons.values()
    if phase.halt or (ships and any((each.progress or 0) < 1 for each in primary)):
        notes.append("An estimate taken at an early stop tends to overstate the effect.")
    return notes
