"""What a store promises, whichever server is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from evenhand.errors import Unavailable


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
    """Changes whenever the store may have forgotten something."""
    hold_s: float = 0
    """How much longer new versions must wait, so that nodes can first restore what it forgot."""


class Store(ABC):
    """The state that processes share. Calls block, for a bounded time, and are safe from any thread."""

    def check(self) -> None:  # noqa: B027
        """Look for corruption, where that is not the server's own job."""

    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def move_head(self, seen: Head, digest: str, version: bytes) -> bool:
        """Store a version and make it the latest, unless the digest or the epoch has changed since `seen`."""

    @abstractmethod
    def pin_partitions(self, count: int) -> int:
        """The number of partitions: `count` if this is the first call, and the same ever after."""

    @abstractmethod
    def publish(
        self, partition: int, position: int, writer: str, documents: Mapping[str, bytes], *, whole: bool
    ) -> Published:
        """Write a partition's documents, all or none.

        A position below the stored one is STALE, which fences a consumer that has lost the partition. `whole`
        replaces every document. Without it the update NEEDS_WHOLE, unless the same writer made the last one.
        """

    @abstractmethod
    def documents(self, partitions: int, names: Sequence[str]) -> list[dict[str, bytes]]:
        """For each partition, those of the named documents that it has, all from one instant."""

    @abstractmethod
    def put_note(self, kind: str, key: str, value: bytes) -> None: ...

    @abstractmethod
    def note(self, kind: str, key: str) -> bytes | None: ...

    @abstractmethod
    def notes(self, kind: str) -> dict[str, bytes]: ...

    @abstractmethod
    def note_keys(self, kind: str) -> set[str]: ...

    @abstractmethod
    def drop_note(self, kind: str, key: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


VERSIONS = "versions"
"""The kind of note that holds config versions, by digest."""
