"""A coverage metric's two results: the items reached, and their concentration."""

import math
from typing import Literal

from evenhand.config.metrics import Metric
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.catalogue import Catalogue, Reach
from evenhand_analysis.report.comparisons import compare_estimates
from evenhand_analysis.report.model import Comparison, MetricResult
from evenhand_analysis.stats.estimates import MIN_UNITS, Effect
from evenhand_analysis.stats.sequential import Boundary

GINI = "{}:gini"
"""No metric's name has a colon."""
_LOWER_IS_BETTER = Metric(count="item", better="lower")


def catalogue_results(
    name: str, metric: Metric, arms: list[str], catalogue: Catalogue | None
) -> dict[str, MetricResult]:
    """`catalogue` is None while it is being computed."""
    found, boundary = catalogue or Catalogue(), Boundary()
    reaches = {arm: found.arms.get(arm, Reach()) for arm in arms}
    among = f"among {formatting.count(found.units, 'unit')} of each arm"

    def result(estimates: dict[str, Effect], direction: Metric, method: str) -> MetricResult:
        control, *treatments = arms
        comparisons = {}
        for arm in treatments:
            if active := min(reaches[arm].active_units, reaches[control].active_units):
                early = f"Each arm needs {MIN_UNITS} units with an item before this can be judged."
                reason = early if active < MIN_UNITS else None
                comparisons[arm] = compare_estimates(
                    estimates[control], estimates[arm], direction, boundary, reason
                )
            else:
                lacking = f"An arm has no {metric.terms[0].label} events with {metric.coverage}."
                reason = lacking if catalogue else "It is still being computed."
                comparisons[arm] = Comparison(outcome="no_estimate", summary="no estimate", reason=reason)
        better: Literal["higher", "lower"] = "higher" if direction.higher_is_better else "lower"
        return MetricResult(
            role="exploratory",
            better=better,
            method=f"{method} {among}, with a jackknife over units and a {boundary.description}",
            alpha=boundary.alpha,
            values={arm: estimates[arm].estimate if reaches[arm].active_units else None for arm in arms},
            units=dict.fromkeys(arms, found.units),
            capped_units=0,
            comparisons=comparisons,
        )

    # Where no item has only one unit the jackknife sees no variance, though an item may yet be missed.
    items = {arm: Effect(each.items, math.sqrt(max(each.items_variance, 1))) for arm, each in reaches.items()}
    ginis = {
        arm: Effect(1 - each.evenness, math.sqrt(each.evenness_variance)) for arm, each in reaches.items()
    }
    return {
        name: result(items, metric, f"distinct values of {metric.coverage}"),
        GINI.format(name): result(ginis, _LOWER_IS_BETTER, f"the Gini coefficient of {found.items:,} values"),
    }
