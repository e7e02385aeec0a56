"""What results should be, in plain SQL over all the records at once. It shares no logic with the rollup."""

import duckdb
import numpy as np
import pyarrow as pa

from evenhand_service.pipeline.archive.schema import SCHEMA

WINNERS = """
create table events as
select * exclude (arms) from records
qualify id is null or time - lag(time, 1, -1000000000000000) over (
    partition by unit_type, unit, type, id order by time, value) > 14 * 86400000;

create table linked as
select * from (
    select *, regexp_extract(label, '(.*):', 1) as phase, regexp_extract(label, '[^:]*$') as arm
    from (select *, unnest(linked_arms) as label from records)
)
qualify id is null or time - lag(time, 1, -1000000000000000) over (
    partition by unit_type, unit, id, phase order by time, arm) > 14 * 86400000;

create table exposures as
select * from (
    select *, regexp_extract(label, '(.*):', 1) as phase, regexp_extract(label, '[^:]*$') as arm
    from (select *, unnest(arms) as label from records)
)
qualify id is null or time - lag(time, 1, -1000000000000000) over (
    partition by unit_type, unit, id, phase order by time, arm) > 14 * 86400000;

create table assignments as
select unit_type, unit, time from events where type = 'exposure'
union all select unit_type, unit, time from exposures
union all select unit_type, unit, time from linked
"""

MEMBERS = """
create or replace table shown as
select * from {source}
where phase = $key and time < $end and not list_contains($left_out::text[], unit);

create or replace table members as
select unit_type, unit, arm, dimensions, time as exposed_at, time as since,
       min(arm) over (partition by unit) <> max(arm) over (partition by unit) as mixed
from shown qualify 1 = row_number() over (partition by unit order by time, arm);

create or replace table timed as
select events.* replace (case when
    type <> 'exposure' and exposed_at - time between 1 and 3600000 and exists (
        select 1 from shown where shown.unit = events.unit and events.request in (shown.id, shown.request)
        and shown.time <= exposed_at + 3600000)
    then exposed_at else time end as time)
from events join members using (unit_type, unit)
"""

TRIGGERED = """
create or replace table members as
select members.* exclude (since), min(time) as since
from members join timed using (unit_type, unit)
where type = $trigger and time >= exposed_at and time < $end group by all
"""

UNTRIGGERED = """
delete from members where exists (
    select 1 from timed
    where timed.unit = members.unit and type = $trigger and time >= exposed_at and time < $end)
"""

LINKED = """
create or replace table credited as
select arm, unit, type, value, time, time - since as age from members join timed using (unit_type, unit)
where type <> 'exposure' and time >= since and time < $end
  and not coalesce(list_contains(other_unit_types, $unit_type), false);

update members set mixed = false
"""

EARLY = """
create or replace table credited as
select arm, unit, type, value, time, 0 as age from members join timed using (unit_type, unit)
where exposed_at - time between 1 and 3600000
"""

CREDITED = """
create or replace table credited as
select members.arm, unit, type, value, time, time - since as age, request, item, properties, own.dimensions
from members join (
    select * from timed where type <> 'exposure' union all by name select * exclude (arm) from shown
) as own using (unit_type, unit)
where time >= since and time < $grace
union all
select members.arm, unit, 'exposure', 1, since, 0, request, item, properties, shown.dimensions
from members join shown using (unit) where time <= since
qualify max(time) over (partition by unit) < since
    and 1 = row_number() over (partition by unit order by time desc, properties, shown.dimensions);

create or replace table recent as
select unit, type, value from members join timed using (unit_type, unit)
where time >= exposed_at - 14 * 86400000::bigint and time < exposed_at - 60000;

create or replace table history as
select unit, type, value, ceil((least(exposed_at, $start) - 60000 - time) / 86400000) as day
from members join events using (unit_type, unit)
"""

STEPS = {
    "exposed": [CREDITED],
    "triggered": [TRIGGERED, CREDITED],
    "untriggered": [UNTRIGGERED, CREDITED],
    "linked": [LINKED],
    "early": [CREDITED, EARLY],
}


def _sides(metric):
    """The event types of the numerator and of the denominator, each with what an event adds."""
    sides = metric.ratio or ([{"sum": metric.mean}, metric.mean] if metric.mean else None)
    sides = [
        each if isinstance(each, dict) else each.model_dump() if hasattr(each, "sum") else {"count": each}
        for each in sides or [{"sum": metric.sum, "count": metric.count or metric.any}] * 2
    ]
    types = [each.get("sum") or each["count"] for each in sides]
    types = [(each,) if isinstance(each, str) else tuple(each) for each in types]
    return [(own, "value" if side.get("sum") else "1") for own, side in zip(types, sides, strict=True)]


