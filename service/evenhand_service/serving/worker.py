"""One worker process: uvicorn with the fast path, on the socket that the supervisor opened."""

import math
import socket
import sys
from typing import Any

import uvicorn

from evenhand_service.api.counters import Counters
from evenhand_service.api.fast_path import FastPath
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.runtime import memory
from evenhand_service.runtime.settings import Settings
from evenhand_service.serving.app import create_app

UVICORN_OPTIONS: dict[str, Any] = {
    "loop": "uvloop",
    "ws": "none",
    "lifespan": "on",
    "log_config": None,
    "log_level": "warning",
    "access_log": False,
    "server_header": False,
    "proxy_headers": False,
    # Longer than load balancers keep an idle connection, so that they are the ones to close it.
    "timeout_keep_alive": 75,
}
ACCEPTS_PER_TURN = 8
"""libuv accepts one connection from each listening descriptor in a turn of the event loop.

With only one, callers that connect for each request would never share a journal write or a warm cache.
"""


def run(settings: Settings, number: int, listener_fd: int, counters_fd: int) -> None:
    app = create_app(WorkerState(settings, Counters(counters_fd, number)))
    drain_s = math.ceil(settings.drain_s / 2)
    config = uvicorn.Config(app, http=FastPath, timeout_graceful_shutdown=drain_s, **UVICORN_OPTIONS)
    memory.collect_by_time(threshold=50_000)
    # A thread that compiles a config or builds a report can keep the GIL from the event loop this long. A
    # request takes the GIL several times, and at 0.2 ms they queue up behind a report.
    sys.setswitchinterval(20e-6)
    memory.keep_freed_memory(16 << 20)
    listener = socket.socket(fileno=listener_fd)
    # `dup` sets the mode that this object believes it has, and the mode is shared with every other worker.
    listener.setblocking(False)
    uvicorn.Server(config).run([listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))])
