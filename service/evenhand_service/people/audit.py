"""The audit log: the config's history, merged with a record of the actions that make no config version."""

import heapq
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from evenhand.config.fields import Model
from evenhand.versions.ramp_and_ship import SHIP_NOTE
from evenhand_service.people.principal import split_author
from evenhand_service.people.replicated_set import ReplicatedSet
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.version_chain import Revision
from evenhand_service.state.stores import Store, StoreUnavailable

FORMAT = 1
KIND = "audit"
POLL_S = 1.0

Topic = Literal["config", "erasure", "import", "token"]


class AuditEntry(BaseModel, frozen=True):
    id: str = Field(description="Ids sort by time.")
    time_ms: int
    author: str
    self_declared: bool = Field(description="The author is only what a holder of a shared secret said.")
    topic: Topic
    action: str
    detail: str
    version: int | None = Field(None, description="The config version that it made.")


class AuditPage(BaseModel):
    entries: list[AuditEntry] = Field(description="Newest first.")
    next: str | None = Field(description="Give it as `before` for older entries. Null if there are none.")


class ImportNotice(Model):
    """What an import is about to add. Its rows go straight to the archive, so the server sees only this."""

    rows: Annotated[int, Field(ge=0, lt=2**63)]
    files: Annotated[int, Field(ge=1, lt=2**63)]
    first_file: Annotated[str, Field(max_length=255)]

    @property
    def detail(self) -> str:
        more = f" and {self.files - 1:,} more" if self.files > 1 else ""
        return f"{self.rows:,} {'row' if self.rows == 1 else 'rows'} from {self.first_file}{more}"


class _Stored(BaseModel):
    format: int = FORMAT
    entry: AuditEntry


class AuditLog:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._records = ReplicatedSet(settings, store, KIND)

    def record(self, author: str, topic: Topic, action: str, detail: str) -> None:
        """`detail` must hold no unit id and no secret. If the store is down, the entry reaches it later."""
        with suppress(StoreUnavailable):
            self.record_now(author, topic, action, detail)

    def record_now(self, author: str, topic: Topic, action: str, detail: str) -> None:
        """For a process that will not be there to pass the entry on. Raises `StoreUnavailable`."""
        time_ms, (name, self_declared) = now_ms(), split_author(author)
        entry = AuditEntry(
            id=f"{time_ms:013}-{topic}-{secrets.token_hex(6)}",
            time_ms=time_ms,
            author=name,
            self_declared=self_declared,
            topic=topic,
            action=action,
            detail=detail,
        )
        self._records.add({entry.id: _Stored(entry=entry).model_dump_json().encode()})

    def poll(self) -> None:
        self._records.refresh()

    def page(
        self, revisions: Iterable[Revision], *, topic: Topic | None, before: str | None, limit: int
    ) -> AuditPage:
        """`revisions` are the latest first."""
        self._records.confirm()

        def wanted(id: str) -> bool:
            return (before is None or id < before) and (topic is None or f"-{topic}-" in id)

        recorded = self._read(sorted(filter(wanted, self._records.keys), reverse=True))
        versions = (entry for entry in map(_of_revision, revisions) if wanted(entry.id))
        merged = heapq.merge(recorded, versions, key=lambda entry: entry.id, reverse=True)
        entries = list(islice(merged, limit + 1))
        return AuditPage(entries=entries[:limit], next=entries[limit - 1].id if entries[limit:] else None)

    def _read(self, ids: Iterable[str]) -> Iterator[AuditEntry]:
        for id in ids:
            try:
                stored = _Stored.model_validate_json(self._records.read(id) or b"")
            except ValidationError:
                raise StoreUnavailable(
                    f"This node's copy of the audit entry {id} is damaged. Delete that file, in the data "
                    "directory's people folder, and it will be copied again."
                ) from None
            require_format("An audit entry", stored.format, FORMAT)
            yield stored.entry


def _of_revision(revision: Revision) -> AuditEntry:
    name, self_declared = split_author(revision.author)
    return AuditEntry(
        id=f"{revision.time_ms:013}-config-{revision.version:012}",
        time_ms=revision.time_ms,
        author=name,
        self_declared=self_declared,
        topic="config",
        action="ship" if revision.action == "apply" and SHIP_NOTE.match(revision.note) else revision.action,
        detail=revision.note,
        version=revision.version,
    )
