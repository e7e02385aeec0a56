"""A running phase's predictions and caps, for the measures that the live tier keeps."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.moments import AutomaticCap
from evenhand_service.history import queries
from evenhand_service.history.adjustments import Adjustments, Rows
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.member_sums import closed, inputs
from evenhand_service.history.spool import Spool
from evenhand_service.history.stored_members import enrolled
from evenhand_service.history.summaries import phase_shards
from evenhand_service.pipeline.archive.predictions import Predictions
from evenhand_service.pipeline.archive.snapshot import Snapshot

ByShard = Iterator[tuple[tuple[int, ...], Predictions]]
"""With each shard's partitions. One whose members have no covariates is left out."""


def predict(
    engine: Engine, snapshot: Snapshot, spec: PhaseSpec, now_ms: int, members: MemberCache | None = None
) -> tuple[dict[str, AutomaticCap], ByShard]:
    """The caps and the predictions: the very ones that a summary of the same snapshot would use."""
    measures = [each for each in spec.live.values() if each.adjusted]
    wanted, spool, shards = inputs(measures), Spool(), []
    adjustments = Adjustments(measures, wanted, now_ms, partial(closed, ended_ms=None, now_ms=now_ms))
    for shard in phase_shards(snapshot, spec) if measures else ():
        with enrolled(engine, members, snapshot.manifest, shard, spec, measures, now_ms) as cohort:
            earlier = len(spool)
            for batch in engine.batches(queries.totals(cohort, wanted)) if cohort else ():
                adjustments.add(batch)
                spool.append(batch)
            shards += [shard.partitions] * (len(spool) - earlier)

    def by_shard() -> ByShard:
        for partitions, own in groupby(zip(shards, spool.drain(), strict=True), key=itemgetter(0)):
            batches = (Rows(batch, wanted) for _, batch in own)
            parts = [
                (rows.batch["unit_key"].to_numpy(), [adjustments.covariates(each, rows) for each in measures])
                for rows in batches
            ]
            keys = np.concatenate([keys for keys, _ in parts])
            order, covariates = np.argsort(keys), {}
            for index, measure in enumerate(measures):
                columns = zip(*(found[index] for _, found in parts), strict=True)
                covariates[measure.key] = [np.concatenate(each)[order] for each in columns]
            if used := {key: own for key, own in covariates.items() if any(map(np.any, own))}:
                yield partitions, Predictions(keys[order], used)

    return adjustments.caps, by_shard()
