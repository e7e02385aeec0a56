"""The Kafka producer. It sends records in order, sharing the event loop with a worker's requests."""

import asyncio
import time
from collections.abc import Callable, Iterable
from struct import unpack

from aiokafka import AIOKafkaProducer
from aiokafka.errors import MessageSizeTooLargeError
from aiokafka.producer.message_accumulator import BatchBuilder

from evenhand_service.pipeline.journal.frames import Frame
from evenhand_service.pipeline.kafka.topic import (
    TIMEOUT_MS,
    KafkaUnavailable,
    client_options,
    ensure_topic,
    stop_client,
    topic_name,
)
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import RetryLog

BATCH_BYTES = 512 << 10
SLICE_RECORDS = 128
SLICE_S = 0.0002
RETRY_S = 0.5


class TimeSlicer:
    """Cooperative scheduling: a slice lasts as long as the other tasks last ran, and at least `SLICE_S`.

    Requests then wait for about one more tick, and yet shipping keeps up with however much they write.
    """

    def __init__(self) -> None:
        self._until = time.perf_counter() + SLICE_S

    async def yield_if_due(self) -> None:
        if (left := time.perf_counter()) > self._until:
            await asyncio.sleep(0)
            back = time.perf_counter()
            self._until = back + max(SLICE_S, back - left)


class Sender:
    """At most one batch for each partition is unacknowledged, so a retry can repeat but never reorder.

    That makes the producer's own idempotence needless, and with it the ACL that it requires.
    """

    def __init__(self, settings: Settings, partitions: int, on_too_large: Callable[[bytes], None]) -> None:
        self.sent = 0
        self._settings = settings
        self._options = client_options(settings)
        self._topic = topic_name(settings)
        self._on_too_large = on_too_large
        self._queues: list[list[bytes]] = [[] for _ in range(partitions)]
        self._batch_records = BATCH_BYTES
        self._producer: AIOKafkaProducer | None = None
        self._retry_log = RetryLog("Shipping to Kafka")

    async def send(self, frames: Iterable[Frame]) -> None:
        """Returns once Kafka has acknowledged every record, however long that takes."""
        slicer, queues, count = TimeSlicer(), self._queues, len(self._queues)
        waiting = 0
        for frame in frames:
            hashes = unpack(f"<{frame.records}I", frame.hashes)
            for unit_hash, line in zip(hashes, frame.text.split(b"\n"), strict=True):
                queues[unit_hash % count].append(line)
            if (waiting := waiting + frame.records) >= SLICE_RECORDS:
                waiting = 0
                await slicer.yield_if_due()
        while any(queues):
            try:
                await self._send_batches()
            except Exception as error:
                self._retry_log.failed(error)
                await self.close()
                await asyncio.sleep(RETRY_S)
            else:
                self._retry_log.succeeded()

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            await stop_client(producer)

    async def _connect(self) -> AIOKafkaProducer:
        if self._producer is None:
            await ensure_topic(self._settings, self._options, len(self._queues))
            self._producer = AIOKafkaProducer(**self._options, acks="all", max_batch_size=BATCH_BYTES)
            await self._producer.start()
        return self._producer

    async def _send_batches(self) -> None:
        producer, slicer = await self._connect(), TimeSlicer()
        batches = {}
        for partition, lines in enumerate(self._queues):
            if lines:
                batches[partition] = await _fill(
                    producer.create_batch(), lines[: self._batch_records], slicer
                )
        # Handed over together, they travel as one request to each broker.
        acknowledgements = [
            await producer.send_batch(batch, self._topic, partition=partition)
            for partition, batch in batches.items()
        ]
        async with asyncio.timeout(2 * TIMEOUT_MS / 1000):
            outcomes = await asyncio.gather(*acknowledgements, return_exceptions=True)
        failure = None
        for (partition, batch), outcome in zip(batches.items(), outcomes, strict=True):
            lines, records = self._queues[partition], batch.record_count()
            if isinstance(outcome, MessageSizeTooLargeError):
                self._make_smaller(lines, records)
            elif isinstance(outcome, BaseException):
                failure = KafkaUnavailable(str(outcome))
            else:
                del lines[:records]
                self.sent += records
        if failure:
            raise failure

    def _make_smaller(self, lines: list[bytes], records: int) -> None:
        """The topic takes less than Kafka's default. A record that can never fit must not block the rest."""
        if records > 1:
            self._batch_records = min(self._batch_records, records // 2)
        else:
            self._on_too_large(lines.pop(0))
            self._batch_records = BATCH_BYTES


async def _fill(batch: BatchBuilder, lines: list[bytes], slicer: TimeSlicer) -> BatchBuilder:
    append, timestamp = batch.append, now_ms()
    for start in range(0, len(lines), SLICE_RECORDS):
        for line in lines[start : start + SLICE_RECORDS]:
            if append(timestamp=timestamp, key=None, value=line) is None:
                return batch
        await slicer.yield_if_due()
    return batch
