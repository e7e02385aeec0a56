"""A bandit's `Summary` from the archive. SQL credits events to decisions, and their weighted sums are taken
a batch of units at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from evenhand.config.metrics import BUILT_IN, DEFAULT_CAP, Term
from evenhand.durations import DAY_MS
from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.decisions import (
    REWARD,
    BanditSums,
    Rows,
    WeightedSums,
    decision_sums,
    weighted_quantiles,
    weighted_sums,
)
from evenhand_analysis.aggregates.histogram import bucket_of
from evenhand_analysis.aggregates.measures import MAX_SKEW_MS, Measure, PhaseSpec
from evenhand_analysis.aggregates.summary import NO_VALUE, Summary
from evenhand_analysis.aggregates.unit_variables import unit_variables
from evenhand_service.history import filters, queries, terms
from evenhand_service.history.decisions import Decisions, context_columns, with_contexts
from evenhand_service.history.engine import Engine
from evenhand_service.history.event_counts import Traffic
from evenhand_service.history.sql import since
from evenhand_service.history.summaries import each_shard, phase_shards
from evenhand_service.pipeline.archive.snapshot import Snapshot

MAX_PERIODS = 100
SHOWN_CONTEXTS = 20
_PERIODS_S = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 12 * 3600)


def summarize_bandit(
    engine: Engine, snapshot: Snapshot, spec: PhaseSpec, now_ms: int, since_ms: int = 0
) -> Summary:
    assert spec.bandit
    latency = BUILT_IN["latency_p95"]
    measures = {latency.key: Measure.all_for(latency)[latency.key]} | spec.per_request
    means = [each for each in measures.values() if not each.metric.quantile]
    quantiles = [each for each in measures.values() if each.metric.quantile]
    filtered = any(total.term.filters for each in measures.values() for total in each.totals)
    columns = filters.COLUMNS if filtered else ("dimensions",) * bool(spec.bandit.context)
    decisions = Decisions(snapshot, spec, since_ms)
    period_ms = _period_ms(min(now_ms, spec.ended_ms or now_ms) - decisions.since_ms)
    sums = BanditSums(
        measures={key: WeightedSums() for key in (REWARD, *(each.key for each in means))},
        quantiles={each.key: {} for each in quantiles},
    )
    for _ in each_shard(engine, decisions.shards()):
        if not engine.store("decisions", decisions.query(columns)):
            continue
        for table in _whole_units(engine.batches(_rows(decisions, spec, means))):
            sums += _sums(table, spec, means, period_ms)
        for measure in quantiles:
            for table in _whole_units(engine.batches(_observations(decisions, spec, measure))):
                found = weighted_quantiles(_rows_of(table, spec), bucket_of(table["value"].to_numpy()))
                sums += BanditSums(
                    quantiles={measure.key: dict(zip(sorted(spec.labels), found, strict=True))}
                )
        for batch in engine.batches(_uncredited(decisions, spec)):
            sums += BanditSums(**batch.to_pylist()[0])
    largest = sorted(sums.contexts, key=lambda name: (-sums.contexts[name].draws.decisions.sum(), name))
    contexts = {name: sums.contexts[name] for name in largest[:SHOWN_CONTEXTS]}
    traffic = Traffic([spec.credited_event])
    # While the phase runs, the live tier counts the events of unassigned units.
    for _ in each_shard(engine, phase_shards(snapshot, spec, covariates=False) if spec.ended_ms else ()):
        traffic.add(engine.batches(queries.traffic(spec)))
    return replace(traffic.summary(), bandit=replace(sums, contexts=contexts))


def _period_ms(span_ms: int) -> int:
    fitting = (1000 * each for each in _PERIODS_S if span_ms <= MAX_PERIODS * 1000 * each)
    return next(fitting, -(-span_ms // (MAX_PERIODS * DAY_MS)) * DAY_MS)


def _terms(means: Sequence[Measure]) -> dict[Term, str]:
    """Each with its column's name."""
    every = dict.fromkeys(total.term for each in means for total in each.totals)
    return {term: f"total_{index}" for index, term in enumerate(every)}


