"""The clients' record against the archive and the reports."""

import math
from dataclasses import dataclass

import duckdb

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_service.runtime.clock import now_ms
from loadtest.bench.rig import Row
from tests.support.oracle import Oracle

# A request that is dated before a phase began gets its arm, but is logged without it. That happens when it
# waits for a worker, or is sent again, while the phase begins.
ACKNOWLEDGED = """
create table acknowledged as
    select * replace (list_filter(arms, lambda label:
        epoch_ms(time) >= coalesce(map($phases, $starts)[regexp_extract(label, '(.*):', 1)], 0)) as arms)
    from answered where not list_contains($erased::text[], unit)
"""
# Events are compared by content, and differences keep duplicates (`except all`). A record with an id is split
# into the event and each of its arms, since a copy that was answered later may name other phases. Each is
# due once, however often it was sent. The inbox may still hold repeats and redeliveries, but the compacted
# files may not. `landed` is the one thing taken from the archive: which unanswered requests were journalled.
COMPARE = """
create macro content(source) as table
    select type, unit, epoch_ms(time) as time, value, id, list_sort(coalesce(arms, [])) as arms
    from query_table(source);
create macro without_ids(source) as table from content(source) where id is null;
create macro arms_with_ids(source) as table
    select * replace ([unnest(arms)] as arms) from content(source) where id is not null;
create macro events_with_ids(source) as table
    select * replace ([]::text[] as arms) from content(source) where id is not null;

create view kept as from acknowledged where epoch_ms(time) >= getvariable('trimmed_before_ms');
create table due as
    from without_ids(kept) union all (from events_with_ids(kept) union from arms_with_ids(kept));

create view firsts as from compacted where not repeat;
create table waiting as
    select distinct source, seq, type, unit, time, value, id, arms
    from inbox anti join compacted using (source, seq, type, unit, time);
create table settled as from events_with_ids(firsts) union all from arms_with_ids(compacted);
create table stored as
    from without_ids(compacted) union all from without_ids(waiting) union all from settled
    union all ((from events_with_ids(waiting) union from arms_with_ids(waiting)) except from settled);

create table missing as from due except all from stored;
create table surplus as from stored except all from due;
create table landed as
    select * exclude (copy) from (
        select *, row_number() over (partition by type, unit, time, value, id) as copy
        from surplus where id is null) as found
    where copy <= (
        select count(*) from without_ids(unanswered) as sent
        where (sent.type, sent.unit, sent.time, sent.value)
            is not distinct from (found.type, found.unit, found.time, found.value))
    union all
    from (from surplus where id is not null except from due) as found
    semi join content(unanswered) as sent on sent.id = found.id
        and (sent.type, sent.unit, sent.time, sent.value)
            is not distinct from (found.type, found.unit, found.time, found.value)
"""
MISSING = "select count(*) filter (id is null) + count(distinct id) from missing"
SURPLUS = """
with extra as (from surplus except all from landed),
copies as (
    select id, sum(change) as excess from (
        select id, 1 as change from waiting union all select id, 1 from compacted
        union all select id, -1 from acknowledged union all select id, -1 from unanswered)
    where id is not null group by id),
places as (select source, seq from compacted union all select source, seq from waiting)
select (select count(*) from extra where id is null)
     + (select count(id) from (select id from extra union select id from copies where excess > 0))
     + (select count(*) - count(distinct (source, seq)) from places)
     + (select count(*) - count(distinct (filename, source, seq)) from inbox)
"""
MOVED = """
select count(*) from (
    select unit from (
        select unit, unnest(arms) as label from (select unit, arms from answered
                                                 union all select unit, arms from landed))
    group by unit, regexp_extract(label, '(.*):', 1) having min(label) <> max(label))
"""
# What retention has deleted stays in, since no report may change by it.
OWED = """
select * replace (epoch_ms(time) as time), 'user' as unit_type, null::text[] as dimensions
from (({}) union all from landed)
"""
EVERYTHING = "from content(acknowledged)"
SURVIVORS = "from due except all from missing"


@dataclass
class Audit:
    acknowledged: int
    unanswered: int
    missing: int
    """Acknowledged, and not in the archive."""
    surplus: int
    """In the archive more often than they were sent."""
    moved: int
    """Units that were given two arms of one phase."""
    reports: list[dict]
    figures_from_history: int
    """Metrics of an arm that are exploratory, or belong to an ended phase."""
    differences: list[str]
    """Between the reports and the oracle."""
    failures: list[str]
    revived: list[str]
    """Phases that run although their halt was acknowledged."""

    def reported(self, check):
        return max(report["health"][check]["observed"]["events"] for report in self.reports)

    def rows(self):
        """What must hold whether or not the faults could lose data."""
        return [
            none("Events archived twice", self.surplus),
            none(f"Arms that differ from the oracle, in {len(self.reports)} phases", self.differences),
            some("Metric values that came from history", self.figures_from_history),
            none("Units that changed arm within a phase", self.moved),
            none("Failed requests on a live node", self.failures),
        ]

    def lossless_rows(self):
        alarms = self.reported("lost_events") + self.reported("unlogged_exposures")
        return [
            none("Events lost", self.missing),
            none("Events reported as lost", int(alarms)),
            *self.rows(),
            none("Halts undone", self.revived),
        ]


