"""A phase's `Summary` from the archive. A shard holds whole units, so the shards' sums add."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.preference import Preference, sum_preferences
from evenhand_analysis.aggregates.summary import Population, Summary
from evenhand_service.history import queries
from evenhand_service.history.cohorts import NEVER, Cohort, enrol, only_triggered, split_by_trigger
from evenhand_service.history.engine import Engine
from evenhand_service.history.event_counts import ArmEvents, Traffic
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.member_sums import MemberSums
from evenhand_service.history.shard_pairs import in_pairs
from evenhand_service.history.stored_members import enrolled
from evenhand_service.pipeline.archive.horizon import first_ms, history_horizon_ms, horizon_ms
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot


def summarize(
    engine: Engine,
    snapshot: Snapshot,
    spec: PhaseSpec,
    measures: dict[str, Measure],
    now_ms: int,
    *,
    whole: bool,
    members: MemberCache | None = None,
) -> Summary:
    """With `whole`, all that the live tier gives.

    Otherwise it has only the units and the measures' sums, in `exposed` and `triggered`. A cache of
    `members` makes that quicker from the second time on.
    """
    if members and spec.ended_ms is not None:
        members.discard_phase(spec.key)
    every = list(measures.values())
    counted = [each for each in every if not each.early]
    if whole:
        return _whole(engine, snapshot, spec, every, now_ms)
    sums = MemberSums(sorted(spec.labels), counted, now_ms, spec.ended_ms)
    fired = MemberSums(sorted(spec.labels), counted, now_ms, spec.ended_ms, fitted_by=sums)

    def add(engine: Engine, shard: Shard) -> None:
        with enrolled(engine, members, snapshot.manifest, shard, spec, counted, now_ms) as cohort:
            if cohort:
                add_members(engine, cohort, sums)
            if cohort and spec.trigger:
                add_members(engine, only_triggered(engine, cohort), fired)

    in_pairs(engine, phase_shards(snapshot, spec), add)
    exposed, triggered = sums.with_examples("exposed"), fired.with_examples("triggered")
    return Summary(_without_mixed(exposed), _without_mixed(triggered))


def phase_shards(snapshot: Snapshot, spec: PhaseSpec, *, covariates: bool = True) -> Iterator[Shard]:
    since_ms = (history_horizon_ms if covariates else horizon_ms)(
        spec.started_ms, snapshot.first_exposure_ms(spec.key)
    )
    return snapshot.shards(since_ms, spec.ended_ms + spec.grace_ms if spec.ended_ms else NEVER)


def each_shard(engine: Engine, shards: Iterable[Shard]) -> Iterator[None]:
    """Each turn of a loop over this has another shard as `events`."""
    for shard in shards:
        with engine.reading(shard):
            yield


def add_members(engine: Engine, cohort: Cohort, sums: MemberSums) -> None:
    sums.add_members(engine.batches(queries.totals(cohort, sums.totals)))
    if sums.observed:
        sums.add_observations(engine.batches(queries.observations(cohort, sums.observed)))


def _without_mixed(population: Population) -> Population:
    return Population({name: replace(arm, mixed_units=0) for name, arm in population.arms.items()})


class _Populations:
    """All the sums of one cohort's segments."""

    def __init__(
        self,
        spec: PhaseSpec,
        measures: list[Measure],
        now_ms: int,
        types: list[str],
        among: "_Populations | None" = None,
    ) -> None:
        fitted_by = among._sums if among else None
        self._sums: MemberSums = MemberSums(sorted(spec.labels), measures, now_ms, spec.ended_ms, fitted_by)
        self._events = ArmEvents(sorted(spec.labels), types)

    def add(self, engine: Engine, cohort: Cohort) -> None:
        add_members(engine, cohort, self._sums)
        self._events.add(engine.batches(queries.event_totals(cohort)))

    def plain(self, segment: str, *, early: bool = False) -> Population:
        return self._events.added_to(self._sums.population(segment, early=early), segment, early=early)

    def with_examples(self, segment: str) -> Population:
        return self._events.added_to(self._sums.with_examples(segment), segment)


def _whole(
    engine: Engine, snapshot: Snapshot, spec: PhaseSpec, measures: list[Measure], now_ms: int
) -> Summary:
    metrics = [*spec.metrics.values(), *(each.metric for each in measures)]
    read = {EXPOSURE, *(name for metric in metrics for name in metric.events)}
    types = sorted(read | {spec.credited_event} if spec.merges_rankings else read)
    counted = [each for each in measures if not each.early]
    exposed = _Populations(spec, measures, now_ms, types)
    by_trigger = _Populations(spec, counted, now_ms, types, among=exposed)
    linked = _Populations(
        spec, [each.plain for each in counted if not each.totals[0].warmup_ms], now_ms, types
    )
    traffic, preference = Traffic(types), Preference()
    since_ms = first_ms(spec.started_ms, snapshot.first_exposure_ms(spec.key))
    for _ in each_shard(engine, phase_shards(snapshot, spec)):
        traffic.add(engine.batches(queries.traffic(spec)))
        if cohort := enrol(engine, queries.reading(Cohort.of(spec, first_ms=since_ms), measures)):
            exposed.add(engine, cohort)
            if spec.trigger:
                by_trigger.add(engine, split_by_trigger(engine, cohort))
            if spec.merges_rankings:
                preference = sum(map(_preference, engine.batches(queries.preferences(cohort))), preference)
        if cohort := enrol(
            engine,
            queries.reading(
                Cohort.of(spec, linked=True, first_ms=since_ms), (each.plain for each in measures)
            ),
        ):
            linked.add(engine, cohort)
    return replace(
        traffic.summary(),
        exposed=exposed.with_examples("exposed"),
        early=exposed.plain("exposed", early=True),
        triggered=by_trigger.with_examples("triggered") if spec.trigger else Population(),
        untriggered=by_trigger.plain("untriggered") if spec.trigger else Population(),
        linked=linked.plain("exposed"),
        preference=preference,
    )


def _preference(batch: pa.RecordBatch) -> Preference:
    counts = np.column_stack([column.to_numpy() for column in batch.columns]).astype(float)
    return Preference(sum_preferences(np.zeros(len(batch), np.int64), 1, counts[:, :2], counts[:, 2:])[0])
