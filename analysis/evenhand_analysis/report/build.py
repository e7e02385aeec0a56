"""Builds a report from an analysis plan and a summary, and makes a phase's plan."""

import math
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from evenhand.bucketing import BUCKETS
from evenhand.config.metrics import Metric
from evenhand.config.model import Params
from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.histogram import OVERFLOW, Histogram, upper_bound
from evenhand_analysis.aggregates.measures import BanditSpec
from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report import halting, health_checks, model
from evenhand_analysis.report.bandit_verdict import decide_bandit
from evenhand_analysis.report.history_check import history_checks
from evenhand_analysis.report.kinds import STRATEGIES
from evenhand_analysis.report.kinds.strategy import Analysis
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.ramp import ramp_progress
from evenhand_analysis.report.sources import ONE_SUMMARY, Dated, Sources
from evenhand_analysis.report.verdict import decide, overruling
from evenhand_analysis.stats.quantiles import quantile_of


def plan_of(phase: Phase, metrics: dict[str, Metric], defaults: Params | None = None) -> AnalysisPlan:
    experiment = phase.definition
    shares = (np.diff(experiment.arm_limits, prepend=0) / BUCKETS).tolist()
    shown = {arm.name: share for arm, share in zip(experiment.arms, shares, strict=True)}
    usual = defaults or {}
    changing = [arm.name for arm in experiment.arms if usual | arm.params != usual]
    return AnalysisPlan(
        name=phase.experiment,
        unit_type=phase.unit_type,
        # A bandit's control is its first arm that is still drawn.
        shares={arm: shown[arm] for arm in phase.open_arms[:1]} | shown,
        metrics=metrics,
        primary=STRATEGIES[experiment.kind].primary or experiment.lead_metric,
        guardrails=experiment.guardrails,
        mde=experiment.mde,
        hypothesis=experiment.hypothesis,
        kind=experiment.kind,
        goal=experiment.goal,
        trigger=experiment.trigger,
        credited_event=experiment.credited_event,
        warmup=experiment.warmup,
        min_duration_ms=experiment.min_duration_ms,
        max_duration_ms=experiment.max_duration_ms,
        started_ms=phase.started_ms,
        running=phase.status == "running",
        holdout=phase.layer is None,
        # A holdout keeps its units from phase to phase, whereas an experiment draws its arms afresh.
        history_is_treated=phase.layer is None and phase.phase > 1,
        bandit=BanditSpec.of(phase),
        # Where no arm changes a parameter, callers go by the arm's name, and any of them may be new.
        control_is_default=bool(changing) and phase.open_arms[0] not in changing,
    )


