"""Requests at a fixed rate. Each is timed from when it was due, which avoids coordinated omission."""

import select
import socket
import time
from collections import deque
from urllib.parse import urlsplit

from loadtest.bench.rig import API_KEY, WrongAnswer
from loadtest.bench.wrk import Load

_CONNECTIONS = 64
_TIMEOUT_S = 30


def delays_ms(url: str, load: Load, rate: int, seconds: int) -> list[float]:
    head = f"POST {load.path} HTTP/1.1\r\nHost: {urlsplit(url).netloc}\r\nAuthorization: Bearer {API_KEY}\r\n"
    bodies = load.bodies.read_bytes().splitlines()
    requests = [b"%bContent-Length: %d\r\n\r\n%b" % (head.encode(), len(body), body) for body in bodies]
    idle = deque(socket.create_connection(("127.0.0.1", urlsplit(url).port)) for _ in range(_CONNECTIONS))
    sockets = {each.fileno(): each for each in idle}
    due_at: dict[int, float] = {}
    delays: list[float] = []
    sent, expected = 0, (b"HTTP/1.1 %d" % load.status, load.text.encode())
    with select.epoll() as poll:
        for each in idle:
            poll.register(each, select.EPOLLIN)
        began = time.perf_counter()
        # It spins, since no timer is as fine as the gaps between requests.
        while len(delays) < rate * seconds:
            if (now := time.perf_counter()) > began + seconds + _TIMEOUT_S:
                raise WrongAnswer(f"only {len(delays)} of {rate * seconds} requests were answered")
            if idle and sent < rate * seconds and now >= began + sent / rate:
                connection = idle.popleft()
                due_at[connection.fileno()] = began + sent / rate
                connection.sendall(requests[sent % len(requests)])
                sent += 1
            for descriptor, _ in poll.poll(0):
                reply = sockets[descriptor].recv(65_536)
                delays.append(1000 * (time.perf_counter() - due_at.pop(descriptor)))
                if not (reply.startswith(expected[0]) and expected[1] in reply):
                    raise WrongAnswer(f"a request to {load.path} got {reply[:200]!r}")
                idle.append(sockets[descriptor])
    for each in idle:
        each.close()
    return delays
