"""Reading a source's frames in order, while it is written or after its writer has died."""

import logging
import os
from pathlib import Path

from evenhand_service.pipeline.journal import frames
from evenhand_service.pipeline.journal.paths import segments
from evenhand_service.runtime.disk import Claim
from evenhand_service.state.loss_log import LossLog

log = logging.getLogger(__name__)


class SourceReader:
    """Starts at the oldest segment: whatever is read twice is dropped later, by its seq."""

    def __init__(self, directory: Path, loss_log: LossLog) -> None:
        self.directory = directory
        self.next_seq: int | None = None
        self.at_end = False
        """Whether the last read took everything that had been written."""
        self.spent: list[Path] = []
        """Segments that are read and cannot grow. The caller deletes them once their records are safe."""
        self.spent_bytes = 0
        self._loss_log = loss_log
        self._claim: Claim | None = None
        self._ahead: list[Path] = []
        self._found: list[frames.Frame] = []
        self._last_spent = ""
        self._offset = 0
        self._damaged_records = 0

    @property
    def adopted(self) -> bool:
        return self._claim is not None

    @property
    def finished(self) -> bool:
        """Nothing is left to read, and nothing more can be written."""
        return self.adopted and self.at_end

    @property
    def segment_seq(self) -> int:
        """Where the segment being read begins: all before it are spent."""
        return int(self._ahead[0].stem) if self._ahead else self.next_seq or 0

    def adopt(self) -> bool:
        """Take the source over if its writer has gone, after which even its last segment can be spent."""
        if self._claim is None:
            self._claim = Claim.attempt(self.directory)
            self.at_end = self.at_end and not self.adopted
        return self.adopted

    def read(self, limit_bytes: int) -> list[frames.Frame]:
        """The next frames: about `limit_bytes` of them, and at least one if there is one."""
        # Frames wait in the reader, so that an error part way through loses none.
        self.at_end = False
        while limit_bytes > 0:
            # Listed before it is read: a segment that has a successor by now is complete.
            if len(self._ahead) < 2:
                self._ahead = [path for path in segments(self.directory) if path.name > self._last_spent]
            if not self._ahead:
                self.at_end = True
                break
            self._reach(self.segment_seq)
            decoded, exhausted = self._decode(limit_bytes)
            for frame in decoded.frames:
                if frame.seq != self.next_seq:
                    self._reach(frame.seq)
                self.next_seq = frame.seq + frame.records
            self._found += decoded.frames
            self._damaged_records = decoded.damaged_records + (0 if decoded.frames else self._damaged_records)
            self._offset += decoded.used_bytes
            limit_bytes -= decoded.used_bytes
            if exhausted:
                if len(self._ahead) == 1 and not self.adopted:
                    self.at_end = True
                    break
                self._spend()
        found, self._found = self._found, []
        return found

    def take_spent(self) -> list[Path]:
        spent, self.spent, self.spent_bytes = self.spent, [], 0
        return spent

    def last_seq(self) -> int:
        """The seq after the source's last record. This reads a whole segment."""
        for last in segments(self.directory)[-1:]:
            found = frames.decode(last.read_bytes()).frames
            return found[-1].seq + found[-1].records if found else int(last.stem)
        return self.next_seq or 0

    def unread_records(self) -> int:
        """At least this many are left: those of the last segment are not counted."""
        return max(0, int(self._ahead[-1].stem) - (self.next_seq or 0)) if self._ahead else 0

    def written_ms(self) -> int:
        """When the oldest segment that is left was last written."""
        times = (path.stat().st_mtime_ns for path in [*segments(self.directory)[:1], self.directory])
        return min(times) // 1_000_000

    def remove(self) -> None:
        """Delete an adopted source whose records are all safe."""
        if self._claim is not None:
            self._claim.remove()
            self._claim = None

    def close(self) -> None:
        if self._claim is not None:
            self._claim.release()
            self._claim = None

    def _decode(self, limit_bytes: int) -> tuple[frames.Decoded, bool]:
        """Decode from the current offset, and say whether that reached the end of the segment."""
        with self._ahead[0].open("rb", buffering=0) as file:
            left = os.fstat(file.fileno()).st_size - self._offset
            size = max(limit_bytes, frames.HEADER_BYTES)
            while True:
                decoded = frames.decode(os.pread(file.fileno(), max(0, min(size, left)), self._offset))
                if decoded.used_bytes or size >= left:
                    return decoded, size >= left
                size = max(decoded.wanted_bytes, size + 1)

    def _spend(self) -> None:
        segment = self._ahead.pop(0)
        if not self._ahead:
            # No later seq will tell how many records the damage took.
            self._reach((self.next_seq or 0) + self._damaged_records)
        self.spent.append(segment)
        self.spent_bytes += self._offset
        self._last_spent, self._offset, self._damaged_records = segment.name, 0, 0

    def _reach(self, seq: int) -> None:
        """Move on to `seq`. Any records before it that were not read are lost."""
        if self.next_seq is None:
            self.next_seq = seq
        elif seq > self.next_seq:
            lost = seq - self.next_seq
            log.error("The journal %s is damaged: %d records are lost", self.directory, lost)
            self._loss_log.count_lost(f"{self.directory.name}-{self.next_seq}", lost, self.written_ms())
            self.next_seq = seq
