"""`evenhand erase` on real processes, while traffic flows."""

import json
import socket
import threading
from collections import Counter, defaultdict
from contextlib import closing, contextmanager, suppress
from itertools import count

import psutil
import pytest
from pyarrow import fs

from evenhand.protocol.records import body, unit_hash
from evenhand_service.pipeline.journal.writer import Journal
from evenhand_service.runtime.clock import now_ms
from tests.chaos.fleet import PARTITIONS, Fleet, patiently
from tests.service.pipeline.broker import Topic
from tests.support.evenhand import ADMIN_TOKEN, Server, evenhand
from tests.support.redis import RedisServer
from tests.support.s3 import S3Server
from tests.support.traces import traces

BOT, TWIN, TESTER = "erase-me-the-bot", "erase-me-the-twin", "erase-me-the-tester"
CONFIG = f"""
metrics:
  clicks: {{count: click}}
layers:
  ranking:
    experiments:
      running: {{traffic: 1, primary: clicks, arms: [{{name: a}}, {{name: b}}], overrides: {{{TESTER}: a}}}}
  retrieval:
    experiments:
      ended: {{traffic: 1, primary: clicks, arms: [{{name: a}}, {{name: b}}]}}
  layout:
    unit_type: device
    experiments:
      devices: {{traffic: 1, arms: [{{name: a}}, {{name: b}}]}}
"""


class Visitors:
    """Sends visits, and remembers what the running experiment should count for each unit."""

    def __init__(self, fleet):
        self._nodes, self.sent = list(fleet.nodes), {}

    def visit(self, units, clicks=1, node=0):
        post = self._nodes[node].client.post
        answers = post("/v1/assign/batch", json={"requests": [{"unit": unit} for unit in units]})
        events = [{"type": "click", "unit": unit} for unit in units] * clicks
        post("/v1/events", json={"events": events}).raise_for_status()
        for unit, answer in zip(units, answers.raise_for_status().json()["results"], strict=True):
            self.sent[unit] = answer["layers"]["ranking"]["arm"], clicks

    @contextmanager
    def flowing(self):
        stop, failures = threading.Event(), []

        def flow():
            try:
                for turn in count(len(self.sent)):
                    self.visit([f"flow-{turn}-{n}" for n in range(5)])
                    if stop.wait(0.05):
                        return
            except Exception as error:
                failures.append(error)

        thread = threading.Thread(target=flow)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        assert not failures

    def expected(self, without):
        arms = defaultdict(Counter)
        for unit, (arm, clicks) in self.sent.items():
            if unit not in without:
                arms[arm].update(units=1, exposures=1, clicks=clicks)
        return arms


def report(fleet, experiment):
    return patiently(lambda: fleet.nodes[0].get(f"/v1/experiments/{experiment}/results").json())


def counted(fleet):
    fleet.settle()
    return {
        name: {
            "units": arm["units"],
            "exposures": arm["exposures"],
            "clicks": arm["events"]["click"]["count"],
        }
        for name, arm in report(fleet, "running")["arms"].items()
    }


def command(fleet, *arguments):
    return evenhand(*arguments, "--url", fleet.nodes[0].url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN).stdout


def configure(fleet):
    patiently(lambda: fleet.nodes[0].apply(CONFIG))
    for node in fleet.nodes:
        patiently(lambda node=node: all(each["config_version"] for each in node.status()["workers"]))


def inject(fleet, bodies):
    """As a worker that died would leave them. No event has an id, so only a tombstone can drop one."""
    settings = fleet.settings.model_copy(update={"data_dir": fleet.nodes[0].data_dir})
    with closing(Journal(settings)) as journal:
        journal.append([unit_hash(BOT)] * len(bodies), bodies)


@pytest.fixture(params=["embedded", "cluster"])
def fleet(request, tmp_path):
    cluster = request.getfixturevalue("cluster") if request.param == "cluster" else {}
    with Fleet(tmp_path, workers=2, consumers=int(bool(cluster)), **cluster) as fleet:
        configure(fleet)
        yield fleet


