"""Runs a cluster under traffic, edits, queries and erasures, and checks its counts and its memory."""

import argparse
import itertools
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import quantiles

import httpx
import psutil
import pytest

from evenhand_service.runtime.clock import now_ms
from loadtest.bench.__main__ import processor, table
from loadtest.bench.rig import Row
from tests.chaos import edits
from tests.chaos.audit import audit, misses, none, some
from tests.chaos.fleet import Fleet, patiently
from tests.chaos.process_control import repeatedly
from tests.chaos.traffic import Client, Traffic
from tests.support.children import children
from tests.support.kafka import KafkaCluster
from tests.support.redis import RedisServer

EVENTS_A_UNIT = 120
"""So many that all units are enrolled before memory is judged. A consumer rightly keeps state for each."""
STRANGERS = 500
"""Units that never return, each second. They are decided but not logged, so nothing may keep them."""
GROWTH = {"supervisor": 0.05, "worker": 0.05, "consumer": 0.10, "history": 0.10}
"""The last two hold a batch or a query's data at any moment, so their level is known less exactly."""
BREAKDOWNS = ("date", "days_since_exposure", "experiment:ramped", "property:surface")
SAMPLES = 400


def main():
    parser = argparse.ArgumentParser(prog="python -m loadtest.soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200, help="the length of the run")
    parser.add_argument("--rate", type=int, default=2000, help="exposures and events a second")
    options = parser.parse_args()
    if options.seconds < 60 or options.rate < 100:
        parser.error("--seconds must be at least 60, and --rate at least 100")
    if sys.platform != "linux":
        sys.exit("The soak test needs Linux.")
    # The servers lead their own process groups, so only unwinding ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    scratch = Path(tempfile.mkdtemp(prefix="evenhand-soak-"))
    try:
        rows = soak(scratch, options.seconds, options.rate)
    except pytest.skip.Exception as missing:
        sys.exit(str(missing))
    print(f"\n{processor()}; {options.seconds} s\n\n{table(rows)}")
    if misses(rows):
        sys.exit(f"\nMissed. Logs, journals and the archive are kept in {scratch}")
    shutil.rmtree(scratch)


def soak(directory, seconds, rate):
    with (
        KafkaCluster(directory / "kafka") as kafka,
        RedisServer(directory / "redis") as redis,
        Fleet(directory / "fleet", workers=2, consumers=1, redis=redis.url, kafka=kafka.bootstrap) as fleet,
    ):
        fleet.configure()
        patiently(fleet.history_processes)
        traffic = Traffic(fleet.nodes, seed=1, rate=rate, units=rate * seconds // EVENTS_A_UNIT)
        team, watched = Team(fleet, traffic, seconds), processes(fleet)
        with traffic, team.at_work():
            # The first of each kind of work imports modules and starts threads.
            patiently(team.has_done_everything)
            memory_mb = watch(watched, seconds)
        ended = [name for name, process in watched.items() if not is_alive(process)]
        counts = counted(fleet, traffic, team)
        crashed = [each.log_path.name for each in (*fleet.nodes, *fleet.consumers) if "Traceback" in each.log]
        return [
            some("Events acknowledged", traffic.acknowledged.count, rate * seconds * 9 // 10),
            *team.rows(),
            some("Events compacted", fleet.outsider.compacted_records()),
            *counts,
            none("Processes that ended", ended),
            none("Logs with a traceback", crashed),
            *(flatness(name, samples) for name, samples in memory_mb.items() if name not in ended),
        ]


def counted(fleet, traffic, team):
    """Reports that never become complete are a miss, which must not hide the run's other figures."""
    try:
        return audit(fleet, traffic, erased=team.erased).lossless_rows()
    except AssertionError as error:
        return [none("Audits that could not finish", [str(error)[:200]])]


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def processes(fleet):
    [node], [consumer], [history] = fleet.nodes, fleet.consumers, fleet.history_processes()
    return {
        "supervisor": psutil.Process(node.pid),
        **{f"worker {number}": each for number, each in enumerate(children(node, "worker"), 1)},
        "consumer": psutil.Process(consumer.pid),
        "history": history,
    }


def watch(watched, seconds):
    """Each process's anonymous memory through the run. The kernel can evict its mapped files."""
    memory_mb, started = defaultdict(list), time.monotonic()
    for number in range(1, SAMPLES + 1):
        time.sleep(max(0, started + seconds * number / SAMPLES - time.monotonic()))
        for name, process in watched.items():
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                memory_mb[name].append((memory.rss - memory.shared) / 1e6)
        if number % (SAMPLES // 20) == 0:
            levels = ", ".join(f"{name} {samples[-1]:.0f}" for name, samples in memory_mb.items())
            print(f"{time.monotonic() - started:5.0f} s  {levels} MB", flush=True)
    return memory_mb


def flatness(name, samples_mb):
    """The last quarter of the run against the second. The first warms up.

    A quarter's level is its lower quartile: a leak raises that, and a passing query or rebuild does not.
    """
    quarter, growth = len(samples_mb) // 4, GROWTH[name.split()[0]]
    warm, last = (quantiles(each)[0] for each in (samples_mb[quarter : 2 * quarter], samples_mb[-quarter:]))
    result = f"{warm:.1f} to {last:.1f} MB ({last / warm - 1:+.1%}); peak {max(samples_mb):.0f}"
    return Row(f"Memory: {name}", result, f"at most +{growth:.0%}", last <= warm * (1 + growth))


class Team:
    """What people and their programs do to the cluster meanwhile."""

    def __init__(self, fleet, traffic, seconds):
        [self._node], self._traffic = fleet.nodes, traffic
        self._rng, self._serial = random.Random(1), itertools.count()
        self._turns = itertools.count(1)
        self.done, self.failures, self.erased = Counter(), [], []
        # Every quarter of the run has the same work, so that quarters can be compared.
        self._chores = {
            "Batches of new units decided": (self._decide_strangers, 1),
            "Edits, of which each tenth starts a phase": (self._edit, seconds / 120),
            "History queries answered": (self._query, 2),
            "Rounds of pages and scrapes": (self._look, 5),
            "Erasures finished": (self._erase, max(15, seconds / 20)),
        }

    def has_done_everything(self):
        return self.done.keys() == self._chores.keys()

    def at_work(self):
        stack = ExitStack()
        for name, (chore, interval_s) in self._chores.items():
            stack.enter_context(repeatedly(lambda name=name, chore=chore: self._do(name, chore), interval_s))
        return stack

    def rows(self):
        counts = [some(name, self.done[name]) for name in self._chores]
        return [*counts, none("Of all those, the ones that failed", self.failures)]

    def _do(self, name, chore):
        try:
            chore()
            self.done[name] += 1
        except (httpx.HTTPError, AssertionError) as error:
            self.failures.append(f"{chore.__name__}: {error!r}")
            print(self.failures[-1], flush=True)

    def _decide_strangers(self):
        requests = [{"unit": f"stranger-{next(self._serial)}", "expose": False} for _ in range(STRANGERS)]
        reply = self._node.client.post(
            "/v1/assign/batch", json={"requests": requests}, headers={"Connection": "close"}
        )
        assert len(reply.raise_for_status().json()["results"]) == STRANGERS

    def _edit(self):
        edit = edits.ramp if next(self._turns) % 10 else edits.restart
        assert edits.put(self._node, edit(edits.read(self._node))).raise_for_status().json()["changed"]

    def _query(self):
        """No metric is tried twice, so a cache of answers must forget some."""
        tried = f"tried: {{sum: purchase, cap: {1000 + next(self._serial)}}}"
        query = self._rng.choice([{"metric": tried}, {"by": self._rng.choice(BREAKDOWNS)}])

        def answered():
            report = self._node.get("/v1/experiments/steady/results", **query).json()
            if "by" in query:
                return report["breakdown"] and not report["breakdown"]["pending"]
            return "tried" in report["metrics"] and "tried" not in report["pending"]

        patiently(answered)

    def _look(self):
        for path in ("/metrics", "/v1/experiments", "/v1/event-types", "/v1/audit", "/v1/archive/status"):
            self._node.get(path)
        for name in ("ramped", "restarted"):
            self._node.get(f"/v1/experiments/{name}/results")
        for path in ("/", "/experiments/steady", "/experiments/steady/edit", "/history"):
            self._node.get(path)

    def _erase(self):
        """The units are in the running phases, so the counts are wrong unless they leave them."""
        units = [f"erased-{next(self._serial)}" for _ in range(20)]
        client = Client(self._traffic, units[0], random.Random(units[0]))
        for kind, fields in (("exposure", {}), ("event", {"type": "purchase", "value": 500})):
            entries = [{"unit": unit, "time": now_ms()} | fields for unit in units]
            assert client.attempt(kind, entries) is self._traffic.acknowledged
        client.disconnect()
        self.erased += units
        reply = self._node.admin.post("/v1/erasures", json={"units": units}, params={"wait": 0})
        path = f"/v1/erasures/{reply.raise_for_status().json()['id']}"
        patiently(lambda: self._node.get(path, wait=20).json()["done"])
        assert (records := self._node.get(path).json()["records"]) == 2 * len(units), f"{records} records"


if __name__ == "__main__":
    main()
