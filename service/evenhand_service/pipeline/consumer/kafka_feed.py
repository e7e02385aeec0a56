"""Cluster mode's feed: this consumer's share of the topic. A position is an offset plus the cursor's base."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from itertools import chain, compress
from typing import TypeVar

import numpy as np
from aiokafka import TopicPartition

from evenhand.protocol.records import unit_hash
from evenhand_service.pipeline.archive.files import EventFile
from evenhand_service.pipeline.archive.parquet import Cursor
from evenhand_service.pipeline.consumer.parsing import parse_lines
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.pipeline.kafka.consumer_group import BUFFER_BYTES, Group
from evenhand_service.pipeline.kafka.log_cursor import Batch, Expired, LogCursor, Measured, Replaced
from evenhand_service.pipeline.kafka.range_reader import read_range
from evenhand_service.pipeline.kafka.topic import CLOSE_S, topic_name
from evenhand_service.runtime.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
SHORTFALLS = 8
"""A log seen this often to end before the published position was replaced. One measurement may be stale."""


class KafkaFeed:
    def __init__(self, settings: Settings, partitions: int) -> None:
        self._count = partitions
        self._topic = topic_name(settings)
        self._group = Group(settings, partitions)
        self._followed: dict[int, Partition] = {}
        self._shortfalls: Counter[int] = Counter()
        self._commit: Future[None] | None = None
        self._loop = asyncio.new_event_loop()
        self._running = self._loop.create_task(self._group.run())
        self._thread = threading.Thread(target=self._run_loop, name="kafka", daemon=True)
        self._thread.start()

    def owned(self) -> frozenset[int]:
        return self._group.assigned

    def refill(self, partition: Partition, after: EventFile, cursor: Cursor) -> Iterator[None]:
        if (base := cursor.base) is None or cursor.anchor is None:
            return
        key = TopicPartition(self._topic, partition.number)
        offsets = range(partition.position - base, after.start - base)
        reading = read_range(self._group.options, key, offsets, after.end - base - 1, cursor.anchor)
        try:
            while update := self._call(anext(reading, None)).result():
                if isinstance(update, Expired):
                    partition.skip_to(base + update.begin, cursor.opened_ms)
                elif base + update.end > partition.position:
                    partition.update_cursor(base=base)
                    self._take(partition, [update])
                yield
        finally:
            self._call(reading.aclose()).result()

    def deliver(self, partitions: Mapping[int, Partition]) -> bool:
        for number in [number for number, old in self._followed.items() if partitions.get(number) is not old]:
            del self._followed[number], self._group.cursors[number]
        taken_bytes = 0
        for number, partition in partitions.items():
            if number not in self._followed:
                self._follow(partition, _offset(partition))
            cursor = self._group.cursors[number]
            # Read first: every batch that it counts is in `updates` by then, or about to be.
            queued_bytes = cursor.queued_bytes
            self._apply(partition, cursor)
            taken_bytes += queued_bytes - cursor.taken_bytes
            cursor.taken_bytes = queued_bytes
            if self._shortfalls[number] >= SHORTFALLS:
                self._follow(partition, None)
        return taken_bytes > BUFFER_BYTES // 2

    def wants_flush(self) -> bool:
        return False

    def prepare_release(self, partitions: Mapping[int, Partition]) -> Callable[[], None]:
        offsets = {number: at for number, partition in partitions.items() if (at := _offset(partition))}

        def commit() -> None:
            self._commit = self._call(self._group.commit(offsets))

        return commit

    def close(self) -> None:
        if self._commit is not None:
            wait([self._commit], CLOSE_S / 2)
        self._loop.call_soon_threadsafe(self._running.cancel)
        self._thread.join(CLOSE_S + 1)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._running]))

    def _call(self, work: Awaitable[T]) -> Future[T]:
        async def call() -> T:
            return await work

        return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def _follow(self, partition: Partition, offset: int | None) -> None:
        self._followed[partition.number] = partition
        self._shortfalls[partition.number] = 0
        self._group.cursors[partition.number] = LogCursor(offset, partition.cursor.anchor)

    def _apply(self, partition: Partition, cursor: LogCursor) -> None:
        """Batches are put together, since the rollup's cost is much the same for few records as for many."""
        batches: list[Batch] = []
        measured: list[Measured] = []
        for update in [cursor.updates.popleft() for _ in range(len(cursor.updates))]:
            if isinstance(update, Batch):
                batches.append(update)
            elif isinstance(update, Measured):
                measured.append(update)
            else:
                self._catch_up(partition, batches, measured)
                batches, measured = [], []
                self._jump(partition, update)
        self._catch_up(partition, batches, measured)

    def _catch_up(self, partition: Partition, batches: list[Batch], measured: list[Measured]) -> None:
        if batches:
            self._take(partition, batches)
        for lag, time_ms in measured:
            partition.measure(lag, time_ms)
        if partition.position >= partition.fence:
            self._shortfalls[partition.number] = 0
        elif measured and not measured[-1].lag:
            self._shortfalls[partition.number] += 1

    def _jump(self, partition: Partition, update: Expired | Replaced) -> None:
        if isinstance(update, Expired):
            partition.skip_to((partition.cursor.base or 0) + update.begin)
            partition.update_cursor(anchor=None)
            partition.lag = None
        else:
            log.warning(
                "Partition %d is not the log that was read before: reading all of it", partition.number
            )
            partition.switch_log(update.begin)

    def _take(self, partition: Partition, batches: list[Batch]) -> None:
        lines = list(chain.from_iterable(batch.lines for batch in batches))
        table, good = parse_lines(lines)
        # A copy in the wrong partition would be counted twice: this partition never saw the original.
        hashes = np.fromiter(map(unit_hash, table["unit"].to_numpy()), np.uint32, table.num_rows)
        belongs = hashes % self._count == partition.number
        set_aside = []
        if not (good.all() and belongs.all()):
            good[good] = belongs
            table, set_aside = table.filter(belongs), list(compress(lines, ~good))
        partition.update_cursor(anchor=batches[-1].anchor)
        partition.ingest(table, set_aside, end=(partition.cursor.base or 0) + batches[-1].end)


def _offset(partition: Partition) -> int | None:
    """The partition's Kafka offset. None if its last records came from a journal."""
    return None if partition.cursor.base is None else partition.position - partition.cursor.base
