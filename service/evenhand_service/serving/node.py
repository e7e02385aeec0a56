"""Starts and stops a node: locks the data directory, opens the port, and supervises the child processes."""

import fcntl
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from evenhand.errors import InvalidInput
from evenhand_service.api import counters
from evenhand_service.dashboard.session_tokens import fresh_link
from evenhand_service.runtime import logs
from evenhand_service.runtime.settings import Settings, is_loopback, variable
from evenhand_service.runtime.supervisor import CHECK_S, Child, stop
from evenhand_service.serving.startup import prepare_embedded

log = logging.getLogger(__name__)

_LOCK_WAIT_S = 2.0
_CHILD = "evenhand_service.serving.child"
_EXIT_S = 3.0
"""How long a process has, after its drain period, to close its files."""


def serve(settings: Settings, started: Callable[[], None] = lambda: None) -> int:
    """Serve until SIGTERM or SIGINT, and return which came. Raises `InvalidInput` if it cannot start."""
    _require_secrets(settings)
    with ExitStack() as stack:
        lock = stack.enter_context(_lock(settings.data_dir))
        listener = stack.enter_context(_listen(settings.host, settings.port))
        settings = settings.with_admin_token()
        logs.configure(settings)
        if not settings.cluster:
            prepare_embedded(settings)
        shared = stack.enter_context(counters.allocate(settings.data_dir, settings.workers))
        consumer = stack.enter_context(counters.allocate(settings.data_dir, 1))
        return _supervise(settings, lock, listener, shared.fileno(), consumer.fileno(), started)


def _supervise(
    settings: Settings,
    lock: int,
    listener: socket.socket,
    counters_fd: int,
    consumer_fd: int,
    started: Callable[[], None],
) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda caught, _: signals.append(caught))
    rows = counters.Counters(counters_fd).rows

    def worker_died(number: int, code: int) -> None:
        # A worker sets its gauges as it starts. One that fails before that would fail for ever.
        if code > 0 and not rows[number][counters.CONFIG_CONFIRMED_AT_S]:
            raise InvalidInput("A worker could not start. The log above says why.")
        rows[number][counters.WORKER_RESTARTS] += 1

    def heartbeats(number: int, _pid: int) -> float:
        return rows[number][counters.HEARTBEATS]

    def consumer_died(_: int) -> None:
        rows[0][counters.CONSUMER_RESTARTS] += 1

    consumer_row = counters.Counters(consumer_fd).own

    def consumer_activity(pid: int) -> object:
        # A long call can keep the GIL from the heartbeat thread, so CPU time also counts as activity.
        with suppress(psutil.Error):
            return consumer_row[counters.HEARTBEATS], psutil.Process(pid).cpu_times()[:2]
        return None

    # numpy would start a pool of threads in every child, at a cost in memory and start-up time.
    environment = {"OPENBLAS_NUM_THREADS": "1"} | os.environ | settings.environ()
    # Children inherit the lock, so the directory is free only when the last of them has gone.
    shared = (listener.fileno(), counters_fd)
    workers = [
        Child(
            "worker",
            _CHILD,
            ("worker", n, *shared),
            environment,
            (lock, *shared),
            partial(worker_died, n),
            partial(heartbeats, n),
        )
        for n in range(settings.workers)
    ]
    arguments = ("consumer", consumer_fd)
    consumer = Child(
        "consumer", _CHILD, arguments, environment, (lock, consumer_fd), consumer_died, consumer_activity
    )
    consumers = [] if settings.cluster else [consumer]

    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    mode = "cluster" if settings.cluster else "embedded"
    log.info("Serving on %s in %s mode, with data in %s", url, mode, settings.data_dir)
    log.info("Dashboard: %s", _dashboard_link(settings, url))
    try:
        started()
        while not signals:
            # The consumer waits for a worker to be up, so that on few cores it does not delay serving.
            serving = any(row[counters.CONFIG_CONFIRMED_AT_S] for row in rows)
            for child in (*workers, *consumers) if serving else workers:
                child.keep_alive()
            time.sleep(CHECK_S)
        log.info("Draining for up to %g s", settings.drain_s)
    finally:
        listener.close()
        # The consumer goes last, so that it can archive all that the workers acknowledged.
        deadline = time.monotonic() + settings.drain_s
        for children in (workers, consumers):
            within_s = max(0.0, deadline - time.monotonic()) + _EXIT_S
            stop(children, within_s, hurried=lambda: signals.count(signal.SIGINT) > 1)
    return signals[0]


def _dashboard_link(settings: Settings, url: str) -> str:
    """Other people read a deployed server's log, so only a local server logs a sign-in link."""
    local = not settings.cluster and settings.api_key is None
    if is_loopback(settings.host) and (local or sys.stderr.isatty()):
        return fresh_link(url, settings.find_admin_token() or "")
    return f"{url}/ (`evenhand dashboard` prints a link that signs in)"


def _require_secrets(settings: Settings) -> None:
    missing = [variable(name) for name in ("api_key", "admin_token") if not getattr(settings, name)]
    if missing and not is_loopback(settings.host):
        raise InvalidInput(
            f"Other machines can reach host {settings.host!r}, so it needs {' and '.join(missing)}. "
            "Use long random secrets, or serve on 127.0.0.1."
        )


@contextmanager
def _lock(data_dir: Path) -> Iterator[int]:
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        file = (data_dir / "serve.lock").open("a")
    except OSError as error:
        raise InvalidInput(
            f"Cannot use the data directory {str(data_dir)!r}: {error.strerror}. Choose another --data-dir."
        ) from None
    with file:
        # The children of a server that was just killed hold the lock for a moment longer.
        deadline = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InvalidInput(
                        f"The data directory {str(data_dir)!r} is in use by another server. "
                        "Stop that one, or choose another --data-dir."
                    ) from None
                time.sleep(0.02)
        yield file.fileno()


def _listen(host: str, port: int) -> socket.socket:
    """The supervisor holds the port, so that connections wait, and do not fail, while a worker restarts."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InvalidInput(
            f"Cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port."
        ) from None
