"""Sending partitions' summaries to the store, without ever making the consumer wait for it."""

import time
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple

from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.runtime.threads import JobThread, RetryLog
from evenhand_service.state.partition_status import DOCUMENT, statuses
from evenhand_service.state.stores import Published, Store, StoreUnavailable

HEARTBEAT_S = 0.7
RETRY_S = 0.5


class _Update(NamedTuple):
    partition: Partition
    position: int
    documents: dict[str, bytes]
    whole: bool


class _Outcome(NamedTuple):
    stored: set[Partition]
    fences: dict[Partition, int]


class Publisher:
    """One round of updates is on its way at a time. Meanwhile changes gather in the rollups."""

    def __init__(self, store: Store, partitions: int) -> None:
        self._store = store
        self._count = partitions
        self._thread = JobThread("publisher")
        self._retry_log = RetryLog("Publishing results")
        self._round: Future[_Outcome] | None = None
        self._current: dict[Partition, tuple[int, int, float]] = {}
        """Those whose last update is stored, so that changes suffice: its position, version and time."""
        self._sent: dict[Partition, tuple[int, int, float]] = {}

    def fences(self) -> list[int]:
        """Each partition's published position, or 0 where that is not known. This waits for the store."""
        with suppress(StoreUnavailable):
            return [status.position if status else 0 for status in statuses(self._store, self._count)]
        return [0] * self._count

    def offer(self, partitions: Collection[Partition], version: int) -> None:
        if self._round is not None:
            if not self._round.done():
                return
            stored, fences = self._round.result()
            self._current |= {partition: self._sent[partition] for partition in stored}
            for partition, fence in fences.items():
                partition.fence = fence
        self._current = {
            partition: last for partition, last in self._current.items() if partition in partitions
        }
        self._sent = {}
        updates = [update for p in partitions if p.publishable and (update := self._prepare(p, version))]
        self._round = self._thread.submit(lambda: self._send(updates)) if updates else None

    def settle(self, wait_s: float) -> None:
        if self._round is not None:
            wait([self._round], wait_s)

    def close(self) -> None:
        self._thread.stop(0)

    def _prepare(self, partition: Partition, version: int) -> _Update | None:
        now, last = time.monotonic(), self._current.get(partition)
        documents = dict(partition.rollup.documents(last is None))
        if (
            last
            and not documents
            and last[:2] == (partition.position, version)
            and now - last[2] < HEARTBEAT_S
        ):
            return None
        documents[DOCUMENT] = partition.status(version).model_dump_json().encode()
        self._current.pop(partition, None)
        self._sent[partition] = partition.position, version, now
        return _Update(partition, partition.position, documents, whole=last is None)

    def _send(self, updates: list[_Update]) -> _Outcome:
        try:
            answers = {
                partition: self._store.publish(
                    partition.number, position, partition.writer, documents, whole=whole
                )
                for partition, position, documents, whole in updates
            }
        except StoreUnavailable as error:
            self._retry_log.failed(error)
            time.sleep(RETRY_S)
            return _Outcome(set(), {})
        self._retry_log.succeeded()
        stale = [partition for partition, answer in answers.items() if answer is Published.STALE]
        fences = self.fences() if stale else []
        return _Outcome(
            {partition for partition, answer in answers.items() if answer is Published.OK},
            {partition: fences[partition.number] for partition in stale},
        )