def test_an_erased_unit_leaves_no_trace_stays_gone_and_returns_as_new(fleet, tmp_path_factory):
    redis_url = fleet.settings.redis and fleet.settings.redis.get_secret_value()
    node, visitors = fleet.nodes[0], Visitors(fleet)
    visitors.visit([f"u{n}" for n in range(1000)] + [TWIN])
    visitors.visit([BOT], clicks=4000)
    node.client.post("/v1/assign", json={"units": {"device": TWIN}}).raise_for_status()
    inject(fleet, [body("click", "user", BOT, now_ms(), {"value": "not a number"})])
    node.admin.post("/v1/experiments/ended/halt").raise_for_status()
    for experiment in ("running", "ended"):
        patiently(lambda experiment=experiment: BOT in json.dumps(report(fleet, experiment)))
    patiently(lambda: node.admin.post("/v1/erasures", json={"units": ["nobody"]}).json()["records"] == 0)
    before = " ".join(traces(BOT, fleet.directory, redis_url=redis_url))
    assert "/set-aside/" in before and "/events/date=" in before

    listed = tmp_path_factory.mktemp("lists") / "units.csv"
    listed.write_text(f"User ID,asked\n{BOT},May\n{TWIN},June\n")
    with visitors.flowing():
        # These are still in an active journal segment.
        last = [{"type": "click", "unit": BOT, "time": (sent_ms := now_ms())}] * 2
        node.client.post("/v1/events", json={"events": last}).raise_for_status()
        done = json.loads(command(fleet, "erase", TESTER, "--from", listed, "--json"))
        assert traces(BOT, fleet.directory, redis_url=redis_url) == []
    assert (done["done"], done["units"], done["records"]) == (True, 3, 4003 + 2)
    field = "layers.ranking.experiments.running.overrides"
    assert done["in_config"] == [{"index": 0, "field": field, "version": 1}]

    assert counted(fleet) == visitors.expected(without={BOT, TWIN})
    assert sum(arm["units"] for arm in report(fleet, "devices")["arms"].values()) == 1
    patiently(lambda: sum(arm["units"] for arm in report(fleet, "ended")["arms"].values()) == 1000)
    assert BOT not in json.dumps([report(fleet, name) for name in ("running", "ended")])

    inject(fleet, [body("exposure", "user", BOT, sent_ms, {"arms": ["running:1:a"]})])
    if fleet.settings.cluster:
        topic, partition = Topic(fleet.settings), unit_hash(BOT) % PARTITIONS
        lines = [line for line in topic.read(partition) if BOT.encode() in line]
        assert len(lines) > 4000
        topic.send(
            partition, [line.replace(json.loads(line)["source"].encode(), b"0" * 16) for line in lines]
        )
    (fleet.consumers or fleet.nodes)[0].restart()
    assert counted(fleet) == visitors.expected(without={BOT, TWIN})
    assert "0 records removed" in command(fleet, "erase", "nobody")
    assert traces(BOT, fleet.directory, redis_url=redis_url) == []

    visitors.visit([TWIN], clicks=3)
    assert counted(fleet) == visitors.expected(without={BOT})
    assert "events in" in command(fleet, "status")


def test_an_erasure_outlasts_an_emptied_redis_and_kills_and_awaits_a_node_that_is_down(tmp_path, cluster):
    def awaiting(words):
        def check():
            answer = fleet.nodes[0].get(location)
            assert (answer.status_code, answer.json()["done"]) == (202, False)
            return words in answer.json()["waiting_for"] and answer.json()["waiting_for"]

        return patiently(check)

    with (
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path / "fleet", nodes=3, workers=1, consumers=1, **cluster | {"redis": redis.url}) as fleet,
    ):
        configure(fleet)
        visitors, [consumer], (first, returning, lost) = Visitors(fleet), fleet.consumers, fleet.nodes
        visitors.visit([f"u{n}" for n in range(100)] + [BOT])
        patiently(
            lambda: all(
                len(json.loads(p.read_bytes())["nodes"]) == 3 for p in first.data_dir.rglob("nodes.json")
            )
        )
        returning.kill()
        lost.kill()
        settings = fleet.settings.model_copy(update={"data_dir": returning.data_dir})
        with closing(Journal(settings)) as journal:
            journal.append([unit_hash(BOT)], [body("click", "user", BOT, now_ms() + 200_000, {})])
        redis.flush()

        location = first.admin.post("/v1/erasures?wait=0", json={"units": [BOT]}).headers["location"]
        awaiting("(and 1 more), which is down")
        redis.flush()
        with suppress(psutil.Error):
            for child in psutil.Process(consumer.pid).children():
                child.kill()
        awaiting("(and 1 more), which is down")
        returning.start()
        name = next(lost.data_dir.rglob("erasures/*/node")).read_text()
        awaiting(f"node {name} on {socket.gethostname()}, which is down")
        assert f"--forget-node {name}" in command(fleet, "status")

        consumer.kill()
        assert "no longer wait" in command(fleet, "erase", "--forget-node", name)
        awaiting("consumer of partition 0")
        consumer.start()
        assert patiently(lambda: (answer := first.get(location).json())["done"] and answer)["records"] == 3
        assert traces(BOT, fleet.directory, redis_url=redis.url) == []
        assert counted(fleet) == visitors.expected(without={BOT})


def test_an_archive_on_s3_and_its_downloaded_copies_keep_no_trace(tmp_path):
    with S3Server(tmp_path / "s3") as s3:
        server = Server(tmp_path / "site" / "node", archive=s3.url, partitions=2)
        server.env |= s3.variables

        def erase(unit):
            return server.admin.post("/v1/erasures?wait=120", json={"units": [unit]}, timeout=130).json()

        def found(copy):
            (copy := tmp_path / copy).mkdir()
            fs.copy_files(s3.bucket, str(copy), source_filesystem=s3.filesystem())
            return traces(BOT, copy), traces(BOT, server.data_dir.parent)

        with server:
            server.apply(CONFIG)
            requests = [{"unit": unit} for unit in (BOT, *(f"u{n}" for n in range(100)))]
            server.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status()
            assert erase("u0")["records"] == 1
            server.admin.get("/v1/experiments/running/results").raise_for_status()
            patiently(lambda: traces(BOT, server.data_dir / "scratch"))
            server.freeze()
            assert all(found("before"))
            server.thaw()
            assert erase(BOT)["records"] == 1
            server.freeze()
            assert found("after") == ([], [])
