"""Enrolment for queries that read each exposure's time or properties, which the stored members lack."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_service.history import queries
from evenhand_service.history.cohorts import Cohort, only_triggered
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.stored_members import enrolled
from evenhand_service.history.summaries import phase_shards
from evenhand_service.pipeline.archive.snapshot import Snapshot


def each_cohort(
    engine: Engine,
    cache: MemberCache | None,
    snapshot: Snapshot,
    spec: PhaseSpec,
    measures: Sequence[Measure],
    now_ms: int,
    add: Callable[[Cohort], None],
    part: str | None = None,
) -> None:
    """Calls `add` with each shard's analysed members. With `part`, each event has that expression's value."""
    read = any(EXPOSURE in total.term.types for each in measures for total in each.totals)
    for shard in phase_shards(snapshot, spec):
        with enrolled(engine, cache, snapshot.manifest, shard, spec, [], now_ms) as found:
            if not found:
                continue
            cohort = queries.reading(replace(found, known={}), measures)
            table = f"select *{f', {part} as part' if part else ''} from events"
            columns = (*cohort.columns, "part") if part else cohort.columns
            cohort = replace(cohort, table=f"({table}) as with_parts", columns=columns)
            if read if cohort.condensed else cohort.columns:
                _store_exposures(engine, cohort)
                cohort = replace(cohort, condensed=False)
            cohort = only_triggered(engine, cohort) if spec.trigger else cohort
            # The exposures that count are in `shown`, so the engine need not read them again.
            add(replace(cohort, table=f"({table} where type <> 'exposure') as outcomes"))


def _store_exposures(engine: Engine, cohort: Cohort) -> None:
    """Replaces `shown` with a row for each of the members' exposures to the phase, with the carried columns.

    Reading `arms` is the slow part. Where each request is decided for all layers, all of a member's later
    exposures are to the phase, and their number proves it.
    """
    [counted] = engine.batches(
        f"select {'sum(weight)' if cohort.condensed else 'count(*)'} as due from shown"
    )
    exposures = f"""
        select unit_key, time_ms{cohort.carried} from {cohort.source} join {cohort.members} using (unit_key)
        where type = 'exposure' and time_ms >= exposed_ms and {cohort.before_end}"""
    if engine.store("shown", exposures) != (counted["due"][0].as_py() or 0):
        engine.store("shown", f"{exposures} and {cohort.arm} is not null")
