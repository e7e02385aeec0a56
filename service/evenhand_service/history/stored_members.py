"""Enrolment from a stored table, so that a query of a running phase need not scan all its exposures again.

Most of a query's time goes on reading `arms`, and on each member's history. Both are stored for the files of
past dates, and each query adds the rest: today's files, late arrivals and the inbox. The result is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath

import pyarrow as pa

from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.measures import (
    ANY_EARLIER,
    EXPOSURES,
    HISTORY_MS,
    MAX_SKEW_MS,
    Measure,
    PhaseSpec,
    Total,
)
from evenhand_analysis.formatting import DAY_MS
from evenhand_service.history import queries
from evenhand_service.history.cohorts import Cohort, enrol, find_members, find_skew
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import LocalTable, MemberCache, Stored
from evenhand_service.pipeline.archive.manifest import DatedFile, Manifest
from evenhand_service.pipeline.archive.snapshot import Shard

MIN_RECORDS = 1_000_000
"""A shard with fewer in its past dates is quick enough without."""
MAX_UNSTORED_SHARE = 0.1
"""When more of the past dates' records are missing from the stored table, it is made again."""
SMALL_SHARE = 1 / 32
"""Files below this share of the largest hold late events. They are soon merged, so they are not stored."""
_MERGED_MS = 2 * 3_600_000
"""By this long after a date ends, compaction has merged its files."""

_KNOWN = {
    Total(EXPOSURES): "exposures",
    Total(EXPOSURES, span="history"): "earlier_exposures",
    ANY_EARLIER: "earlier_events",
}
_HISTORY = [Total(EXPOSURES, span="history"), ANY_EARLIER]
_EXPOSURES = pa.schema(
    dict.fromkeys(("unit_key", "time_ms", "weight"), pa.int64())
    | {"arm": pa.int32(), "id": pa.string(), "request": pa.string()}
)
_HISTORIES = pa.schema(dict.fromkeys(("unit_key", "exposed_ms", "total_0", "total_1"), pa.int64()))
_EARLIEST = pa.schema(dict.fromkeys(("unit_key", "earliest_ms"), pa.int64()))


@contextmanager
def enrolled(
    engine: Engine,
    cache: MemberCache | None,
    manifest: Manifest,
    shard: Shard,
    spec: PhaseSpec,
    measures: list[Measure],
    now_ms: int,
) -> Iterator[Cohort | None]:
    """Reads the shard and enrols its units, for queries of these measures and no others."""
    if cache and spec.ended_ms is None and not spec.trigger:
        files = _Files(manifest, shard)
        # The table is made even if these measures cannot use it, so that it is ready for the next.
        stored = _stored(engine, cache, files, spec, now_ms)
        if stored and all(map(_suits, measures)) and not _is_superseded(engine, cache, files, stored):
            with engine.reading(files.without(stored.files)):
                exposures = cache.table(_EXPOSURES, _condensed_exposures(engine, spec))
                earliest = "select unit_key, min(time_ms) as earliest_ms from events group by unit_key"
                unstored = cache.table(_EARLIEST, engine.batches(earliest))
            with engine.reading(shard):
                cohort = _condensed(engine, spec, stored.exposures, exposures)
                yield queries.reading(_merge(engine, cohort, stored, unstored), measures)
            return
    with engine.reading(shard):
        yield enrol(engine, queries.reading(Cohort.of(spec), measures))


def _suits(measure: Measure) -> bool:
    """The stored table counts each member's exposures, but does not say when they were."""
    own = [total for total in measure.inputs if EXPOSURE in total.term.types]
    return not own or (not measure.metric.quantile and all(total in _KNOWN for total in own))


class _Files:
    """A shard's files by name, and shards of only some of them."""

    def __init__(self, manifest: Manifest, shard: Shard) -> None:
        self.manifest, self.shard = manifest, shard
        listed = {PurePosixPath(file.name).name: file for file in manifest.files}
        self.all: list[DatedFile] = [listed[PurePosixPath(uri).name] for uri in shard.uris]

    def only(self, names: frozenset[str]) -> Shard:
        others = frozenset(file.name for file in self.all) - names
        return replace(self.without(others), tail=self.shard.tail[:0], superseded=self.shard.superseded[:0])

    def without(self, names: frozenset[str]) -> Shard:
        shard, kept = self.shard, [index for index, file in enumerate(self.all) if file.name not in names]
        return replace(shard, paths=[shard.paths[i] for i in kept], uris=[shard.uris[i] for i in kept])


