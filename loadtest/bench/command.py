"""Timing a whole `evenhand` command, start-up included."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from loadtest.bench.rig import WrongAnswer

# The kernel's own figure for a child's peak includes what its parent had, so the child reports its own.
_MAIN = """
import atexit, sys
peak_kb = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(peak_kb(), file=sys.stderr))
from evenhand_service.cli.main import main
main()
"""


@dataclass(frozen=True)
class Finished:
    report: dict[str, Any]
    seconds: float
    peak_bytes: int


def evenhand(*arguments: object, as_json: bool = True, **variables: str) -> Finished:
    began = time.monotonic()
    command = [sys.executable, "-c", _MAIN, *map(str, arguments), *["--json"] * as_json]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=900)
    seconds = time.monotonic() - began
    if done.returncode:
        raise WrongAnswer(done.stderr)
    report = json.loads(done.stdout) if as_json else {}
    return Finished(report, seconds, 1024 * int(done.stderr.split()[-1]))
