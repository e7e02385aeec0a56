"""The loss log: records known to be missing from the results, kept on disk and copied to the store.

Entries outlive the process that made them, and any process on the node restores them to an emptied store.
Where a disk is full, the store's copy is the only one.
"""

import hashlib
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ValidationError

from evenhand.durations import DAY_MS
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.disk import write_atomically
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import PeriodicTask
from evenhand_service.state.stores import Store, StoreUnavailable, open_store

if TYPE_CHECKING:
    from evenhand.protocol.messages import Losses

NOTE_KIND = "missing"
PUBLISH_S = 0.5
RESTORE_MS = 5_000
REMEMBER_MS = 7 * DAY_MS
"""How long a delivered backlog stays on disk, to be deleted again from a store that is rewound."""
QUIET_MS = 60_000
"""Unlogged exposures this far apart get separate entries, so that phases between them are not blamed."""
MAX_SENDERS = 1_000
"""How many senders get their own entry, for each worker and config version. The rest share one."""


class Missing(BaseModel, frozen=True):
    """Records that the results lack, and the span of time in which they were made."""

    kind: Literal["lost", "unlogged", "backlog", "dropped"]
    records: int
    since_ms: int
    until_ms: int
    sender: str | None = None
    """A digest of the name of the caller that dropped them."""
    before: int = 0
    """How many that sender had dropped earlier."""


def count_once(entries: Iterable[Missing]) -> int:
    """The records of these entries. A sender's retry may have told several workers of the same ones."""
    unnamed, spans = 0, dict[str, tuple[int, int]]()
    for entry in entries:
        if entry.sender is None:
            unnamed += entry.records
        else:
            start, end = spans.get(entry.sender, (entry.before, 0))
            spans[entry.sender] = min(start, entry.before), max(end, entry.before + entry.records)
    return unnamed + sum(end - start for start, end in spans.values())


def read_missing(store: Store) -> dict[str, Missing]:
    return {key: Missing.model_validate_json(value) for key, value in store.notes(NOTE_KIND).items()}


class LossLog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._directory = settings.data_dir / "ledger" / settings.namespace
        self._journals = settings.journal_root
        self._store: Store | None = None
        self._unpublished: dict[str, Missing] = {}
        self._lock = threading.Lock()
        self._publishing = threading.Lock()
        self._restored_ms = 0
        self._unlogged = Missing(kind="unlogged", records=0, since_ms=0, until_ms=0)
        self._dropped: dict[str | None, Missing] = {}
        self._dropped_config_ms = 0

    def count_unlogged(self, source: str, records: int) -> None:
        now, last = now_ms(), self._unlogged
        since_ms = now
        if now - last.until_ms < QUIET_MS:
            records, since_ms = last.records + records, last.since_ms
        self._unlogged = Missing(kind="unlogged", records=records, since_ms=since_ms, until_ms=now)
        self._record(f"{source}-{since_ms}", self._unlogged)

    def count_dropped(self, source: str, events: int, losses: "Losses | None", config_ms: int) -> int:
        """Returns how many of the events this worker had not counted yet.

        An entry grows only while it lies after the config's last change, at `config_ms`, so that no phase is
        blamed for the losses of another.
        """
        if config_ms != self._dropped_config_ms:
            self._dropped, self._dropped_config_ms = {}, config_ms
        sender, before = None, 0
        since_ms, until_ms = (losses["since"], losses["until"]) if losses else (now_ms(),) * 2
        if losses:
            digest = hashlib.sha256(losses["sender"].encode()).hexdigest()[:16]
            if digest in self._dropped or len(self._dropped) < MAX_SENDERS:
                sender, before = digest, losses["total"] - events
        end = before + events
        if last := self._dropped.get(sender):
            known = last.before + last.records
            if sender is None:
                before, end = known, known + events
            if (events := min(events, end - known)) <= 0:
                return 0
            if last.since_ms >= config_ms or since_ms < config_ms:
                before, since_ms, until_ms = last.before, last.since_ms, max(until_ms, last.until_ms)
        entry = self._dropped[sender] = Missing(
            kind="dropped",
            records=end - before,
            since_ms=since_ms,
            until_ms=until_ms,
            sender=sender,
            before=before,
        )
        self._record(f"{source}-{config_ms}-{sender or 'unnamed'}-{before}", entry)
        return events

    def count_lost(self, key: str, records: int, since_ms: int) -> None:
        """A loss that is found again under the same key counts once."""
        self._record(key, Missing(kind="lost", records=records, since_ms=since_ms, until_ms=now_ms()))

    def count_lost_line(self, line: bytes) -> None:
        self.count_lost(f"record-{zlib.crc32(line):08x}", 1, now_ms())

    def set_backlog(self, source: str, records: int, since_ms: int) -> None:
        """With no records, the source's entry is removed."""
        self._record(source, Missing(kind="backlog", records=records, since_ms=since_ms, until_ms=now_ms()))

    @contextmanager
    def publishing(self) -> Iterator[None]:
        task = PeriodicTask("Reporting missing records", PUBLISH_S, self.publish)
        try:
            yield
        finally:
            task.stop()

    def publish(self) -> None:
        """Blocks on the disk and the store. Whatever fails is tried again by the next call."""
        with self._publishing:
            with self._lock:
                fresh = dict(self._unpublished)
            if not fresh and now_ms() - self._restored_ms < RESTORE_MS:
                return
            for key, entry in fresh.items():
                with suppress(OSError):
                    write_atomically(self._directory / f"{key}.json", entry.model_dump_json().encode())
            with suppress(StoreUnavailable):
                self._copy_to_store(self._read_disk() | fresh)
                self._restored_ms = now_ms()
                with self._lock:
                    self._unpublished = {
                        key: entry for key, entry in self._unpublished.items() if entry is not fresh.get(key)
                    }

    def close(self) -> None:
        if self._unpublished:
            self.publish()
        with self._publishing:
            if self._store is not None:
                self._store.close()
                self._store = None

    def _record(self, key: str, entry: Missing) -> None:
        with self._lock:
            self._unpublished[f"{entry.kind}-{key}"] = entry

    def _read_disk(self) -> dict[str, Missing]:
        entries = {}
        for path in self._directory.glob("*.json"):
            with suppress(OSError, ValidationError):
                entry = Missing.model_validate_json(path.read_bytes())
                if entry.kind == "backlog" and not (self._journals / path.stem.partition("-")[2]).exists():
                    # It was delivered, even if the worker that adopted it died before reporting that.
                    if now_ms() - entry.until_ms > REMEMBER_MS:
                        path.unlink()
                    entry = entry.model_copy(update={"records": 0, "until_ms": now_ms()})
                # A backlog is reported afresh while it lasts. The copy on disk could only be stale.
                if entry.kind != "backlog" or not entry.records:
                    entries[path.stem] = entry
        return entries

    def _copy_to_store(self, entries: dict[str, Missing]) -> None:
        if not entries:
            return
        if self._store is None:
            self._store = open_store(self._settings)
        stored = read_missing(self._store)
        for key, entry in entries.items():
            known = stored.get(key)
            if known is not None and (known == entry or known.until_ms > entry.until_ms):
                continue
            if entry.records:
                self._store.put_note(NOTE_KIND, key, entry.model_dump_json().encode())
            elif known is not None:
                self._store.drop_note(NOTE_KIND, key)
