"""A breakdown's result: each segment's metrics, what the segments are, and whether the effect differs."""

import math
from collections.abc import Iterator

import numpy as np

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.moments import ONE, D, Y
from evenhand_analysis.aggregates.segmenting import MAX_TESTED, RANDOM_GROUPS, By
from evenhand_analysis.aggregates.summary import NO_VALUE, OTHER, Breakdown, Correlations
from evenhand_analysis.report.metric_results import segment_result
from evenhand_analysis.report.model import BreakdownResult, Figures, Heterogeneity, MetricResult, Segment
from evenhand_analysis.report.plan import AnalysisPlan, MetricPlan
from evenhand_analysis.stats.estimates import NO_UNITS, Effect, Sample
from evenhand_analysis.stats.heterogeneity import spread
from evenhand_analysis.stats.sequential import ALPHA, Boundary

EMPTY = "(empty)"
_CAVEAT = (
    "Exploratory: the intervals are widened for the number of segments, and decide nothing. "
    "Outliers are not set aside. Confirm a difference in an experiment that targets it."
)


def label(value: str) -> str:
    """A segment's name, for a value that may show as nothing."""
    return value if value.strip() else repr(value) if value else EMPTY


def breakdown_result(plan: AnalysisPlan, breakdown: Breakdown, name: str, by: By) -> BreakdownResult:
    means = [each for each, metric in plan.metrics.items() if not metric.quantile]
    results = {each: segment_results(plan, each, breakdown, by) for each in means}
    segments = {
        value: Segment(
            label=label(value),
            units={arm: each.units for arm, each in plan.arms_in(breakdown.values[value]).items()},
            metrics={each: results[each][value] for each in means},
        )
        for value in in_order(breakdown, by)
    }
    tests = {
        each: heterogeneity(plan, each, breakdown, by, results[each], ALPHA / plan.treatments)
        for each in means
    }
    obstacles = list(_obstacles(plan, breakdown, by))
    findings = [_finding(plan, arm, test, name, results) for arm, test in tests.get(plan.primary, {}).items()]
    if plan.primary in tests and not findings:
        findings = [f"Too few segments have enough data to tell whether the effect differs by {name}."]
    return BreakdownResult(
        dimension=name,
        splits="events" if by.splits_events else "units",
        summary=" ".join(obstacles or findings),
        note=" ".join([*_special_segments(breakdown, by), *_meaning(plan, by), _CAVEAT]),
        segments=segments,
        heterogeneity={each: found for each, found in tests.items() if found},
    )


def in_order(breakdown: Breakdown, by: By) -> list[str]:
    """Days and dates are in time's order, and other segments have the most units first."""
    if by.is_time:
        return sorted(breakdown.values, key=lambda value: (len(value), value))
    units = {value: sum(arm.units for arm in each.arms.values()) for value, each in breakdown.values.items()}
    return sorted(units, key=lambda value: (-units[value], value))


def segment_results(plan: AnalysisPlan, name: str, breakdown: Breakdown, by: By) -> dict[str, MetricResult]:
    boundary = Boundary(ALPHA / (max(1, len(breakdown.values)) * plan.treatments))
    adjusted = not (plan.history_is_treated or by.splits_events)
    own = MetricPlan(plan.metrics[name], "exploratory", boundary, cuped=adjusted)
    return {
        value: segment_result(own, plan.arms_in(breakdown.values[value])) for value in in_order(breakdown, by)
    }


def log_ratio(figures: Figures) -> Effect | None:
    """The two intervals have the same multiplier, so their widths convert the standard error."""
    differences, lifts = figures.difference_interval, figures.lift_interval
    if not (figures.se and differences and lifts) or figures.lift is None or lifts[0] <= -1:
        return None
    log_width = math.log1p(lifts[1]) - math.log1p(lifts[0])
    return Effect(math.log1p(figures.lift), figures.se * log_width / (differences[1] - differences[0]))


def heterogeneity(
    plan: AnalysisPlan,
    name: str,
    breakdown: Breakdown,
    by: By,
    results: dict[str, MetricResult],
    alpha: float,
) -> dict[str, Heterogeneity]:
    """For each arm, a test that its lift is the same in all the segments that have passed the gate."""
    key, found = plan.metrics[name].key, {}
    correlations = breakdown.correlations.get(key)
    if by.splits_events:
        results = {
            value: each for value, each in results.items() if correlations and value in correlations.places
        }
    elif by.kind == "experiment":
        # Who reaches the other experiment is not random, whereas their arm in it is.
        results = {value: each for value, each in results.items() if value != NO_VALUE}
    for arm in list(plan.shares)[1:]:
        judged = ((value, each.comparisons[arm]) for value, each in results.items())
        usable = [
            (value, effect) for value, c in judged if c.outcome != "too_early" and (effect := log_ratio(c))
        ]
        effects = dict(usable[:MAX_TESTED])
        covariance, groups = np.diag([each.se**2 for each in effects.values()]), math.inf
        if correlations and effects:
            arms = (plan.control, arm)
            covariance = np.add(
                *(_covariance(breakdown, correlations, key, each, list(effects)) for each in arms)
            )
            groups = sum(
                min(RANDOM_GROUPS, max(results[v].units[each] for v in effects)) - 1 for each in arms
            )
        if test := spread(np.array([each.estimate for each in effects.values()]), covariance, groups):
            found[arm] = Heterogeneity(differs=test.exceeds(alpha), segments=list(effects), **test._asdict())
    return found


