"""Import, backup and restore on real servers, in both modes and on S3."""

import itertools
import json
import shutil
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import redis

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from tests.service.tables.helpers import exposure, send, settled_report
from tests.support.evenhand import ADMIN_TOKEN, Consumer, Server, evenhand
from tests.support.waiting import eventually

DAY_MS = 86_400_000
CONFIG = """
metrics: {revenue: {sum: purchase}}
layers:
  ranking: {experiments: {tower: {traffic: 1, primary: revenue, arms: [{name: old}, {name: new}]}}}
"""
ARMS = ("old", "new")


class Service:
    """An embedded server, or a cluster's node and consumer, whose commands are given only `--url`."""

    def __init__(self, directory, cluster, archive):
        self.directory, self.cluster, self.archive = directory, cluster, archive
        own = {} if cluster else {"archive": archive}
        self.server = Server(directory / "node", partitions=3, **cluster, **own)
        consumers = (
            [Consumer(directory / "consumer", partitions=3, archive=archive, **cluster)] if cluster else []
        )
        self.processes = [self.server, *consumers]

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            for process in self.processes:
                stack.enter_context(process)
            yield self

    def run(self, *arguments, status=0):
        done = evenhand(
            *arguments, "--url", self.server.url, "--json", status=status, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN
        )
        return done.stderr if status else json.loads(done.stdout)

    def from_archive(self, *arguments):
        """Runs a command that takes the server's own settings."""
        settings = self.cluster | {"data_dir": self.server.data_dir, "archive": self.archive}
        options = (
            word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)
        )
        return evenhand(*arguments, *options, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)

    def export(self, name):
        self.from_archive("export", "-o", self.directory / name)
        return self.directory / name

    def file(self, name, rows):
        pq.write_table(pa.Table.from_pylist(rows), path := self.directory / f"{name}.parquet")
        return path

    def report(self, experiment="tower"):
        return self.server.admin.get(f"/v1/experiments/{experiment}/results").json()

    def arms(self):
        units = [{"unit": f"n{number}", "expose": False} for number in range(50)]
        return self.server.client.post("/v1/assign/batch", json={"requests": units}).json()["results"]


@pytest.fixture(params=["embedded", "cluster on S3"])
def mode(request, tmp_path, monkeypatch):
    """A cluster's settings, if any, and a function that names a place for an archive or a backup."""
    if request.param == "embedded":
        return {}, lambda name: str(tmp_path / name)
    cluster, s3 = request.getfixturevalue("cluster"), request.getfixturevalue("s3_server")
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    return cluster, lambda name: s3.url.replace("?", f"/{cluster['namespace']}-{name}?")


def purchase(unit, value, **more):
    return {"type": "purchase", "unit": f"u{unit}", "value": float(value), **more}


def revenue(report):
    return sum(arm["events"].get("purchase", {"sum": 0})["sum"] for arm in report["arms"].values())


def figures(report):
    return report["verdict"]["decision"], report["arms"], report["metrics"]["revenue"]["values"]


