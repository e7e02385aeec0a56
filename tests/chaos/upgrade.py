"""The stages that upgrade the last release to this checkout under load, by the steps in the changelog."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import pyarrow.compute as pc

from evenhand_service.runtime.clock import now_ms
from tests.chaos import edits
from tests.chaos.audit import audit, none, some
from tests.chaos.fleet import CONFIG, PATIENCE_S, Fleet, patiently
from tests.chaos.traffic import UNITS, Traffic
from tests.support.evenhand import ADMIN_TOKEN, evenhand
from tests.support.process import Process
from tests.support.programs import ROOT, missing, program

RELEASE = "f609a53"
PACKAGES = ("assignment", "analysis", "service")
RATE = 1_000
EVENTS_A_STEP = 15_000


def embedded(directory, seed):
    fleet = Fleet(directory)
    [server] = fleet.nodes
    server.command += ["--config", str(directory / "experiments.yaml")]
    with _released(fleet, seed) as upgrade:
        before = edits.read(server)["version"]
        upgrade.replace(server)
        # The file predates a ramp, a halt and a restart, and the new release must not apply it over them.
        added = none("Config versions that the upgrade made", edits.read(server)["version"] - before)
    return [*upgrade.rows, added]


def cluster(directory, seed, kafka, redis):
    fleet = Fleet(directory, nodes=2, consumers=1, redis=redis.url, kafka=kafka.bootstrap)
    first, second = fleet.nodes
    with _released(fleet, seed) as upgrade:
        upgrade.replace(*fleet.consumers)
        # The changelog asks for no edits meanwhile, but a guardrail may halt at any time.
        upgrade.ramp(second)
        upgrade.replace(first)
        upgrade.halt(first)
        upgrade.let_traffic_flow()
        # It leaves a journal for the new release to deliver.
        upgrade.replace(second, kill=True)
    return upgrade.rows


class Upgrade:
    def __init__(self, fleet, traffic):
        self.fleet, self.traffic = fleet, traffic
        self.server_errors = []
        self.rows = []

    def replace(self, process, *, kill=False):
        is_node = process in self.fleet.nodes
        with process.disturbed() if is_node else nullcontext():
            if not kill:
                assert process.stop(PATIENCE_S) == 0, process.log[-2000:]
            del process.env["PYTHONPATH"]
            process.restart()
            if is_node:
                patiently(lambda: len(process.status()["workers"]) == int(process.env["EVENHAND_WORKERS"]))
        self.let_traffic_flow()

    def ramp(self, node):
        edits.put(node, edits.ramp(edits.read(node), step=0.2)).raise_for_status()

    def halt(self, node):
        phase = edits.experiment(edits.read(node), "restarted").get("phase", 1)
        edits.halt(node)
        self.fleet.halted.add(f"restarted:{phase}")

    def let_traffic_flow(self):
        """Then looks at each node as its operators and its load balancer would."""
        self.traffic.wait_for(self.traffic.acknowledged.count + EVENTS_A_STEP)
        for node in self.fleet.nodes:
            node.get("/healthz")
            for path in ("/metrics", "/v1/status", "/v1/experiments", "/v1/experiments/steady/results"):
                if node.admin.get(path, headers={"Connection": "close"}).status_code == 500:
                    self.server_errors.append(f"{path} on {node.data_dir.name}")


@contextmanager
def _released(fleet, seed):
    """Runs the release, gives it a past, and audits the fleet once the caller has upgraded it."""
    environment = _install(fleet.directory / "released")
    for process in (*fleet.nodes, *fleet.consumers):
        process.env |= environment
    config_file = fleet.directory / "experiments.yaml"
    config_file.write_text(CONFIG)
    evenhand("config", "validate", config_file)
    node = fleet.nodes[0]
    command = [sys.executable, "-P", Path(__file__).with_name("released_client.py"), UNITS]
    command += [each.url for each in fleet.nodes]
    clients = Process(command, fleet.directory / "released-client.log", env=environment)
    with fleet:
        assert node.admin.get("/v1/audit").status_code == 404, "this is not the release"
        # In the release's versions, only the author tells an apply of the file from an admin's edit.
        node.admin.headers["Evenhand-Author"] = "deploy"
        fleet.configure()
        del node.admin.headers["Evenhand-Author"]
        with clients, Traffic(fleet.nodes, seed, RATE) as traffic:
            upgrade = Upgrade(fleet, traffic)
            upgrade.let_traffic_flow()
            upgrade.ramp(node)
            upgrade.halt(node)
            edits.put(node, edits.restart(edits.read(node))).raise_for_status()
            upgrade.let_traffic_flow()
            began_ms = now_ms()

            yield upgrade

            ended_ms, config = now_ms(), edits.read(node)
            evenhand("config", "plan", config_file, "--url", node.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
            upgrade.ramp(node)
            patiently(lambda: fleet.hasten_compaction() or not fleet.outsider.legacy_files())
            upgrade.let_traffic_flow()
            assert clients.stop(PATIENCE_S) == 0, clients.log[-2000:]
        *logged, last = (json.loads(line) for line in clients.log.splitlines() if line.startswith("{"))
        traffic.acknowledged.add(logged)
        found = audit(fleet, traffic)
    stale = [version for version in last["versions"] if version != config["version"] + 1]
    upgrade.rows = [
        some("Events acknowledged", found.acknowledged),
        some("Events from released clients, afterwards", sum(row["time"] > ended_ms for row in logged)),
        some("Units that both releases assigned", _assigned_in_both(traffic, began_ms, ended_ms), 100),
        some("Events compacted", fleet.outsider.compacted_records()),
        *found.lossless_rows(),
        none("Released local clients that missed the last edit", stale),
        none("Internal server errors", upgrade.server_errors),
    ]


def _install(directory):
    """Returns the variables with which Python imports the release. It shares this one's dependencies."""
    command = [program("git"), "archive", "--format=zip", RELEASE, *PACKAGES]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"Commit {RELEASE}", "run this in a clone that has the whole history")
    ZipFile(BytesIO(archive.stdout)).extractall(directory)
    return {"PYTHONPATH": os.pathsep.join(str(directory / package) for package in PACKAGES)}


def _assigned_in_both(traffic, began_ms, ended_ms):
    exposures = traffic.acknowledged.table().filter(pc.field("type") == "exposure")
    units, times_ms = exposures["unit"].to_numpy(), exposures["time"].cast("int64").to_numpy()
    return len(set(units[times_ms < began_ms]) & set(units[times_ms > ended_ms]))
