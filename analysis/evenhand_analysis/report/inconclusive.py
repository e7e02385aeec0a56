"""What a result without a winner does and does not show, and what it would take to show more."""

import math

from evenhand_analysis import formatting
from evenhand_analysis.report.kinds import STRATEGIES
from evenhand_analysis.report.model import Figures, Flat, Lift, MetricResult, Point
from evenhand_analysis.report.plan import AnalysisPlan

_MAX_SLOWDOWN = 10
"""A forecast this many times longer than steady traffic would give is too unsure to state."""


def flat_result(
    plan: AnalysisPlan, primary: MetricResult, arm: str, elapsed_ms: int, points: list[Point]
) -> Flat:
    strategy, comparison = STRATEGIES[plan.kind], primary.comparisons[arm]
    estimate = f"{plan.primary} in {arm}: {Lift.of(comparison).summary}."
    hypothesis = plan.hypothesis or "None was stated."
    if not (detectable := comparison.detectable_lift) or comparison.outcome != "unclear":
        unknown = comparison.reason or "There is no estimate of the lift."
        needed = "It cannot be sized from this data."
        return Flat(arm=arm, estimate=estimate, sensitivity=unknown, needed=needed, hypothesis=hypothesis)
    planned = plan.mde is not None and plan.mde < detectable
    target = plan.mde if plan.mde and planned else detectable / 2
    growth = (strategy.effect(detectable) / strategy.effect(target)) ** 2
    units = math.ceil(growth * sum(primary.units.values()))
    aim = (
        f"the planned {formatting.percent(target)}"
        if planned
        else f"half of that, {formatting.percent(target)},"
    )
    needed, needed_ms = f"Detecting {aim} would take about {units:,} units in all", None
    if (floor := _variance_floor(plan, comparison, arm, elapsed_ms, points)) is None:
        needed += "."
    elif 1 - floor < _MAX_SLOWDOWN * (1 - floor * growth):
        needed_ms = elapsed_ms * (1 - floor) / (1 / growth - floor)
        needed += f", or {formatting.span(needed_ms)} at the pace that precision has grown so far."
    else:
        needed += ". More units are needed: more time with those that return will not get there."
    return Flat(
        arm=arm,
        estimate=estimate,
        hypothesis=hypothesis,
        sensitivity=f"This much data finds a change of {formatting.percent(detectable)} four times in five. "
        "A smaller one could be real and go unseen.",
        needed=needed,
        target_lift=target,
        needed_units=units,
        needed_days=needed_ms and needed_ms / formatting.DAY_MS,
    )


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
    if not (elapsed_ms >= formatting.DAY_MS and looks and (latest := variance_of(now))):
        return None
    share, earlier = min(looks, key=lambda look: abs(look[0] - 0.4))
    return min(max(1 - (earlier / latest - 1) / (1 / share - 1), 0.0), 1.0)
