"""The primary metric over event time, for the charts and for the rule on fading effects."""

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.summary import Trend
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.pipeline.archive.snapshot import Snapshot


def trend(
    engine: Engine, snapshot: Snapshot, spec: PhaseSpec, now_ms: int, members: MemberCache | None = None
) -> Trend:
    return Trend(spec.metrics[spec.primary].key)