def build_report(
    phase: Phase,
    metrics: dict[str, Metric],
    summary: Summary,
    completeness: Completeness,
    *,
    now_ms: int,
    by: str | None = None,
    monitor_state: MonitorState | None = None,
    sources: Sources = ONE_SUMMARY,
    defaults: Params | None = None,
) -> model.Report:
    """`metrics` must hold the primary and the guardrails. `by` names what to break results down by.

    `defaults` are the layer's.
    """
    plan, state = plan_of(phase, metrics, defaults), monitor_state or MonitorState()
    strategy = STRATEGIES[plan.kind]
    # The primary metric shows its sums from the start, so it needs none from after the warm-up.
    plan = replace(plan, pending=sources.pending | (sources.pending_guardrails - {plan.primary}))
    pending = [name for name in metrics if name in sources.pending | sources.pending_guardrails]
    exposures = sum(arm.exposures for arm in summary.exposed.arms.values())
    counted = summary.events + max(exposures, round(summary.bandit.draws.decisions.sum()))
    required = health_checks.completeness_checks(completeness, counted, now_ms, phase.ended_ms)
    if required["lag"].status != "fail" and strategy.needs_refresh(plan):
        required["lag"] = (
            health_checks.refresh_lag(completeness, phase.started_ms, phase.ended_ms) or required["lag"]
        )
    if sources.provisional:
        required["final_results"] = sources.provisional
    incomplete = [check for check in required.values() if check.status == "fail"]
    until_ms = min(completeness.as_of_ms or 0, now_ms if phase.ended_ms is None else phase.ended_ms)
    elapsed_ms = max(0, until_ms - phase.started_ms)

    analysis = strategy.analyze(plan, summary, state.alarms, elapsed_ms, sources)
    health = analysis.balance_checks
    if incomplete:  # Partial data can look unbalanced when it is not.
        unjudged = {"status": "pending", "advice": None, "delays": list[str]()}
        health = {name: check.model_copy(update=unjudged) for name, check in health.items()}
    health |= state.alarms | analysis.other_checks
    health |= health_checks.loss_checks(summary, completeness, counted) | required
    if not analysis.bandit:
        health |= history_checks(plan, analysis.results[plan.primary], sources, elapsed_ms)
    may_halt = not incomplete or halting.fit_to_halt(completeness, counted)
    judged_ms = max(0, min(until_ms, sources.judged_until_ms or until_ms) - phase.started_ms)
    verdict = overruling(phase, incomplete) or (
        decide_bandit(plan, analysis.bandit, analysis.results, health, judged_ms)
        if analysis.bandit
        else decide(plan, analysis.results, health, judged_ms, state.points)
    )
    awaited = [name for name in pending if name == plan.primary or name in plan.guardrails]
    if awaited and verdict.decision == "inconclusive":
        verdict = model.Verdict(decision="keep_running", reason=_being_computed(awaited))
    if verdict.arm:
        reason = " ".join([verdict.reason, *_qualifications(analysis, verdict.arm)])
        verdict = verdict.model_copy(update={"reason": reason})
    fields = analysis_fields(plan, summary, analysis, verdict, None, halted=bool(phase.halt))
    fields["breakdown"] = _breakdown(plan, summary, by, sources) if by else None
    fields["notes"] += sources.notes
    times = [sources.catalogues_as_of_ms, *(each.as_of_ms for each in sources.separate.values())]
    exploratory_ms = min((each for each in times if each is not None), default=None)
    changes = [
        model.ConfigChange(
            time=formatting.instant(c.time_ms), version=c.version, author=c.author, summary=c.summary
        )
        for c in phase.changes
    ]
    report = model.Report(
        **fields,
        phase=phase.phase,
        layer=phase.layer,
        status=phase.status,
        description=phase.definition.description,
        started=formatting.instant(phase.started_ms),
        ended=_instant(phase.ended_ms),
        as_of=_instant(completeness.as_of_ms),
        quantiles_as_of=_instant(completeness.quantiles_as_of_ms),
        exploratory_as_of=_instant(exploratory_ms),
        pending=pending,
        complete=not incomplete,
        freshness=_freshness(completeness, exploratory_ms, pending),
        population=analysis.population,
        health=health,
        halts=halting.harms(analysis.results) if may_halt else [],
        halt=model.Halted(**dict(phase.halt)) if phase.halt else None,
        trend=analysis.trend,
        interactions=list(analysis.interactions),
        timeline=model.Timeline(points=state.points, decisions=state.decisions, changes=changes),
    )
    refreshed_ms = completeness.quantiles_as_of_ms if strategy.needs_refresh(plan) else None
    data_until_ms = min(phase.started_ms + judged_ms, refreshed_ms or until_ms)
    ramp = ramp_progress(phase, report, state.step, data_until_ms=data_until_ms, now_ms=now_ms)
    return report.model_copy(update={"ramp": ramp}) if ramp else report


def analysis_fields(
    plan: AnalysisPlan,
    summary: Summary,
    analysis: Analysis,
    verdict: model.Verdict,
    by: str | None,
    halted: bool,
) -> dict[str, Any]:
    """The fields of a `Report` that are the same for a phase and for a table."""
    return {
        "experiment": plan.name,
        "unit_type": plan.unit_type,
        "hypothesis": plan.hypothesis,
        "control": plan.control,
        "goal": plan.goal,
        "primary": plan.primary,
        "verdict": verdict,
        "arms": {name: _arm_result(analysis, name) for name in analysis.arms},
        "metrics": analysis.results,
        "interleaving": analysis.interleaving,
        "bandit": analysis.bandit,
        "breakdown": STRATEGIES[plan.kind].breakdown(plan, summary, by, By("column", by)) if by else None,
        "notes": _notes(plan, analysis.results, verdict.decision == "ship", halted),
    }


def _qualifications(analysis: Analysis, arm: str) -> list[str]:
    """What whoever ships the arm should know of its overall lift."""
    course = analysis.trend.courses.get(arm) if analysis.trend else None
    changing = [course.summary] if course and course.shape != "unclear" else []
    return changing + [
        each.summary for each in analysis.interactions if each.arm == arm and each.test.differs
    ]


def _breakdown(plan: AnalysisPlan, summary: Summary, by: str, sources: Sources) -> model.BreakdownResult:
    parsed = By.parse(by, sources.dimensions) or By("dimension", by)
    if not sources.breakdown and sources.pending_in_breakdown and (kept := _kept(plan, by, parsed, sources)):
        sources = replace(
            sources, breakdown=kept, pending_in_breakdown=frozenset(plan.metrics) - {plan.primary}
        )
    left_out, dated = sources.pending_in_breakdown | sources.absent_from_breakdown, sources.breakdown
    shown = {name: metric for name, metric in plan.metrics.items() if name not in left_out}
    found = STRATEGIES[plan.kind].breakdown(
        replace(plan, metrics=shown), dated.summary if dated else summary, by, parsed
    )
    pending = [name for name in plan.metrics if name in sources.pending_in_breakdown]
    absent = [name for name in plan.metrics if name in sources.absent_from_breakdown]
    sentences = [found.note] if found.segments or not left_out else []
    if dated:
        sentences.append(f"As of {_clock(dated.as_of_ms)}.")
    if pending:
        sentences.append(_being_computed(pending) if dated else "The breakdown is still being computed.")
    if absent:
        lacking = formatting.listed(absent) if dated else "this breakdown"
        sentences.append(f"The stored results lack {lacking}, and the events are no longer all kept.")
    as_of = _instant(dated.as_of_ms) if dated else None
    return found.model_copy(update={"note": " ".join(sentences), "as_of": as_of, "pending": pending})


