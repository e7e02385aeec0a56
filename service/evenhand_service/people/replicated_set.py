"""A grow-only set of immutable records, kept in the store and on every node's disk.

Copies are merged by union, so a store that is emptied or rewound gets back all that any node has seen.
"""

import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from evenhand_service.runtime.disk import write_atomically
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores import Store, StoreUnavailable

log = logging.getLogger(__name__)

STAMPS = "stamps"
"""By kind of note, a random value that every write replaces, so that a poll need not list the records."""
_EXCHANGE_EVERY_S = 30
"""Catches a record whose writer died before it replaced the stamp."""
_KEY = re.compile(r"[0-9a-z][0-9a-z.-]*")


def merge_into(store: Store, kind: str, records: Mapping[str, bytes]) -> None:
    # Descending, so that a key that extends another, as a revocation's does, is always there first.
    for key in sorted(records, reverse=True):
        store.put_note(kind, key, records[key])
    store.put_note(STAMPS, kind, secrets.token_hex(8).encode())


def copies_in(data_dir: Path, kind: str, namespace: str) -> dict[str, bytes]:
    """What a node has kept on its disk."""
    folders = (_directory(data_dir, cluster, namespace) / kind for cluster in (False, True))
    paths = (path for folder in folders for path in folder.glob("*") if _KEY.fullmatch(path.name))
    return {path.name: path.read_bytes() for path in paths}


def _directory(data_dir: Path, cluster: bool, namespace: str) -> Path:
    return data_dir / "people" / (f"cluster-{namespace}" if cluster else "embedded")


class ReplicatedSet:
    """Safe from any thread. `keys` never blocks, and is a new object whenever it has changed."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        kind: str,
        is_obsolete: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._directory = _directory(settings.data_dir, settings.cluster, settings.namespace) / kind
        self._store, self._kind, self._is_obsolete = store, kind, is_obsolete
        self._lock = threading.Lock()
        self._unsaved: dict[str, bytes] = {}
        """What the disk would not take."""
        self._exchanged: tuple[str, bytes | None] | None = None
        self._exchange_due = 0.0
        self.keys = self._local_keys()

    def read(self, key: str) -> bytes | None:
        with suppress(OSError):
            return self._unsaved.get(key) or (self._directory / key).read_bytes()
        return None

    def add(self, records: dict[str, bytes]) -> None:
        """If this raises `StoreUnavailable`, the records still hold on this node, and spread later."""
        for key, record in records.items():
            self._keep(key, record)
        with self._lock:
            self.keys, self._exchanged = self.keys.union(records), None
        merge_into(self._store, self._kind, records)

    def refresh(self) -> float:
        """Returns how long other nodes may still need to restore what the store has just lost."""
        try:
            head = self._store.head()
            seen = head.epoch, self._store.note(STAMPS, self._kind)
            if head.hold_s and not self.keys:
                return head.hold_s
            if seen != self._exchanged or time.monotonic() > self._exchange_due:
                with self._lock:
                    self._exchange()
                    self._exchanged, self._exchange_due = seen, time.monotonic() + _EXCHANGE_EVERY_S
            return head.hold_s
        except StoreUnavailable:
            # The node's other workers share its disk.
            if not (local := self._local_keys()) <= self.keys:
                with self._lock:
                    self.keys |= local
            raise

    def confirm(self) -> None:
        """Blocks until `keys` has every record that was added before this call."""
        while hold_s := self.refresh():
            time.sleep(hold_s)

    def _exchange(self) -> None:
        stored = set(filter(_KEY.fullmatch, self._store.note_keys(self._kind)))
        local = self._local_keys()
        obsolete = set(filter(self._is_obsolete, stored | local))
        # Revocations first, as in `merge_into`.
        for key in sorted(stored - local - obsolete, reverse=True):
            if record := self._store.note(self._kind, key):
                self._keep(key, record)
        self.keys = (self.keys | self._local_keys()) - obsolete
        if lost := local - stored - obsolete:
            merge_into(self._store, self._kind, {key: self.read(key) or b"{}" for key in lost})
        for key in sorted(obsolete):
            self._store.drop_note(self._kind, key)
            self._unsaved.pop(key, None)
            with suppress(OSError):
                (self._directory / key).unlink()
        for key, record in list(self._unsaved.items()):
            self._keep(key, record)

    def _keep(self, key: str, record: bytes) -> None:
        """A full disk must not stop a revocation."""
        try:
            write_atomically(self._directory / key, record, mode=0o600)
            self._unsaved.pop(key, None)
        except OSError as error:
            if key not in self._unsaved:
                log.warning("Cannot keep a local copy of the %s: %s", self._kind, error)
            self._unsaved[key] = record

    def _local_keys(self) -> frozenset[str]:
        names = [path.name for path in self._directory.glob("*")]
        return frozenset(filter(_KEY.fullmatch, names)).union(list(self._unsaved))
