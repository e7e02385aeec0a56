"""The primary metric over event time, for the charts and for the rule on fading effects."""

import numpy as np

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec, Total
from evenhand_analysis.aggregates.periods import EARLIER_DAYS, PeriodSums
from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import Trend
from evenhand_service.history import queries
from evenhand_service.history.adjustments import read_totals
from evenhand_service.history.cohorts import NEVER, Cohort
from evenhand_service.history.engine import Engine
from evenhand_service.history.event_segments import EventSegments
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.member_sums import closed
from evenhand_service.history.timed_exposures import each_cohort
from evenhand_service.pipeline.archive.snapshot import Snapshot


def trend(
    engine: Engine, snapshot: Snapshot, spec: PhaseSpec, now_ms: int, members: MemberCache | None = None
) -> Trend:
    """A quantile has an empty one."""
    metric = spec.metrics[spec.primary]
    if metric.quantile:
        return Trend(metric.key)
    measure = Measure.all_for(metric)[metric.key]
    by_date, by_day = (
        EventSegments(spec, [measure], by, now_ms, snapshot.latest_ms)
        for by in (By("date"), By("days_since_exposure"))
    )
    periods = PeriodSums(metric, sorted(spec.labels))
    spans = [measure.totals, *([_within(total, days) for total in measure.totals] for days in EARLIER_DAYS)]
    wanted = list(dict.fromkeys(total for totals in spans for total in totals))
    last_ms, units = by_day.last_ms, list[int]()

    def add(engine: Engine, cohort: Cohort) -> None:
        by_date.add(engine, cohort)
        by_day.add(engine, cohort)
        for batch in engine.batches(queries.totals(cohort, wanted)):
            units.append(len(batch))
            rows, found = (
                np.flatnonzero(closed(measure, batch, spec.ended_ms, now_ms)),
                read_totals(batch, wanted),
            )
            whole, *earlier = ([found[total][rows] for total in totals] for totals in spans)
            days = (last_ms - batch["since_ms"].to_numpy()[rows]) // DAY_MS
            periods.add(batch["arm"].to_numpy()[rows], days, whole, earlier)

    each_cohort(engine, members, snapshot, spec, [measure], now_ms, add)
    return Trend(metric.key, sum(units), by_date.breakdown(), by_day.breakdown(), periods.periods())


def _within(total: Total, days: int) -> Total:
    start_ms, end_ms = total.window or (0, NEVER)
    return total._replace(window=(start_ms, min(end_ms, days * DAY_MS)))
