"""Reads the config from the store, caches it on disk, and restores it to an emptied or rewound Redis."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from evenhand.config.fields import canonical
from evenhand.errors import NotFound, VersionConflict
from evenhand.versions.apply_file import apply_file
from evenhand.versions.drift import config_of
from evenhand.versions.model import Version
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync import merge_histories
from evenhand_service.state.config_sync.config_files import ConfigFiles
from evenhand_service.state.config_sync.local_cache import LocalCache
from evenhand_service.state.config_sync.version_chain import (
    ChainedVersion,
    Link,
    Revision,
    compressed,
    decompressed,
    digest_of,
    revision_of,
)
from evenhand_service.state.stores.base import VERSIONS, Head, Store, StoreUnavailable

log = logging.getLogger(__name__)

_EXCHANGE_EVERY_S = 30
_EXCHANGE_AT_ONCE = 20
"""The most versions that one refresh copies, so that copying a long history never keeps a halt waiting."""
NO_CONFIG = "There is no config yet. Apply one with `evenhand config apply FILE`."
APPLIED_FILE = ("config-file", "digest")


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
        self._exchanged_in_epoch: str | None = None
        self._exchange_due = 0.0
        self._confirmed = time.monotonic()
        self._latest: ChainedVersion | None = None
        self._whole_revisions: dict[str, Revision] = {}
        for digest, number in sorted(
            self._cache.numbers().items(), key=lambda each: each[::-1], reverse=True
        ):
            if data := self._cache.read(number, digest):
                # If a base is lost, wait for the store. The latest version without it may be months old.
                self._latest = ChainedVersion.decode(data, self._cache.read, {})
                self._confirmed -= max(0, time.time() - self._cache.path(number, digest).stat().st_mtime)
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
                    if proposed is current:
                        return proposed
                    if stored := self._advance(head, ChainedVersion.after(latest, proposed)):
                        return stored
            time.sleep(head.hold_s)

    def apply_file_if_changed(self, path: Path) -> Version | None:
        """Apply the file if its config has changed since the last start, so a restart undoes no edit."""
        files = ConfigFiles(path)
        loaded, text = files.load(), "".join(files.texts.values())
        digest = digest_of(canonical(loaded.config.model_dump(exclude_defaults=True))).encode()
        # A store in format 1 holds the digest of the text.
        unchanged = (digest, digest_of(text.encode()).encode())

        def edit(current: Version | None) -> Version:
            return apply_file(
                current, loaded, self.history, author=path.absolute().name, now_ms=now_ms(), may_be_copy=False
            ).version

        # Format 1 kept this digest in the store, where it was lost if the SQLite file was corrupt.
        last = self._cache.applied_file() or self._store.note(*APPLIED_FILE)
        if self.refresh() is None or last not in unchanged:
            with files.locating_errors():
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
        latest, links = None, []
        for version in history:
            latest = ChainedVersion.after(latest, version)
            links.append(latest.links[-1])
        # The latest first: a process that is killed here must not start again from an earlier one.
        for link in reversed(links):
            self._cache.write(link.number, link.data)
        with self._lock:
            self._latest, self._exchanged_in_epoch = latest, None
            self._reconcile()

    def history(self, first: int = 1) -> Iterator[Version]:
        """From version `first` on, lazily, since each is a whole config. It works without the store."""
        digests = self._latest.lineage[first - 1 :] if self._latest else ()
        return (chained.version for chained in self._load(enumerate(digests, first)))

    def revisions(self) -> Iterator[Revision]:
        """The latest first. They are in memory, except those of formats 1 and 2, which are read once."""
        if (latest := self._latest) is None:
            return
        yield from latest.revisions()
        if (whole := latest.links[0]).revisions:
            return
        for number in range(whole.number, 0, -1):
            digest = whole.digests[number - 1]
            if digest not in self._whole_revisions:
                if not (data := whole.data if number == whole.number else self._fetch(number, digest)):
                    continue
                self._whole_revisions[digest] = revision_of(data)
            yield self._whole_revisions[digest]

    def version(self, number: int) -> Version:
        lineage = self._latest.lineage if self._latest else ()
        for chained in self._load([(number, lineage[number - 1])] if 0 < number <= len(lineage) else ()):
            return chained.version
        raise NotFound(f"There is no version {number}. `evenhand config history` lists them.")

    def partitions(self) -> int:
        """The count that the store first pinned. Only the first call on a node needs the store."""
        if self._partitions is None:
            time.sleep(self._store.head().hold_s)
            count = self._store.pin_partitions(self._settings.partitions)
            if count != self._settings.partitions:
                log.warning("Keeping the %d partitions that the data is laid out in", count)
            self._partitions, self._exchanged_in_epoch = count, None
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
                self._store_links(ours.links[:-1])
                self._exchanged_in_epoch = None
                if self._store.move_head(head, ours.digest, compressed(ours.data)):
                    log.warning("The store had forgotten config version %d: restored it", len(ours.lineage))
                continue
            data = self._stored(head.digest) or self._cached(head.digest)
            if not data or (theirs := self._decode(data, ours)) is None:
                raise StoreUnavailable(
                    "The store has lost its latest config. A node with a copy will restore it."
                )
            if ours is None or ours.digest in theirs.known:
                self._adopt(theirs)
                break
            self._join(head, *merge_histories.rank(ours, theirs))
        self._confirmed = time.monotonic()
        due = self._exchanged_in_epoch != head.epoch or self._confirmed > self._exchange_due
        if due and self._exchange() < _EXCHANGE_AT_ONCE:
            self._exchanged_in_epoch = head.epoch
            self._exchange_due = self._confirmed + _EXCHANGE_EVERY_S
        return head

    def _join(self, head: Head, kept: ChainedVersion, lost: ChainedVersion) -> None:
        known = set(kept.known)
        diverged = self._load(each for each in enumerate(lost.lineage, 1) if each[1] not in known)
        set_aside = [chained.version for chained in diverged]
        version = merge_histories.join(kept.version, lost.version, set_aside, now_ms=now_ms())
        self._store_links(kept.links)
        self._exchanged_in_epoch = None
        if self._advance(head, ChainedVersion.after(kept, version, setting_aside=lost)):
            log.error("Config version %d: %s", version.version, version.note)

    def _advance(self, head: Head, proposed: ChainedVersion) -> Version | None:
        """The version as it was stored, or None if the head has moved."""
        # Reading it back gives this process what every other will have, and stores nothing unreadable.
        chained = self._decode(proposed.data, proposed)
        assert chained is not None
        if (bases := chained.links[:-1]) and self._store.note(VERSIONS, bases[-1].digest) is None:
            self._store_links(bases)
        if not self._store.move_head(head, chained.digest, compressed(chained.data)):
            return None
        self._adopt(chained)
        return chained.version

    def _adopt(self, chained: ChainedVersion) -> None:
        before, self._latest = self._latest, chained
        held = set(before.links if before else ())
        new = [link for link in chained.links if link not in held]
        if len(chained.known) != len(before.known if before else ()) + len(new):
            self._exchanged_in_epoch = None  # There are versions between the two to fetch.
        with _best_effort():
            for link in reversed(new):
                self._cache.write(link.number, link.data)

    def _store_links(self, links: Iterable[Link]) -> None:
        """Give the store those that it lacks. No other node can read a version without its bases."""
        stored = self._store.note_keys(VERSIONS)
        for link in links:
            if link.digest not in stored:
                self._store.put_note(VERSIONS, link.digest, compressed(link.data))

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
        links, known = (self._latest.links, set(self._latest.known)) if self._latest else ((), set())
        self._store_links(links)
        stored, copied = known & self._store.note_keys(VERSIONS), self._cache.numbers()
        moved = 0
        for digest in islice((known - stored) & copied.keys(), _EXCHANGE_AT_ONCE):
            if data := self._cache.read(copied[digest], digest):
                self._store.put_note(VERSIONS, digest, compressed(data))
            moved += 1
        with _best_effort():
            for link in reversed(links):
                if link.digest not in copied:
                    self._cache.write(link.number, link.data)
            for digest in islice(stored - copied.keys(), _EXCHANGE_AT_ONCE):
                if (data := self._stored(digest)) and digest_of(data) == digest:
                    self._cache.write(revision_of(data).version, data)
                    moved += 1
            if self._partitions and not self._cache.partitions():
                self._cache.write_partitions(self._partitions)
        return moved

    def _load(self, wanted: Iterable[tuple[int, str]]) -> Iterator[ChainedVersion]:
        """Those of these versions, by number and digest, that are in memory, on disk or in the store."""
        previous = latest = self._latest
        held = latest.decoded() if latest else {}
        for number, digest in wanted:
            if latest and digest == latest.digest:
                yield latest
            elif digest in held:
                yield (previous := ChainedVersion(held[digest]))
            elif (data := self._fetch(number, digest)) and (chained := self._decode(data, previous)):
                yield (previous := chained)

    def _decode(self, data: bytes, related: ChainedVersion | None) -> ChainedVersion | None:
        """Shares the bases that `related` has. None if another base is lost."""
        try:
            chained = ChainedVersion.decode(data, self._fetch, related.decoded() if related else {})
            return chained if chained and chained.version else None  # The config is parsed on first use.
        except (NewerFormat, ValueError) as error:
            raise StoreUnavailable(f"The store holds a config that cannot be read. {error}") from error

    def _fetch(self, number: int, digest: str) -> bytes | None:
        return self._cache.read(number, digest) or self._stored(digest)

    def _stored(self, digest: str) -> bytes | None:
        return (kept := self._store.note(VERSIONS, digest)) and decompressed(kept)

    def _cached(self, digest: str) -> bytes | None:
        number = self._cache.numbers().get(digest)
        return self._cache.read(number, digest) if number else None


@contextmanager
def _best_effort() -> Iterator[None]:
    """A full disk must not stop a halt from taking effect. The next exchange writes the copy again."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot keep a local copy of the config: %s", error)
