"""What results should be, in plain SQL over all the records at once. It shares no logic with the rollup."""

import duckdb
import pyarrow as pa

from evenhand_service.archive.schema import SCHEMA

WINNERS = """
create table events as
select * exclude (arms) from records
qualify id is null or 1 = row_number() over (partition by unit_type, unit, type, id order by time, value);

create table exposures as
select * from (
    select *, regexp_extract(label, '(.*):', 1) as phase, regexp_extract(label, '[^:]*$') as arm
    from (select *, unnest(arms) as label from records)
)
qualify id is null or 1 = row_number() over (partition by unit_type, unit, id, phase order by time, arm)
"""

MEMBERS = """
create or replace table shown as
select * from exposures
where phase = $key and time < $end and not list_contains($overridden::text[], unit);

create or replace table members as
select unit_type, unit, arm, dimensions, time as exposed_at, time as since,
       min(arm) over (partition by unit) <> max(arm) over (partition by unit) as mixed
from shown qualify 1 = row_number() over (partition by unit order by time, arm)
"""

TRIGGERED = """
create or replace table members as
select members.* exclude (since), min(time) as since
from members join events using (unit_type, unit)
where type = $trigger and time >= exposed_at and time < $end group by all
"""

CREDITED = """
create or replace table credited as
select members.arm, unit, type, value, time - since as age
from members join (
    select unit_type, unit, type, value, time from events where type <> 'exposure'
    union all by name select unit_type, unit, type, value, time from shown
) using (unit_type, unit)
where time >= since and time < $end
union all
select arm, unit, 'exposure', 1, 0 from members
where not exists (select 1 from shown where shown.unit = members.unit and shown.time = members.since);

create or replace table earlier as
select unit, type, value from members join events using (unit_type, unit)
where time >= exposed_at - 14 * 86400000::bigint and time < exposed_at - 60000
"""


class Oracle:
    """`records` are dicts in the shape of the journal's, or an Arrow table of them."""

    def __init__(self, records):
        table = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records, SCHEMA)
        self.db = duckdb.connect()
        self.db.register("given", table)
        self.db.execute(
            "create table records as select * replace (epoch_ms(time) as time, coalesce(value, 1) as value)"
            " from given"
        )
        self.db.execute(WINNERS)

    def select(self, phase, triggered=False):
        """Choose the phase that the other methods describe."""
        self.phase, self.end = phase, phase.ended_ms or 2**62
        values = {
            "key": phase.key,
            "end": self.end,
            "overridden": list(phase.overridden),
            "trigger": phase.definition.trigger,
        }
        for statement in ";".join([MEMBERS, *[TRIGGERED] * triggered, CREDITED]).split(";"):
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
        """(arm, dimensions, Y, D, earlier Y, earlier D, has history) for each unit, caps applied."""
        window = metric.window
        inside = f"age >= {window.from_ms} and age < {window.to_ms}" if window else "true"
        amount = "value" if metric.kind == "sum" else "1"
        cap = metric.limit or "'inf'::double"
        y, d = {
            "ratio": (
                f"a * least(1, {cap} / greatest(a, b, 1e-9))",
                f"b * least(1, {cap} / greatest(a, b, 1e-9))",
            ),
            "any": (f"least(a, 1, {cap})", "1"),
        }.get(metric.kind, (f"greatest(-{cap}, least(a, {cap}))", "1"))

        def measured(source):
            return f"""select unit, {y} as y, {d} as d, seen from (
                select unit, coalesce(sum({amount}) filter (type = $1), 0)::double as a,
                       count(*) filter (type = $2)::double as b, count(type) > 0 as seen
                from members left join ({source}) using (unit) group by unit)"""

        return self.rows(
            f"""select arm, dimensions, now.y, now.d,
                       past.y, past.d * {int(metric.kind == "ratio")}, past.seen
                from members join ({measured(f"select * from credited where {inside}")}) as now using (unit)
                join ({measured("select * from earlier")}) as past using (unit)
                where {self._closed(window, now_ms)}""",
            *(metric.events[0], metric.events[-1]),
        )

    def credits(self):
        """For each unit of an interleaving phase: clicks credited to the control and to the treatment."""
        return self.rows(
            """select count_if(to_control)::int, count_if(not to_control)::int from (
                   select unit, request, item, bool_and(to_control) as to_control from (
                       select unit, request, unnest(pairs) as item,
                              (arm = $1) = (generate_subscripts(pairs, 1) % 2 = 1) as to_control
                       from shown)
                   group by all having bool_and(to_control) = bool_or(to_control))
               semi join (select * from events where type = 'click' and unit_type = $2 and time < $3)
               using (unit, request, item) group by unit""",
            *(self.phase.definition.arms[0].name, self.phase.unit_type, self.end),
        )

    def coins(self):
        """By arm, the requests in which it went first."""
        first = "select min(arm) as arm from shown group by unit, request having min(arm) = max(arm)"
        return dict(self.rows(f"select arm, count(*) from ({first}) group by arm"))

    def traffic(self):
        """Events in the phase's time, and those whose unit had no exposure record by its end."""
        return self.rows(
            """select count(*), count(*) filter (
                   unit not in (
                       select unit from records where type = 'exposure' and unit_type = $1 and time < $3))
               from events where type <> 'exposure' and unit_type = $1 and time >= $2 and time < $3""",
            *(self.phase.unit_type, self.phase.started_ms, self.end),
        )[0]

    def _closed(self, window, now_ms):
        return f"since + {window.to_ms} <= {self.phase.ended_ms or now_ms}" if window else "true"
