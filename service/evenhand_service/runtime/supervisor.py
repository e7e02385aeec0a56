"""Restarts child processes that die or hang, and stops them gracefully."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

log = logging.getLogger(__name__)

CHECK_S = 0.05
FROZEN_S = 10.0
STARTING_S = 120.0
_STEADY_S = 10.0
_MAX_BACKOFF_S = 5.0


class Watchdog:
    """Notices that a process's heartbeats have stopped.

    It counts checks instead of reading a clock, so pausing the whole machine does not look like a hang.
    """

    def __init__(self, heartbeats: Callable[[], object]) -> None:
        self._heartbeats = heartbeats
        self._seen = heartbeats()
        self._left_s = STARTING_S

    def frozen(self) -> bool:
        """Call it every `CHECK_S`."""
        self._left_s -= CHECK_S
        if (beats := self._heartbeats()) != self._seen:
            self._seen, self._left_s = beats, FROZEN_S
        return self._left_s < 0


class Child:
    """A process that is started again when it dies: at once, then more slowly if it keeps dying.

    `on_death` gets its exit code first, and may raise instead. If `activity(pid)` stops changing, the
    process is killed, because it would keep callers waiting and hold its locks on the journal and the store.
    """

    def __init__(
        self,
        role: str,
        module: str,
        arguments: Sequence[object],
        environment: Mapping[str, str],
        descriptors: Sequence[int],
        on_death: Callable[[int], None],
        activity: Callable[[int], object],
    ) -> None:
        self._role = role
        # -P keeps the working directory's files from shadowing our imports.
        self._command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        self._environment = environment
        self._descriptors = descriptors
        self._on_death = on_death
        self._activity = activity
        self._watchdog: Watchdog | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0
        self._backoff_s = 0.0

    def keep_alive(self) -> None:
        """Call it every `CHECK_S`."""
        now = time.monotonic()
        if self._process is not None and self._watchdog is not None and self._watchdog.frozen():
            log.error("The %s (pid %d) is frozen: killing it.", self._role, self._process.pid)
            self._watchdog = None
            self._process.kill()
        if self._process is not None and (code := self._process.poll()) is not None:
            log.error("The %s (pid %d) ended with code %d.", self._role, self._process.pid, code)
            self._process.communicate()
            self._process = None
            self._on_death(code)
            steady = now - self._start_at > _STEADY_S
            self._backoff_s = 0.0 if steady else min(2 * self._backoff_s + 0.1, _MAX_BACKOFF_S)
            self._start_at = now + self._backoff_s
        if self._process is None and now >= self._start_at:
            self._start_at = now
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, env=self._environment, pass_fds=self._descriptors
            )
            self._watchdog = Watchdog(partial(self._activity, self._process.pid))

    def terminate(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def wait_or_kill(self, deadline: float, hurried: Callable[[], bool]) -> None:
        if self._process is None:
            return
        while self._process.poll() is None and time.monotonic() < deadline and not hurried():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.05)
        if self._process.poll() is None:
            log.warning("The %s was killed before it had drained. The journal keeps its events.", self._role)
            self._process.kill()
        self._process.communicate()


def die_with_supervisor() -> None:
    """For a thread of the child. Its standard input is a pipe, which closes however the supervisor dies.

    Nothing needs saving first, because every acknowledged event is already in the journal.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def stop(children: Sequence[Child], within_s: float, hurried: Callable[[], bool]) -> None:
    deadline = time.monotonic() + within_s
    for child in children:
        child.terminate()
    for child in children:
        child.wait_or_kill(deadline, hurried)
