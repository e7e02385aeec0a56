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
        """Read again what the source retains of the archive's gap before `after`, whose cursor is given.

        It runs in a rebuild thread, and yields between batches.
        """

    def deliver(self, partitions: Mapping[int, Partition]) -> bool:
        """Give the partitions their next records. True if more are waiting."""

    def wants_flush(self) -> bool:
        """Whether the source needs the disk space that a flush would free."""

    def prepare_release(self, partitions: Mapping[int, Partition]) -> Callable[[], None]:
        """A function that releases the records delivered so far. Call it once they are archived."""

    def close(self) -> None: ...
