"""Config sync against a real Redis that is down, emptied or rewound."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from evenhand.assign.engine import Snapshot
from evenhand.config.loading import load_file
from evenhand.errors import VersionConflict
from evenhand.versions import ramp_and_ship
from evenhand.versions.apply_file import apply_file
from evenhand_service.state.config_sync.version_chain import digest_of
from evenhand_service.state.stores import StoreUnavailable
from evenhand_service.state.stores import redis as redis_store
from tests.service.state.nodes import applying, config_text, halting, statuses
from tests.support.waiting import eventually


@pytest.fixture(params=["flushed", "rewound"])
def forgetful(request, redis, node):
    """Node "a", after x was applied and then halted, and Redis forgot the halt or both."""
    config_sync = node("a")
    config_sync.commit(applying(x={}))
    redis.save()
    config_sync.commit(halting("x"))
    redis.flush() if request.param == "flushed" else redis.restart()
    return config_sync


def test_the_file_last_applied_outlasts_an_emptied_redis(redis, node):
    def apply(config_sync, **experiments):
        file = load_file(config_text(**experiments))
        return config_sync.commit(
            lambda now: apply_file(now, file, config_sync.history, author="a", now_ms=0).version
        )

    config_sync = node("a")
    apply(config_sync, x={})
    config_sync.commit(lambda now: ramp_and_ship.ramp(now, "x", 0.5, author="b", now_ms=0))
    redis.flush()
    config_sync.refresh()
    version = apply(node("new"), x={}, y={})
    assert (version.version, version.phase("x").share, version.phase("y").share) == (3, 0.5, 0.1)


def test_a_node_starts_while_redis_is_down_and_catches_up(redis, node):
    redis.kill()
    config_sync = node("a")
    with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{redis.port}"):
        config_sync.refresh()
    assert config_sync.current is None
    redis.start()
    assert node("b").commit(applying(x={})) == config_sync.refresh()


def test_with_redis_killed_a_node_keeps_its_config_even_across_a_restart(redis, node):
    writer, reader = node("a"), node("b", partitions=3)
    history = [writer.commit(applying(x={})), writer.commit(halting("x"))]
    reader.refresh()
    reader.partitions()
    redis.kill()
    for config_sync in (reader, node("b")):
        age_s = config_sync.age_s
        with pytest.raises(StoreUnavailable):
            config_sync.refresh()
        with pytest.raises(StoreUnavailable):
            config_sync.commit(applying(y={}))
        assert (config_sync.current, list(config_sync.history()), config_sync.partitions()) == (
            history[-1],
            history,
            3,
        )
        assert config_sync.age_s > age_s


def test_what_redis_forgot_is_restored_with_its_history(forgetful, node):
    history = list(forgetful.history())
    assert forgetful.refresh() == history[-1]
    fresh = node("fresh")
    fresh.refresh()
    assert list(fresh.history()) == history
    assert len(history) == 2


def test_a_long_history_is_restored_in_steps_after_its_latest_version(redis, node):
    config_sync = node("a")
    history = [config_sync.commit(applying(x={"description": str(n)})) for n in range(50)]
    redis.flush()
    config_sync.refresh()
    assert redis.call("HLEN", "evenhand:notes:versions") < 50
    fresh = node("fresh")
    assert fresh.refresh() == history[-1]
    for each in (config_sync, config_sync, fresh, fresh, fresh):
        each.refresh()
    redis.kill()
    assert list(node("fresh").history()) == history


def test_the_newest_copy_wins_even_if_an_older_one_is_restored_first(redis, node):
    behind, ahead = node("behind"), node("ahead")
    behind.commit(applying(x={}))
    newest = ahead.commit(halting("x"))
    redis.flush()
    assert behind.refresh().version == 1
    assert ahead.refresh() == behind.refresh() == newest


def test_the_partition_count_is_restored(redis, node):
    config_sync = node("a", partitions=3)
    config_sync.partitions()
    redis.flush()
    config_sync.refresh()
    assert node("fresh", partitions=12).partitions() == 3


def test_an_apply_through_a_node_with_a_copy_repairs_first(forgetful):
    version = forgetful.commit(applying(x={}, y={}))
    assert (version.version, statuses(version)) == (3, {"x:1": "halted", "y:1": "running"})


def test_a_fresh_node_neither_serves_nor_edits_until_others_could_repair(forgetful, node, monkeypatch):
    monkeypatch.setattr(redis_store, "HOLD_S", 3600)
    fresh = node("fresh")
    assert fresh.refresh() is None

    def meanwhile(seconds):
        assert seconds > 0
        forgetful.refresh()
        monkeypatch.setattr(redis_store, "HOLD_S", 0)

    monkeypatch.setattr("evenhand_service.state.config_sync.sync_and_restore.time.sleep", meanwhile)
    version = fresh.commit(applying(x={}, y={}))
    assert (version.version, statuses(version)) == (3, {"x:1": "halted", "y:1": "running"})


def test_the_hold_ends_by_itself(redis, node, monkeypatch):
    monkeypatch.setattr(redis_store, "HOLD_S", 0.2)
    assert node("a").commit(applying(x={})).version == 1


@pytest.mark.parametrize("edits_meanwhile", [1, 2, 4])
def test_a_fork_is_joined_and_reported_and_the_halt_survives(forgetful, node, caplog, edits_meanwhile):
    fresh = node("fresh")
    for step in range(1, edits_meanwhile + 1):
        diverged = fresh.commit(applying("cyd", x={}, y={"traffic": step / 10}))
    assert diverged.phase("x").status == "running"
    joined = forgetful.refresh()
    assert joined == fresh.refresh() == forgetful.refresh() == node("third").refresh()
    assert joined.version == max(2, diverged.version) + 1
    assert joined.phase("x").halt.author == "bob"
    assert joined.phase("y") is not None
    decisions = [Snapshot(joined).decide({"user": f"u{n}"}, {}, None)[0] for n in range(100)]
    assert "x" not in {decision.experiment for decision in decisions}
    assert ("halt by bob" if diverged.version >= 2 else "apply by cyd") in joined.note
    assert joined.note in caplog.text
    assert list(fresh.history()) == list(forgetful.history())
    assert fresh.commit(applying(x={}, z={})).phase("x").status == "halted"


def test_a_node_left_on_the_history_set_aside_joins_without_another_version(redis, node):
    first, second, fresh = node("first"), node("second"), node("fresh")
    first.commit(applying(x={}))
    second.refresh()
    redis.flush()
    fresh.commit(applying(y={}))
    fresh.commit(halting("y"))
    assert first.refresh() == second.refresh() == fresh.refresh()
    assert second.current.version == 3


def test_racing_edits_all_land_one_after_another(node):
    names = [f"e{n}" for n in range(6)]
    node("a").commit(applying(**{name: {} for name in names}))
    config_syncs = [node(name) for name in names]
    with ThreadPoolExecutor(6) as pool:
        versions = list(
            pool.map(lambda config_sync, name: config_sync.commit(halting(name)), config_syncs, names)
        )
    assert sorted(version.version for version in versions) == [2, 3, 4, 5, 6, 7]
    assert set(statuses(config_syncs[0].refresh()).values()) == {"halted"}


def test_of_two_applies_meant_for_one_version_the_slower_conflicts(node):
    slow, quick = node("slow"), node("quick")

    def overtaken(current):
        quick.commit(applying(y={}), expected=0)
        return applying(x={})(current)

    with pytest.raises(VersionConflict):
        slow.commit(overtaken, expected=0)
    assert statuses(slow.current) == {"y:1": "running"}


def test_evicted_versions_come_back(redis, node, monkeypatch):
    monkeypatch.setattr("evenhand_service.state.config_sync.sync_and_restore._EXCHANGE_EVERY_S", 0)
    config_sync, fresh = node("a"), node("fresh")
    version = config_sync.commit(applying(x={}))
    redis.call("DEL", "evenhand:notes:versions")
    with pytest.raises(StoreUnavailable, match="lost its latest config"):
        fresh.refresh()
    eventually(lambda: config_sync.refresh() == fresh.refresh() == version, ignoring=[StoreUnavailable])


def test_a_version_in_a_newer_format_is_refused_and_the_last_good_one_kept(redis, node):
    config_sync = node("a")
    version = config_sync.commit(applying(x={}))
    data = json.dumps({"format": 4}).encode()
    redis.call("HSET", "evenhand:notes:versions", digest_of(data), data)
    redis.call("HSET", "evenhand:store", "head", digest_of(data))
    with pytest.raises(StoreUnavailable, match="Upgrade"):
        config_sync.refresh()
    assert config_sync.current == version


def test_an_embedded_history_does_not_leak_into_a_cluster(start_config_sync, node):
    start_config_sync("a").commit(applying(x={}))
    assert node("a").refresh() is None
