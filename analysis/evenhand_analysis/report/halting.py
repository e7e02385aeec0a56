"""Automatic halting: the test for clear harm beyond a guardrail's margin, and when data is fit to halt on."""

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.report.health_checks import MAX_LAG_SHARE
from evenhand_analysis.report.model import GuardrailResult, Harm, MetricResult
from evenhand_analysis.report.plan import Limit
from evenhand_analysis.stats.difference_test import Evidence, beyond
from evenhand_analysis.stats.samples import AnyPair

HALT_ALPHA = 0.016
"""Two-sided, and shared among all arms and guardrails: under 1% of harmless experiments halt."""


def halt_alpha(limit: Limit) -> float:
    return HALT_ALPHA / (limit.treatments * limit.guardrails)


def evidence_of_harm(pair: AnyPair, limit: Limit) -> Evidence:
    """Decisive evidence halts the experiment."""
    return beyond(pair, 1 + limit.tolerated_lift, halt_alpha(limit), above=not limit.higher_is_better)


def fit_to_halt(completeness: Completeness, counted: int) -> bool:
    """Partial data is unfit. Old data is fit: harm stays clear, and overload is when a halt is needed."""
    return not completeness.missing_partitions and completeness.lag_events <= MAX_LAG_SHARE * counted


def halt_result(pair: AnyPair, evidence: Evidence, limit: Limit, margin: str) -> GuardrailResult:
    arms = {"control": pair.control, "treatment": pair.treatment}
    values = {name: arm.value for name, arm in arms.items() if arm.has_value}
    units = {f"{name}_units": arm.units for name, arm in arms.items()}
    shown = {name: formatting.number(values[name]) if name in values else "off the scale" for name in arms}
    return GuardrailResult(
        status="halt",
        reason=f"{shown['treatment']} against {shown['control']} in the control, clearly beyond {margin}",
        statistics=values
        | units
        | {"margin": limit.margin, "alpha": halt_alpha(limit)}
        | evidence.statistics,
    )


def harms(results: dict[str, MetricResult]) -> list[Harm]:
    return [
        Harm(metric=name, arm=arm, reason=f"{name} in {arm} is {found.reason}.", statistics=found.statistics)
        for name, result in results.items()
        for arm, found in result.judged.items()
        if found.status == "halt"
    ]
