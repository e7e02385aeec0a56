"""The Kafka consumer group member. It has its own event loop, so heartbeats never wait for the rollup."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor

from evenhand_service.pipeline.kafka.decoding import Undecodable, fetch
from evenhand_service.pipeline.kafka.log_cursor import LogCursor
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

log = logging.getLogger(__name__)

POLL_S = 0.02
FETCH_WAIT_MS = 200
HEARTBEAT_MS = 300
BUFFER_BYTES = 96 << 20
RETRY_S = 0.5
DECODE_RETRY_S = 5.0


class Group(ConsumerRebalanceListener):  # type: ignore[misc]
    """Other threads read `assigned`, set and delete `cursors`, and take each cursor's updates."""

    def __init__(self, settings: Settings, partitions: int) -> None:
        self.assigned: frozenset[int] = frozenset()
        self.cursors: dict[int, LogCursor] = {}
        self.options = client_options(settings)
        self._settings = settings
        self._count = partitions
        self._topic = topic_name(settings)
        self._consumer: AIOKafkaConsumer = None
        self._retry_log = RetryLog("Reading from Kafka")
        self._heard_ms = 0
        self._rebalancing = False
        self._decode_retry_log = [RetryLog(f"Reading partition {number}") for number in range(partitions)]
        self._retry_at = [0.0] * partitions

    async def run(self) -> None:
        while True:
            try:
                await self._run_member()
            except Exception as error:
                self._retry_log.failed(error)
                await asyncio.sleep(RETRY_S)

    async def commit(self, offsets: dict[int, int]) -> None:
        """Only Kafka's lag tools read these offsets. A consumer resumes from the end of the archive."""
        mine = {
            TopicPartition(self._topic, number): at
            for number, at in offsets.items()
            if number in self.assigned
        }
        if mine:
            with suppress(errors.KafkaError, TimeoutError):
                await asyncio.wait_for(self._consumer.commit(mine), TIMEOUT_MS / 1000)

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """Every rebalance revokes everything. Only the assignment that follows says what is really lost."""
        self._rebalancing = True
        self._reset_positions()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        for key in assigned:
            self._consumer.seek(key, 0)
        self._consumer.pause(*assigned)
        self._reset_positions()
        # Partitions added to the topic later hold nothing of ours.
        self.assigned = frozenset(key.partition for key in assigned if key.partition < self._count)
        self._heard_ms, self._rebalancing = now_ms(), False
        log.info("Assigned partitions %s", sorted(self.assigned))

    async def _run_member(self) -> None:
        await ensure_topic(self._settings, self.options, self._count)
        # Kafka answers a request to join only when each member has joined, or its session has ended. Giving
        # up sooner would leave one more silent member behind, for the next attempt to wait for.
        session_ms = round(self._settings.kafka_session_s * 1000)
        request_ms = max(TIMEOUT_MS, session_ms + TIMEOUT_MS // 2)
        self._consumer = AIOKafkaConsumer(
            **self.options | {"request_timeout_ms": request_ms},
            group_id=f"{self._settings.namespace}.consumers",
            partition_assignment_strategy=[StickyPartitionAssignor],
            enable_auto_commit=False,
            auto_offset_reset="none",
            fetch_max_wait_ms=FETCH_WAIT_MS,
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=HEARTBEAT_MS,
            metadata_max_age_ms=TIMEOUT_MS // 2,
        )
        try:
            self._consumer.subscribe([self._topic], listener=self)
            await asyncio.wait_for(self._consumer.start(), 3 * request_ms / 1000)
            while True:
                async with asyncio.timeout(3 * request_ms / 1000):
                    await self._poll()
        finally:
            await stop_client(self._consumer)

    def _reset_positions(self) -> None:
        for cursor in self.cursors.copy().values():
            cursor.positioned = False

    def _followed(self) -> dict[TopicPartition, LogCursor]:
        cursors, assigned = self.cursors.copy(), self._consumer.assignment()
        return {key: cursors[key.partition] for key in assigned if key.partition in cursors}

    async def _poll(self) -> None:
        if sum(each.queued_bytes - each.taken_bytes for each in self._followed().values()) > BUFFER_BYTES:
            self._heard_ms = now_ms()
        else:
            await self._place()
            if not self._consumer.assignment():
                # A member without partitions must poll too, or it would leave the group.
                await self._consumer.getmany()
            for key in self._consumer.assignment():
                await self._read(key)
            self._check_silence(bool(self._followed()) and not self._rebalancing)
        await asyncio.sleep(POLL_S)

    async def _read(self, key: TopicPartition) -> None:
        """Hand the partition's cursor what the client has fetched in the background."""
        consumer, number = self._consumer, key.partition
        try:
            records = await fetch(consumer, key)
        except errors.OffsetOutOfRangeError:
            if cursor := self.cursors.get(number):
                cursor.reset_position()
            return
        except Undecodable as error:
            # Only this partition waits. Rejoining would stop the whole group, and meet the same batch.
            self._decode_retry_log[number].failed(error)
            self._retry_at[number], self._heard_ms = time.monotonic() + DECODE_RETRY_S, now_ms()
            records = []
            if cursor := self.cursors.get(number):
                cursor.positioned = False
        if key not in consumer.assignment():
            return  # A rebalance took it away during the fetch.
        # Nothing below waits, so the high-water mark is the one that came with these records.
        cursor = self.cursors.get(number)
        if cursor and cursor.positioned and records:
            offset = cursor.offset
            cursor.receive(records)
            if cursor.offset > offset:
                self._decode_retry_log[number].succeeded()
        if not (cursor and cursor.positioned):
            consumer.pause(key)
        elif (time_ms := consumer.last_poll_timestamp(key)) is not None:
            cursor.measure(await consumer.position(key), consumer.highwater(key), time_ms)
            self._heard_ms = max(self._heard_ms, time_ms)

    async def _place(self) -> None:
        if lost := {key: cursor for key, cursor in self._followed().items() if cursor.needs_bounds}:
            begins = await self._consumer.beginning_offsets(list(lost))
            ends = await self._consumer.end_offsets(list(lost))
            for key, cursor in lost.items():
                cursor.relocate(begins[key], ends[key])
        for key, cursor in self._followed().items():
            if not (
                cursor.positioned or cursor.needs_bounds or time.monotonic() < self._retry_at[key.partition]
            ):
                self._consumer.seek(key, cursor.seek_offset())
                self._consumer.resume(key)

    def _check_silence(self, expecting: bool) -> None:
        """aiokafka retries silently for ever. Reconnecting finds the cause, which is then logged."""
        if not expecting:
            self._heard_ms = now_ms()
        if now_ms() - self._heard_ms > TIMEOUT_MS:
            raise KafkaUnavailable(f"no partition has answered for {TIMEOUT_MS // 1000} s")
        self._retry_log.succeeded()
