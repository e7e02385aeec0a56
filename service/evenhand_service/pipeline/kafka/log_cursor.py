"""A read cursor over one Kafka partition, which detects expired records and a recreated or truncated log.

Kafka reports an offset that is out of range, but not a topic that was recreated or truncated and has since
grown past it. Reading on would skip records. So whenever reading starts, or resumes after a silence, the
last record already read is fetched again and compared.
"""

import time
import zlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from aiokafka import ConsumerRecord

from evenhand_service.runtime.clock import now_ms

SILENCE_S = 0.4
"""Shorter than it takes to delete a topic, create it again and fill it."""


class Batch(NamedTuple):
    lines: list[bytes]
    end: int
    anchor: int | None
    """The checksum of its last record."""


class Expired(NamedTuple):
    """The log now begins beyond what was read."""

    begin: int


class Replaced(NamedTuple):
    """Reading starts again at the beginning of a different log."""

    begin: int


class Measured(NamedTuple):
    lag: int
    time_ms: int


def anchor_of(record: ConsumerRecord) -> int:
    return zlib.crc32(record.value or b"", record.timestamp & 0xFFFFFFFF)


def batch_of(records: Sequence[ConsumerRecord]) -> Batch:
    return Batch([record.value or b"" for record in records], records[-1].offset + 1, anchor_of(records[-1]))


class LogCursor:
    """Turns what is fetched into `updates`, for another thread to take. It does no I/O itself."""

    def __init__(self, offset: int | None, anchor: int | None) -> None:
        """Without an offset, the log is taken to be a different one."""
        self.updates: deque[Batch | Expired | Replaced | Measured] = deque()
        self.offset = offset or 0
        self.positioned = False
        """Whether the client fetches from the offset that `place` gave."""
        self.needs_bounds = offset is None
        self.queued_bytes = self.taken_bytes = 0
        self._replaced = offset is None
        self._anchor = anchor
        self._verifying = False
        self._heard_at = 0.0
        self._measured_ms = 0

    def seek_offset(self) -> int:
        """The offset to seek to."""
        self.positioned, self._verifying = True, self._anchor is not None
        self._heard_at, self._measured_ms = time.monotonic(), now_ms()
        return self.offset - self._verifying

    def receive(self, records: Sequence[ConsumerRecord]) -> None:
        if self._verifying:
            if records[0].offset == self.offset - 1:
                if anchor_of(records[0]) != self._anchor:
                    self._replaced = True
                    self.reset_position()
                    return
                records = records[1:]
            self._verifying = False
        elif self._anchor is not None and time.monotonic() - self._heard_at > SILENCE_S:
            self.positioned = False
            return
        self._heard_at = time.monotonic()
        if records:
            batch = batch_of(records)
            self.offset, self._anchor = batch.end, batch.anchor
            self.queued_bytes += sum(map(len, batch.lines))
            self.updates.append(batch)

    def measure(self, position: int, log_end: int, time_ms: int) -> None:
        """Take in a fetch's high-water mark, and the client's position after its records."""
        if time_ms <= self._measured_ms:
            return
        self._measured_ms = time_ms
        if self._verifying:
            if log_end == position == self.offset - 1:
                self.reset_position()
            return
        if position > self.offset:
            # Transaction markers take offsets, but are not handed to a reader.
            self.offset, self._anchor = position, None
            self.updates.append(Batch([], position, None))
        self.updates.append(Measured(max(0, log_end - self.offset), time_ms))

    def reset_position(self) -> None:
        self.positioned, self.needs_bounds = False, True

    def relocate(self, begin: int, end: int) -> None:
        """Choose the next offset, given the offsets that the log spans."""
        if self._replaced or self.offset > end:
            self.updates.append(Replaced(begin))
            self.offset = begin
        elif self.offset < begin:
            self.updates.append(Expired(begin))
            self.offset = begin
        if self.offset == begin:
            self._anchor = None
        self._replaced = self.needs_bounds = False
