"""The processes under test, and what an operator can see of them."""

import os
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.horizon import SETTLING_MS
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from tests.chaos.outsider import Outsider
from tests.chaos.tripwire import Tripwire
from tests.support.evenhand import Consumer, Server
from tests.support.waiting import eventually

PARTITIONS = 6
SESSION_S = 3
PATIENCE_S = 180
HISTORY_PROCESS = "evenhand_service.history.process"
CONFIG = """
metrics:
  revenue: {sum: purchase}
  clicks: {count: click}
layers:
  ranking:
    experiments:
      steady: {traffic: 1, arms: [{name: a}, {name: b}, {name: c, weight: 2}]}
  retrieval:
    experiments:
      ramped: {traffic: 0.1, arms: [{name: a}, {name: b}]}
  layout:
    experiments:
      restarted: {traffic: 0.3, arms: [{name: a}, {name: b}]}
"""


class Node(Server):
    """Knows when it was itself under attack, since only then may it drop a request."""

    def __init__(self, data_dir, **settings):
        super().__init__(data_dir, **settings)
        self._turns = 0

    @contextmanager
    def disturbed(self):
        self._turns += 1
        yield
        self._turns += 1

    def moment(self):
        return self._turns

    def calm_since(self, moment):
        return moment == self._turns and moment % 2 == 0

    def get(self, path, **params):
        return self.admin.get(path, params=params, headers={"Connection": "close"}).raise_for_status()

    def status(self):
        return self.get("/v1/status").json()

    def gauge(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"evenhand_{name}" and labels.items() <= sample.labels.items()
        )


class Fleet:
    """Embedded unless `cluster` names Redis and Kafka. `with` starts the processes, and kills them."""

    def __init__(self, directory, *, nodes=1, workers=2, consumers=0, **cluster):
        self.directory = directory
        shared = {"archive": str(directory / "archive"), "partitions": PARTITIONS, "drain_s": 2} | cluster
        self.settings = Settings(data_dir=directory, **shared)
        self.nodes = [Node(directory / f"node-{n}", workers=workers, **shared) for n in range(nodes)]
        patient = shared | {"kafka_session_s": SESSION_S, "drain_s": PATIENCE_S}
        self.consumers = [Consumer(directory / f"consumer-{n}", **patient) for n in range(consumers)]
        self.archive = directory / "archive" / self.settings.namespace
        self.outsider = Outsider(self.archive)
        self.halted = set()
        """The phases whose halt was acknowledged."""
        self._stack = ExitStack()
        self._settled_ms = 0

    def with_tripwire(self):
        """Before the processes start."""
        self.tripwire = Tripwire(self.directory / "tripwire", self.archive)
        for process in self.consumers or self.nodes:
            process.env |= self.tripwire.environment
        return self

    def __enter__(self):
        with ExitStack() as stack:
            for process in (*self.nodes, *self.consumers):
                stack.enter_context(process.start(wait=False))
            for node in self.nodes:
                node.wait_until_ready()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def configure(self):
        patiently(lambda: self.nodes[0].apply(CONFIG))
        version = patiently(lambda: self.nodes[0].get("/v1/config").json()["version"])
        for node in self.nodes:
            patiently(lambda node=node: _serving(node) == [version] * int(node.env["EVENHAND_WORKERS"]))

    def history_processes(self):
        """There is one, except while partition 0 changes hands."""
        found = []
        for process in self.consumers or self.nodes:
            # A fault may be ending it, and then it has no pid.
            with suppress(psutil.Error, AttributeError):
                family = psutil.Process(process.pid).children(recursive=True)
                found += [each for each in family if HISTORY_PROCESS in each.cmdline()]
        return found

    def hasten_compaction(self):
        """Has the consumers write inbox files, and makes those that are there look old enough to compact."""
        with suppress(httpx.HTTPError):
            self.nodes[0].admin.post("/v1/archive/flush", headers={"Connection": "close"}, timeout=2)
        long_ago_s = time.time() - 600
        for name in self.outsider.names("inbox/*/*.parquet"):
            with suppress(FileNotFoundError):
                os.utime(self.archive / name, (long_ago_s, long_ago_s))

    def settle(self):
        """Wait until the product itself says that it has counted all that it was sent."""
        if self.settings.cluster:
            self.wait_until_shipped()
        since_ms = self._settled_ms = now_ms()

        def counted():
            consumers = self.nodes[0].status()["consumers"]
            assert consumers and not consumers["lag_events"], consumers
            assert (consumers["as_of_ms"] or 0) > since_ms, consumers
            return True

        patiently(counted)

    def wait_until_shipped(self):
        def shipped():
            left = [path for path in self.directory.glob("node-*/journal/*/*/*") if path.stat().st_size]
            assert not left, f"not shipped: {left}"
            return True

        patiently(shipped)

    def version(self):
        """The config that all workers have agreed on."""

        def agreed():
            version = Archive(self.settings).latest_version()
            assert version
            assert {number for node in self.nodes for number in _serving(node)} == {version.version}
            return version

        return patiently(agreed)

    def report(self, phase):
        """One in which both tiers have counted all that was sent before `settle`."""

        def complete():
            path = f"/v1/experiments/{phase.experiment}/results"
            report = self.nodes[-1].get(path, phase=phase.phase).json()
            assert report["health"]["partitions"]["status"] == "pass", report["health"]
            assert not report["pending"] and "final_results" not in report["health"], report["freshness"]
            # The results of a phase that has settled keep the time at which they were stored.
            if (phase.ended_ms or now_ms()) > now_ms() - SETTLING_MS:
                for as_of in filter(None, (report["as_of"], report["exploratory_as_of"])):
                    assert datetime.fromisoformat(as_of).timestamp() * 1000 > self._settled_ms, as_of
            return report

        return patiently(complete)

    def flush_archive(self):
        """A consumer archives what it holds when it stops."""
        for process in self.consumers or self.nodes:
            assert process.stop(PATIENCE_S) == 0, process.log[-2000:]


def patiently(check):
    return eventually(
        check, timeout_s=PATIENCE_S, interval_s=0.2, ignoring=(httpx.HTTPError, OSError, ValueError)
    )


def _serving(node):
    return [worker["config_version"] for worker in node.status()["workers"]]
