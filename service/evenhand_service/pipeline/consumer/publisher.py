"""Publishes partitions' summaries to the store in a background thread."""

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
    version: int
    fits_ms: int
    time_s: float
    documents: dict[str, bytes]
    whole: bool


class Publisher:
    """One round of updates is in flight at a time. Meanwhile changes gather in the rollups."""

    def __init__(self, store: Store, partitions: int) -> None:
        self._store = store
        self._count = partitions
        self._thread = JobThread("publisher")
        self._retry_log = RetryLog("Publishing results")
        self._round: Future[tuple[list[_Update], dict[Partition, int]]] | None = None
        self._stored: dict[Partition, _Update] = {}
        """Each partition's last update, if the store took it. Then only changes need to follow."""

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
            self._stored |= {update.partition: update._replace(documents={}) for update in stored}
            for partition, fence in fences.items():
                partition.fence = fence
        self._stored = {each: last for each, last in self._stored.items() if each in partitions}
        updates = [update for p in partitions if p.publishable and (update := self._prepare(p, version))]
        self._round = self._thread.submit(lambda: self._send(updates)) if updates else None

    def wait(self, wait_s: float) -> None:
        if self._round is not None:
            wait([self._round], wait_s)

    def close(self) -> None:
        self._thread.stop(0)

    def _prepare(self, partition: Partition, version: int) -> _Update | None:
        now, last = time.monotonic(), self._stored.get(partition)
        documents = partition.rollup.documents(whole=last is None)
        state = partition.position, version, partition.fits_ms
        unchanged = last and not documents and (last.position, last.version, last.fits_ms) == state
        if last and unchanged and now - last.time_s < HEARTBEAT_S:
            return None
        documents[DOCUMENT] = partition.status(version).model_dump_json().encode()
        self._stored.pop(partition, None)
        return _Update(partition, *state, now, documents, whole=last is None)

    def _send(self, updates: list[_Update]) -> tuple[list[_Update], dict[Partition, int]]:
        """Returns the updates that were stored, and the fence of each partition that proved stale."""
        try:
            answers = {
                each: self._store.publish(each.number, position, each.writer, documents, whole=whole)
                for each, position, *_, documents, whole in updates
            }
        except StoreUnavailable as error:
            self._retry_log.failed(error)
            time.sleep(RETRY_S)
            return [], {}
        self._retry_log.succeeded()
        stale = [partition for partition, answer in answers.items() if answer is Published.STALE]
        fences = self.fences() if stale else []
        stored = [update for update in updates if answers[update.partition] is Published.OK]
        return stored, {partition: fences[partition.number] for partition in stale}
