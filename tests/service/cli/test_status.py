"""`evenhand status`."""

import json
import subprocess

from evenhand_service.cli.status import describe
from tests.service.state.nodes import config_text
from tests.support.evenhand import ADMIN_TOKEN, EVENHAND, Server
from tests.support.process import free_port
from tests.support.redis import RedisServer
from tests.support.waiting import eventually


def status(server, *options):
    command = [EVENHAND, "status", "--url", server.url, *options]
    environment = {"EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def test_a_healthy_node_shows_its_version_and_no_lag(tmp_path):
    with Server(tmp_path / "node") as server:
        server.apply(config_text(x={}))
        eventually(lambda: "0 events behind, complete as of" in status(server))
        assert "config version 1, confirmed" in status(server)
        assert json.loads(status(server, "--json"))["mode"] == "embedded"


def test_a_wrong_redis_password_is_named_in_the_status_and_the_log_but_never_shown(tmp_path):
    with RedisServer(tmp_path / "redis", password="right") as redis:
        url = redis.url.replace("//", "//:hunter2@")
        with Server(tmp_path / "node", redis=url, kafka=f"127.0.0.1:{free_port()}") as server:
            eventually(lambda: "password is wrong" in server.log)
            shown = status(server)
    assert "password is wrong" in shown
    assert "no config yet" in shown
    assert "hunter2" not in shown + server.log


def test_lag_loss_and_missing_partitions_are_put_in_words():
    consumers = {"as_of_ms": 1000, "partitions": 12, "missing_partitions": [], "lag_events": 1200}
    consumers |= {"lost_events": 3, "unlogged_exposures": 4, "dropped_events": 5}
    node = {"mode": "cluster", "workers": [], "journal_backlog_bytes": 2500, "journal_quota_bytes": 10**9}

    def shown(**changes):
        return dict(describe(node | {"consumers": consumers | changes}, now_ms=3500))

    assert shown() == {
        "Mode": "cluster",
        "Backlog": "2.5 kB of 1.0 GB",
        "Consumers": "1,200 events behind, complete as of 2.5 s ago",
        "Lost": "3 events",
        "Unlogged": "4 exposures",
        "Dropped": "5 events, by callers",
    }
    assert "not yet caught up" in shown(as_of_ms=None)["Consumers"]
    assert "2 of 12 partitions" in shown(as_of_ms=None, missing_partitions=[0, 7])["Consumers"]