def _covariance(
    breakdown: Breakdown, correlations: Correlations, key: str, arm: str, values: list[str]
) -> Floats:
    """Of the logs of an arm's values in these segments."""
    samples = (Sample(breakdown.values[value].arms[arm].moments[key]) for value in values)
    errors = np.array([math.sqrt(each.variance) / each.value for each in samples])
    places = [correlations.places[value] for value in values]
    covariance: Floats = correlations.arms[arm][np.ix_(places, places)] * np.outer(errors, errors)
    return covariance


def _finding(
    plan: AnalysisPlan, arm: str, test: Heterogeneity, by: str, results: dict[str, dict[str, MetricResult]]
) -> str:
    effect = f"effect of {arm} on {plan.primary}"
    if not test.differs:
        tested = formatting.count(len(test.segments), "segment")
        return (
            f"There is no clear sign that the {effect} differs by {by}, among the {tested} that were tested."
        )
    compared = {value: results[plan.primary][value].comparisons[arm] for value in test.segments}
    # By the intervals' ends, so that a small segment is not named for its noise.
    lowest = min(compared, key=lambda value: (compared[value].lift_interval or (0, 0))[1])
    highest = max(
        compared.keys() - {lowest}, key=lambda value: ((compared[value].lift_interval or (0, 0))[0], value)
    )
    low, high = (
        f"{formatting.lift(compared[value].lift or 0)} for {label(value)}" for value in (lowest, highest)
    )
    return f"The {effect} differs by {by}: it is {low}, and {high}."


def _obstacles(plan: AnalysisPlan, breakdown: Breakdown, by: By) -> Iterator[str]:
    """Why the breakdown cannot show what was asked for."""
    if list(breakdown.values) == [NO_VALUE]:
        yield {
            "dimension": f"No first exposure carried {by.name}. Send it among each assign's `attributes`.",
            "property": f"No event of these metrics carried {by.name}. Send it among their `properties`.",
            "experiment": f"None of these units has been exposed to {by.name}.",
        }.get(by.kind, f"No row has a value of {by.name}.")
    elif by.kind == "property" and (metric := plan.metrics.get(plan.primary)) and not metric.quantile:
        for variable, term in zip((Y, D), metric.terms, strict=False):
            having = [
                value
                for value, population in breakdown.values.items()
                if any(
                    arm.moments.get(metric.key, NO_UNITS).products[ONE, variable]
                    for arm in population.arms.values()
                )
            ]
            if having == [NO_VALUE]:
                yield (
                    f"No {term.label} event carried {by.name}, so {plan.primary} cannot be split by it. "
                    "Send it among their `properties` too."
                )


def _special_segments(breakdown: Breakdown, by: By) -> Iterator[str]:
    members = "events" if by.splits_events else "units"
    if NO_VALUE in breakdown.values:
        lacking = {
            "dimension": f"whose first exposure did not carry {by.name}",
            "property": f"that did not carry {by.name}",
            "experiment": f"that were never exposed to {by.name}, which the test leaves out",
        }.get(by.kind, f"with no {by.name}")
        yield f"{NO_VALUE} holds the {members} {lacking}."
    if "" in breakdown.values:
        yield f"{EMPTY} holds the {members} whose {by.name} was empty text."
    if OTHER in breakdown.values:
        yield f"{OTHER} pools the values with the fewest units, since there are too many to list."


def _meaning(plan: AnalysisPlan, by: By) -> Iterator[str]:
    start = f"first {plan.trigger}" if plan.trigger else "first exposure"
    if by.kind == "dimension":
        yield (
            f"This splits units by the {by.name} of their first exposure, and all of a unit's events go with "
            f"it. To split events by their own {by.name}, break down by property:{by.name}."
        )
    elif by.kind == "property":
        yield (
            f"This splits events by their own {by.name}, so a unit can be in several segments. A mean "
            "per unit is over all units, with or without such events."
        )
    elif by.kind == "date":
        yield f"This splits events by their UTC date. A unit counts on every date from that of its {start}."
    elif by.kind == "days_since_exposure":
        yield (
            f"This splits events by whole days since the unit's {start}. A day counts the units for which it "
            "has begun, so the last days have only the earliest units."
        )
    elif by.kind == "experiment":
        yield f"This splits units by their arm in {by.name}. An effect that differs by arm is an interaction."
