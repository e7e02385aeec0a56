"""Enrolment and attribution in SQL: who is in a phase, since when, and which events are theirs.

Each step stores a table in the engine, and returns a `Cohort` that names it. Every query about members is
then written over `Cohort.members` and `Cohort.timeline`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.measures import MAX_SKEW_MS, PhaseSpec, Total
from evenhand_service.history.engine import Engine
from evenhand_service.history.sql import one_of, since, text

NEVER = 1 << 62
VALUE = "case when type = 'exposure' then 1e0 else coalesce(value, 1e0) end"


@dataclass(frozen=True)
class Cohort:
    """Some members of a phase, within one shard."""

    spec: PhaseSpec
    arm: str
    """For an exposure record, the index among `arms` of the arm that it names, or null."""
    linked: bool = False
    """The members are the other units that the phase's requests named."""
    columns: tuple[str, ...] = ()
    """More columns of `events`, which the timeline carries along."""
    members: str = "enrolled"
    """A table of `unit_key`, `arm`, `exposed_ms`, `since_ms`, `mixed`, and a `segment` to sum by."""
    skewed: bool = False
    """The table `moved` has requests whose outcomes are dated too early."""
    triggered: bool = False
    condensed: str | None = None
    """There is no table `shown`. This subquery has at least the exposures of each member's first hour."""
    stored_dimensions: str | None = None
    """A subquery that gives `first_dimensions` without `shown`."""
    with_dimensions: bool = False
    """The table `shown` has the exposures' `dimensions`, whether or not the timeline carries them."""
    table: str = "events"
    """Or a subquery that adds columns to it."""
    first_ms: int = 0
    """No member's first exposure is earlier. It only spares the engine older files."""
    lead_ms: int = MAX_SKEW_MS
    """`events` and the timeline reach at least this far before each first exposure."""
    known: Mapping[Total, str] = field(default_factory=dict)
    """The totals that are columns of the table `known` already."""
    grace_ms: int = 0
    """Outcomes this long after the phase's end are in `events` and the timeline too."""

    @classmethod
    def of(
        cls, spec: PhaseSpec, *, linked: bool = False, columns: tuple[str, ...] = (), first_ms: int = 0
    ) -> "Cohort":
        labels = "linked_arms" if linked else "arms"
        cases = " ".join(
            f"when list_contains({labels}, {text(spec.labels[name])}) then {index}"
            for index, name in enumerate(sorted(spec.labels))
        )
        return cls(spec, f"case {cases} end", linked, columns, first_ms=first_ms)

    @property
    def arms(self) -> list[str]:
        """Sorted, so that the smaller index wins a tie."""
        return sorted(self.spec.labels)

    @property
    def source(self) -> str:
        return f"(select * from {self.table} where {since(self.first_ms - self.lead_ms)}) as source"

    @property
    def before_end(self) -> str:
        return self.until(0)

    def until(self, grace_ms: int) -> str:
        return "true" if self.spec.ended_ms is None else f"time_ms < {self.spec.ended_ms + grace_ms}"

    @property
    def exposures(self) -> str:
        """The records of exposure to the phase, each with its `arm`."""
        spec = self.spec
        if self.condensed:
            return self.condensed
        if self.linked:
            left_out = one_of("unit", spec.excluded)
        else:
            ids = (*spec.excluded, *spec.overridden)
            left_out = one_of("unit_key", (unit_key(spec.unit_type, each) for each in ids))
        return f"""(
            select * from (
                select *, {self.arm} as arm from events
                where type = 'exposure' and {since(self.first_ms)} and {self.before_end}
                  and not ({left_out}))
            where arm is not null)"""

    @property
    def timeline(self) -> str:
        """The members' events before the phase's end, each with its member's columns.

        From a member's first exposure on, only exposures to the phase are in it. Before then, all are.
        """
        if self.linked:
            named = f"coalesce(list_contains(other_unit_types, {text(self.spec.unit_type)}), false)"
            own = f"type <> 'exposure' and time_ms >= exposed_ms and not {named}"
        else:
            own = "type <> 'exposure' or time_ms < exposed_ms"
        member = f"unit_key, arm, segment, exposed_ms, since_ms{self.carried}"
        exposure = "'exposure' as type, 1e0 as value"
        parts = [f"select {member}, type, {VALUE} as value, time_ms from {self.events} where {own}"]
        shown = f"""(select unit_key, time_ms{self.carried} from shown) as shown
            join {self.members} using (unit_key)"""
        if not (self.linked or self.condensed):
            parts.append(f"select {member}, {exposure}, time_ms from {shown}")
        if self.triggered:
            # The exposure that led to a trigger is moved up to it. Otherwise a click rate would have the
            # triggering request's clicks, but not the request itself.
            parts.append(f"""
                select {member}, {exposure}, since_ms as time_ms from (
                    select *, row_number() over (
                        partition by unit_key order by time_ms desc{self.carried}) as recency
                    from {shown} where time_ms <= since_ms and since_ms > exposed_ms)
                where recency = 1 and time_ms < since_ms""")
        return f"({' union all '.join(parts)})"

    @property
    def events(self) -> str:
        """All that the members did before the phase's end, with `time_ms` corrected for clock skew."""
        time_ms, moved = "time_ms", ""
        if self.skewed:
            time_ms = f"case when is_moved and {_MAY_BE_SKEWED} then exposed_ms else time_ms end"
            moved = "left join moved using (unit_key, request)"
        return f"""(
            select unit_key, arm, segment, exposed_ms, since_ms, type, value, other_unit_types{self.carried},
                   {time_ms} as time_ms
            from {self.source} join {self.members} using (unit_key) {moved}
            where not repeat and {self.until(self.grace_ms)})"""

    @property
    def first_exposures(self) -> str:
        """The carried columns of each member's first exposure. At one instant, the least of each wins."""
        return f"""(
            select unit_key, {", ".join(f"min({name}) as {name}" for name in self.columns)}
            from shown join enrolled using (unit_key, arm) where time_ms = exposed_ms group by unit_key)"""

    @property
    def first_dimensions(self) -> str:
        """Each member's `unit_key` and `dimensions`, if it has any. It needs `with_dimensions`."""
        if self.stored_dimensions:
            return self.stored_dimensions
        return """(
            select unit_key, min(dimensions) as dimensions from shown join enrolled using (unit_key, arm)
            where time_ms = exposed_ms and dimensions is not null group by unit_key)"""

    @property
    def carried(self) -> str:
        return "".join(f", {name}" for name in self.columns)