def _stored(engine: Engine, cache: MemberCache, files: _Files, spec: PhaseSpec, now_ms: int) -> Stored | None:
    midnight_ms = (now_ms - _MERGED_MS) // DAY_MS * DAY_MS
    past = {file.name: file.records for file in files.all if file.last_ms < midnight_ms}
    smallest = SMALL_SHARE * max(past.values(), default=0)
    past = {name: records for name, records in past.items() if records >= smallest}
    if (records := sum(past.values())) < MIN_RECORDS:
        return None
    rules, names = Cohort.of(spec).exposures, frozenset(past)
    cache.discard_stale(files.manifest)
    stored = cache.get(spec.key, rules, names)
    if not stored or sum(past[name] for name in names - stored.files) > MAX_UNSTORED_SHARE * records:
        with engine.reading(files.only(names)):
            exposures = cache.table(_EXPOSURES, _condensed_exposures(engine, spec))
            cohort = _condensed(engine, spec, exposures)
            find_skew(engine, cohort)
            # A later exposure may yet move an early event out of its unit's history, so those are left out.
            query = f"""
                select unit_key, exposed_ms, total_0, total_1
                from ({queries.totals(cohort, _HISTORY)}) as found
                anti join early_requests using (unit_key)"""
            stored = Stored(spec.key, rules, names, exposures, cache.table(_HISTORIES, engine.batches(query)))
        cache.put(stored)
    return stored


def _is_superseded(engine: Engine, cache: MemberCache, files: _Files, stored: Stored) -> bool:
    """Whether the inbox replaces rows of the stored files. It searches the others, which are fewer."""
    if not len(superseded := files.shard.superseded):
        return False
    sought = cache.table(superseded.schema, superseded.to_batches())
    with engine.reading(files.only(frozenset(file.name for file in files.all) - stored.files)):
        found = engine.store("found", f"select seq from events join {sought.sql} using (source, seq)")
    return found < len(superseded)


def _condensed(engine: Engine, spec: PhaseSpec, *exposures: LocalTable) -> Cohort:
    cohort = replace(Cohort.of(spec), condensed=True)
    engine.store("shown", " union all ".join(f"select * from {each.sql}" for each in exposures))
    find_members(engine, cohort)
    return cohort


def _condensed_exposures(engine: Engine, spec: PhaseSpec) -> Iterator[pa.RecordBatch]:
    """Each unit's exposures in its first hour, for the rule on clock skew, and a count of the rest."""
    cohort = Cohort.of(spec)
    engine.store("logged", f"select unit_key, time_ms, arm, id, request from {cohort.exposures}")
    soon = f"time_ms <= first_ms + {MAX_SKEW_MS}"
    query = f"""
        select unit_key, max(time_ms) as time_ms, count(*) as weight, arm, id, request from (
            select unit_key, time_ms, arm, case when {soon} then time_ms end as soon_ms,
                   case when {soon} then id end as id, case when {soon} then request end as request
            from logged join (
                select unit_key, min(time_ms) as first_ms from logged group by unit_key
            ) as firsts using (unit_key))
        group by unit_key, arm, soon_ms, id, request"""
    return engine.batches(query)


def _merge(engine: Engine, cohort: Cohort, stored: Stored, unstored: LocalTable) -> Cohort:
    """A stored history stands if the unit's first exposure does, and nothing has arrived from before it."""
    engine.store(
        "checked",
        f"""select enrolled.*, total_0, total_1,
                  coalesce(histories.exposed_ms = enrolled.exposed_ms
                           and coalesce(earliest_ms >= enrolled.exposed_ms, true), false) as stands
           from enrolled
           left join {stored.histories.sql} as histories on histories.unit_key = enrolled.unit_key
           left join {unstored.sql} as unstored on unstored.unit_key = enrolled.unit_key""",
    )
    columns = "unit_key, arm, exposed_ms, since_ms, mixed, segment, exposures"
    known = f"{columns}, total_0 as earlier_exposures, total_1 as earlier_events"
    members, skewed = f"select {known} from checked where stands", False
    if engine.store("others", f"select {columns} from checked where not stands"):
        # They are mostly new members, so the engine can skip the files from before their histories.
        [first] = engine.batches("select min(exposed_ms) as exposed_ms from others")
        since_s = (first["exposed_ms"][0].as_py() - HISTORY_MS) // 1000
        recent = f"(select * from events where time >= to_timestamp({since_s})) as recent"
        others = replace(cohort, members="others", source=recent)
        skewed = find_skew(engine, others)
        members += (
            f" union all select {known} from ({queries.totals(replace(others, skewed=skewed), _HISTORY)})"
        )
    engine.store("merged", members)
    return replace(cohort, members="merged", skewed=skewed, known=_KNOWN)
