"""What a result without a winner does and does not show, and what it would take to show more."""

import math

from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.report.model import Figures, Flat, MetricResult, Point

_MAX_SLOWDOWN = 10
"""A forecast this many times longer than steady traffic would give is too unsure to state."""


def flat_result(phase: Phase, primary: MetricResult, arm: str, elapsed_ms: int, points: list[Point]) -> Flat:
    experiment, comparison = phase.definition, primary.comparisons[arm]
    estimate = f"{experiment.primary} in {arm}: {comparison.summary}."
    hypothesis = experiment.hypothesis or "None was stated."
    if not (detectable := comparison.detectable_lift) or comparison.outcome != "unclear":
        unknown = comparison.reason or "There is no estimate of the lift."
        needed = "It cannot be sized from this data."
        return Flat(arm=arm, estimate=estimate, sensitivity=unknown, needed=needed, hypothesis=hypothesis)
    planned = experiment.mde is not None and experiment.mde < detectable
    target = experiment.mde if experiment.mde and planned else detectable / 2
    growth = (
        detectable / target if experiment.interleaves else math.log1p(detectable) / math.log1p(target)
    ) ** 2
    units = math.ceil(growth * sum(primary.units.values()))
    aim = (
        f"the planned {formatting.percent(target)}"
        if planned
        else f"half of that, {formatting.percent(target)},"
    )
    needed, needed_ms = f"Detecting {aim} would take about {units:,} units in all", None
    if (floor := _variance_floor(phase, comparison, arm, elapsed_ms, points)) is None:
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
    phase: Phase, now: Figures, arm: str, elapsed_ms: int, points: list[Point]
) -> float | None:
    """The share of today's variance that time will not remove. None without a day of looks to tell by.

    The variance is fitted as a + b/t. While new units keep coming, a is zero. In a fixed cohort it is
    the variance between units, which their return visits do not average out.
    """
    looks = [
        (share, variance)
        for point in points
        if 0.1 <= (share := (1000 * point.time.timestamp() - phase.started_ms) / max(elapsed_ms, 1)) <= 0.75
        and (variance := _variance(point.primary[arm], phase))
    ]
    if not (elapsed_ms >= formatting.DAY_MS and looks and (latest := _variance(now, phase))):
        return None
    share, earlier = min(looks, key=lambda look: abs(look[0] - 0.4))
    return min(max(1 - (earlier / latest - 1) / (1 / share - 1), 0.0), 1.0)


def _variance(figures: Figures, phase: Phase) -> float | None:
    """On the scale that is decided on. Both intervals have the same multiplier."""
    if not (figures.se and figures.difference_interval):
        return None
    if phase.definition.interleaves:
        return figures.se**2
    if not figures.lift_interval or figures.lift_interval[0] <= -1:
        return None
    (low, high), (lift_low, lift_high) = figures.difference_interval, figures.lift_interval
    return (figures.se * (math.log1p(lift_high) - math.log1p(lift_low)) / (high - low)) ** 2
