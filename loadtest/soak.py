"""Serves ever-new units under locust. Fails unless all are counted and the worker's memory stays flat."""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from evenhand_service.runtime.clock import now_ms
from loadtest.bench.rig import API_KEY, EXPERIMENTS, arms_of, counter, is_whole, ten_layers
from tests.support.children import children
from tests.support.evenhand import Server
from tests.support.process import Process
from tests.support.waiting import eventually

USERS = 50
UNITS = 10**18
"""So many to draw from that none comes twice."""
GROWTH_MB = 2.0
"""At the default rate and length, keeping four bytes for each unit would exceed this."""


@dataclass(frozen=True)
class Counts:
    units: int
    exposures: int
    clicks: int


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200, help="the length of the run")
    parser.add_argument("--rate", type=int, default=500, help="assignments a second")
    options = parser.parse_args()
    if options.seconds < 10 or options.rate < 1:
        parser.error("--seconds must be at least 10, and --rate at least 1")

    with (
        tempfile.TemporaryDirectory(prefix="evenhand-soak-") as scratch,
        Server(Path(scratch) / "data", api_key=API_KEY) as server,
    ):
        server.apply(everyone_enrolled())
        answered, memory_mb = run_locust(server, Path(scratch), options.seconds, options.rate)
        ended_ms = now_ms()
        eventually(lambda: is_whole(server, ended_ms))
        sent, found = served(server), counted(server)

    first_mb, last_mb = levels(memory_mb)
    print(f"Checked: {answered:,} replies, {answered / options.seconds:.0f} a second, with no failure")
    print(f"Served:  {sent}")
    print(f"Counted: {found}")
    print(f"The worker's memory: {first_mb:.1f} MB once warm, {last_mb:.1f} MB at the end")
    # As it stops, locust may kill each user between a request and its reply.
    if found != sent or not 0 <= sent.exposures + sent.clicks - answered <= USERS:
        sys.exit("FAILED: the results do not hold exactly what was sent.")
    if last_mb - first_mb > GROWTH_MB:
        sys.exit(f"FAILED: the worker's memory grew by more than {GROWTH_MB:g} MB.")


def everyone_enrolled() -> str:
    config = ten_layers()
    for layer in config["layers"].values():
        for experiment in layer["experiments"].values():
            del experiment["targeting"]
    return json.dumps(config)


def run_locust(server: Server, scratch: Path, seconds: int, rate: int) -> tuple[int, list[float]]:
    """How many requests were answered, and the worker's resident memory at each hundredth of the run."""
    command = [sys.executable, "-m", "locust", "-f", Path(__file__).with_name("locustfile.py")]
    command += ["--host", server.url, "--headless", "--only-summary", "--json-file", scratch / "requests"]
    command += ["--users", USERS, "--spawn-rate", USERS, "--pace", rate / USERS, "--units", UNITS]
    command += ["--run-time", seconds]
    (worker,) = children(server, "worker")
    memory_mb: list[float] = []
    deadline = time.monotonic() + seconds + 120
    with Process(command, scratch / "locust.log", env={"EVENHAND_API_KEY": API_KEY}) as locust:
        while locust.running and worker.is_running() and time.monotonic() < deadline:
            memory_mb.append(worker.memory_info().rss / 1e6)
            if len(memory_mb) % 10 == 0:
                print(f"{len(memory_mb) * seconds // 100:>5} s  {memory_mb[-1]:.1f} MB", flush=True)
            time.sleep(seconds / 100)
        if locust.running or locust.wait() != 0:
            sys.exit(
                f"FAILED: the worker died, or not every request was answered well.\n{locust.log[-4000:]}"
            )
    return sum(row["num_requests"] for row in json.loads((scratch / "requests.json").read_text())), memory_mb


def served(server: Server) -> Counts:
    assignments = counter(server, "assignments")
    return Counts(assignments, assignments, counter(server, "events_accepted"))


def counted(server: Server) -> Counts:
    """Each unit is in exactly one experiment of the first layer."""
    arms = [arm for number in range(EXPERIMENTS) for arm in arms_of(server, f"exp-0-{number}")]
    exposures, clicks = (
        sum(arm["events"].get(name, {}).get("count", 0) for arm in arms) for name in ("exposure", "click")
    )
    return Counts(sum(arm["units"] for arm in arms), exposures, clicks)


def levels(memory_mb: list[float]) -> tuple[float, float]:
    """The medians of the second tenth of the run and of the last. The first tenth warms up."""
    tenth = len(memory_mb) // 10
    return median(memory_mb[tenth : 2 * tenth]), median(memory_mb[-tenth:])


if __name__ == "__main__":
    main()
