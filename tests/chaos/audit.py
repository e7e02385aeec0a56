"""The clients' record against the archive and the reports."""

from dataclasses import dataclass

import duckdb

from loadtest.bench.rig import Row
from tests.support.oracle import Oracle

# A request that is dated before a phase began gets its arm, but is logged without it. That happens when it
# waits for a worker, or is sent again, while the phase begins.
ACKNOWLEDGED = """
create table acknowledged as
    select * replace (list_filter(arms, lambda label:
        epoch_ms(time) >= coalesce(map($phases, $starts)[regexp_extract(label, '(.*):', 1)], 0)) as arms)
    from answered
"""
# Events are compared by content, and differences keep duplicates (`except all`). `landed` is the one thing
# taken from the archive: which of the requests that got no answer had been journalled.
COMPARE = """
create macro content(source) as table
    select type, unit, epoch_ms(time) as time, value, id, list_sort(coalesce(arms, [])) as arms
    from query_table(source);
create table stored as
    select distinct source, seq, type, unit, time, value, id, arms from files;
create table missing as from content(acknowledged) except all from content(stored);
create table surplus as from content(stored) except all from content(acknowledged);
create table landed as
    select * exclude (copy) from (
        select *, row_number() over (partition by type, unit, time, value, id) as copy from surplus) as found
    where copy <= (
        select count(*) from content(unanswered) as sent
        where (sent.type, sent.unit, sent.time, sent.value, sent.id)
            is not distinct from (found.type, found.unit, found.time, found.value, found.id))
"""
CLASHES = """
select (select count(*) - count(distinct (source, seq)) from stored)
     + (select count(*) - count(distinct (filename, source, seq)) from files)
"""
MOVED = """
select count(*) from (
    select unit from (
        select unit, unnest(arms) as label from (select unit, arms from answered
                                                 union all select unit, arms from landed))
    group by unit, regexp_extract(label, '(.*):', 1) having min(label) <> max(label))
"""
OWED = """
select * replace (epoch_ms(time) as time), 'user' as unit_type, null::text[] as dimensions
from ((from content(acknowledged) {}) union all from landed)
"""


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


def misses(rows):
    return [row for row in rows if row.met is False]


def audit(fleet, traffic, *, lossy=False):
    """Stops the consumers. If `lossy`, the oracle omits what the archive lacks: the caller checks that."""
    fleet.settle()
    version = fleet.version()
    reports = [fleet.report(phase) for phase in version.phases]
    fleet.flush_archive()

    with duckdb.connect() as db:
        db.register("answered", traffic.acknowledged.table())
        db.register("unanswered", traffic.unanswered.table())
        db.read_parquet(str(fleet.archive / "inbox/*/*.parquet"), filename=True).create_view("files")
        starts = {phase.key: phase.started_ms for phase in version.phases}
        db.execute(ACKNOWLEDGED, {"phases": list(starts), "starts": list(starts.values())})
        db.sql(COMPARE)

        def number(query):
            return db.sql(query).fetchall()[0][0]

        missing, moved = number("select count(*) from missing"), number(MOVED)
        surplus = number("select (select count(*) from surplus) - count(*) from landed") + number(CLASHES)
        owed = db.sql(OWED.format("except all from missing" if lossy else "")).to_arrow_table()
    oracle = Oracle(owed)
    return Audit(
        acknowledged=traffic.acknowledged.count,
        unanswered=traffic.unanswered.count,
        missing=missing,
        surplus=surplus,
        moved=moved,
        reports=reports,
        differences=[
            difference
            for phase, report in zip(version.phases, reports, strict=True)
            for difference in _differences(phase, report, oracle.select(phase).arms())
        ],
        failures=traffic.failures,
        revived=[p.key for p in version.phases if p.key in fleet.halted and p.status == "running"],
    )


def counts_of(arm):
    events = {kind: (total["count"], total["sum"]) for kind, total in arm["events"].items() if total["count"]}
    return {"units": arm["units"], "exposures": arm["exposures"]} | events


def _differences(phase, report, expected):
    for name, arm in report["arms"].items():
        due = expected.get(name, {"units": 0, "events": {}})
        events = due["events"]
        due = {"units": due["units"], "exposures": events.get("exposure", (0, 0))[0]} | events
        found = counts_of(arm)
        for key in sorted(due.keys() | found.keys()):
            if found.get(key) != due.get(key):
                yield f"{phase.label(name)} {key}: {found.get(key)}, not {due.get(key)}"
                break
