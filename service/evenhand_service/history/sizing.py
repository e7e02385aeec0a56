"""Sizing from the archive: what an experiment on all traffic would have gathered in some recent spans."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.sizing.duration import Horizon
from evenhand_service.history import queries
from evenhand_service.history.cohorts import Cohort, enrol
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_sums import MemberSums
from evenhand_service.history.sql import text
from evenhand_service.history.summaries import add_members, each_shard
from evenhand_service.pipeline.archive.horizon import history_horizon_ms
from evenhand_service.pipeline.archive.snapshot import Snapshot

LONGEST_MS = 28 * DAY_MS
_STRAY_SHARE = 0.002
_ARM = "everyone"


def horizons(engine: Engine, snapshot: Snapshot, metric: Metric, unit_type: str) -> list[Horizon]:
    """Spans that end at the archive's latest event, shortest first. Raises `InvalidInput`."""
    end_ms = snapshot.latest_ms + 1
    spans_ms = [end_ms - _start_ms(engine, snapshot, unit_type, end_ms)]
    # Spans under a day would show the time of day, not how people return.
    while len(spans_ms) < 2 or spans_ms[0] > 1.9 * DAY_MS:
        spans_ms.insert(0, spans_ms[0] // 2)
    measure = Measure.all_for(metric)[metric.key]
    sums = [MemberSums([_ARM], [measure], end_ms) for _ in spans_ms]
    for _ in each_shard(engine, snapshot.shards(history_horizon_ms(end_ms - spans_ms[-1], None), end_ms)):
        for span_ms, own in zip(spans_ms, sums, strict=True):
            spec = PhaseSpec("sized", unit_type, {_ARM: ""}, {"sized": metric}, "sized", end_ms - span_ms)
            arm = f"case when {_exposed(unit_type, spec.started_ms)} then 0 end"
            if cohort := enrol(
                engine, queries.reading(Cohort(spec, arm, first_ms=spec.started_ms), [measure])
            ):
                add_members(engine, cohort, own)

    everyone = [each.population("exposed").arms.get(_ARM, ArmSummary()) for each in sums]
    shorter = []
    for span_ms, summary in zip(spans_ms[:-1], everyone, strict=False):
        with suppress(InvalidInput):
            shorter.append(Horizon.of(span_ms / DAY_MS, summary, metric))
    longest = Horizon.of(spans_ms[-1] / DAY_MS, everyone[-1], metric)
    if shorter and spans_ms[-1] < LONGEST_MS - DAY_MS:
        # It reaches back to when traffic began, whereas an experiment that starts now has that as history.
        left = min(each.left_by_adjustment for each in (shorter[-1], longest))
        longest = replace(longest, left_by_adjustment=left)
    return [*shorter, longest]


def _exposed(unit_type: str, since_ms: int) -> str:
    """Every request counts as an exposure, whichever phases it named."""
    return f"type = 'exposure' and not repeat and unit_type = {text(unit_type)} and time_ms >= {since_ms}"


def _start_ms(engine: Engine, snapshot: Snapshot, unit_type: str, end_ms: int) -> int:
    """When traffic began, at most LONGEST_MS ago. A few backdated exposures do not make it seem older."""
    start_ms = end_ms - LONGEST_MS
    by_second = np.zeros(LONGEST_MS // 1000, np.int64)
    query = f"""
        select cast(floor((time_ms - ({start_ms})) / 1e3) as int) as elapsed_s, count(*) as exposures
        from events where {_exposed(unit_type, start_ms)} and time_ms < {end_ms} group by 1"""
    for _ in each_shard(engine, snapshot.shards(start_ms, end_ms)):
        for batch in engine.batches(query):
            by_second[batch["elapsed_s"].to_numpy()] += batch["exposures"].to_numpy()
    running = by_second.cumsum()
    if not running[-1]:
        raise InvalidInput(f"The archive has no recent exposures of the unit type {unit_type}.")
    return start_ms + 1000 * int(np.searchsorted(running, _STRAY_SHARE * running[-1], side="right"))