def none(measure, found):
    """A row that counts what should not exist. Given a list, it shows the first."""
    if isinstance(found, list):
        return Row(measure, f"{len(found):,}, such as {found[0]}" if found else "0", "0", not found)
    return Row(measure, f"{found:,}", "0", not found)


def some(measure, count, least=1):
    return Row(measure, f"{count:,}", f"at least {least:,}", count >= least)


def misses(rows):
    return [row for row in rows if row.met is False]


def audit(fleet, traffic, *, lossy=False, erased=(), trimmed_before_ms=0):
    """Stops the consumers. If `lossy`, the oracle omits what the archive lacks: the caller checks that.

    The archive must lack the `erased` units, and the events before `trimmed_before_ms`.
    """
    fleet.settle()
    version = fleet.version()
    reports = [fleet.report(phase) for phase in version.phases]
    fleet.flush_archive()

    with duckdb.connect() as db:
        db.register("answered", traffic.acknowledged.table())
        db.register("unanswered", traffic.unanswered.table())
        fleet.outsider.load(db)
        starts = {phase.key: phase.started_ms for phase in version.phases}
        db.execute(
            ACKNOWLEDGED, {"phases": list(starts), "starts": list(starts.values()), "erased": list(erased)}
        )
        db.execute("set variable trimmed_before_ms = ?", [trimmed_before_ms])
        db.sql(COMPARE)
        missing, surplus, moved = (db.sql(query).fetchall()[0][0] for query in (MISSING, SURPLUS, MOVED))
        owed = db.sql(OWED.format(SURVIVORS if lossy else EVERYTHING)).to_arrow_table()
    specs = [PhaseSpec.of(phase, version) for phase in version.phases]
    oracle = Oracle(owed)
    return Audit(
        acknowledged=traffic.acknowledged.count,
        unanswered=traffic.unanswered.count,
        missing=missing,
        surplus=surplus,
        moved=moved,
        reports=reports,
        figures_from_history=sum(
            len(report["metrics"][name]["values"])
            for spec, report in zip(specs, reports, strict=True)
            for name, metric in _means(spec).items()
            if spec.ended_ms or metric.key not in spec.deciding
        ),
        differences=[
            difference
            for phase, spec, report in zip(version.phases, specs, reports, strict=True)
            for difference in _differences(phase, spec, report, oracle.select(phase))
        ],
        failures=traffic.failures,
        revived=[p.key for p in version.phases if p.key in fleet.halted and p.status == "running"],
    )


def counts_of(arm):
    events = {kind: (total["count"], total["sum"]) for kind, total in arm["events"].items() if total["count"]}
    return {"units": arm["units"], "exposures": arm["exposures"]} | events


def _means(spec):
    return {name: metric for name, metric in spec.metrics.items() if not metric.quantile}


def _metric_values(oracle, metric):
    """By arm, the units and the metric's value."""
    sums = {}
    for arm, _, y, d, *_ in oracle.units(metric, now_ms()):
        units, numerator, denominator = sums.get(arm, (0, 0, 0))
        sums[arm] = units + 1, numerator + y, denominator + d
    return {arm: (units, numerator / denominator) for arm, (units, numerator, denominator) in sums.items()}


def _differences(phase, spec, report, oracle):
    expected = oracle.arms()
    values = {name: _metric_values(oracle, metric) for name, metric in _means(spec).items()}
    for name, arm in report["arms"].items():
        due = expected.get(name, {"units": 0, "events": {}})
        events = due["events"]
        due = {"units": due["units"], "exposures": events.get("exposure", (0, 0))[0]} | events
        found = counts_of(arm)
        for metric, by_arm in values.items():
            result, (units, value) = report["metrics"][metric], by_arm.get(name, (0, 0))
            shown = result["values"][name] or 0
            due[f"metric {metric}"] = units, value
            found[f"metric {metric}"] = result["units"][name], value if math.isclose(shown, value) else shown
        for key in due | found:
            if found.get(key) != due.get(key):
                yield f"{phase.label(name)} {key}: {found.get(key)}, not {due.get(key)}"
                break
