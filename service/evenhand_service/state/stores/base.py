"""The store interface, which Redis and SQLite implement. A note is a small value under a kind and a key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from evenhand.errors import Unavailable

VERSIONS = "versions"
"""The kind of note that holds config versions, by digest."""


class StoreUnavailable(Unavailable):
    """The store could not answer. A write that raises this may still have happened."""


class Published(Enum):
    OK = "ok"
    STALE = "stale"
    NEEDS_WHOLE = "needs_whole"


@dataclass(frozen=True)
class Head:
    """Where the config history stands."""

    digest: str
    """Of the latest version; empty if the store has none."""
    epoch: str = ""
    """Changes whenever the store may have lost data."""
    hold_s: float = 0
    """How much longer new versions must wait, so that nodes can first restore what it lost."""


class Store(Protocol):
    """The state that processes share. Calls block, for a bounded time, and are safe from any thread."""

    def check(self) -> None:
        """Look for corruption now, so that no later call meets it."""

    def head(self) -> Head: ...

    def move_head(self, seen: Head, digest: str, version: bytes) -> bool:
        """Store a version and make it the latest, unless the digest or the epoch has changed since `seen`."""

    def pin_partitions(self, count: int) -> int:
        """The number of partitions: `count` if this is the first call, and the same ever after."""

    def publish(
        self, partition: int, position: int, writer: str, documents: Mapping[str, bytes], *, whole: bool
    ) -> Published:
        """Write a partition's documents, all or none.

        A position below the stored one is STALE, which fences a consumer that has lost the partition. `whole`
        replaces every document. Without it the update NEEDS_WHOLE, unless the same writer made the last one.
        """

    def documents(self, partitions: int, names: Sequence[str]) -> list[dict[str, bytes]]:
        """For each partition, those of the named documents that it has, all from one instant."""

    def put_note(self, kind: str, key: str, value: bytes) -> None: ...

    def note(self, kind: str, key: str) -> bytes | None: ...

    def notes(self, kind: str) -> dict[str, bytes]: ...

    def note_keys(self, kind: str) -> set[str]: ...

    def drop_note(self, kind: str, key: str) -> None: ...

    def close(self) -> None: ...
