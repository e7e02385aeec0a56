"""The primary metric over time: whether its effect fades or grows, and when that withholds a win."""

import math
from typing import Literal, NamedTuple

from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import D
from evenhand_analysis.aggregates.periods import EARLIER_DAYS
from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import Breakdown, Trend
from evenhand_analysis.report import segments
from evenhand_analysis.report.comparisons import compare_means
from evenhand_analysis.report.model import Comparison, Course, Day, Lift, MetricResult, TrendResult, Withheld
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.sources import Sources, is_old
from evenhand_analysis.stats.difference_test import SCALE, SUSPECT_Z
from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.fading import TwoPeriods
from evenhand_analysis.stats.sequential import ALPHA, UNEVEN_Z, mixture

FADE_Z = 1.8
"""A fall after the first day of this many standard errors is enough to make a win wait."""
LASTING_Z, LARGE_FADE = 2.2, 0.3
"""A win also waits until this many standard errors show a later gain, or rule out this fall in log ratio."""
NEARLY_PLANNED = 0.75
"""That wait ends after a week, with a plan that is this near to complete."""
MIN_LATER_SHARE, MIN_LATER_SHARE_AT_FIRST = 0.1, 0.04
"""With less of the metric in their later days, the units are too short-lived or young to wait for. The second
applies in the first week, when few later days have passed."""
MAX_CATCH_UP = 0.5
"""A share's win is withheld when the control has made up this much of the earlier period's gap."""
AWAITING_TREND = "its course over time is still being computed, and may show that it fades"


class _Split(NamedTuple):
    course: Course
    obstacle: str = ""


class _Patience(NamedTuple):
    min_share: float
    due: bool
    """The experiment has run its course, so only a sign of fading still withholds a win."""


def with_trend(
    plan: AnalysisPlan, primary: MetricResult, sources: Sources, units: int, elapsed_ms: int
) -> tuple[MetricResult, TrendResult | None]:
    """The primary's result, with any win withheld that may not last. `units` are those analysed so far."""
    metric, dated = plan.metrics[plan.primary], sources.trend
    if metric.quantile:
        return primary, None
    trend = dated.summary.trend if dated and dated.summary.trend.key == metric.key else Trend()
    splits = {arm: _judge(plan, trend, arm, each, elapsed_ms) for arm, each in primary.comparisons.items()}
    obstacles = {arm: each.obstacle for arm, each in splits.items() if each}
    if sources.expects_trend and _spans_days(metric):
        age_ms = plan.started_ms + elapsed_ms - dated.as_of_ms if dated else 0
        old = is_old(age_ms, elapsed_ms)
        partial = not trend.key or 2 * trend.units < units
        # A young phase has later days only if its exposures are backdated, which its trend will tell.
        if (old or partial) if trend.periods or elapsed_ms > DAY_MS else (partial and sources.history_is_up):
            obstacles = {arm: obstacles.get(arm) or AWAITING_TREND for arm in primary.comparisons}
    withheld = {
        arm: each.model_copy(update={"withheld": Withheld(cause="fading", reason=reason, decisive=False)})
        for arm, each in primary.comparisons.items()
        if (reason := obstacles.get(arm)) and each.outcome == "better" and not each.withheld
        if plan.must_win(plan.primary)
    }
    primary = primary.model_copy(update={"comparisons": primary.comparisons | withheld})
    if not (dated and trend.key):
        return primary, None
    return primary, TrendResult(
        as_of=formatting.instant(dated.as_of_ms),
        courses={arm: each.course for arm, each in splits.items() if each},
        by_date=_days(plan, trend.by_date, By("date")) if sources.lists_days else {},
        by_days_since_exposure=_days(plan, trend.by_day, By("days_since_exposure"))
        if sources.lists_days
        else {},
    )


def _spans_days(metric: Metric) -> bool:
    window = metric.window
    return not window or any(window.from_ms < days * DAY_MS < window.to_ms for days in EARLIER_DAYS)


def _days(plan: AnalysisPlan, breakdown: Breakdown, by: By) -> dict[str, Day]:
    return {
        value: Day(
            units={arm: own.units for arm, own in plan.arms_in(breakdown.values[value]).items()},
            values=each.values,
            comparisons={arm: Lift.of(comparison) for arm, comparison in each.comparisons.items()},
        )
        for value, each in segments.segment_results(plan, plan.primary, breakdown, by).items()
    }


