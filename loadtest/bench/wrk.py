"""Driving wrk."""

import json
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from loadtest.bench.rig import API_KEY, WrongAnswer


@dataclass(frozen=True)
class Load:
    path: str
    bodies: Path
    status: int
    text: str
    """Every reply must hold this."""
    connections: int = 32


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


def run(url: str, load: Load, seconds: int) -> Run:
    script = Path(__file__).with_suffix(".lua")
    command = ["wrk", "-t1", f"-c{load.connections}", f"-d{seconds}s", "--timeout", "10s", "-s", str(script)]
    command += [url + load.path, "--", str(load.bodies), API_KEY, str(load.status), load.text]
    output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=seconds + 60).stdout
    summary = json.loads(output.splitlines()[-1])
    if (failed := summary.pop("failed")) or not summary["requests"]:
        raise WrongAnswer(f"{failed} of {summary['requests']} requests to {load.path} failed or were wrong")
    return Run(**summary)
