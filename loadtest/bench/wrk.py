"""Driving wrk."""

import json
import random
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from uuid import UUID

from loadtest.bench.rig import API_KEY, WrongAnswer

_FIELDS = (
    f"Host: 127.0.0.1\r\nAuthorization: Bearer {API_KEY}\r\nContent-Type: application/json\r\n"
    "User-Agent: recommender/4.2.0\r\nAccept: application/json\r\nAccept-Encoding: gzip, deflate\r\n"
)


@dataclass(frozen=True)
class Load:
    path: str
    bodies: Path
    status: int
    text: str
    """Every reply must hold this."""
    connections: int = 32
    traced: bool = True
    """Whether each request has its own `traceparent` and `X-Request-Id`."""
    keep_alive: bool = True
    chunked: bool = False

    def requests(self) -> list[bytes]:
        chance = random.Random(0)
        return [self._request(body, chance) for body in self.bodies.read_bytes().splitlines()]

    def _request(self, body: bytes, chance: random.Random) -> bytes:
        head = f"POST {self.path} HTTP/1.1\r\n{_FIELDS}"
        head += f"Connection: {'keep-alive' if self.keep_alive else 'close'}\r\n"
        if self.traced:
            head += f"traceparent: 00-{chance.randbytes(16).hex()}-{chance.randbytes(8).hex()}-01\r\n"
            head += f"X-Request-Id: {UUID(bytes=chance.randbytes(16))}\r\n"
        if self.chunked:
            return b"%bTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (
                head.encode(),
                len(body),
                body,
            )
        return b"%bContent-Length: %d\r\n\r\n%b" % (head.encode(), len(body), body)


@dataclass(frozen=True)
class Run:
    requests: int
    seconds: float
    p99_ms: float

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


def write_bodies(path: Path, bodies: Iterable[object]) -> Path:
    path.write_text("".join(json.dumps(body, separators=(",", ":")) + "\n" for body in bodies))
    return path


@cache
def _written(load: Load) -> Path:
    path = load.bodies.with_suffix(f".{hash(load):x}")
    path.write_bytes(b"\0".join(load.requests()))
    return path


def run(url: str, load: Load, seconds: int) -> Run:
    script = Path(__file__).with_suffix(".lua")
    command = ["wrk", "-t1", f"-c{load.connections}", f"-d{seconds}s", "--timeout", "10s", "-s", str(script)]
    command += [url + load.path, "--", str(_written(load)), str(load.status), load.text]
    output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=seconds + 60).stdout
    summary = json.loads(output.splitlines()[-1])
    if (failed := summary.pop("failed")) or not summary["requests"]:
        raise WrongAnswer(f"{failed} of {summary['requests']} requests to {load.path} failed or were wrong")
    return Run(**summary)
