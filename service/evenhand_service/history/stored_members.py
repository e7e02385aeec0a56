"""Enrolment from a stored table, so that a query of a running phase need not scan all its exposures again.

Most of a query's time goes on exposures: their `arms`, their `dimensions`, and their counts before the phase.
All are stored for the files of past dates, and each query adds the rest: today's files, late arrivals and the
inbox. The result is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.durations import DAY_MS
from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.measures import (
    EXPOSURES,
    HISTORY_SPANS,
    MAX_SKEW_MS,
    Measure,
    PhaseSpec,
    Total,
)
from evenhand_service.history import queries
from evenhand_service.history.cohorts import Cohort, enrol, find_members, find_skew
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import LocalTable, MemberCache, Stored
from evenhand_service.history.sql import since
from evenhand_service.pipeline.archive.horizon import first_ms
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

_REQUESTS = {
    f"requests_{index}": Total(EXPOSURES, span, "history") for index, span in enumerate(HISTORY_SPANS)
}
_KNOWN = {Total(EXPOSURES): "exposures"} | {total: name for name, total in _REQUESTS.items()}
_EXPOSURES = pa.schema(
    dict.fromkeys(("unit_key", "time_ms", "weight"), pa.int64())
    | {"arm": pa.int32(), "id": pa.string(), "request": pa.string(), "dimensions": pa.list_(pa.string())}
)
_TIMES = pa.schema(dict.fromkeys(("unit_key", "time_ms"), pa.int64()))
_COUNTS = pa.schema(dict.fromkeys(("unit_key", *_REQUESTS), pa.int64()))


@contextmanager
def enrolled(
    engine: Engine,
    cache: MemberCache | None,
    manifest: Manifest,
    shard: Shard,
    spec: PhaseSpec,
    measures: list[Measure],
    now_ms: int,
    *,
    with_dimensions: bool = False,
) -> Iterator[Cohort | None]:
    """Reads the shard and enrols its units, for queries of these measures and no others."""
    archived_ms = first_ms(spec.started_ms, manifest.first_exposures_ms.get(spec.key))
    since_ms = first_ms(archived_ms, pc.min(shard.tail["time"].cast(pa.int64())).as_py())
    cohort = queries.reading(
        replace(Cohort.of(spec, first_ms=since_ms), with_dimensions=with_dimensions), measures
    )
    if cache and spec.ended_ms is None and not spec.trigger:
        files = _Files(manifest, shard)
        # The table is made even if these measures cannot use it, so that it is ready for the next.
        stored = _stored(engine, cache, files, cohort, now_ms)
        if stored and all(map(_suits, measures)) and not _is_superseded(engine, cache, files, stored):
            with engine.reading(files.without(stored.files)):
                exposures = cache.table(_EXPOSURES, _condensed_exposures(engine, cohort))
                earliest = f"""
                    select unit_key, min(time_ms) as time_ms from events
                    where type <> 'exposure' and {since(since_ms - MAX_SKEW_MS)} group by unit_key"""
                outcomes = cache.table(_TIMES, engine.batches(earliest))
                requests = _requests(engine, cache, cohort)
            with engine.reading(shard):
                cohort = _condensed(engine, cohort, stored.exposures, exposures)
                yield _merge(engine, cohort, stored, outcomes, requests)
            return
    with engine.reading(shard):
        yield enrol(engine, cohort)


def _suits(measure: Measure) -> bool:
    """The stored table counts each member's exposures, but does not say when they were."""
    own = [total for total in measure.totals if EXPOSURE in total.term.types]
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