def _judge(plan: AnalysisPlan, trend: Trend, arm: str, overall: Comparison, elapsed_ms: int) -> _Split | None:
    """Of the ways to split the units' days in two, the first that withholds, or else that shows a change."""
    week_old = elapsed_ms >= 7 * DAY_MS or "7" in trend.periods
    due = elapsed_ms >= (plan.max_duration_ms or math.inf) or (
        week_old and (overall.progress or 0) >= NEARLY_PLANNED
    )
    patience = _Patience(MIN_LATER_SHARE if week_old else MIN_LATER_SHARE_AT_FIRST, due)
    splits = [
        split
        for days in EARLIER_DAYS
        if {plan.control, arm} <= (arms := trend.periods.get(str(days), {})).keys()
        and (split := _split(plan, arm, days, TwoPeriods(arms[plan.control], arms[arm]), patience))
    ]
    return max(splits, key=lambda each: (bool(each.obstacle), each.course.shape != "unclear"), default=None)


def _split(
    plan: AnalysisPlan, arm: str, days: int, periods: TwoPeriods, patience: _Patience
) -> _Split | None:
    metric, boundary = plan.metrics[plan.primary], plan.for_metric(plan.primary).boundary
    share = periods.later_share(ratio=metric.is_ratio)
    if not 0 < share < 1:
        return None
    name = plan.primary
    if metric.is_ratio and _differs(periods.later.per_unit(D)):
        # Other units come back in one arm, so their ratios are not comparable. Totals per unit still are.
        periods = TwoPeriods(periods.control, periods.treatment, per_unit=True)
        name = f"{metric.terms[0].label} per unit"
    earlier, later = (
        Lift.of(compare_means(pair, metric, boundary, use_history=False).comparison)
        for pair in (periods.earlier, periods.later)
    )
    sign = 1 if metric.higher_is_better else -1
    change = periods.change and Effect(sign * periods.change.estimate, periods.change.se)
    alpha = ALPHA / (len(EARLIER_DAYS) * plan.treatments)
    later_z = sign * _z(periods.later)
    shape: Literal["fading", "growing", "unclear"] = "unclear"
    if change and abs(change.z) > mixture(change.se, SCALE, alpha):
        shape = "growing" if change.z > 0 else "fading"
    elif (earlier.outcome, later.outcome) == ("better", "worse"):
        shape = "fading"

    first = "first day" if days == 1 else f"first {days} days"
    figures = f"{name} is at {earlier.summary} in the units' {first}, and {later.summary} after"
    wait = "It can ship once the later days win by themselves"
    obstacle, suspected = "", False
    if metric.is_share:
        # A unit converts once, so a gain on its first day needs no sequel. It only has to last.
        gained, lost = sign * periods.earlier.absolute.estimate, -sign * periods.later.absolute.estimate
        figures = (
            f"{name} is at {earlier.summary} in the units' {first}, and {later.summary} in new ones after"
        )
        if later_z < -SUSPECT_Z and lost > MAX_CATCH_UP * gained > 0:
            shape, obstacle = "fading", f"the control is catching up: {figures}"
        elif shape == "fading":
            shape = "unclear"
    elif later.outcome == "better":
        pass
    elif shape == "fading":
        obstacle = f"the effect is fading: {figures}. {wait}"
    elif days == EARLIER_DAYS[0] and share >= patience.min_share:
        if suspected := (change.z if change else 0) < -FADE_Z or later_z < -FADE_Z:
            obstacle = f"the effect may be fading: {figures}. {wait}"
        elif not (
            patience.due or later_z > LASTING_Z or (change and change.interval(LASTING_Z)[0] > -LARGE_FADE)
        ):
            obstacle = f"it is too soon to tell whether the effect lasts: {figures}"

    good = (sign * _z(periods.earlier) if shape == "fading" or suspected else later_z) > 0
    says = {
        "fading": f"The effect of {arm} is fading" if good else f"{arm} does worse with time",
        "growing": f"The effect of {arm} is growing" if good else f"The harm of {arm} is wearing off",
        "unclear": f"The effect of {arm} may be fading"
        if suspected and good
        else f"There is no clear sign that the effect of {arm} fades or grows",
    }[shape]
    return _Split(
        Course(shape=shape, days=days, earlier=earlier, later=later, summary=f"{says}: {figures}."), obstacle
    )


def _z(pair: Pair) -> float:
    """Zero until there are enough units to tell."""
    return pair.absolute.z if pair.gate_open and pair.absolute.se else 0.0


def _differs(denominators: Pair) -> bool:
    return abs(_z(denominators)) > UNEVEN_Z