def test_import_while_serving(tmp_path, mode, rng):
    cluster, place = mode
    spend, month_ago_ms = rng.gamma(2, 10, 600).round(), now_ms() - 30 * DAY_MS
    with Service(tmp_path, cluster, place("archive")).running() as service:
        server = service.server
        # The server has neither a config nor an event yet.
        rows = [purchase(unit, each, time=now_ms() - 10 * DAY_MS) for unit, each in enumerate(spend)]
        history = service.file("history", rows)
        assert service.run("import", history)["new"] == 600
        server.apply(CONFIG)
        send(server, [exposure(f"u{unit}", "tower", ARMS[unit % 2]) for unit in range(600)])
        send(server, [purchase(unit, each + rng.integers(5)) for unit, each in enumerate(spend)])
        # Without a config there were no results for the command to wait for.
        partitions = partial(server.admin.get, "/v1/archive/location")
        eventually(lambda: all(each and each["imports"] for each in partitions().json()["partitions"]))
        settled_report(server, "tower")
        # A reader waits only a few seconds for the regression.
        eventually(
            lambda: service.report()["metrics"]["revenue"]["comparisons"]["new"]["cuped"], timeout_s=60
        )
        report = settled_report(server, "tower")
        assert report["metrics"]["revenue"]["comparisons"]["new"]["cuped"]["variance_removed"] > 0.9

        early = {"type": "exposure", "unit": "u600", "time": month_ago_ms - DAY_MS, "arms": "tower:1:new"}
        late = service.file("late", [purchase(600, 1000, time=month_ago_ms)])
        assert service.run("import", service.file("early", [early]), late)["new"] == 2
        assert revenue(service.report()) == revenue(report) + 1000

        server.apply(CONFIG.replace("traffic: 1", "status: stopped, traffic: 1"))
        later = service.file("later", [purchase(600, 500, time=month_ago_ms + 1)])
        assert service.run("import", later)["new"] == 1
        eventually(lambda: revenue(service.report()) == revenue(report) + 1500)

        send(server, [purchase("=1", 2, id=" 1.0"), purchase(1, 1), purchase(1, 1)])
        for name in ("export.csv.gz", "export.parquet"):
            counts = service.run("import", service.export(name))
            assert counts["read"] == counts["already_present"] == 1806

        evenhand("erase", "u7", "--url", server.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
        counts = service.run("import", history)
        assert (counts["new"], counts["already_present"], counts["erased"]) == (0, 599, 1)
        assert "u7" not in pq.read_table(service.export("export.parquet"))["unit"].to_pylist()


def test_a_command_finds_the_servers_own_archive_and_no_other(tmp_path):
    with Service(tmp_path, {}, tmp_path / "archive").running() as service:
        server, rows = service.server, service.file("rows", [purchase(1, 1, time=now_ms())])
        server.apply(CONFIG)
        assert "1 new" in evenhand("import", rows, "--data-dir", server.data_dir).stdout
        default = {"EVENHAND_PORT": str(server.port), "EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN}
        assert "1 already present" in evenhand("import", rows, **default).stdout
        shutil.copytree(
            service.archive, tmp_path / "copy", ignore=shutil.ignore_patterns("*.partial", "imports")
        )
        assert server.admin.post("/v1/archive/flush").is_success
        token = (tmp_path / "copy/evenhand/location-token").read_text()
        eventually(lambda: server.admin.get("/v1/archive/location").json()["location"]["token"] != token)
        for name, problem in (("copy", "is not the server's"), ("nowhere", "does not exist here")):
            refusal = service.run("import", rows, "--archive", tmp_path / name, status=1)
            assert f"{problem}. The server's is {service.archive} on" in refusal
        service.run("backup", tmp_path / "backup")
        refusal = evenhand("restore", tmp_path / "backup", "--data-dir", server.data_dir, status=1).stderr
        assert "is in use" in refusal
        assert server.stop() == 0
    here = ("import", rows, "--data-dir", server.data_dir)
    assert f"last kept its archive in {service.archive}" in evenhand(*here, status=1).stderr
    assert "Give --namespace" in evenhand(*here, "--namespace", "other", status=1).stderr
    assert "1 already present" in evenhand(*here, "--archive", service.archive).stdout


@contextmanager
def flowing(service):
    """Each new unit buys for 1. Yields the list of those that have been acknowledged."""
    acknowledged, stop = [], threading.Event()

    def flow():
        for start in itertools.takewhile(lambda _: not stop.wait(0.25), range(0, 20_000, 10)):
            units = range(start, start + 10)
            exposures = [exposure(f"u{unit}", "tower", ARMS[unit % 2]) for unit in units]
            send(service.server, exposures + [purchase(unit, 1) for unit in units])
            acknowledged.extend(units)
            if start % 80 == 0:
                service.server.admin.post("/v1/archive/flush").raise_for_status()

    (thread := threading.Thread(target=flow)).start()
    try:
        yield acknowledged
    finally:
        stop.set()
        thread.join()


@contextmanager
def compacting(service):
    """Each import compacts the whole inbox."""
    stop, rows = threading.Event(), service.file("rows", [{"type": "view", "unit": "x", "time": now_ms()}])

    def compact():
        while not stop.is_set():
            service.run("import", rows, "--wait", 0)

    (thread := threading.Thread(target=compact)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_backup_under_traffic_and_compaction_restores(tmp_path, mode):
    cluster, place = mode
    old, new = (Service(tmp_path / name, cluster, place(name)) for name in ("old", "new"))
    archive = Archive(Settings(archive=old.archive, namespace=cluster.get("namespace", "evenhand")))
    with old.running():
        old.server.apply(CONFIG)
        with flowing(old) as acknowledged, compacting(old):
            eventually(lambda: archive.manifest().partitions)
            old.run("backup", place("backup"))
            earlier, manifest = len(acknowledged), archive.manifest()
            done = old.run("backup", place("backup"))
        assert done["copied_files"] < done["files"] and archive.manifest().partitions != manifest.partitions
        evenhand("erase", "u0", "u1", "--url", old.server.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
        last, arms = settled_report(old.server, "tower"), old.arms()
        restore = ("restore", place("backup"), "--json")
        if cluster:
            with pytest.raises(AssertionError, match="Stop its consumers"):
                new.from_archive(*restore)
        else:
            restored = new.from_archive(*restore, "--url", old.server.url)
    if cluster:
        empty_redis(cluster)
        restored = new.from_archive(*restore, "--erasures-from", old.archive)
    assert (json.loads(restored.stdout)["records_erased"], restored.stderr) == (4, "")
    with new.running():
        report = eventually(lambda: settled_report(new.server, "tower"), ignoring=(KeyError,))
        assert new.arms() == arms
        assert report["health"].keys() == last["health"].keys() and report["complete"]
        exported = pq.read_table(new.export("export.parquet")).to_pylist()
    bought = [row["unit"] for row in exported if row["type"] == "purchase"]
    assert {f"u{unit}" for unit in range(2, earlier)} <= set(bought) and not {"u0", "u1"} & set(bought)
    assert revenue(report) == len(bought) == len(set(bought))
    # A cluster's consumers read on from Kafka.
    assert not cluster or figures(report) == figures(last)


def empty_redis(cluster):
    with redis.Redis.from_url(cluster["redis"]) as client:
        assert client.delete(*client.scan_iter(f"*{cluster['namespace']}*"))


def test_a_restored_server_is_the_same_and_a_live_one_is_repaired(tmp_path):
    (config := tmp_path / "experiments.yaml").write_text(CONFIG)
    backup, variables = tmp_path / "backup", {"EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN}
    with Server(tmp_path / "old", "--config", config, partitions=3) as server:
        server.apply(CONFIG.replace("traffic: 1", "description: Applied later, traffic: 1"))
        send(server, [exposure(f"u{unit}", "tower", ARMS[unit % 2]) for unit in range(200)])
        (rows := tmp_path / "rows.csv").write_text(
            "type,unit,value,time\n" + "".join(f"purchase,u{unit},{unit},{now_ms()}\n" for unit in range(200))
        )
        evenhand("import", rows, "--url", server.url, **variables)
        eventually(lambda: settled_report(server, "tower")["timeline"]["points"])
        before = settled_report(server, "tower")
        evenhand("backup", backup, "--url", server.url, **variables)

        (lost := min((server.data_dir / "archive").glob("*/events/date=*/*.parquet"))).unlink()
        eventually(lambda: server.admin.get("/v1/archive/status").json()["archive"]["damaged_files"])
        assert lost.name in evenhand("restore", backup, "--repair", "--url", server.url, **variables).stdout
        eventually(lambda: figures(settled_report(server, "tower")) == figures(before))
    evenhand("restore", backup, "--data-dir", tmp_path / "new")
    with Server(tmp_path / "new", "--config", config) as server:
        after = settled_report(server, "tower")
    assert (figures(after), after["description"]) == (figures(before), "Applied later")
    assert after["timeline"]["points"][0] == before["timeline"]["points"][0]
