"""What the consumer needs from a source of records. The journal and Kafka each provide it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from evenhand_service.pipeline.archive.files import EventFile
from evenhand_service.pipeline.archive.parquet import Cursor
from evenhand_service.pipeline.consumer.partition import Partition


class Feed(Protocol):
    def owned(self) -> frozenset[int]:
        """The partitions that this consumer should hold now."""

    def refill(self, partition: Partition, after: EventFile, cursor: Cursor) -> Iterator[None]:
        """Give a partition what it can still be given of the gap before `after`, whose cursor is `cursor`.

        It runs in the thread that rebuilds, and yields between batches.
        """

    def deliver(self, partitions: Mapping[int, Partition]) -> bool:
        """Give the partitions their next records. True if more are waiting."""

    def wants_flush(self) -> bool:
        """Whether it is short of room, which a flush would free."""

    def checkpoint(self, partitions: Mapping[int, Partition]) -> Callable[[], None]:
        """A function that lets go of all delivered so far, to be called once that is in the archive."""

    def close(self) -> None: ...
