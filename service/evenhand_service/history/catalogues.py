"""A coverage metric's `Catalogue` from the archive."""

import numpy as np
import pyarrow as pa

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_analysis.aggregates.catalogue import MAX_UNITS, Catalogue, catalogue_of
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_service.history import queries, terms
from evenhand_service.history.cohorts import only_triggered
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.stored_members import enrolled
from evenhand_service.history.summaries import phase_shards
from evenhand_service.pipeline.archive.keys import text_keys
from evenhand_service.pipeline.archive.snapshot import Snapshot


class _Sample:
    """An arm's units with the least keys, and their items. Keys are hashes, so the choice is at random."""

    def __init__(self) -> None:
        self.units: Ints = np.zeros(0, np.int64)
        self._pairs: list[Ints] = [np.zeros((2, 0), np.int64)]

    def add_units(self, keys: Ints) -> None:
        self.units = np.sort(np.append(self.units, keys))[:MAX_UNITS]

    def add_pairs(self, pairs: Ints) -> None:
        self._pairs.append(self._among(len(self.units), pairs))

    def pairs(self, units: int) -> Ints:
        """It also lets go of all others."""
        self._pairs = [self._among(units, np.hstack(self._pairs))]
        return self._pairs[0]

    def _among(self, units: int, pairs: Ints) -> Ints:
        return pairs[:, pairs[0] <= self.units[units - 1]] if units else pairs[:, :0]


def catalogue(
    engine: Engine,
    snapshot: Snapshot,
    spec: PhaseSpec,
    metric: Metric,
    now_ms: int,
    members: MemberCache | None,
) -> Catalogue:
    measure = Measure.all_for(metric)[metric.key]
    [total], samples = measure.totals, [_Sample() for _ in spec.labels]
    for shard in phase_shards(snapshot, spec):
        with enrolled(engine, members, snapshot.manifest, shard, spec, [measure], now_ms) as cohort:
            if not cohort:
                continue
            cohort = only_triggered(engine, cohort) if spec.trigger else cohort
            for batch in engine.batches(f"select unit_key, arm from {cohort.members}"):
                for arm, sample in enumerate(samples):
                    sample.add_units(batch["unit_key"].to_numpy()[batch["arm"].to_numpy() == arm])
            query = f"""
                select * from (
                    select distinct unit_key, arm, {terms.field(total.term)} as reached
                    from {queries.rows(cohort, [total])} where {queries.selects(cohort, total)})
                where reached is not null"""
            for batch in engine.batches(query, large=True):
                pairs = np.stack(
                    [batch["unit_key"].to_numpy(), text_keys(pa.chunked_array([batch["reached"]]))]
                )
                for arm, sample in enumerate(samples):
                    sample.add_pairs(pairs[:, batch["arm"].to_numpy() == arm])
        for sample in samples:
            sample.pairs(len(sample.units))
    units = min(len(sample.units) for sample in samples)
    found = (sample.pairs(units) for sample in samples)
    return catalogue_of(
        units, {arm: (own[0], own[1]) for arm, own in zip(sorted(spec.labels), found, strict=True)}
    )
