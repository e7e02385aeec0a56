"""Stops a process in the middle of an operation on the archive, which lasts too briefly to hit by timing."""

import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.waiting import eventually

HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)


class Moment(NamedTuple):
    """Just before the operation makes its `nth` change of this kind."""

    operation: str
    change: str
    """`create` or `delete`, and the start of a path in the archive."""
    nth: int


class Tripwire:
    def __init__(self, directory, archive):
        self._directory, self._armings = directory, itertools.count()
        directory.mkdir(parents=True)
        self.environment = {
            "PYTHONPATH": str(Path(__file__).with_name("hook")),
            "CHAOS_TRIPWIRE": str(directory),
            "CHAOS_ARCHIVE": str(archive),
        }
        """For the processes that it may stop."""

    def arm(self, moment):
        (draft := self._directory / "draft").write_text(json.dumps([next(self._armings), *moment]))
        draft.rename(self._directory / "armed")

    def catch(self, timeout_s):
        """The process that has stopped, or None if none did in time. Either way the wire is disarmed."""
        armed = self._directory / "armed"
        with suppress(AssertionError):
            eventually(lambda: not armed.exists(), timeout_s=timeout_s, interval_s=0.02)
        armed.unlink(missing_ok=True)
        for tripped in self._directory.glob("tripped-*"):
            tripped.unlink()
            with suppress(psutil.NoSuchProcess):  # Another fault came first.
                process = psutil.Process(int(tripped.name.partition("-")[2]))
                eventually(lambda process=process: process.status() in HALTED, interval_s=0.005)
                return process
        return None