def _stored(engine: Engine, cache: MemberCache, files: _Files, cohort: Cohort, now_ms: int) -> Stored | None:
    midnight_ms = (now_ms - _MERGED_MS) // DAY_MS * DAY_MS
    past = {file.name: file.records for file in files.all if file.last_ms < midnight_ms}
    smallest = SMALL_SHARE * max(past.values(), default=0)
    past = {name: records for name, records in past.items() if records >= smallest}
    if (records := sum(past.values())) < MIN_RECORDS:
        return None
    spec, names = cohort.spec, frozenset(past)
    rules = f"{Cohort.of(spec).exposures} {spec.started_ms}"
    cache.discard_stale(files.manifest)
    stored = cache.get(spec.key, rules, names)
    if not stored or sum(past[name] for name in names - stored.files) > MAX_UNSTORED_SHARE * records:
        with engine.reading(files.only(names)):
            exposures = cache.table(_EXPOSURES, _condensed_exposures(engine, cohort))
            find_skew(engine, _condensed(engine, cohort, exposures))
            # A later exposure may yet name an early event's request, so those members are left out.
            query = """select unit_key, exposed_ms as time_ms
                       from enrolled anti join early_requests using (unit_key)"""
            unskewed = cache.table(_TIMES, engine.batches(query))
            stored = Stored(spec.key, rules, names, exposures, unskewed, _requests(engine, cache, cohort))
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


def _requests(engine: Engine, cache: MemberCache, cohort: Cohort) -> LocalTable:
    return cache.table(_COUNTS, engine.batches(queries.history(cohort, _REQUESTS, everyone=True)))


def _condensed(engine: Engine, cohort: Cohort, *exposures: LocalTable) -> Cohort:
    cohort = replace(cohort, condensed=True)
    engine.store("shown", " union all ".join(f"select * from {each.sql}" for each in exposures))
    find_members(engine, cohort)
    return cohort


def _condensed_exposures(engine: Engine, cohort: Cohort) -> Iterator[pa.RecordBatch]:
    """Each unit's exposures in its first hour, for the rule on clock skew, and a count of the rest."""
    engine.store("logged", f"select unit_key, time_ms, arm, id, request, dimensions from {cohort.exposures}")
    soon = f"time_ms <= first_ms + {MAX_SKEW_MS}"
    query = f"""
        select unit_key, max(time_ms) as time_ms, count(*) as weight, arm, id, request,
               min(dimensions) filter (where is_first) as dimensions from (
            select unit_key, time_ms, arm, case when {soon} then time_ms end as soon_ms,
                   case when {soon} then id end as id, case when {soon} then request end as request,
                   dimensions, time_ms = first_ms as is_first
            from logged join (
                select unit_key, min(time_ms) as first_ms from logged group by unit_key
            ) as firsts using (unit_key))
        group by unit_key, arm, soon_ms, id, request"""
    return engine.batches(query)


def _merge(
    engine: Engine, cohort: Cohort, stored: Stored, outcomes: LocalTable, requests: LocalTable
) -> Cohort:
    """`outcomes` has each unit's earliest in the files that are not stored, and `requests` their counts."""
    unchecked = f"""
        select enrolled.* from enrolled
        left join {stored.unskewed.sql} as unskewed on unskewed.unit_key = enrolled.unit_key
        left join {outcomes.sql} as outcomes on outcomes.unit_key = enrolled.unit_key
        where unskewed.time_ms is distinct from exposed_ms or outcomes.time_ms < exposed_ms"""
    skewed = False
    if engine.store("unchecked", unchecked):
        # They are mostly new members, so the engine can skip the files from before them.
        [first] = engine.batches("select min(exposed_ms) as exposed_ms from unchecked")
        skewed = find_skew(
            engine, replace(cohort, members="unchecked", first_ms=first["exposed_ms"][0].as_py())
        )
    started_ms, names = cohort.spec.started_ms, ", ".join(_REQUESTS)
    known = f"""
        select unit_key, exposures, {names} from enrolled left join (
            select unit_key, {", ".join(f"cast(sum({name}) as bigint) as {name}" for name in _REQUESTS)}
            from (select * from {stored.requests.sql} union all select * from {requests.sql})
            group by unit_key
        ) as requests using (unit_key) where exposed_ms >= {started_ms}"""
    if engine.store("backdated", f"select * from enrolled where exposed_ms < {started_ms}"):
        own = queries.history(replace(cohort, members="backdated"), _REQUESTS)
        known += f""" union all select unit_key, exposures, {names}
                      from backdated left join ({own}) as requests using (unit_key)"""
    engine.store("known", known)
    return replace(cohort, skewed=skewed, known=_KNOWN)
