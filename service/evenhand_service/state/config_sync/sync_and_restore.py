"""Reads the config from the store, caches it on disk, and restores it to an emptied or rewound Redis."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from evenhand.config.fields import canonical
from evenhand.config.loading import decode, load_file, with_lines
from evenhand.config.yaml_reader import MAX_CONFIG_BYTES
from evenhand.errors import NotFound, VersionConflict
from evenhand.versions.apply_file import apply_file
from evenhand.versions.drift import config_of
from evenhand.versions.model import Version
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync import merge_histories
from evenhand_service.state.config_sync.local_cache import LocalCache
from evenhand_service.state.config_sync.version_chain import ChainedVersion, digest_of
from evenhand_service.state.stores.base import VERSIONS, Head, Store, StoreUnavailable

log = logging.getLogger(__name__)

_EXCHANGE_EVERY_S = 30
_EXCHANGE_AT_ONCE = 20
"""The most versions that one refresh copies, so that copying a long history never keeps a halt waiting."""
_APPLIED_FILE = ("config-file", "digest")


class ConfigSync:
    """Safe from any thread. `current` and `age_s` never block."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        # Each mode and namespace has its own cache, so a reused directory brings no foreign history along.
        owner = f"cluster-{settings.namespace}" if settings.cluster else "embedded"
        self._cache = LocalCache(settings.data_dir / "versions" / owner)
        self._lock = threading.Lock()
        self._partitions = self._cache.partitions()
        self._exchanged: tuple[str, str] | None = None
        self._exchange_due = 0.0
        self._confirmed = time.monotonic()
        self._latest: ChainedVersion | None = None
        for path in self._cache.paths().values():
            if data := self._cache.read(path):
                self._latest = ChainedVersion.decode(data)
                self._confirmed -= max(0, time.time() - path.stat().st_mtime)
                break

    @property
    def current(self) -> Version | None:
        return self._latest.version if self._latest else None

    @property
    def age_s(self) -> float:
        """Since the store last confirmed `current`."""
        return time.monotonic() - self._confirmed

    def refresh(self) -> Version | None:
        """Raises `StoreUnavailable`, and then `current` stays as it was."""
        with self._lock:
            self._reconcile()
        return self.current

    def commit(self, edit: Callable[[Version | None], Version], *, expected: int | None = None) -> Version:
        """Store `edit(current)` by compare-and-set. `edit` runs again if another writer came first."""
        while True:
            with self._lock:
                head = self._reconcile()
                if not head.hold_s:
                    current, latest = self.current, self._latest
                    if expected is not None and expected != (number := current.version if current else 0):
                        raise VersionConflict(
                            f"The config is at version {number}, not {expected}. Read it again, then retry."
                        )
                    proposed = edit(current)
                    if proposed is current or self._advance(head, ChainedVersion.after(latest, proposed)):
                        return proposed
            time.sleep(head.hold_s)

    def apply_file_if_changed(self, path: Path) -> Version | None:
        """Apply the file if its config has changed since the last start, so a restart undoes no edit."""
        with path.open("rb") as file:
            text = decode(file.read(MAX_CONFIG_BYTES + 1))
        loaded = load_file(text)
        digest = digest_of(canonical(loaded.config.model_dump(exclude_defaults=True))).encode()
        # A store in format 1 holds the digest of the text.
        unchanged = (digest, digest_of(text.encode()).encode())

        def edit(current: Version | None) -> Version:
            return apply_file(
                current, loaded, self.history, author=path.name, now_ms=now_ms(), may_be_copy=False
            ).version

        # Format 1 kept this digest in the store, where it was lost if the SQLite file was corrupt.
        last = self._cache.applied_file() or self._store.note(*_APPLIED_FILE)
        if self.refresh() is None or last not in unchanged:
            with with_lines(text):
                self.commit(edit)
        elif (now := self.current) and now.file and config_of(now.file, now) != loaded.config:
            log.warning(
                "%s is unchanged since the last start, so the file that was applied after it stands. "
                "To go back to this one, run `evenhand config apply`.",
                path,
            )
        self._cache.write_applied_file(digest)
        return self.current

    def recover(self, history: Iterable[Version]) -> None:
        """Restore a history that only the archive has, by way of this node's local cache."""
        chain: list[ChainedVersion] = []
        for version in history:
            chain.append(ChainedVersion.after(chain[-1] if chain else None, version))
        # The latest first: a process that is killed here must not start again from an earlier one.
        for chained in reversed(chain):
            self._cache.write(chained)
        with self._lock:
            self._latest = chain[-1]
            self._reconcile()

    def history(self, first: int = 1) -> Iterator[Version]:
        """From version `first` on, lazily, since each is a whole config. It works without the store."""
        digests = self._latest.lineage[first - 1 :] if self._latest else ()
        return (chained.version for chained in self._load(digests))

    def version(self, number: int) -> Version:
        lineage = self._latest.lineage if self._latest else ()
        for chained in self._load(lineage[number - 1 : number] if number > 0 else ()):
            return chained.version
        raise NotFound(f"There is no version {number}. `evenhand config history` lists them.")

    def partitions(self) -> int:
        """The count that the store first pinned. Only the first call on a node needs the store."""
        if self._partitions is None:
            time.sleep(self._store.head().hold_s)
            count = self._store.pin_partitions(self._settings.partitions)
            if count != self._settings.partitions:
                log.warning("Keeping the %d partitions that the data is laid out in", count)
            self._partitions, self._exchanged = count, None
            with _best_effort():
                self._cache.write_partitions(count)
        return self._partitions

    def _reconcile(self) -> Head:
        """Bring this node and the store to the same latest version, and return where the store stands."""
        while True:
            head, ours = self._store.head(), self._latest
            if head.digest == (ours.digest if ours else ""):
                break
            if ours is None and head.hold_s:
                # What the store holds may be a rewound version, in which an ended phase still runs.
                return head
            if ours and (not head.digest or head.digest in ours.known):
                if self._store.move_head(head, ours.digest, ours.data):
                    log.warning("The store had forgotten config version %d: restored it", len(ours.lineage))
                continue
            theirs = next(self._load([head.digest]), None)
            if theirs is None:
                raise StoreUnavailable(
                    "The store has lost its latest config. A node with a copy will restore it."
                )
            if ours is None or ours.digest in theirs.known:
                self._adopt(theirs)
                break
            self._join(head, *merge_histories.rank(ours, theirs))
        self._confirmed = time.monotonic()
        due = self._exchanged != (head.digest, head.epoch) or self._confirmed > self._exchange_due
        if due and self._exchange() < _EXCHANGE_AT_ONCE:
            self._exchanged = (head.digest, head.epoch)
            self._exchange_due = self._confirmed + _EXCHANGE_EVERY_S
        return head

    def _join(self, head: Head, kept: ChainedVersion, lost: ChainedVersion) -> None:
        diverged = self._load(digest for digest in lost.lineage if digest not in kept.known)
        set_aside = [chained.version for chained in diverged]
        version = merge_histories.join(kept.version, lost.version, set_aside, now_ms=now_ms())
        if self._advance(head, ChainedVersion.after(kept, version, setting_aside=lost)):
            log.error("Config version %d: %s", version.version, version.note)

    def _advance(self, head: Head, chained: ChainedVersion) -> bool:
        if moved := self._store.move_head(head, chained.digest, chained.data):
            self._adopt(chained)
        return moved

    def _adopt(self, chained: ChainedVersion) -> None:
        self._latest = chained
        with _best_effort():
            self._cache.write(chained)

    def _exchange(self) -> int:
        """Give the store versions that only this node has, and take those that it lacks. Returns how many."""
        if self._partitions and (pinned := self._store.pin_partitions(self._partitions)) != self._partitions:
            log.error(
                "The store was emptied and pinned again at %d partitions, but the data is laid out in %d. "
                "Stop the nodes first started since, delete versions/*/partitions in their data directories, "
                "and empty the store again.",
                pinned,
                self._partitions,
            )
        known = set(self._latest.known if self._latest else ())
        stored, copied = self._store.note_keys(VERSIONS), self._cache.paths().keys()
        moved = 0
        for chained in islice(self._load(known - stored), _EXCHANGE_AT_ONCE):
            self._store.put_note(VERSIONS, chained.digest, chained.data)
            moved += 1
        with _best_effort():
            for chained in islice(self._load(known - copied), _EXCHANGE_AT_ONCE):
                self._cache.write(chained)
                moved += 1
            if self._partitions and not self._cache.partitions():
                self._cache.write_partitions(self._partitions)
        return moved

    def _load(self, digests: Iterable[str]) -> Iterator[ChainedVersion]:
        """Those of these versions that can be found in memory, on disk or in the store."""
        paths, latest = self._cache.paths(), self._latest
        for digest in digests:
            if latest and digest == latest.digest:
                yield latest
                continue
            cached = self._cache.read(paths[digest]) if digest in paths else None
            if data := cached or self._store.note(VERSIONS, digest):
                try:
                    yield ChainedVersion.decode(data)
                except (NewerFormat, ValueError) as error:
                    raise StoreUnavailable(
                        f"The store holds a config that cannot be read. {error}"
                    ) from error


@contextmanager
def _best_effort() -> Iterator[None]:
    """A full disk must not stop a halt from taking effect. The next exchange writes the copy again."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot keep a local copy of the config: %s", error)
