"""The state of the archive, which the maintenance thread publishes for those that cannot read the archive."""

from pydantic import BaseModel, Field

from evenhand_service.state.stores import Store

NOTE = ("archive", "status")
HEARTBEAT = ("archive", "writer")
"""The time, written twice a second by the process that holds the archive's writer."""
SILENT_MS = 10_000


class ArchiveStatus(BaseModel, frozen=True):
    as_of_ms: int
    events: int = Field(description="In the compacted files that are sound.")
    size_bytes: int
    first_ms: int | None
    last_ms: int | None
    uncompacted_files: int
    uncompacted_bytes: int
    damaged_files: tuple[str, ...]
    trimmed_before_ms: int | None = Field(description="Retention has deleted all earlier events.")
    errors: dict[str, str] = Field(description="By maintenance task, why its last attempt failed.")


def read_archive_status(store: Store) -> ArchiveStatus | None:
    return ArchiveStatus.model_validate_json(note) if (note := store.note(*NOTE)) else None


def is_maintained(store: Store, now_ms: int) -> bool:
    return now_ms - int(store.note(*HEARTBEAT) or 0) < SILENT_MS
