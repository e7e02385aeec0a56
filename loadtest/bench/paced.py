"""Requests at a fixed rate. Each is timed from when it was due, which avoids coordinated omission."""

import select
import socket
import time
from collections import deque
from urllib.parse import urlsplit

from loadtest.bench.rig import WrongAnswer
from loadtest.bench.wrk import Load

_CONNECTIONS = 64
_TIMEOUT_S = 30


def delays_ms(url: str, load: Load, rate: int, seconds: int) -> list[float]:
    requests = load.requests()
    idle = deque(socket.create_connection(("127.0.0.1", urlsplit(url).port)) for _ in range(_CONNECTIONS))
    due_at: dict[socket.socket, float] = {}
    delays: list[float] = []
    sent, expected = 0, (b"HTTP/1.1 %d" % load.status, load.text.encode())
    began = time.perf_counter()
    while len(delays) < rate * seconds:
        wait_s = _TIMEOUT_S
        if idle and sent < rate * seconds and (wait_s := began + sent / rate - time.perf_counter()) <= 0:
            connection = idle.popleft()
            due_at[connection] = began + sent / rate
            connection.sendall(requests[sent % len(requests)])
            sent += 1
        # Unlike epoll, select can wait for less than a millisecond. Waking late counts against the server.
        for connection in select.select(due_at, [], [], max(wait_s, 0))[0]:
            reply = connection.recv(65_536)
            delays.append(1000 * (time.perf_counter() - due_at.pop(connection)))
            if not (reply.startswith(expected[0]) and expected[1] in reply):
                raise WrongAnswer(f"a request to {load.path} got {reply[:200]!r}")
            idle.append(connection)
        if time.perf_counter() > began + seconds + _TIMEOUT_S:
            raise WrongAnswer(f"only {len(delays)} of {rate * seconds} requests were answered")
    for each in idle:
        each.close()
    return delays
