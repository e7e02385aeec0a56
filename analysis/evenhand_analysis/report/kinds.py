"""The part of a report that depends on the experiment's kind: its groups, metrics and their checks."""

import math
from dataclasses import dataclass

import numpy as np

from evenhand.bucketing import BUCKETS
from evenhand.config.metrics import Metric
from evenhand.versions.model import Phase
from evenhand_analysis.aggregates.histogram import OVERFLOW, Histogram, upper_bound
from evenhand_analysis.aggregates.summary import ArmSummary, Population, Summary
from evenhand_analysis.aggregates.unit_variables import observation_rate
from evenhand_analysis.report import health_checks
from evenhand_analysis.report.balance_checks import Balance
from evenhand_analysis.report.metric_results import Populations, metric_result, question
from evenhand_analysis.report.model import (
    ArmResult,
    Check,
    EventTotal,
    InterleavingResult,
    Latency,
    MetricResult,
)
from evenhand_analysis.report.preference import (
    EVERYONE,
    PREFERENCE,
    coin_balance,
    credited_clicks,
    judge_preference,
    list_lengths,
)
from evenhand_analysis.stats.quantiles import quantile_of
from evenhand_analysis.stats.samples import Arms, samples_of

_NO_ARM = ArmSummary()


@dataclass(frozen=True)
class Analysis:
    population: str
    arms: dict[str, ArmResult]
    results: dict[str, MetricResult]
    checks: dict[str, Check]
    interleaving: InterleavingResult | None = None


def read_ab(
    phase: Phase,
    metrics: dict[str, Metric],
    summary: Summary,
    alarms: dict[str, Check],
    *,
    complete: bool,
    elapsed_ms: int,
    shares: dict[str, float] | None = None,
) -> Analysis:
    experiment = phase.definition
    exposed = arms_of(phase, summary.exposed)
    triggered = arms_of(phase, summary.triggered) if experiment.trigger else None
    of_buckets = (np.diff(experiment.arm_limits, prepend=0) / BUCKETS).tolist()
    shares = shares or dict(zip(exposed, of_buckets, strict=True))
    deciding = {name: metrics[name] for name in (experiment.primary, *experiment.guardrails)}
    balance, early = Balance(experiment, deciding, exposed), arms_of(phase, summary.early)
    seen = _ratios(exposed, triggered, shares) | alarms
    # Late data raises no alarm, but it can halt, and must not do so on a biased choice of units.
    balanced = all(
        seen[name].status != "fail" for name in ("triggered_srm", "trigger_balance") if name in seen
    )
    if triggered and balanced:
        seen["untriggered"] = balance.untriggered(arms_of(phase, summary.untriggered))
    untouched = "untriggered" not in seen or seen["untriggered"].status != "fail"
    units = Populations(
        exposed, triggered if balanced and untouched else None, early, elapsed_ms < experiment.warmup_ms
    )
    results, samples, outlier_ids = {}, {}, []
    for name, metric in metrics.items():
        asked = question(name, metric, experiment, cuped=not history_is_treated(phase))
        results[name], samples[name] = metric_result(asked, units)
        if samples[name].with_outliers:
            named = samples_of(exposed, observation_rate(metric)) if metric.quantile else samples[name]
            outlier_ids += named.outlier_ids
    alike = {
        "silent_arms": balance.silent_arms(),
        "observations": balance.observations(),
        "early_events": balance.early_events(early),
        "unit_type": balance.unit_type(
            arms_of(phase, summary.linked), summary, phase.unit_type, results[experiment.primary]
        ),
        "outliers": balance.outliers(samples, outlier_ids, results),
        "history": balance.history(results, treated=history_is_treated(phase)),
        "denominator": health_checks.denominator(results) if metrics[experiment.primary].ratio else None,
    }
    checks = _if_whole(seen | {name: check for name, check in alike.items() if check}, complete) | alarms
    checks |= {
        "mixed_units": health_checks.mixed_units(exposed),
        "capped_units": health_checks.capped_units(results),
        "silent_metrics": health_checks.silent_metrics(metrics, exposed),
    }
    arms = {
        name: _arm_result(arm, shares[name], triggered[name] if triggered else None)
        for name, arm in exposed.items()
    }
    return Analysis(_population(phase, balanced, untouched), arms, results, checks)


def read_interleaving(
    phase: Phase, summary: Summary, alarms: dict[str, Check], *, complete: bool
) -> Analysis:
    """Every unit gets both rankers. The summary splits them by their first coin, which means nothing."""
    by_coin = arms_of(phase, summary.exposed)
    everyone = sum(by_coin.values(), _NO_ARM)
    merged, metric = judge_preference(summary.preference, list(by_coin), phase.definition.mde)
    results = {PREFERENCE: metric}
    checks = (
        _if_whole(
            {
                "coin": coin_balance(merged),
                "list_lengths": list_lengths(merged, summary.preference, everyone.exposures),
            },
            complete,
        )
        | alarms
    )
    checks |= {
        "credited_clicks": credited_clicks(merged, everyone),
        "capped_units": health_checks.capped_units(results),
    }
    population = "The units that were served a merged list and clicked where the rankers differ."
    return Analysis(population, {EVERYONE: _arm_result(everyone, 1, None)}, results, checks, merged)


def history_is_treated(phase: Phase) -> bool:
    """A holdout keeps its units from phase to phase. An experiment draws its arms afresh."""
    return phase.layer is None and phase.phase > 1


def arms_of(phase: Phase, population: Population) -> Arms:
    return {arm.name: population.arms.get(arm.name, _NO_ARM) for arm in phase.definition.arms}


def _ratios(exposed: Arms, triggered: Arms | None, shares: dict[str, float]) -> dict[str, Check]:
    checks = {"srm": health_checks.sample_ratio("Sample ratio", exposed, shares)}
    if triggered:
        checks["triggered_srm"] = health_checks.sample_ratio("Triggered sample ratio", triggered, shares)
        checks["trigger_balance"] = health_checks.trigger_balance(exposed, triggered)
    return checks


def _if_whole(checks: dict[str, Check], complete: bool) -> dict[str, Check]:
    """Partial data can look unbalanced when it is not."""
    if complete:
        return checks
    return {
        name: check.model_copy(update={"status": "pending", "advice": None, "delays": []})
        for name, check in checks.items()
    }


def _arm_result(arm: ArmSummary, share: float, triggered: ArmSummary | None) -> ArmResult:
    return ArmResult(
        share=share,
        units=arm.units,
        triggered_units=triggered.units if triggered else None,
        exposures=arm.exposures,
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


def _population(phase: Phase, balanced: bool, untouched: bool) -> str:
    if phase.layer is None:
        return "Everyone else against the held-out units: what all launches and experiments add up to."
    if not (trigger := phase.definition.trigger):
        return "All exposed units, from their first exposure."
    if not untouched:
        return f"All exposed units, since the arms also differ among those that never fired {trigger}."
    if balanced:
        guarded = " Guardrails show all exposed units." if phase.definition.guardrails else ""
        return f"The units that fired {trigger}, from then on.{guarded}"
    return f"All exposed units, since the arms do not fire {trigger} equally."