def _rows(decisions: Decisions, spec: PhaseSpec, means: Sequence[Measure]) -> str:
    """Each decision with its reward, its context and its totals, in order of units."""
    assert spec.bandit
    names, named = spec.bandit.context, _terms(means)
    source = with_contexts(decisions.rewarded(spec.credited_event), names, 5 * SHOWN_CONTEXTS)
    context = ", ".join(f"nullif({name}, '')" for name in context_columns(names))
    columns = [f"case when listed then concat_ws(', ', {context}) end as context"] * bool(names)
    totals = ""
    if named:
        carried = filters.COLUMNS if any(term.filters for term in named) else ()
        key = "unit_key, request, decided_ms"
        own = "".join(f", {name}" for name in carried)
        events = decisions.credited((name for term in named for name in term.types), carried)
        aggregates = ", ".join(
            f"{terms.aggregate(term)} filter (where {terms.selects(term)}) as {name}"
            for term, name in named.items()
        )
        totals = f"""left join (
            select {key}, {aggregates} from (
                select {key}, type, value{own} from {events} union all
                select {key}, '{EXPOSURE}' as type, 1e0 as value{own} from decisions)
            group by {key}) as totals using ({key})"""
        columns += [f"cast(coalesce({name}, 0) as double) as {name}" for name in named.values()]
    return f"""
        select {", ".join(["unit_key, arm, propensity, decided_ms, reward", *columns])}
        from {source} as rewarded {totals} order by unit_key"""


def _observations(decisions: Decisions, spec: PhaseSpec, measure: Measure) -> str:
    [total] = measure.totals
    events = decisions.credited(total.term.types, filters.COLUMNS if total.term.filters else ())
    warm = f"decided_ms >= {spec.started_ms + total.warmup_ms}" if total.warmup_ms else "true"
    return f"""
        select unit_key, arm, propensity, value from {events}
        where {terms.selects(total.term)} and {warm} order by unit_key"""


def _uncredited(decisions: Decisions, spec: PhaseSpec) -> str:
    """A reward for a request that the bandit had no part in is no fault, so any exposure matches."""
    until = f"time_ms < {spec.ended_ms}" if spec.ended_ms else "true"
    return f"""
        select * from (select count(*) as unweighted from decisions where propensity is null) as exposures
        cross join (
            select count(*) as rewards, count(*) - count(known) as unmatched_rewards
            from {decisions.outcomes([spec.credited_event])} as outcomes
            join (select unit_key, min(decided_ms) as first_ms from decisions group by unit_key) as members
                using (unit_key)
            left join (
                select distinct unit_key, id as request, true as known from events
                where type = '{EXPOSURE}' and {since(decisions.since_ms - MAX_SKEW_MS)}
            ) as requests using (unit_key, request)
            where time_ms >= first_ms and {until}) as rewards"""


def _whole_units(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Cuts batches that are in order of units so that no unit is split."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        keys = batch["unit_key"].to_numpy()
        if last := int(np.searchsorted(keys, keys[-1])):
            yield pa.Table.from_batches([*held, batch.slice(0, last)])
            held = []
        held.append(batch.slice(last))
    if held:
        yield pa.Table.from_batches(held)


def _rows_of(table: pa.Table, spec: PhaseSpec) -> Rows:
    units, arms, propensities = (table[name].to_numpy() for name in ("unit_key", "arm", "propensity"))
    return Rows(units, arms, propensities, len(spec.labels))


def _sums(table: pa.Table, spec: PhaseSpec, means: Sequence[Measure], period_ms: int) -> BanditSums:
    assert spec.bandit
    rows, times_ms = _rows_of(table, spec), table["decided_ms"].to_numpy()
    removals = sorted(spec.bandit.removed_ms.values())
    open_arms = len(spec.labels) - np.searchsorted(removals, times_ms, side="right")
    contexts = {}
    if spec.bandit.context:
        coded = table["context"].combine_chunks().dictionary_encode()
        codes = coded.indices.fill_null(-1).to_numpy()
        contexts = {name or NO_VALUE: codes == code for code, name in enumerate(coded.dictionary.to_pylist())}
    found = decision_sums(
        rows, open_arms, table["reward"].to_numpy(), times_ms // period_ms * period_ms, contexts
    )
    named = _terms(means)
    for measure in means:
        y, d = _variables(measure, [table[named[total.term]].to_numpy() for total in measure.totals])
        warmup_ms = measure.totals[0].warmup_ms
        if len(warm := np.flatnonzero((times_ms >= spec.started_ms + warmup_ms) | (not warmup_ms))):
            own = weighted_sums(rows.take(warm), open_arms[warm], y[warm], d[warm])
            found += BanditSums(measures={measure.key: own})
    return found


def _variables(measure: Measure, totals: Sequence[Floats]) -> list[Floats]:
    """A request stands in for the unit, so a metric's cap is for each request."""
    cap = None if measure.metric.sums_values else DEFAULT_CAP
    return unit_variables(measure.metric, totals, cap=cap).columns[:2]
