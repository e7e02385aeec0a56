"""Draining a node's journal to Kafka: the worker's own source, and those whose writers have died."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from evenhand_service.pipeline.journal.paths import segments
from evenhand_service.pipeline.journal.reader import SourceReader
from evenhand_service.pipeline.journal.writer import Journal
from evenhand_service.pipeline.kafka.sender import Sender
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.disk import claimable
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import RetryLog

log = logging.getLogger(__name__)

LINGER_S = 0.1
ROUND_BYTES = 2 << 20
UPKEEP_S = 1.0
LATE_MS = 1_000
"""A backlog that is older than this is reported."""


@dataclass
class _Source:
    reader: SourceReader
    acknowledged_seq: int
    caught_up_ms: int
    """Every record written before this is in Kafka."""
    end_seq: int | None = None
    """Known once its writer has gone."""
    deleted_seq: int = 0
    reported: bool = False


class Shipper:
    def __init__(self, settings: Settings, journal: Journal, partitions: Callable[[], int]) -> None:
        """`partitions` may block or raise: it is called in a thread, until it answers."""
        self._settings = settings
        self._journal = journal
        self._partitions = partitions
        self._own = _Source(SourceReader(journal.directory, journal.loss_log), 0, now_ms())
        self._adopted: list[_Source] = []
        self._sender: Sender | None = None
        self._sealed_at = 0.0
        self._adoption_retry_log = RetryLog("Adopting a journal")

    @property
    def shipped(self) -> int:
        """Records that Kafka has acknowledged to this process."""
        return self._sender.sent if self._sender else 0

    async def run(self) -> None:
        """Ship until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._adopt_and_report())
                tasks.create_task(self._ship())
        finally:
            self._report()
            for source in self._adopted:
                source.reader.close()
            if self._sender:
                await self._sender.close()

    async def drain(self, timeout_s: float) -> bool:
        """Wait, while `run` goes on, until nothing is left to ship. What is left stays in the journal."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._adopted or self._own.deleted_seq < self._journal.next_seq:
                    self._sealed_at = 0.0
                    await asyncio.sleep(0.01)
                return True
        return False

    async def _ship(self) -> None:
        retry_log = RetryLog("Shipping the journal")
        while True:
            try:
                self._sender = self._sender or await asyncio.to_thread(self._make_sender)
                more = [await self._ship_some(source, self._sender) for source in (self._own, *self._adopted)]
            except Exception as error:
                retry_log.failed(error)
                await asyncio.sleep(UPKEEP_S)
            else:
                retry_log.succeeded()
                if not any(more):
                    await asyncio.sleep(LINGER_S)

    def _make_sender(self) -> Sender:
        return Sender(self._settings, self._partitions(), self._count_too_large)

    async def _ship_some(self, source: _Source, sender: Sender) -> bool:
        """Ship one round of a source. True if it has more."""
        reader, started_ms = source.reader, now_ms()
        if source is self._own and not self._own_has_work():
            source.caught_up_ms = started_ms
            return False
        await sender.send(await asyncio.to_thread(reader.read, ROUND_BYTES))
        source.acknowledged_seq = reader.next_seq or 0
        if reader.at_end:
            source.caught_up_ms = started_ms
        if reader.spent:
            await asyncio.to_thread(_delete, reader.take_spent())
            source.deleted_seq = reader.segment_seq
        if reader.finished:
            await asyncio.to_thread(reader.remove)
            self._adopted.remove(source)
            # Its writer may have reported a backlog before it died.
            self._journal.loss_log.set_backlog(reader.directory.name, 0, started_ms)
        return not reader.at_end

    def _own_has_work(self) -> bool:
        # While Kafka keeps up, segments last a second, so that little is sent again after a crash.
        due = time.monotonic() - self._sealed_at >= UPKEEP_S
        if due and self._own.reader.at_end and self._own.deleted_seq < self._own.acknowledged_seq:
            self._sealed_at = time.monotonic()
            self._journal.seal()
            return True
        return self._own.acknowledged_seq < self._journal.next_seq

    async def _adopt_and_report(self) -> None:
        """A task of its own, because shipping blocks for as long as Kafka is down."""
        while True:
            for path in await asyncio.to_thread(lambda: list(claimable(self._journal.directory.parent))):
                if all(path != source.reader.directory for source in (self._own, *self._adopted)):
                    await self._adopt(SourceReader(path, self._journal.loss_log))
            self._report(LATE_MS)
            await asyncio.sleep(UPKEEP_S)

    async def _adopt(self, reader: SourceReader) -> None:
        def describe() -> _Source:
            end_seq = reader.last_seq()
            first_seq = min((int(path.stem) for path in segments(reader.directory)), default=end_seq)
            return _Source(reader, first_seq, reader.written_ms(), end_seq)

        try:
            if reader.adopt():
                self._adopted.append(await asyncio.to_thread(describe))
        except (NewerFormat, OSError) as error:
            self._adoption_retry_log.failed(error)
            reader.close()

    def _report(self, late_ms: int = 0) -> None:
        for source in (self._own, *self._adopted):
            end_seq = self._journal.next_seq if source.end_seq is None else source.end_seq
            waiting = end_seq - source.acknowledged_seq if now_ms() - source.caught_up_ms >= late_ms else 0
            if waiting or source.reported:
                self._journal.loss_log.set_backlog(source.reader.directory.name, waiting, source.caught_up_ms)
                source.reported = waiting > 0

    def _count_too_large(self, line: bytes) -> None:
        log.error("A record of %d bytes is lost: raise the topic's max.message.bytes", len(line))
        self._journal.loss_log.count_lost_line(line)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
