"""Membership of the consumer group, on an event loop of its own so that heartbeats never wait for a fold."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor

from evenhand_service.pipeline.kafka.decoding import Undecodable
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

POLL_MS = 200
HEARTBEAT_MS = 300
BUFFER_BYTES = 96 << 20
RETRY_S = 0.5
DECODE_RETRY_S = 5.0


class Group(ConsumerRebalanceListener):  # type: ignore[misc]
    """Other threads read `assigned`, set and delete `tracks`, and take each track's news."""

    def __init__(self, settings: Settings, partitions: int) -> None:
        self.assigned: frozenset[int] = frozenset()
        self.tracks: dict[int, LogCursor] = {}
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
                await self._take_part()
            except Exception as error:
                self._retry_log.failed(error)
                await asyncio.sleep(RETRY_S)

    async def commit(self, offsets: dict[int, int]) -> None:
        """For Kafka's own lag tools only. It is the archive that says where to resume."""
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
        self._unplace()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        for key in assigned:
            self._consumer.seek(key, 0)
        self._consumer.pause(*assigned)
        self._unplace()
        # Partitions added to the topic later hold nothing of ours.
        self.assigned = frozenset(key.partition for key in assigned if key.partition < self._count)
        self._heard_ms, self._rebalancing = now_ms(), False
        log.info("Assigned partitions %s", sorted(self.assigned))

    async def _take_part(self) -> None:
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
            fetch_max_wait_ms=POLL_MS,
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

    def _unplace(self) -> None:
        for track in self.tracks.copy().values():
            track.placed = False

    def _followed(self) -> dict[TopicPartition, LogCursor]:
        tracks = self.tracks.copy()
        return {key: tracks[key.partition] for key in self._consumer.assignment() if key.partition in tracks}

    async def _poll(self) -> None:
        consumer = self._consumer
        if sum(track.put_bytes - track.taken_bytes for track in self._followed().values()) > BUFFER_BYTES:
            self._heard_ms = now_ms()
            await asyncio.sleep(0.02)
            return
        await self._place()
        try:
            fetched = await consumer.getmany(timeout_ms=POLL_MS)
        except errors.OffsetOutOfRangeError as error:
            for key in self._followed().keys() & error.args[0].keys():
                self._followed()[key].lose_place()
            return
        except Undecodable as error:
            self._put_off(error)
            return
        followed = self._followed()
        # Nothing below waits, so the high-water marks are those that came with these records.
        for key in consumer.assignment():
            track = followed.get(key)
            if track and track.placed and key in fetched:
                offset = track.offset
                track.receive(fetched[key])
                if track.offset > offset:
                    self._decode_retry_log[key.partition].succeeded()
            if not (track and track.placed):
                consumer.pause(key)
            elif (time_ms := consumer.last_poll_timestamp(key)) is not None:
                track.measure(await consumer.position(key), consumer.highwater(key), time_ms)
                self._heard_ms = max(self._heard_ms, time_ms)
        self._check_silence(bool(followed) and not self._rebalancing)

    def _put_off(self, error: Undecodable) -> None:
        """Only that partition waits. Joining again would stop the whole group, and meet the same batch."""
        self._decode_retry_log[error.key.partition].failed(error)
        self._retry_at[error.key.partition] = time.monotonic() + DECODE_RETRY_S
        self._heard_ms = now_ms()
        # The client has dropped what the same call had taken from other partitions.
        self._unplace()
        self._consumer.pause(*self._consumer.assignment())

    async def _place(self) -> None:
        if lost := {key: track for key, track in self._followed().items() if track.needs_bounds}:
            begins = await self._consumer.beginning_offsets(list(lost))
            ends = await self._consumer.end_offsets(list(lost))
            for key, track in lost.items():
                track.settle(begins[key], ends[key])
        for key, track in self._followed().items():
            if not (track.placed or track.needs_bounds or time.monotonic() < self._retry_at[key.partition]):
                self._consumer.seek(key, track.place())
                self._consumer.resume(key)

    def _check_silence(self, expecting: bool) -> None:
        """The client retries for ever without a word. Starting again finds out, and says, what is wrong."""
        if not expecting:
            self._heard_ms = now_ms()
        if now_ms() - self._heard_ms > TIMEOUT_MS:
            raise KafkaUnavailable(f"no partition has answered for {TIMEOUT_MS // 1000} s")
        self._retry_log.succeeded()
