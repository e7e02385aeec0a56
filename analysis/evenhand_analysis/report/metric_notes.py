"""Notes on metrics that may not mean what a reader assumes."""

import math
from collections.abc import Iterator

from evenhand.config.metrics import Metric, Side
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import ONE, Y
from evenhand_analysis.aggregates.summary import ArmSummary, Summary
from evenhand_analysis.aggregates.unit_variables import unranked_events


def counts_not_values(name: str, metric: Metric, summary: Summary) -> Iterator[str]:
    """A side that is written as {count: TYPE} says so itself."""
    everyone = summary.exposed.arms.values()
    for side, term in zip(metric.ratio or (), metric.terms, strict=False):
        totals = [arm.events[kind] for arm in everyone for kind in term.types if kind in arm.events]
        if not isinstance(side, Side) and any(not math.isclose(each.sum, each.count) for each in totals):
            yield (
                f"{name} counts {term.label} events, and ignores the values that they carry. "
                f"To add those up, write that side as {{sum: {term.types[0]}}}."
            )


def unranked(name: str, metric: Metric, summary: Summary) -> Iterator[str]:
    def count(arm: ArmSummary) -> float:
        found = arm.moments.get(unranked_events(metric).key)
        return float(found.uncapped().products[ONE, Y]) if found else 0

    if metric.rank and (events := round(sum(map(count, summary.exposed.arms.values())))):
        left_out = formatting.count(events, f"{metric.terms[0].label} event")
        yield f"{name} leaves out {left_out} with no `request`, or with no `position` that counts from 1."


def still_counting(name: str, metric: Metric, ended_ms: int | None, as_of_ms: int) -> Iterator[str]:
    if ended_ms is not None and as_of_ms < (until_ms := ended_ms + metric.grace_ms) and metric.grace_ms:
        until = f"{formatting.instant(until_ms):%Y-%m-%d %H:%M} UTC"
        yield f"{name} counts events until {until}, so it may yet change."