_MAY_BE_SKEWED = f"type <> 'exposure' and exposed_ms - time_ms between 1 and {MAX_SKEW_MS}"


def enrol(engine: Engine, cohort: Cohort) -> Cohort | None:
    """Each unit joins the arm of its first exposure, in the segment `exposed`. None if there are no units."""
    columns = dict.fromkeys(
        ["unit_key", "time_ms", "arm", *cohort.columns, *["dimensions"] * cohort.with_dimensions]
    )
    shown = f"select {', '.join(columns)} from {cohort.exposures}"
    if not engine.store("shown", shown):
        return None
    find_members(engine, cohort)
    return replace(cohort, skewed=find_skew(engine, cohort))


def find_members(engine: Engine, cohort: Cohort) -> None:
    count = len(cohort.arms)
    engine.store(
        "enrolled",
        f"""select unit_key, min(time_ms * {count} + arm) - min(time_ms) * {count} as arm,
                   min(time_ms) as exposed_ms, min(time_ms) as since_ms,
                   {"false" if cohort.linked else "min(arm) <> max(arm)"} as mixed, 'exposed' as segment,
                   count(*) as exposures
            from shown group by unit_key""",
    )


def store_exposures(engine: Engine, cohort: Cohort) -> Cohort:
    """Replaces `shown` with a row for each of the members' exposures to the phase, with the carried columns.

    Reading `arms` is the slow part. Where each request is decided for all layers, all of a member's later
    exposures are to the phase, and their number proves it.
    """
    [counted] = engine.batches("select sum(exposures) as due from enrolled")
    exposures = f"""
        select unit_key, time_ms{cohort.carried} from {cohort.source} join {cohort.members} using (unit_key)
        where type = 'exposure' and time_ms >= exposed_ms and {cohort.before_end}"""
    if engine.store("shown", exposures) != (counted["due"][0].as_py() or 0):
        engine.store("shown", f"{exposures} and {cohort.arm} is not null")
    return replace(cohort, condensed=None)


def find_skew(engine: Engine, cohort: Cohort) -> bool:
    """An outcome cannot precede its request.

    So one that is dated up to an hour before a first exposure counts from that exposure, if its `request` is
    the `id` or the `request` of one of the unit's exposures to the phase in the hour from then on.
    """
    early = f"""
        select distinct unit_key, request from {cohort.source} join {cohort.members} using (unit_key)
        where request is not null and {_MAY_BE_SKEWED}"""
    moved = f"""
        select distinct unit_key, request, true as is_moved from (
            select unit_key, unnest([id, sent]) as request
            from (select unit_key, time_ms, id, request as sent from {cohort.exposures}) as exposures
            join {cohort.members} using (unit_key) where time_ms <= exposed_ms + {MAX_SKEW_MS}) as requests
        join early_requests using (unit_key, request)"""
    return bool(engine.store("early_requests", early) and engine.store("moved", moved))


def split_by_trigger(engine: Engine, cohort: Cohort) -> Cohort:
    """The segment `triggered` counts from each unit's first trigger. The others are `untriggered`."""
    engine.store(
        "by_trigger",
        f"""select unit_key, arm, exposed_ms, coalesce(fired_ms, exposed_ms) as since_ms, mixed,
                   case when fired_ms is null then 'untriggered' else 'triggered' end as segment
            from {cohort.members} left join (
                select unit_key, min(time_ms) as fired_ms from {cohort.events}
                where type = {text(cohort.spec.trigger or "")} and time_ms >= exposed_ms group by unit_key
            ) as fired using (unit_key)""",
    )
    return replace(cohort, members="by_trigger", triggered=True)


def only_triggered(engine: Engine, cohort: Cohort) -> Cohort:
    split = split_by_trigger(engine, cohort)
    engine.store("triggered", f"select * from {split.members} where segment = 'triggered'")
    return replace(split, members="triggered")


def split_by(engine: Engine, cohort: Cohort, segment: str) -> Cohort:
    """`segment` is an expression over `first_dimensions`."""
    engine.store(
        "by_segment",
        f"""select unit_key, arm, exposed_ms, since_ms, mixed, {segment} as segment
            from {cohort.first_dimensions} as firsts right join {cohort.members} using (unit_key)""",
    )
    return replace(cohort, members="by_segment")
