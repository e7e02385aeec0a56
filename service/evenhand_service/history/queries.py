"""The queries that reduce a cohort's events to a row for each member, compiled from `Total`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from evenhand_analysis.aggregates.histogram import GROWTH, OVERFLOW, UNDERFLOW, bucket_of
from evenhand_analysis.aggregates.measures import (
    ANY_RECENT,
    HISTORY_GAP_MS,
    HISTORY_SPANS,
    MAX_SKEW_MS,
    RECENT_MS,
    Measure,
    PhaseSpec,
    Span,
    Total,
)
from evenhand_service.history import filters, terms
from evenhand_service.history.cohorts import NEVER, VALUE, Cohort
from evenhand_service.history.sql import before, double, one_of, since, text

SPANS: dict[Span, str] = {
    "counted": "time_ms >= since_ms",
    "early": f"exposed_ms - time_ms between 1 and {MAX_SKEW_MS}",
    "recent": f"exposed_ms - time_ms between {HISTORY_GAP_MS + 1} and {RECENT_MS}",
}
_BUCKET = f"""cast(least({OVERFLOW}, greatest({UNDERFLOW}, {bucket_of(np.ones(1))[0]} +
    ceil(ln(greatest(value, 1e-9)) / {double(math.log(GROWTH))}))) as int)"""
"""`bucket_of`, in SQL."""


def reading(cohort: Cohort, measures: Iterable[Measure]) -> Cohort:
    """The cohort, carrying the columns that these measures read. Call it before enrolment."""
    needed, with_dimensions = list(cohort.columns), cohort.with_dimensions
    for measure in measures:
        needed += [name for total in measure.totals for name in terms.columns(total.term)]
        with_dimensions |= measure.adjusted
    return replace(cohort, columns=tuple(dict.fromkeys(needed)), with_dimensions=with_dimensions)


def totals(cohort: Cohort, wanted: Sequence[Total]) -> str:
    """Each member, with `total_0` and so on. A total that no event touches may be null.

    With any covariate among them, it has the member's `first_dimensions` too.
    """
    numbered = {f"total_{index}": total for index, total in enumerate(wanted)}
    members, joined = cohort.members, []
    if known := [
        f"{cohort.known[total]} as {name}" for name, total in numbered.items() if total in cohort.known
    ]:
        joined.append(f"select unit_key, {', '.join(known)} from known")
    if _on_timeline(cohort, wanted):
        joined.append(
            f"select unit_key, {aggregates(cohort, wanted)} from {rows(cohort, wanted)} group by unit_key"
        )
    if covariates := {name: total for name, total in numbered.items() if total.span == "history"}:
        # The lists are on the left, since copying them into a join's hash table is slow.
        members = f"""(select unit_key, dimensions as first_dimensions from {cohort.first_dimensions})
            as firsts right join {members} using (unit_key)"""
        if unknown := {name: total for name, total in covariates.items() if total not in cohort.known}:
            joined.append(history(cohort, unknown))
    joins = "".join(
        f" left join ({each}) as part_{index} using (unit_key)" for index, each in enumerate(joined)
    )
    return f"select * from {members}{joins}"


def history(cohort: Cohort, named: Mapping[str, Total], *, everyone: bool = False) -> str:
    """These covariates, for each member that has any.

    With `everyone` it is for every unit, as if none was exposed before the phase's start.
    """
    started_ms = cohort.spec.started_ms
    fixed_ms, members = str(started_ms), ""
    if not everyone:
        fixed_ms = f"least({started_ms}, exposed_ms)"
        members = f"join (select unit_key, exposed_ms from {cohort.members}) as members using (unit_key)"
    sums = ", ".join(
        f"{terms.aggregate(total.term)} filter (where {terms.selects(total.term)}"
        f" and lead_ms between {total.window[0] + 1} and {total.window[1]}) as {name}"
        for name, total in named.items()
        if total.window
    )
    oldest_ms = min(cohort.first_ms, started_ms) - HISTORY_GAP_MS - HISTORY_SPANS[-1][1]
    return f"""
        select unit_key, {sums} from (
            select unit_key, type, {VALUE} as value, {", ".join(filters.COLUMNS)},
                   {fixed_ms} - {HISTORY_GAP_MS} - time_ms as lead_ms
            from events {members}
            where not repeat and {_relevant(list(named.values()))}
              and {since(oldest_ms)} and {before(started_ms)})
        group by unit_key"""


def observations(cohort: Cohort, wanted: Sequence[Total]) -> str:
    """As `totals`, but for each member and histogram bucket, and in that order."""
    return f"""
        select unit_key, segment, arm, since_ms, bucket, {aggregates(cohort, wanted)}
        from (select *, {_BUCKET} as bucket from {rows(cohort, wanted)})
        group by unit_key, segment, arm, since_ms, bucket order by unit_key, bucket"""


def event_totals(cohort: Cohort) -> str:
    """The count and sum of each arm's counted and early events by type, and of latencies by bucket too."""
    return f"""
        select segment, arm, early, type, bucket, count(*) as events, sum(value) as total from (
            select *, {SPANS["early"]} as early, case when type = 'latency' then {_BUCKET} end as bucket
            from {cohort.timeline} where {SPANS["counted"]} or {SPANS["early"]})
        group by segment, arm, early, type, bucket"""


