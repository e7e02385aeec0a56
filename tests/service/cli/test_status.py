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


def test_the_archive_and_the_erasures_under_way_are_put_in_words():
    day_ms = 86_400_000
    consumers = {"as_of_ms": 0, "missing_partitions": [], "lag_events": 0}
    consumers |= {"lost_events": 0, "unlogged_exposures": 0, "dropped_events": 0}
    node = {"mode": "cluster", "workers": [], "journal_backlog_bytes": 0, "journal_quota_bytes": 1}
    archive = {
        "as_of_ms": 0,
        "events": 1200,
        "size_bytes": 2500,
        "first_ms": day_ms,
        "last_ms": 3 * day_ms - 1,
    }
    archive |= {"uncompacted_files": 2, "uncompacted_bytes": 3000, "trimmed_before_ms": day_ms}
    archive |= {"damaged_files": ["events/a.parquet"], "errors": {"Compacting the archive": "no space"}}
    erasure = {"id": "ab", "units": 2, "unit_type": "user", "requested_ms": 85_000, "waiting_for": "a node"}
    node |= {"consumers": consumers, "archive": archive, "erasures": [erasure]}
    assert list(describe(node, now_ms=90_000))[6:] == [
        ("Archive", "1,200 events in 2.5 kB, dated 1970-01-02 to 1970-01-03, as of 90 s ago"),
        ("Inbox", "3.0 kB in 2 files, not yet compacted"),
        ("Trimmed", "events dated before 1970-01-02"),
        ("Damaged", "events/a.parquet"),
        ("Failing", "Compacting the archive: no space"),
        ("Erasing", "2 of type user, for 5 s (ab). Waiting for a node"),
    ]
    assert "unknown" in dict(describe(node | {"archive": None}, now_ms=0))["Archive"]
