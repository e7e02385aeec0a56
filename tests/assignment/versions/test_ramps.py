"""An experiment's `ramp` and `goal` in the config: reserved buckets, pauses, and files applied meanwhile."""

import pytest

from evenhand.assign.engine import Snapshot
from evenhand.assign.explanation import explain
from evenhand.bucketing import BUCKETS
from evenhand.config.loading import ConfigFile
from evenhand.config.model import Config
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions import edits, public_snapshot, ramp_and_ship
from evenhand.versions.allocation import size
from evenhand.versions.apply_file import apply_file
from evenhand.versions.model import Version
from evenhand.versions.plan import plan
from tests.assignment.configs import apply, decisions, experiment, halt, members, one_layer, rollback

ARMS = [{"name": "control"}, {"name": "new", "params": {"index": "v2"}}]
RAMP = {"to": [0.1, 0.5, 0.8], "every": "1d", "then": "ship"}


def config(traffic=0.02, others=None, **fields):
    fields = {"arms": ARMS, "goal": "no_harm", "guardrails": {"ctr": 0.02}, "ramp": RAMP} | fields
    return one_layer({"index": "v1"}, index=experiment(traffic, **fields), **others or {})


def step(version, traffic, now_ms=5000):
    return ramp_and_ship.ramp(version, "index", traffic, author="ramp", now_ms=now_ms)


def pause(version):
    return edits.pause_ramp(version, "index", author="bo", reason="a sale", now_ms=6000)


def file_applied(version, tree):
    file = ConfigFile(Config.model_validate(tree))
    return apply_file(version, file, lambda _: [], author="ci", now_ms=7000).version


def counts(version):
    allocation = version.allocations["ranking"]
    ranges = sorted(sum([*allocation.held.values(), *allocation.reserved.values()], allocation.free))
    assert [start for start, _ in ranges] + [BUCKETS] == [0] + [end for _, end in ranges]
    own = (each.get("index", ()) for each in (allocation.held, allocation.reserved))
    return tuple(map(size, (*own, allocation.free)))


def test_a_ramp_reserves_its_last_share_and_serves_it_the_defaults_until_then():
    version = apply(None, config())
    assert counts(version) == (200, 7800, 2000)
    assert members(version, "index") == members(apply(None, config(ramp=None)), "index")
    waiting = next(
        unit for unit in members(step(version, 0.8), "index") if unit not in members(version, "index")
    )
    assert "reserved" in explain(Snapshot(version), {"user": waiting}, {}).layers["ranking"].steps[0]

    with pytest.raises(UnsafeEdit, match=r'20% is still free.*Ramps reserve.*\["index"\]'):
        apply(version, config(others={"other": experiment(0.3)}))
    shared = apply(version, config(others={"other": experiment(0.2)}))
    assert counts(last := step(shared, 0.8)) == (8000, 0, 0)
    assert members(last, "other") == members(shared, "other")


def test_a_ramp_that_would_not_fit_is_refused_at_the_start():
    with pytest.raises(UnsafeEdit, match=r"index.ramp.to: 0.8 oversubscribes.*at most 0.7"):
        apply(apply(None, one_layer(other=experiment(0.3))), config(others={"other": experiment(0.3)}))


def test_nobody_loses_the_feature_on_the_way_up_in_the_server_or_in_a_local_client():
    version, had = apply(None, config()), set()
    for traffic in (*RAMP["to"], None):
        version = (
            step(version, traffic)
            if traffic
            else ramp_and_ship.ship(version, "index", "new", author="", now_ms=0)
        )
        served = decisions(version)
        assert served == decisions(public_snapshot.read(public_snapshot.for_callers(version)))
        has = {unit for unit, each in served.items() if each.params["index"] == "v2"}
        assert had < has
        had = has
    assert had == served.keys()


