"""From a phase's summary to its report."""

import math

import numpy as np

from evenhand.config import Metric
from evenhand.hashing import BUCKETS
from evenhand.versions import Phase
from evenhand_analysis import health, words
from evenhand_analysis.coverage import Coverage
from evenhand_analysis.findings import Findings, update_findings
from evenhand_analysis.histogram import OVERFLOW, Histogram, upper_bound
from evenhand_analysis.metric_results import Arms, Question, metric_result, question
from evenhand_analysis.model import (
    ArmResult,
    BreakdownResult,
    Check,
    ConfigChange,
    EventTotal,
    Halted,
    Harm,
    Latency,
    MetricResult,
    Report,
    Segment,
    Timeline,
)
from evenhand_analysis.quantiles import quantile_of
from evenhand_analysis.sequential import ALPHA, Boundary
from evenhand_analysis.summary import ArmSummary, Breakdown, Population, Summary
from evenhand_analysis.verdicts import decide

__all__ = ["Findings", "Report", "build_report", "update_findings"]

_NO_ARM = ArmSummary()


def build_report(
    phase: Phase,
    metrics: dict[str, Metric],
    summary: Summary,
    coverage: Coverage,
    *,
    now_ms: int,
    by: str | None = None,
    findings: Findings | None = None,
    shares: dict[str, float] | None = None,
) -> Report:
    """`metrics` must hold the primary and the guardrails. `by` names a dimension to break results down by.

    `shares` are the arms' expected shares of units, where buckets did not decide them.
    """
    experiment, findings = phase.definition, findings or Findings()
    exposed = _arms(phase, summary.exposed)
    triggered = _arms(phase, summary.triggered) if experiment.trigger else None
    of_buckets = (np.diff(experiment.arm_limits, prepend=0) / BUCKETS).tolist()
    shares = shares or dict(zip(exposed, of_buckets, strict=True))

    counted = summary.events + sum(map(_exposures, exposed.values()))
    data = {
        "partitions": health.partitions(coverage),
        "lag": health.lag(coverage, counted, now_ms, phase.ended_ms),
    }
    incomplete = [check for check in data.values() if check.status == "fail"]
    checks = _balance(exposed, triggered, shares, complete=not incomplete) | findings.alarms
    balanced = all(
        checks[name].status != "fail" for name in ("triggered_srm", "trigger_balance") if name in checks
    )
    analysed = triggered if triggered and balanced else exposed

    results = {
        name: metric_result(
            question(name, metric, experiment), analysed, None if analysed is exposed else exposed
        )
        for name, metric in metrics.items()
    }
    checks |= {
        "mixed_units": health.mixed_units(exposed),
        "capped_units": health.capped_units(results),
        "silent_metrics": health.silent_metrics(metrics, exposed),
        "unmatched_events": health.unmatched_events(summary),
        "lost_events": health.lost_events(coverage, counted),
        "unlogged_exposures": health.unlogged_exposures(coverage, counted),
        **data,
    }
    halts = [] if incomplete else _halts(results)
    as_of_ms, quantiles_ms = coverage.as_of_ms, coverage.quantiles_as_of_ms
    elapsed_ms = max(
        0, min(as_of_ms or 0, now_ms if phase.ended_ms is None else phase.ended_ms) - phase.started_ms
    )
    verdict = decide(phase, results, checks, halts, incomplete=incomplete, elapsed_ms=elapsed_ms)
    changes = [
        ConfigChange(time=words.instant(c.time_ms), version=c.version, author=c.author, summary=c.summary)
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
        started=words.instant(phase.started_ms),
        ended=None if phase.ended_ms is None else words.instant(phase.ended_ms),
        as_of=None if as_of_ms is None else words.instant(as_of_ms),
        quantiles_as_of=None if quantiles_ms is None else words.instant(quantiles_ms),
        complete=not incomplete,
        freshness=_freshness(coverage),
        control=experiment.arms[0].name,
        primary=experiment.primary,
        population=_population(phase, balanced),
        verdict=verdict,
        health=checks,
        arms={
            name: _arm_result(arm, shares[name], triggered[name] if triggered else None)
            for name, arm in exposed.items()
        },
        metrics=results,
        halts=halts,
        halt=Halted(**dict(phase.halt)) if phase.halt else None,
        breakdown=_breakdown(phase, metrics, by, summary.breakdowns.get(by, Breakdown())) if by else None,
        timeline=Timeline(points=findings.points, decisions=findings.decisions, changes=changes),
        notes=_notes(phase, results, verdict.decision == "ship"),
    )


def _arms(phase: Phase, population: Population) -> Arms:
    return {arm.name: population.arms.get(arm.name, _NO_ARM) for arm in phase.definition.arms}


