"""The primary metric by the units' arms in every concurrent experiment."""

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.summary import Interactions
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.pipeline.archive.snapshot import Snapshot


def interactions(
    engine: Engine,
    snapshot: Snapshot,
    spec: PhaseSpec,
    others: list[PhaseSpec],
    now_ms: int,
    members: MemberCache | None = None,
) -> Interactions:
    """Of `others`, those are left out that are of another unit type, merge rankings or never overlapped."""
    return {}