def test_the_reserve_is_freed_by_a_halt_a_stop_or_a_lower_ramp_for_use_in_the_same_edit():
    version = step(apply(None, config()), 0.1)
    assert counts(halt(version, "index")) == (1000, 0, 9000)
    assert counts(apply(version, config(0.1, status="stopped"))) == (0, 0, 10_000)
    assert counts(apply(version, config(0.1, phase=2))) == (1000, 7000, 2000)
    for ramp, reserved in ((None, 0), ({"to": [0.3], "every": "1d"}, 2000)):
        tree = one_layer({"index": "v1"}, first=experiment(0.7))
        tree["layers"]["ranking"]["experiments"] |= config(0.1, ramp=ramp)["layers"]["ranking"]["experiments"]
        assert counts(apply(version, tree)) == (1000, reserved, 2000 - reserved)


def test_a_rollback_reserves_again_or_halts_a_ramp_that_no_longer_fits():
    first = apply(None, config(others={"other": experiment(0.2)}))
    without = apply(first, config(ramp=None, others={"other": experiment(0.2)}))
    assert counts(rollback(without, first)) == (200, 7800, 0)
    crowded = apply(without, config(ramp=None, others={"other": experiment(0.5)}))
    assert "oversubscribes" in rollback(crowded, first).phase("index").halt.reason


def test_a_file_undoes_neither_a_step_nor_a_pause():
    version = pause(step(file_applied(None, config()), 0.1, 8000))
    assert file_applied(version, config()) is version
    edited = file_applied(version, config(description="new", ramp=RAMP | {"every": "2d"})).phase("index")
    assert (edited.share, edited.ramp.since_ms, edited.ramp.pause.author) == (0.1, 8000, "bo")
    restarted = file_applied(halt(version, "index"), config(phase=2)).phase("index")
    assert (restarted.share, restarted.ramp.since_ms, restarted.ramp.pause) == (0.02, 8000, None)


def test_a_pause_is_a_version_that_is_safe_to_repeat_and_hidden_from_callers():
    paused = pause(version := apply(None, config()))
    assert (paused.note, paused.config) == ("index ramp paused: a sale", version.config)
    assert pause(paused) is paused
    assert Version.model_validate_json(paused.model_dump_json()).phase("index").ramp.pause.reason == "a sale"
    assert b"a sale" not in public_snapshot.for_callers(paused)
    resumed = edits.resume_ramp(paused, "index", author="cy", now_ms=9000)
    assert resumed.phase("index").ramp == version.phase("index").ramp
    with pytest.raises(UnsafeEdit, match="halted, so its ramp is over"):
        pause(halt(version, "index"))
    with pytest.raises(UnsafeEdit, match="has no `ramp`"):
        pause(apply(None, config(ramp=None)))


def test_a_plan_says_what_a_ramp_will_do_and_what_it_skips():
    settings = plan(None, apply(None, config(0.5))).settings
    assert "index ramps by itself, 50% → 80%, at least 1d a step, and then ships" in " ".join(settings)
    assert "skips the ramp up to 50%" in settings[-1]
    assert "no guardrails" in plan(None, apply(None, config(goal="improve", guardrails={}))).warnings[0]


def test_the_goal_cannot_change_while_a_phase_runs():
    with pytest.raises(UnsafeEdit, match=r"goal: .* changes the question"):
        apply(apply(None, config(goal="improve")), config())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ramp": RAMP | {"to": [0.5, 0.1]}}, r"ramp.to\[1\]: 0.1 is not above 0.5"),
        ({"ramp": RAMP | {"every": "0s"}}, "ramp.every: 0s is too short"),
        ({"traffic": 0}, "traffic: a ramp needs units"),
        ({"targeting": {"country": "DE"}}, "ramp.then: a ship reaches every unit"),
        ({"arms": [*ARMS, {"name": "third"}]}, "ramp.then: several arms"),
        ({"kind": "interleaving", "guardrails": {}}, "(?s)goal: only an A/B.*ramp: only an A/B"),
        ({"guardrails": {}}, "guardrails: .* none here can pass"),
        ({"guardrails": {"ctr": {"margin": 0.1, "halt_only": True}}}, "guardrails: .* none here can pass"),
        ({"mde": 0.05}, "mde: .* no effect to detect"),
    ],
)
def test_a_ramp_or_goal_that_cannot_work_is_refused(fields, message):
    with pytest.raises(InvalidConfig, match=message):
        apply(None, config(**fields))
