"""Enrolment from a stored table, so that a query of a running phase need not scan all its exposures again.

Most of a query's time goes on exposures: their `arms`, their `dimensions`, and their counts before the phase.
All are stored for the files of past dates, and each query adds the rest: today's files, late arrivals and the
inbox. The result is exact.
"""

import hashlib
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
from evenhand_service.history.cohorts import NEVER, Cohort, enrol, find_members, find_skew, store_exposures
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import LocalTable, MemberCache, Members, Stored
from evenhand_service.history.sql import before, since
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
_LAYOUT = 1
"""Raise it when the tables' contents change, so that those of an earlier release are made again."""


def _integers(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(("unit_key", *names), pa.int64())


_ENROLLED = pa.schema(
    _integers("exposed_ms", "exposures")
    | {"arm": pa.int32(), "mixed": pa.bool_(), "dimensions": pa.list_(pa.string())}
)
_FIRST_HOUR = pa.schema(_integers("time_ms") | {"id": pa.string(), "request": pa.string()})
_EARLY = pa.schema(_integers("first_ms", "last_ms"))
_COUNTS = pa.schema(_integers(*_REQUESTS))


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
        stored = _stored(engine, cache, files, cohort, now_ms)
        if stored and not _is_superseded(engine, cache, files, stored):
            with engine.reading(files.without(stored.files)):
                recent = _members(engine, cache, cohort, stored.members)
            with engine.reading(shard):
                cohort = _merge(engine, cohort, stored.members, recent)
                yield cohort if all(map(_suits, measures)) else store_exposures(engine, cohort)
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
    # It is hashed because it may hold the keys of units.
    rules = hashlib.sha256(f"{_LAYOUT} {Cohort.of(spec).exposures} {spec.started_ms}".encode()).hexdigest()
    cache.discard_stale(files.manifest)
    stored = cache.get(spec.key, rules, names)
    if not stored or sum(past[name] for name in names - stored.files) > MAX_UNSTORED_SHARE * records:
        with engine.reading(files.only(names)):
            stored = Stored(spec.key, rules, names, _members(engine, cache, cohort))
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


def _members(engine: Engine, cache: MemberCache, cohort: Cohort, stored: Members | None = None) -> Members:
    """From the files that are being read. No hour counts as a member's first if `stored` has an earlier."""
    record = "hash(source, seq) as record"
    engine.store("shown", f"select unit_key, time_ms, arm, {record} from {cohort.exposures}")
    find_members(engine, cohort)
    firsts = "enrolled"
    if stored:
        firsts = f"""(
            select enrolled.* from {stored.enrolled.sql} as old right join enrolled using (unit_key)
            where old.exposed_ms is null or enrolled.exposed_ms <= old.exposed_ms + {MAX_SKEW_MS})"""
    # Most exposures are later, and to read the others again is quicker than to keep the texts of all.
    engine.store(
        "soon",
        f"""select unit_key, record, time_ms = exposed_ms and shown.arm = firsts.arm as is_first
            from shown join {firsts} as firsts using (unit_key)
            where time_ms <= exposed_ms + {MAX_SKEW_MS}""",
    )
    engine.store(
        "soon_texts",
        f"""select unit_key, time_ms, id, request, dimensions, is_first from (
                select *, {record} from events where type = 'exposure' and {since(cohort.first_ms)}
            ) join soon using (unit_key, record)""",
    )
    enrolled = f"""
        select {", ".join(_ENROLLED.names)} from (
            select unit_key, min(dimensions) as dimensions from soon_texts where is_first group by unit_key
        ) right join enrolled using (unit_key)"""
    first_hour = (
        f"select {', '.join(_FIRST_HOUR.names)} from soon_texts where coalesce(id, request) is not null"
    )
    early = f"""
        select unit_key, min(time_ms) as first_ms, max(time_ms) as last_ms
        from events left join enrolled using (unit_key)
        where type <> 'exposure' and request is not null and {since(cohort.spec.started_ms - MAX_SKEW_MS)}
          and time_ms < coalesce(exposed_ms, {NEVER})
        group by unit_key"""
    return Members(
        cache.table(_ENROLLED, engine.batches(enrolled)),
        cache.table(_FIRST_HOUR, engine.batches(first_hour)),
        cache.table(_EARLY, engine.batches(early)),
        cache.table(_COUNTS, engine.batches(queries.history(cohort, _REQUESTS, everyone=True))),
    )


def _merge(engine: Engine, cohort: Cohort, stored: Members, recent: Members) -> Cohort:
    """Stores the tables `enrolled` and `known`, as if all the files had been read together."""
    old, new = stored.enrolled.sql, recent.enrolled.sql
    engine.store(
        "enrolled",
        f"""select unit_key,
                   case when old.exposed_ms < new.exposed_ms then old.arm
                        when new.exposed_ms < old.exposed_ms then new.arm
                        else least(old.arm, new.arm) end as arm,
                   least(old.exposed_ms, new.exposed_ms) as exposed_ms,
                   least(old.exposed_ms, new.exposed_ms) as since_ms,
                   coalesce(old.mixed or new.mixed or old.arm <> new.arm, false) as mixed,
                   'exposed' as segment, coalesce(old.exposures, 0) + coalesce(new.exposures, 0) as exposures,
                   old.exposed_ms is null or new.exposed_ms <= old.exposed_ms as is_new
            from {old} as old full join {new} as new using (unit_key)""",
    )
    # Lists are slow to join, so only those of the few members whose first exposure may be new are compared.
    renewed = "(select unit_key, arm, exposed_ms from enrolled where is_new) as renewed"
    engine.store(
        "renewed_dimensions",
        f"""select unit_key, min(dimensions) as dimensions
            from {_both(stored.enrolled, recent.enrolled)} join {renewed} using (unit_key, arm, exposed_ms)
            group by unit_key""",
    )
    dimensions = f"""(
        select unit_key, dimensions from {old} anti join renewed_dimensions using (unit_key)
        union all select * from renewed_dimensions)"""
    first_hour = _both(stored.first_hour, recent.first_hour)
    cohort = replace(cohort, condensed=first_hour, stored_dimensions=dimensions, known=_KNOWN)
    _store_known(engine, cohort, _both(stored.requests, recent.requests))
    return replace(cohort, skewed=_find_skew(engine, cohort, _both(stored.early, recent.early)))


def _both(stored: LocalTable, recent: LocalTable) -> str:
    return f"(select * from {stored.sql} union all select * from {recent.sql})"


def _find_skew(engine: Engine, cohort: Cohort, early: str) -> bool:
    """Only the few members that may have an outcome in the hour before their first exposure are searched."""
    suspects = f"""
        select * from enrolled where exposed_ms < {cohort.spec.started_ms} or unit_key in (
            select unit_key from {early} join enrolled using (unit_key)
            where first_ms < exposed_ms and last_ms >= exposed_ms - {MAX_SKEW_MS})"""
    if not engine.store("suspects", suspects):
        return False
    [span] = engine.batches("select min(exposed_ms), max(exposed_ms) from suspects")
    since_ms, until_ms = (column[0].as_py() for column in span.columns)
    table = f"(select * from events where {before(until_ms)})"
    return find_skew(engine, replace(cohort, members="suspects", table=table, first_ms=since_ms))


def _store_known(engine: Engine, cohort: Cohort, requests: str) -> None:
    started_ms, names = cohort.spec.started_ms, ", ".join(_REQUESTS)
    known = f"""
        select unit_key, exposures, {names} from enrolled left join (
            select unit_key, {", ".join(f"cast(sum({name}) as bigint) as {name}" for name in _REQUESTS)}
            from {requests} group by unit_key
        ) as requests using (unit_key) where exposed_ms >= {started_ms}"""
    if engine.store("backdated", f"select * from enrolled where exposed_ms < {started_ms}"):
        own = queries.history(replace(cohort, members="backdated"), _REQUESTS)
        known += f""" union all select unit_key, exposures, {names}
                      from backdated left join ({own}) as requests using (unit_key)"""
    engine.store("known", known)
