"""Enrolment for queries that read each exposure's time or properties, which the stored members lack."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_service.history import queries
from evenhand_service.history.cohorts import Cohort, only_triggered, store_exposures
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.shard_pairs import in_pairs
from evenhand_service.history.stored_members import enrolled
from evenhand_service.history.summaries import phase_shards
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot


def each_cohort(
    engine: Engine,
    cache: MemberCache | None,
    snapshot: Snapshot,
    spec: PhaseSpec,
    measures: Sequence[Measure],
    now_ms: int,
    add: Callable[[Engine, Cohort], None],
    part: str | None = None,
) -> None:
    """Calls `add` with each shard's analysed members. With `part`, each event has that expression's value."""
    read = any(EXPOSURE in total.term.types for each in measures for total in each.totals)

    def work(engine: Engine, shard: Shard) -> None:
        with enrolled(engine, cache, snapshot.manifest, shard, spec, [], now_ms) as found:
            if not found:
                return
            cohort = queries.reading(replace(found, known={}), measures)
            table = f"select *{f', {part} as part' if part else ''} from events"
            columns = (*cohort.columns, "part") if part else cohort.columns
            cohort = replace(cohort, table=f"({table}) as with_parts", columns=columns)
            if read if cohort.condensed else cohort.columns:
                cohort = store_exposures(engine, cohort)
            cohort = only_triggered(engine, cohort) if spec.trigger else cohort
            # The exposures that count are in `shown`, so the engine need not read them again.
            add(engine, replace(cohort, table=f"({table} where type <> 'exposure') as outcomes"))

    in_pairs(engine, phase_shards(snapshot, spec), work)