def without_a_model(metric, oracle):
    """What history gives members that are too few for a regression or a cap."""
    recent, history = oracle.recent(metric), oracle.history(metric)
    return None, {unit: (np.float32(y), 0, bool(y) or any(history[unit])) for unit, y in recent.items()}


class Oracle:
    """`records` are dicts in the shape of the journal's, or an Arrow table of them."""

    def __init__(self, records, excluded=(), given=None):
        """`given` takes a metric and the oracle, and returns a cap and each unit's last three variables."""
        self.excluded, self.given = list(excluded), given or without_a_model
        table = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records, SCHEMA)
        for column in (each for each in SCHEMA if each.name not in table.column_names):
            table = table.append_column(column, pa.nulls(len(table), column.type))
        self.db = duckdb.connect()
        self.db.register("given", table)
        self.db.execute(
            "create table records as select * replace (epoch_ms(time) as time, coalesce(value, 1) as value)"
            " from given"
        )
        self.db.execute(WINNERS)

    def select(self, phase, population="exposed", after_ms=None, grace_ms=0):
        """Choose what the other methods describe. Events before `after_ms` do not count."""
        self.phase, self.end = phase, phase.ended_ms or 2**62
        self.population = population
        values = {
            "start": phase.started_ms,
            "key": phase.key,
            "end": self.end,
            "grace": self.end + grace_ms,
            "left_out": [*self.excluded, *(() if population == "linked" else phase.overridden)],
            "unit_type": phase.unit_type,
            "trigger": phase.definition.trigger,
        }
        steps = [
            MEMBERS.format(source="linked" if population == "linked" else "exposures"),
            *STEPS[population],
        ]
        steps += [f"delete from credited where time < {after_ms}"] if after_ms else []
        for statement in ";".join(steps).split(";"):
            self.db.execute(
                statement, {name: value for name, value in values.items() if f"${name}" in statement}
            )
        return self

    def rows(self, query, *values):
        return self.db.execute(query, values).fetchall()

    def arms(self):
        """For each arm that has units: `units`, `mixed_units`, and `events` as {type: (count, sum)}."""
        arms = {
            arm: {"units": units, "mixed_units": mixed, "events": {}}
            for arm, units, mixed in self.rows(
                "select arm, count(*), count_if(mixed) from members group by arm"
            )
        }
        for arm, kind, count, total in self.rows(
            "select arm, type, count(*), sum(value) from credited group by all"
        ):
            arms[arm]["events"][kind] = (count, total)
        return arms

    def values(self, kind, window=None, now_ms=None):
        """(arm, unit, value) for each credited event of a type."""
        start, stop = (window.from_ms, window.to_ms) if window else (0, 2**62)
        return self.rows(
            f"""select arm, unit, value from credited where type = ? and age >= ? and age < ?
                and unit in (select unit from members where {self._closed(window, now_ms)})""",
            *(kind, start, stop),
        )

    def units(self, metric, now_ms):
        """(arm, dimensions, Y, D, the three covariates, uncapped Y, uncapped D) by unit."""
        plain = self.population in ("linked", "early") or metric.ratio == ("latency", "exposure")
        cap, covariates = (None, {}) if plain else self.given(metric, self)
        window = metric.window
        inside = f"age >= {window.from_ms} and age < {window.to_ms}" if window else "true"
        rows = self.rows(
            f"""select unit, arm, dimensions, y, d, raw from members
                join ({self._measured(metric, f"select * from credited where {inside}", cap)}) using (unit)
                where {self._closed(window, now_ms)}"""
        )
        return [(*row, *covariates.get(unit, (0, 0, 0)), *raw) for unit, *row, raw in rows]

    def recent(self, metric, cap=None):
        """By unit, the numerator of the fortnight before its first exposure, as if its denominator were 1."""
        return dict(
            self.rows(f"select unit, y from ({self._measured(metric, 'from recent', cap, alone=True)})")
        )

    def recent_sides(self, metric):
        """Both sides over that fortnight, for each unit that had any event in it."""
        sides = self._measured(metric, "from recent", None)
        return dict(self.rows(f"select unit, [y, d] from ({sides}) semi join recent using (unit)"))

    def history(self, metric):
        """By unit, in each span before the phase: its sides, their counts, and its requests."""
        sides = _sides(metric)
        terms = dict.fromkeys([*sides, *((types, "1") for types, _ in sides), (("exposure",), "1")])
        sums = ", ".join(
            f"coalesce(sum({amount}) filter (type in {list(types)} and day between {days}), 0)::double"
            for types, amount in terms
            for days in ("1 and 14", "15 and 28", "29 and 84")
        )
        return dict(
            self.rows(f"select unit, [{sums}] from members left join history using (unit) group by 1")
        )

    def _measured(self, metric, source, cap, alone=False):
        cap = metric.limit or cap
        cap = f"{cap!r}::double" if cap else "'inf'::double"
        types, amounts = zip(*_sides(metric), strict=True)
        size = {("value", "1"): "b", ("1", "value"): "a"}.get(amounts, "greatest(abs(a), abs(b))")
        kind, weight = "ratio" if metric.mean else metric.kind, f"least(1, {cap} / greatest({size}, 1e-9))"
        y, d = {"ratio": (f"a * {weight}", f"b * {weight}"), "any": (f"least(a, 1, {cap})", "1")}.get(
            kind, (f"greatest(-{cap}, least(a, {cap}))", "1")
        )
        raw = {"ratio": "a, b", "any": "least(a, 1), 1"}.get(kind, "a, 1")
        a, b = (
            f"coalesce(sum({amount}) filter (list_contains({list(own)}, type)), 0)::double"
            for own, amount in zip(types, amounts, strict=True)
        )
        return f"""select unit, {y} as y, {d} as d, [{raw}]::double[] as raw from (
            select unit, {a} as a, {"1e0" if alone else b} as b
            from members left join ({source}) using (unit) group by unit)"""

    def credits(self):
        """For each unit of an interleaving phase: clicks credited to the control and to the treatment."""
        return self.rows(
            """select count_if(to_control)::int, count_if(not to_control)::int from (
                   select unit, request, item, bool_and(to_control) as to_control from (
                       select unit, request, unnest(pairs) as item,
                              (arm = $1) = (generate_subscripts(pairs, 1) % 2 = 1) as to_control
                       from shown)
                   group by all having bool_and(to_control) = bool_or(to_control))
               semi join (
                   select unit, request, item from events join members using (unit_type, unit)
                   where type = $4 and unit_type = $2 and time < $3 and exposed_at - time <= 1209600000)
               using (unit, request, item) group by unit""",
            *(self.phase.definition.arms[0].name, self.phase.unit_type, self.end),
            self.phase.definition.reward or "click",
        )

    def coins(self):
        """By arm, the requests in which it went first."""
        first = "select min(arm) as arm from shown group by unit, request having min(arm) = max(arm)"
        return dict(self.rows(f"select arm, count(*) from ({first}) group by arm"))

    def short_lists(self):
        """By arm, the pages for which its list was empty, and those for which it was short."""
        control, treatment = (arm.name for arm in self.phase.definition.arms)
        counts = {}
        for own in (control, treatment):
            counts[own] = self.rows(
                """select count(*) filter (own = 0), count(*) filter (own = 0 or own < other) from (
                       select lengths[if(arm = $1, 1, 2)] as own, lengths[if(arm = $1, 2, 1)] as other
                       from shown)""",
                own,
            )[0]
        return counts

    def lacking(self):
        """By type, the phase's events that lack its unit type, and those of units never assigned."""
        rows = self.rows(
            """select type, count(*), count(*) filter ((unit_type, unit) not in (
                       select (unit_type, unit) from assignments where time >= $4 and time < $3))
               from events where type <> 'exposure' and unit_type <> $1 and time >= $2 and time < $3
                   and not coalesce(list_contains(other_unit_types, $1), false) group by type""",
            *(self.phase.unit_type, self.phase.started_ms, self.end, self._assigned_since()),
        )
        return {kind: (every, unassigned) for kind, every, unassigned in rows}

    def shared_events(self):
        return self.rows(
            """select count(*) from events where type <> 'exposure' and unit_type <> $1
               and time >= $2 and time < $3 and list_contains(other_unit_types, $1)""",
            *(self.phase.unit_type, self.phase.started_ms, self.end),
        )[0][0]

    def traffic(self):
        """Events in the phase's time, and those whose unit had no exposure record then or just before."""
        return self.rows(
            """select count(*), count(*) filter (
                   unit not in (
                       select unit from assignments where unit_type = $1 and time >= $4 and time < $3))
               from events where type <> 'exposure' and unit_type = $1 and time >= $2 and time < $3""",
            *(self.phase.unit_type, self.phase.started_ms, self.end, self._assigned_since()),
        )[0]

    def _assigned_since(self):
        return self.phase.started_ms - 14 * 86_400_000

    def _closed(self, window, now_ms):
        return f"since + {window.to_ms} <= {self.phase.ended_ms or now_ms}" if window else "true"