def _exposures(arm: ArmSummary) -> int:
    return tally.count if (tally := arm.events.get("exposure")) else 0


def _balance(
    exposed: Arms, triggered: Arms | None, shares: dict[str, float], *, complete: bool
) -> dict[str, Check]:
    checks = {"srm": health.sample_ratio("Sample ratio", exposed, shares)}
    if triggered:
        checks["triggered_srm"] = health.sample_ratio("Triggered sample ratio", triggered, shares)
        checks["trigger_balance"] = health.trigger_balance(exposed, triggered)
    if complete:
        return checks
    return {
        name: check.model_copy(update={"status": "pending", "advice": None}) for name, check in checks.items()
    }


def _halts(results: dict[str, MetricResult]) -> list[Harm]:
    return [
        Harm(metric=name, arm=arm, reason=f"{name} in {arm} is {found.reason}.", statistics=found.statistics)
        for name, result in results.items()
        for arm, comparison in result.comparisons.items()
        if (found := comparison.guardrail) and found.status == "halt"
    ]


def _arm_result(arm: ArmSummary, share: float, triggered: ArmSummary | None) -> ArmResult:
    return ArmResult(
        share=share,
        units=arm.units,
        triggered_units=triggered.units if triggered else None,
        exposures=_exposures(arm),
        events={
            name: EventTotal(count=tally.count, sum=tally.sum) for name, tally in sorted(arm.events.items())
        },
        latency=_latency(arm.latency),
    )


def _latency(histogram: Histogram) -> Latency:
    counts = histogram.dense()
    running = np.cumsum(counts)
    found = [quantile_of(running, p) if running[-1] else math.inf for p in (0.5, 0.95, 0.99)]
    p50, p95, p99 = (value if value < math.inf else None for value in found)
    used = np.flatnonzero(counts[:OVERFLOW]).tolist()
    reason = "A quantile is above ten minutes." if running[-1] else "There are no latency events."
    return Latency(
        count=round(running[-1]),
        p50=p50,
        p95=p95,
        p99=p99,
        buckets=[(float(f"{upper_bound(bucket):.5g}"), round(counts[bucket])) for bucket in used],
        overflow=round(counts[OVERFLOW]),
        reason=reason if p99 is None else None,
    )


def _breakdown(phase: Phase, metrics: dict[str, Metric], by: str, breakdown: Breakdown) -> BreakdownResult:
    groups = {value: _arms(phase, population) for value, population in breakdown.values.items()}
    boundary = Boundary(ALPHA / (max(1, len(groups)) * (len(phase.definition.arms) - 1)))
    asked = {
        name: Question(metric, "exploratory", boundary)
        for name, metric in metrics.items()
        if not metric.quantile
    }
    segments = {
        value: Segment(
            units={name: arm.units for name, arm in arms.items()},
            metrics={name: metric_result(each, arms) for name, each in asked.items()},
        )
        for value, arms in groups.items()
    }
    return BreakdownResult(
        dimension=by,
        note="Exploratory: the intervals are widened for the number of segments, and decide nothing. "
        "Confirm a difference in an experiment that targets it.",
        segments=dict(sorted(segments.items(), key=lambda item: (-sum(item[1].units.values()), item[0]))),
    )


def _freshness(coverage: Coverage) -> str:
    if coverage.as_of_ms is None:
        return "The events are still being read."
    older_ms = coverage.as_of_ms - (coverage.quantiles_as_of_ms or coverage.as_of_ms)
    older = f" Quantile metrics and breakdowns are {words.span(older_ms)} older." if older_ms > 2000 else ""
    return f"Data as of {words.clock(words.instant(coverage.as_of_ms))}.{older}"


def _population(phase: Phase, balanced: bool) -> str:
    if phase.layer is None:
        return "Everyone else against the held-out units: what all launches and experiments add up to."
    if not (trigger := phase.definition.trigger):
        return "All exposed units, from their first exposure."
    if balanced:
        return f"The units that fired {trigger}, from then on."
    return f"All exposed units, since the arms do not fire {trigger} equally."


def _notes(phase: Phase, results: dict[str, MetricResult], ships: bool) -> list[str]:
    notes = ["Intervals are safe to look at any time. Fixed-horizon p-values hold for one planned look only."]
    if any(result.role == "exploratory" for result in results.values()):
        notes.append("Exploratory metrics are not corrected for their number, and decide nothing.")
    primary = results[phase.definition.primary].comparisons.values()
    if phase.halt or (ships and any((each.progress or 0) < 1 for each in primary)):
        notes.append("An estimate taken at an early stop tends to overstate the effect.")
    return notes
