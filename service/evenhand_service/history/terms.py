"""What a metric's terms mean, in SQL over a cohort's timeline."""

from collections.abc import Callable

from evenhand.config.metrics import Term
from evenhand_service.history import filters
from evenhand_service.history.sql import one_of

_FIELDS = ("item", "request")
"""These names stand for an event's own fields. Any other is a property's."""
_POSITION = filters.number_of("position")
_RANKED = f"coalesce(request is not null and {_POSITION} >= 1 and {_POSITION} = floor({_POSITION}), false)"


def columns(term: Term) -> list[str]:
    """The events' columns that a term reads, beside the type, value and time."""
    found = [
        *(filters.COLUMNS if term.filters else ()),
        *(name for step in term.steps for name in columns(step)),
    ]
    if term.aggregate in ("rank", "unranked"):
        found += ["request", *filters.COLUMNS]
    if term.aggregate == "distinct":
        found += [term.argument] if term.argument in _FIELDS else filters.COLUMNS
    return found


def selects(term: Term) -> str:
    conditions = [one_of("type", term.types), *map(filters.matches, term.rules)]
    return " and ".join(
        f"({each})" for each in conditions + [f"not {_RANKED}"] * (term.aggregate == "unranked")
    )


def field(term: Term) -> str:
    """The text whose distinct values are counted, or null."""
    return term.argument if term.argument in _FIELDS else filters.text_of(term.argument)


def aggregate(term: Term) -> str:
    if term.aggregate == "distinct":
        return f"count(distinct {field(term)})"
    return "sum(value)" if term.aggregate == "sum" else "count(*)"


def _scored_lists(term: Term, events: str) -> str:
    """Each list's first click, with the list's `score`. The clicked positions are the relevant ones."""
    name, _, cutoff = term.argument.partition("@")
    inside = f"<= {cutoff}" if cutoff else "> 0"
    same_list = "partition by unit_key, request"
    # With `nth`, the clicked positions are moved to the top, which gives the ideal list.
    gain, ideal = (
        f"case when {each} {inside} then 1e0 / log2({each} + 1) else 0e0 end" for each in ("place", "nth")
    )
    score = {
        "mrr": f"max(case when place {inside} then 1e0 / place else 0e0 end) over ({same_list})",
        "precision": f"sum(case when place {inside} then 1e0 else 0e0 end) over ({same_list}) / {cutoff}",
        "ndcg": f"sum({gain}) over ({same_list}) / sum({ideal}) over ({same_list})",
    }[name]
    return f"""
        select * from (
            select *, {score} as score, row_number() over ({same_list} order by time_ms, place) as arrival
            from (
                select *, row_number() over ({same_list} order by place) as nth from (
                    select *, row_number() over ({same_list}, place order by time_ms) as copy
                    from (select *, {_POSITION} as place from {events} where {_RANKED}))
                where copy = 1))
        where arrival = 1"""


def _finished_funnels(term: Term, events: str) -> str:
    """The event with which each unit first finished the funnel, with a `score` of 1.

    Each event has the latest start of any chain of steps that ends in it. Events at one instant take the
    order of their steps, and no event serves for two steps of a chain.
    """
    fits = [f"fits_{index}" for index in range(len(term.steps))]
    tested = ", ".join(f"{selects(step)} as {name}" for name, step in zip(fits, term.steps, strict=True))
    first_step = " ".join(f"when {each} then {index}" for index, each in enumerate(fits))
    all_steps = " + ".join(
        f"case when {each} then {1 << index} else 0 end" for index, each in enumerate(fits)
    )
    chains = f"""
        select *, case when {fits[0]} then time_ms end as start_0, row_number() over (
            partition by unit_key order by time_ms, case {first_step} end, {all_steps}) as nth
        from (select *, {tested} from {events})"""
    earlier = "partition by unit_key order by nth rows between unbounded preceding and 1 preceding"
    for index, each in enumerate(fits[1:], 1):
        start = f"case when {each} then max(start_{index - 1}) over ({earlier}) end as start_{index}"
        chains = f"select *, {start} from ({chains})"
    last = f"start_{len(fits) - 1}"
    finished = f"time_ms - {last} <= {term.within_ms}" if term.within_ms else f"{last} is not null"
    return f"""
        select *, 1e0 as score from (
            select *, row_number() over (partition by unit_key order by time_ms) as arrival
            from ({chains}) where {finished})
        where arrival = 1"""


DERIVED: dict[str, Callable[[Term, str], str]] = {"rank": _scored_lists, "funnel": _finished_funnels}
"""For the terms that no aggregate function gives: some of the selected events, each with a `score` to sum."""
