"""What a result without a winner does and does not show, and what it would take to show more."""

import math

from evenhand.durations import DAY_MS
from evenhand_analysis import formatting
from evenhand_analysis.report.kinds import STRATEGIES
from evenhand_analysis.report.model import Comparison, Figures, Flat, Lift, MetricResult, Point
from evenhand_analysis.report.plan import AnalysisPlan

_MAX_SLOWDOWN = 10
"""A forecast this many times longer than steady traffic would give is too unsure to state."""


def flat_result(
    plan: AnalysisPlan, primary: MetricResult, arm: str, elapsed_ms: int, points: list[Point]
) -> Flat:
    strategy, comparison = STRATEGIES[plan.kind], primary.comparisons[arm]
    unsized = _unsized(plan, plan.primary, arm, comparison)
    if not (detectable := comparison.detectable_lift) or comparison.outcome != "unclear":
        return unsized
    planned = plan.mde is not None and plan.mde < detectable
    target = plan.mde if plan.mde and planned else detectable / 2
    growth = (strategy.effect(detectable) / strategy.effect(target)) ** 2
    aim = (
        f"the planned {formatting.percent(target)}"
        if planned
        else f"half of that, {formatting.percent(target)},"
    )
    sensitivity = (
        f"This much data finds a change of {formatting.percent(detectable)} four times in five. "
        "A smaller one could be real and go unseen."
    )
    floor = _variance_floor(plan, comparison, arm, elapsed_ms, points)
    needs = _needs(f"Detecting {aim}", primary, growth, floor, elapsed_ms)
    return unsized.model_copy(update={"sensitivity": sensitivity, "target_lift": target} | needs)


def unproven_guardrail(
    plan: AnalysisPlan, results: dict[str, MetricResult], arm: str, elapsed_ms: int, points: list[Point]
) -> Flat | None:
    """For the goal of no harm: the pending guardrail that is furthest from the precision that it needs."""
    pending = {
        name: comparison
        for name, guardrail in plan.guardrails.items()
        if (comparison := results[name].comparisons[arm]).guardrail
        and comparison.guardrail.status == "pending"
        and not guardrail.halt_only
    }
    if not pending:
        return None
    name = min(pending, key=lambda each: pending[each].progress or 0)
    result, comparison = results[name], pending[name]
    unsized = _unsized(plan, name, arm, comparison)
    if not (comparison.detectable_lift and comparison.progress) or comparison.outcome == "too_early":
        return unsized
    rise, margin = comparison.detectable_lift, formatting.percent(plan.guardrails[name].margin)
    shown = formatting.percent(rise / (1 + rise) if result.better == "higher" else rise)
    sensitivity = (
        f"This much data shows a harmless change to be within a margin of {shown} four times in five. "
        f"Harm beyond {margin} has not been ruled out."
    )
    needs: dict[str, object] = {
        "needed": "A harmless change would usually have passed by now, so there may be harm near the margin."
    }
    if comparison.progress < 1:
        # The timeline follows the leading guardrail only.
        floor = _variance_floor(plan, comparison, arm, elapsed_ms, points if name == plan.primary else [])
        needs = _needs(f"Showing it within {margin}", result, 1 / comparison.progress, floor, elapsed_ms)
    return unsized.model_copy(
        update={"sensitivity": sensitivity, "target_lift": result.tolerated_lift} | needs
    )


def _unsized(plan: AnalysisPlan, name: str, arm: str, comparison: Comparison) -> Flat:
    return Flat(
        arm=arm,
        estimate=f"{name} in {arm}: {Lift.of(comparison).summary}.",
        sensitivity=comparison.reason or "There is no estimate of the lift.",
        needed="It cannot be sized from this data.",
        hypothesis=plan.hypothesis or "None was stated.",
    )


def _needs(
    aim: str, result: MetricResult, growth: float, floor: float | None, elapsed_ms: int
) -> dict[str, object]:
    """The fields of a `Flat` that say what `growth` times today's precision would take."""
    units = math.ceil(growth * sum(result.units.values()))
    needed, needed_ms = f"{aim} would take about {units:,} units in all", None
    if floor is None:
        needed += "."
    elif 1 - floor < _MAX_SLOWDOWN * (1 - floor * growth):
        needed_ms = elapsed_ms * (1 - floor) / (1 / growth - floor)
        needed += f", or {formatting.span(needed_ms)} at the pace that precision has grown so far."
    else:
        needed += ". More units are needed: more time with those that return will not get there."
    return {
        "needed": needed,
        "needed_units": units,
        "needed_days": needed_ms and needed_ms / DAY_MS,
    }


def _variance_floor(
    plan: AnalysisPlan, now: Figures, arm: str, elapsed_ms: int, points: list[Point]
) -> float | None:
    """The share of today's variance that time will not remove. None without a day of looks to tell by.

    The variance is fitted as a + b/t. While new units keep coming, a is zero. In a fixed cohort it is
    the variance between units, which their return visits do not average out.
    """
    variance_of = STRATEGIES[plan.kind].variance
    looks = [
        (share, variance)
        for point in points
        if 0.1 <= (share := (1000 * point.time.timestamp() - plan.started_ms) / max(elapsed_ms, 1)) <= 0.75
        and (variance := variance_of(point.primary[arm]))
    ]
    if not (elapsed_ms >= DAY_MS and looks and (latest := variance_of(now))):
        return None
    share, earlier = min(looks, key=lambda look: abs(look[0] - 0.4))
    return min(max(1 - (earlier / latest - 1) / (1 / share - 1), 0.0), 1.0)
