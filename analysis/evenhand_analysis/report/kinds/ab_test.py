"""The analysis of an A/B test, in which each unit is in one arm. A holdout is analysed as one too."""

import math

from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import Breakdown, Summary
from evenhand_analysis.aggregates.unit_variables import observation_rate
from evenhand_analysis.report import balance_checks, health_checks, sample_ratio, segments, uncounted_events
from evenhand_analysis.report.interactions import interaction_check, interactions_of
from evenhand_analysis.report.kinds.strategy import Analysis, Strategy
from evenhand_analysis.report.metric_results import (
    Populations,
    metric_result,
    pending_result,
    with_pending_guardrail,
)
from evenhand_analysis.report.model import BreakdownResult, Check, Figures
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.sources import ONE_SUMMARY, Sources
from evenhand_analysis.report.trends import with_trend
from evenhand_analysis.stats.samples import samples_of

_NAMED_OUTLIERS = 5


class AbTest(Strategy):
    def analyze(
        self,
        plan: AnalysisPlan,
        summary: Summary,
        alarms: dict[str, Check],
        elapsed_ms: int,
        sources: Sources = ONE_SUMMARY,
    ) -> Analysis:
        exposed, early = plan.arms_in(summary.exposed), plan.arms_in(summary.early)
        triggered = plan.arms_in(summary.triggered) if plan.trigger else None
        checks = {"srm": sample_ratio.mismatch("Sample ratio", exposed, plan.shares)}
        if triggered:
            checks["triggered_srm"] = sample_ratio.mismatch("Triggered sample ratio", triggered, plan.shares)
            checks["trigger_balance"] = sample_ratio.trigger_balance(exposed, triggered)
        checks |= alarms
        # Late data raises no alarm, but it can halt, and must not do so on a biased choice of units.
        balanced = not _fails(checks, "triggered_srm", "trigger_balance")
        if triggered and balanced:
            checks["untriggered"] = balance_checks.untriggered_units(plan, plan.arms_in(summary.untriggered))
        unaffected = not _fails(checks, "untriggered")
        trusted = triggered if balanced and unaffected else None
        units = Populations(exposed, trusted, early, plan.warmup_ms, elapsed_ms < plan.warmup_ms)

        results, samples, outlier_ids = {}, {}, []
        for name, metric in plan.metrics.items():
            if name in plan.pending:
                results[name] = pending_result(plan.for_metric(name), exposed)
                continue
            own = units
            if dated := sources.separate.get(name):
                own_triggered = trusted and plan.arms_in(dated.summary.triggered)
                own = units._replace(exposed=plan.arms_in(dated.summary.exposed), triggered=own_triggered)
            unguarded = name in sources.pending_guardrails
            own = own._replace(warming_up=True) if unguarded else own
            result, samples[name] = metric_result(plan.for_metric(name), own)
            results[name] = with_pending_guardrail(result) if unguarded else result
            if samples[name].with_outliers:
                named = (
                    samples_of(own.exposed, observation_rate(metric)) if metric.quantile else samples[name]
                )
                outlier_ids += named.outlier_ids

        checks["silent_arms"] = balance_checks.silent_arms(plan, exposed)
        if observations := balance_checks.observations(plan, exposed):
            checks["observations"] = observations
        checks["early_events"] = uncounted_events.early_events(plan, exposed, early)
        checks["unit_type"] = uncounted_events.missing_unit_type(
            plan, exposed, summary, results[plan.primary]
        )
        named_ids = sources.name_units(list(dict.fromkeys(outlier_ids))[:_NAMED_OUTLIERS])
        checks["outliers"] = balance_checks.outliers(plan, samples, named_ids, results)
        checks["history"] = balance_checks.history(plan, exposed, results)
        if plan.must_win(plan.primary) and plan.metrics[plan.primary].is_ratio:
            checks["denominator"] = health_checks.denominator(results)
        computed = {name: metric for name, metric in plan.metrics.items() if name in samples}
        others = {
            "mixed_units": health_checks.mixed_units(exposed),
            "capped_units": health_checks.capped_units(results),
            "silent_metrics": health_checks.silent_metrics(computed, exposed),
        }
        population = _population(plan, balanced, unaffected)
        analysed = sum(arm.units for arm in (triggered or exposed).values())
        results[plan.primary], trend = with_trend(plan, results[plan.primary], sources, analysed, elapsed_ms)
        tested = (
            interactions_of(plan, sources.interactions.summary.interactions) if sources.interactions else []
        )
        if tested:
            others["interactions"] = interaction_check(tested)
        return Analysis(
            population,
            exposed,
            plan.shares,
            results,
            checks,
            others,
            triggered,
            trend=trend,
            interactions=tested,
        )

    def breakdown(self, plan: AnalysisPlan, summary: Summary, name: str, by: By) -> BreakdownResult:
        return segments.breakdown_result(plan, summary.breakdowns.get(name, Breakdown()), name, by)

    def needs_refresh(self, plan: AnalysisPlan) -> bool:
        return any(metric.quantile for metric in plan.decision_metrics.values())

    def effect(self, lift: float) -> float:
        return math.log1p(lift)

    def variance(self, figures: Figures) -> float | None:
        effect = segments.log_ratio(figures)
        return effect.se**2 if effect else None


def _fails(checks: dict[str, Check], *names: str) -> bool:
    return any(checks[name].status == "fail" for name in names if name in checks)


def _population(plan: AnalysisPlan, balanced: bool, unaffected: bool) -> str:
    if plan.holdout:
        return "Everyone else against the held-out units: what all launches and experiments add up to."
    if not (trigger := plan.trigger):
        return "All exposed units, from their first exposure."
    if not unaffected:
        return f"All exposed units, since the arms also differ among those that never fired {trigger}."
    if balanced:
        guarded = " Guardrails show all exposed units." if plan.guardrails else ""
        return f"The units that fired {trigger}, from then on.{guarded}"
    return f"All exposed units, since the arms do not fire {trigger} equally."
