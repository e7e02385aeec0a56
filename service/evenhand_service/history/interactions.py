"""The primary metric by the units' arms in every concurrent experiment."""

from collections import defaultdict

from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.moments import Moments
from evenhand_analysis.aggregates.outliers import MomentsBySize
from evenhand_analysis.aggregates.plain_sums import sums_by_size
from evenhand_analysis.aggregates.summary import NO_VALUE, ArmSummary, Breakdown, Interactions, Population
from evenhand_analysis.aggregates.unit_variables import unit_variables
from evenhand_service.history import queries
from evenhand_service.history.adjustments import read_totals
from evenhand_service.history.cohorts import NEVER, only_triggered
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.member_sums import closed
from evenhand_service.history.other_arms import other_arms
from evenhand_service.history.shard_pairs import in_pairs
from evenhand_service.history.stored_members import enrolled
from evenhand_service.history.summaries import phase_shards
from evenhand_service.pipeline.archive.horizon import first_ms
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot


def interactions(
    engine: Engine,
    snapshot: Snapshot,
    spec: PhaseSpec,
    others: list[PhaseSpec],
    now_ms: int,
    members: MemberCache | None = None,
) -> Interactions:
    """It leaves out the `others` that are of another unit type, merge rankings, or share no unit or time."""
    metric, arms = spec.metrics[spec.primary], sorted(spec.labels)
    since_ms = _first_ms(snapshot, spec)
    others = [
        each
        for each in others
        if (each.key != spec.key and each.unit_type == spec.unit_type and not each.merges_rankings)
        and max(since_ms, _first_ms(snapshot, each)) < min(spec.ended_ms or NEVER, each.ended_ms or NEVER)
    ]
    if metric.quantile or not others:
        return {}
    measure = Measure.all_for(metric)[metric.key]
    sums: list[dict[int, MomentsBySize]] = [defaultdict(MomentsBySize) for _ in others]

    def add(engine: Engine, shard: Shard) -> None:
        with enrolled(engine, members, snapshot.manifest, shard, spec, [measure], now_ms) as cohort:
            if not cohort:
                return
            totals = queries.totals(
                only_triggered(engine, cohort) if spec.trigger else cohort, measure.totals
            )
            elsewhere = other_arms(cohort, others, since_ms)
            query = f"select * from ({totals}) as own left join {elsewhere} using (unit_key)"
            for batch in engine.batches(query):
                batch = batch.filter(closed(measure, batch, spec.ended_ms, now_ms))
                found = read_totals(batch, measure.totals)
                variables = unit_variables(metric, [found[total] for total in measure.totals])
                for index, own in enumerate(sums):
                    segments = batch[f"other_{index}"].fill_null(-1).to_numpy() + 1
                    cells = segments * len(arms) + batch["arm"].to_numpy()
                    for cell, each in sums_by_size(metric, cells, variables).items():
                        own[cell] += each

    in_pairs(engine, phase_shards(snapshot, spec), add)
    return {
        other.key: _breakdown(metric.key, arms, [NO_VALUE, *sorted(other.labels)], own)
        for other, own in zip(others, sums, strict=True)
        if max(own, default=0) >= len(arms)
    }


def _first_ms(snapshot: Snapshot, spec: PhaseSpec) -> int:
    return first_ms(spec.started_ms, snapshot.first_exposure_ms(spec.key))


def _breakdown(key: str, arms: list[str], segments: list[str], sums: dict[int, MomentsBySize]) -> Breakdown:
    """Without outliers, since one bot would hide every interaction."""
    outliers, values = (
        sum(sums.values(), MomentsBySize()).outlying_bands(),
        defaultdict[str, Population](Population),
    )
    for cell, own in sorted(sums.items()):
        segment, arm = divmod(cell, len(arms))
        moments = Moments(own.without(outliers))
        values[segments[segment]].arms[arms[arm]] = ArmSummary(moments.units, moments={key: moments})
    return Breakdown(dict(values))