def _kept(plan: AnalysisPlan, name: str, by: By, sources: Sources) -> Dated | None:
    """The primary metric's breakdown, if it is kept fresh anyway. It stands in for the one asked for."""
    dated, found = sources.trend if by.is_time else sources.interactions, None
    if dated and by.is_time:
        found = dated.summary.trend.by_date if by.kind == "date" else dated.summary.trend.by_day
    elif dated and by.kind == "experiment":
        phases = [
            each for key, each in dated.summary.interactions.items() if key.rpartition(":")[0] == by.name
        ]
        found = phases[0] if len(phases) == 1 else None
    if not (dated and found):
        return None
    key = plan.metrics[plan.primary].key
    arms = (arm for population in found.values.values() for arm in population.arms.values())
    if any(key in arm.moments for arm in arms):
        return Dated(Summary(breakdowns={name: found}), dated.as_of_ms)
    return None


def _being_computed(names: list[str]) -> str:
    return f"{formatting.listed(names)} {'is' if len(names) == 1 else 'are'} still being computed."


def _clock(epoch_ms: int) -> str:
    return formatting.clock(formatting.instant(epoch_ms))


def _arm_result(analysis: Analysis, name: str) -> model.ArmResult:
    arm = analysis.arms[name]
    return model.ArmResult(
        share=analysis.shares[name],
        units=arm.units,
        triggered_units=analysis.triggered[name].units if analysis.triggered else None,
        exposures=arm.exposures,
        events={
            key: model.EventTotal(count=each.count, sum=each.sum) for key, each in sorted(arm.events.items())
        },
        latency=_latency(arm.latency),
    )


def _latency(histogram: Histogram) -> model.Latency:
    counts = histogram.dense()
    running = np.cumsum(counts)
    found = [quantile_of(running, p) if running[-1] else math.inf for p in (0.5, 0.95, 0.99)]
    p50, p95, p99 = (value if value < math.inf else None for value in found)
    used = np.flatnonzero(counts[:OVERFLOW]).tolist()
    reason = "A quantile is above ten minutes." if running[-1] else "There are no latency events."
    return model.Latency(
        count=round(running[-1]),
        p50=p50,
        p95=p95,
        p99=p99,
        buckets=[(float(f"{upper_bound(bucket):.5g}"), round(counts[bucket])) for bucket in used],
        overflow=round(counts[OVERFLOW]),
        reason=reason if p99 is None else None,
    )


def _instant(epoch_ms: int | None) -> datetime | None:
    return None if epoch_ms is None else formatting.instant(epoch_ms)


def _freshness(completeness: Completeness, exploratory_ms: int | None, pending: list[str]) -> str:
    sentences = [_age(completeness)]
    if exploratory_ms is not None and abs(exploratory_ms - (completeness.as_of_ms or 0)) >= 1000:
        sentences.append(f"Exploratory metrics as of {_clock(exploratory_ms)}.")
    return " ".join([*sentences, _being_computed(pending)] if pending else sentences)


def _age(completeness: Completeness) -> str:
    if completeness.as_of_ms is None:
        return "The events are still being read."
    older_ms = completeness.as_of_ms - (completeness.quantiles_as_of_ms or completeness.as_of_ms)
    older = f" Quantile metrics are {formatting.span(older_ms)} older." if older_ms > 2000 else ""
    return f"Data as of {_clock(completeness.as_of_ms)}.{older}"


def _notes(
    plan: AnalysisPlan, results: dict[str, model.MetricResult], ships: bool, halted: bool
) -> list[str]:
    one_look = "" if plan.bandit else " Fixed-horizon p-values hold for one planned look only."
    notes = [f"Intervals are safe to look at any time.{one_look}"]
    notes += STRATEGIES[plan.kind].caveats
    if plan.goal == "no_harm":
        notes.append("The goal is no harm, so the guardrails alone decide. Harm within a margin can ship.")
    if plan.warmup_ms and plan.guardrails:
        notes.append(f"Guardrails leave out the phase's first {plan.warmup}, its warm-up.")
    if plan.history_is_treated:
        notes.append(
            "Lifts are not adjusted: an earlier phase held out the same units, so their history differs."
        )
    if any(result.role == "exploratory" for result in results.values()):
        notes.append("Exploratory metrics are not corrected for their number, and decide nothing.")
    primary = results[plan.primary].comparisons.values()
    if halted or (ships and any((each.progress or 0) < 1 for each in primary)):
        notes.append("An estimate taken at an early stop tends to overstate the effect.")
    return notes
