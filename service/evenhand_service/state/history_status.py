"""The history process's heartbeat, and the requests that readers leave for it. Both are notes."""

from pydantic import BaseModel

from evenhand_service.state.loss_log import Missing
from evenhand_service.state.stores import Store

HEARTBEAT = ("history", "heartbeat")
REQUESTS = "history-requests"
"""By the key of the answer that is wanted. The value is the number of the reader's config version."""
SILENT_MS = 5_000
TINY_RECORDS = 100_000
"""In an archive of up to this many records, a report waits until history agrees with the live tier."""
SMALL_RECORDS = 2_000_000
"""Up to this many, it waits for an answer that is only seconds old."""


class Heartbeat(BaseModel, frozen=True):
    time_ms: int = 0
    """Zero once the process has stopped."""
    imports: int = 0
    erasures: int = 0
    """How many of the manifest's it has applied. No answer or unit id from before these erasures remains."""
    released_erasures: int = 0
    """How many had finished before every running query began. An older query may hold the erased files."""
    records: int = 0
    """About how many the archive holds."""
    missing: tuple[Missing, ...] = ()
    """The archive's gaps and damaged files."""
    stalled: bool = False
    """Whether it is waiting for consumers that are not ready, or that fail to flush."""
    failing: tuple[str, ...] = ()
    """The answers that it last failed to compute."""

    @property
    def missing_records(self) -> int:
        return sum(each.records for each in self.missing)

    def alive(self, now_ms: int) -> bool:
        return now_ms - self.time_ms < SILENT_MS


def read_heartbeat(store: Store) -> Heartbeat:
    """The default one if the process has never run."""
    note = store.note(*HEARTBEAT)
    return Heartbeat.model_validate_json(note) if note else Heartbeat()
