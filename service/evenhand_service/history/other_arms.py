"""The arms that a phase's members have in other phases, from one pass over the exposures."""

from collections.abc import Sequence

from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_service.history.cohorts import Cohort
from evenhand_service.history.sql import one_of, since

_FEW = 3
"""With more phases than this, it is quicker to find each unit's distinct lists of arms first."""


def other_arms(cohort: Cohort, others: Sequence[PhaseSpec], since_ms: int) -> str:
    """For each unit, `other_0` and so on: the index among the sorted arms of its first exposure, or null.

    Only exposures from the second of `since_ms` until the end of the cohort's own phase are read.
    """
    columns, lists = [], set()
    for index, other in enumerate(others):
        own = Cohort.of(other, linked=other.unit_type != cohort.spec.unit_type)
        lists.add("linked_arms" if own.linked else "arms")
        overridden = one_of("unit_key", (unit_key(other.unit_type, each) for each in other.overridden))
        count = len(own.arms)
        first = (
            f"min(case when {own.before_end} and not ({overridden}) then time_ms * {count} + {own.arm} end)"
        )
        columns.append(f"cast({first} % {count} as int) as other_{index}")
    exposures = f"events where type = 'exposure' and {since(since_ms)}"
    exposures += f" and {since(since_ms)} and {cohort.before_end}"
    if len(others) > _FEW:
        keys = ", ".join(["unit_key", *sorted(lists)])
        exposures = f"(select {keys}, min(time_ms) as time_ms from {exposures} group by {keys})"
    return f"(select unit_key, {', '.join(columns)} from {exposures} group by unit_key) as others"
