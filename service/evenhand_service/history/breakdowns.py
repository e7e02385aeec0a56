"""A phase's metrics in segments: of its units, or of their events."""

from collections.abc import Sequence

from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.summary import Breakdown
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.summaries import summarize
from evenhand_service.pipeline.archive.snapshot import Snapshot


def breakdown(
    engine: Engine,
    snapshot: Snapshot,
    spec: PhaseSpec,
    measures: dict[str, Measure],
    now_ms: int,
    by: str,
    *,
    other: PhaseSpec | None = None,
    dimensions: Sequence[str],
    members: MemberCache | None = None,
) -> Breakdown:
    """`other` is the phase that `experiment:NAME` names. Quantiles and early events are left out."""
    return summarize(engine, snapshot, spec, measures, now_ms, whole=False, by=by).breakdowns[by]
