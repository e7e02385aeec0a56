"""Each partition's published status, and the freshness and completeness of results that follow from it."""

from collections.abc import Iterable

from pydantic import BaseModel

from evenhand.durations import HOUR_MS
from evenhand.versions.model import Phase
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_service.state.loss_log import Missing, count_once, read_missing
from evenhand_service.state.stores import Store

DOCUMENT = "status"
FLUSH_REQUEST = ("archive", "flush")
"""A note in the store. When it changes, consumers flush to the archive, so that an export is current."""
MANIFEST_CHANGED = ("archive", "manifest")
"""A note that changes with each import, erasure and trim, so that consumers read the manifest at once."""
REPAIRS = "repairs"
"""Notes by partition. When one changes, its consumer reads the archive again, and refills any gap."""
SILENT_MS = HOUR_MS
"""A backlog that no process has reported for this long counts as lost, until its node comes back."""


class Status(BaseModel, frozen=True):
    """Published together with a partition's summaries."""

    position: int
    version: int
    """The config that the summaries follow."""
    as_of_ms: int | None
    """When the partition last stood at the end of its log. None if this consumer has yet to get there."""
    refreshed_ms: int | None = None
    """When its quantile metrics last held all that it had read."""
    lag: int
    gaps: tuple[Missing, ...] = ()
    """Ranges of the log that neither the archive nor Kafka holds."""
    set_aside: int = 0
    set_aside_ms: int = 0
    imports: int = 0
    erasures: int = 0
    """How many of the manifest's imports and erasures the partition has applied."""
    fits_ms: int = 0
    """The latest `Fit.changed_ms` up to which it has loaded all fits."""


def statuses(store: Store, partitions: int) -> list[Status | None]:
    return [
        Status.model_validate_json(documents[DOCUMENT]) if DOCUMENT in documents else None
        for documents in store.documents(partitions, [DOCUMENT])
    ]


def completeness(store: Store, partitions: int, phase: Phase | None, now_ms: int) -> Completeness:
    """What the results of `phase` lack. Without a phase, what is lacking over all time."""
    return assess(statuses(store, partitions), read_missing(store).values(), phase, now_ms)


def assess(
    found: list[Status | None], from_nodes: Iterable[Missing], phase: Phase | None, now_ms: int
) -> Completeness:
    """`coverage` for a reader that has fetched the statuses along with the summaries."""
    present = [status for status in found if status is not None]
    everything = [*from_nodes, *(gap for status in present for gap in status.gaps)]
    missing = [_aged(entry, now_ms) for entry in everything if phase is None or _during(entry, phase)]

    def total(kind: str) -> int:
        return count_once(entry for entry in missing if entry.kind == kind)

    fresh_ms = [status.as_of_ms for status in present if status.as_of_ms is not None]
    held_ms = [entry.since_ms for entry in missing if entry.kind == "backlog"]
    as_of_ms = min(now_ms, *fresh_ms, *held_ms) if len(fresh_ms) == len(found) else None
    return Completeness(
        as_of_ms=as_of_ms,
        quantiles_as_of_ms=as_of_ms
        and min(as_of_ms, *(status.refreshed_ms or as_of_ms for status in present)),
        partitions=len(found),
        missing_partitions=tuple(number for number, status in enumerate(found) if status is None),
        lag_events=sum(status.lag for status in present) + total("backlog"),
        lost_events=total("lost"),
        unlogged_exposures=total("unlogged"),
        dropped_events=total("dropped"),
        set_aside=sum(
            each.set_aside for each in present if phase is None or each.set_aside_ms >= phase.started_ms
        ),
    )


def _aged(entry: Missing, now_ms: int) -> Missing:
    silent = entry.kind == "backlog" and now_ms - entry.until_ms > SILENT_MS
    return entry.model_copy(update={"kind": "lost"}) if silent else entry


def _during(entry: Missing, phase: Phase) -> bool:
    return entry.until_ms >= phase.started_ms and (phase.ended_ms is None or entry.since_ms <= phase.ended_ms)
