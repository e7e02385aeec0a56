"""The part of a report that depends on the experiment's kind: its groups, metrics and their checks."""

import math
from dataclasses import dataclass

import numpy as np

from evenhand.config import Metric
from evenhand.hashing import BUCKETS
from evenhand.versions import Phase
from evenhand_analysis import health
from evenhand_analysis.histogram import OVERFLOW, Histogram, upper_bound
from evenhand_analysis.interleaving import (
    EVERYONE,
    PREFERENCE,
    coin_balance,
    credited_clicks,
    judge_preference,
)
from evenhand_analysis.metric_results import Arms, metric_result, question
from evenhand_analysis.model import ArmResult, Check, EventTotal, InterleavingResult, Latency, MetricResult
from evenhand_analysis.quantiles import quantile_of
from evenhand_analysis.summary import ArmSummary, Population, Summary

_NO_ARM = ArmSummary()


@dataclass(frozen=True)
class Reading:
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
    shares: dict[str, float] | None = None,
) -> Reading:
    experiment = phase.definition
    exposed = arms_of(phase, summary.exposed)
    triggered = arms_of(phase, summary.triggered) if experiment.trigger else None
    of_buckets = (np.diff(experiment.arm_limits, prepend=0) / BUCKETS).tolist()
    shares = shares or dict(zip(exposed, of_buckets, strict=True))
    seen = _balance(exposed, triggered, shares) | alarms
    checks = _if_whole(seen, complete) | alarms
    # Late data raises no alarm, but it can halt, and must not do so on a biased choice of units.
    balanced = all(
        seen[name].status != "fail" for name in ("triggered_srm", "trigger_balance") if name in seen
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
    }
    arms = {
        name: _arm_result(arm, shares[name], triggered[name] if triggered else None)
        for name, arm in exposed.items()
    }
    return Reading(_population(phase, balanced), arms, results, checks)


def read_interleaving(phase: Phase, summary: Summary, alarms: dict[str, Check], *, complete: bool) -> Reading:
    """Every unit gets both rankers. The summary splits them by their first coin, which means nothing."""
    by_coin = arms_of(phase, summary.exposed)
    everyone = sum(by_coin.values(), _NO_ARM)
    merged, metric = judge_preference(summary.preference, list(by_coin), phase.definition.mde)
    results = {PREFERENCE: metric}
    checks = _if_whole({"coin": coin_balance(merged)}, complete) | alarms
    checks |= {
        "credited_clicks": credited_clicks(merged, everyone),
        "capped_units": health.capped_units(results),
    }
    population = "The units that were served a merged list and clicked where the rankers differ."
    return Reading(population, {EVERYONE: _arm_result(everyone, 1, None)}, results, checks, merged)


def arms_of(phase: Phase, population: Population) -> Arms:
    return {arm.name: population.arms.get(arm.name, _NO_ARM) for arm in phase.definition.arms}


def _balance(exposed: Arms, triggered: Arms | None, shares: dict[str, float]) -> dict[str, Check]:
    checks = {"srm": health.sample_ratio("Sample ratio", exposed, shares)}
    if triggered:
        checks["triggered_srm"] = health.sample_ratio("Triggered sample ratio", triggered, shares)
        checks["trigger_balance"] = health.trigger_balance(exposed, triggered)
    return checks


def _if_whole(checks: dict[str, Check], complete: bool) -> dict[str, Check]:
    """Partial data can look unbalanced when it is not."""
    if complete:
        return checks
    return {
        name: check.model_copy(update={"status": "pending", "advice": None}) for name, check in checks.items()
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


def _population(phase: Phase, balanced: bool) -> str:
    if phase.layer is None:
        return "Everyone else against the held-out units: what all launches and experiments add up to."
    if not (trigger := phase.definition.trigger):
        return "All exposed units, from their first exposure."
    if balanced:
        return f"The units that fired {trigger}, from then on."
    return f"All exposed units, since the arms do not fire {trigger} equally."