def traffic(spec: PhaseSpec) -> str:
    """The events of all units during the phase, by type and by how they relate to its unit type."""
    unit_type, end_ms = text(spec.unit_type), spec.ended_ms or NEVER
    return f"""
        select relation, type, count(*) as events, count(*) - count(assigned) as unassigned from (
            select unit_key, type, case
                when unit_type = {unit_type} then 'own'
                when list_contains(other_unit_types, {unit_type}) then 'shared'
                else 'lacking' end as relation
            from events where type <> 'exposure' and {since(spec.started_ms)}
              and time_ms >= {spec.started_ms} and time_ms < {end_ms}
        ) as outcomes left join (
            select distinct unit_key, true as assigned from events
            where type = 'exposure' and {since(spec.started_ms - RECENT_MS)}
              and time_ms >= {spec.started_ms - RECENT_MS} and time_ms < {end_ms}
        ) as assignments using (unit_key)
        group by relation, type"""


def preferences(cohort: Cohort) -> str:
    """For each unit of an interleaving: its credited clicks, coins, empty lists and short lists.

    Each is a pair of columns, the control's first. A click counts once for its request and item, even if it
    is dated before the list. A request or an item that retries have put on both sides counts for neither.
    """
    control = cohort.arms.index(next(iter(cohort.spec.labels)))
    pages = f"""(
        select unit_key, request, pairs, case when arm = {control} then 0 else 1 end as coin,
               case when array_length(lengths) = 2 then cast(lengths as int[])[1] end as winners,
               case when array_length(lengths) = 2 then cast(lengths as int[])[2] end as losers
        from {cohort.exposures} where request is not null)"""
    # Competitive pairs are listed in served order, so the coin's winner has the odd places.
    facts = f"""
        select unit_key, 'click' as fact, min(side) as side from (
            select unit_key, request, item, (coin + array_position(pairs, item) + 1) % 2 as side
            from (select unit_key, request, pairs, coin, unnest(pairs) as item from {pages}) as listed
            join (
                select distinct unit_key, request, item from events join {cohort.members} using (unit_key)
                where type = {text(cohort.spec.credited_event)} and {cohort.before_end}
                  and {since(cohort.first_ms - RECENT_MS)}
                  and time_ms >= exposed_ms - {RECENT_MS}
            ) as clicks using (unit_key, request, item))
        group by unit_key, request, item having min(side) = max(side)
        union all
        select unit_key, 'coin' as fact, min(coin) as side from {pages}
        group by unit_key, request having min(coin) = max(coin)
        union all
        select unit_key, case when own = 0 then 'empty' else 'shorter' end as fact, side from (
            select unit_key, side, case when side = coin then winners else losers end as own,
                   greatest(winners, losers) as longest
            from (select *, unnest([0, 1]) as side from {pages}))
        where own = 0 or own < longest"""
    kinds = {"clicks": ["click"], "coins": ["coin"], "empty": ["empty"], "short": ["empty", "shorter"]}
    counts = ", ".join(
        f"count(*) filter (where {one_of('fact', own)} and side = {side}) as {name}_{side}"
        for name, own in kinds.items()
        for side in (0, 1)
    )
    return f"select {counts} from ({facts}) group by unit_key"


def rows(cohort: Cohort, wanted: Sequence[Total]) -> str:
    """The part of the timeline that the totals read, with a row for each scored list and finished funnel."""
    unknown = _on_timeline(cohort, wanted)
    derived = {index: total for index, total in unknown.items() if total.term.aggregate in terms.DERIVED}
    lead_ms = RECENT_MS if any(total.span == "recent" for total in wanted) else MAX_SKEW_MS
    timeline = replace(cohort, lead_ms=lead_ms, grace_ms=max(total.grace_ms for total in wanted)).timeline
    member = f"unit_key, arm, segment, exposed_ms, since_ms{cohort.carried}"
    plain = [total for index, total in unknown.items() if index not in derived]
    parts = [f"select {member}, type, value, time_ms from {timeline} where {_relevant(plain)}"] * bool(plain)
    for index, total in derived.items():
        source = f"(select * from {timeline} where {selects(cohort, total)})"
        found = terms.DERIVED[total.term.aggregate](total.term, source)
        parts.append(
            f"select {member}, {_derived_type(index)} as type, score as value, time_ms from ({found})"
        )
    return f"({' union all '.join(parts)})"


def aggregates(cohort: Cohort, wanted: Sequence[Total]) -> str:
    """The select list over `rows` that gives `total_0` and so on, but for those not on the timeline."""
    return ", ".join(
        f"sum(value) filter (where type = {_derived_type(index)}) as total_{index}"
        if total.term.aggregate in terms.DERIVED
        else f"{terms.aggregate(total.term)} filter (where {selects(cohort, total)}) as total_{index}"
        for index, total in _on_timeline(cohort, wanted).items()
    )


def _on_timeline(cohort: Cohort, wanted: Sequence[Total]) -> dict[int, Total]:
    numbered = enumerate(wanted)
    return {
        index: total for index, total in numbered if total not in cohort.known and total.span != "history"
    }


def _derived_type(index: int) -> str:
    """No event's type starts with a bracket."""
    return f"'(total {index})'"


def selects(cohort: Cohort, total: Total) -> str:
    """Whether an event of the timeline is part of a total."""
    conditions = [] if total == ANY_RECENT else [terms.selects(total.term)]
    conditions.append(SPANS[total.span])
    if total.window:
        conditions.append(f"time_ms - since_ms between {total.window[0]} and {total.window[1] - 1}")
    if total.warmup_ms:
        conditions.append(f"time_ms >= {cohort.spec.started_ms + total.warmup_ms}")
    if cohort.spec.ended_ms is not None:
        conditions.append(cohort.until(total.grace_ms))
    return " and ".join(conditions)


def _relevant(wanted: Sequence[Total]) -> str:
    """The events that the totals may read. The engine skips the row groups of other types."""
    if ANY_RECENT in wanted:
        return "true"
    return one_of("type", (name for total in wanted for name in total.term.types))
