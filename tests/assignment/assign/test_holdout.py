import pytest

from evenhand.assign.engine import Snapshot
from evenhand.errors import UnsafeEdit
from tests.assignment.configs import apply, decisions, experiment, halt, members, one_layer


def config(defaults=None, running=None, **holdout):
    file = one_layer({"model": "v2", "size": 10} | (defaults or {}), e=experiment(1) | (running or {}))
    file["layers"]["ui"] = {"unit_type": "device", "defaults": {"colour": "red"}}
    return file | {"holdout": {"name": "h", "traffic": 0.2, "params": {"model": "v1"}} | holdout}


def held(version):
    return {unit for unit, each in decisions(version).items() if each.reason == "holdout"}


def test_held_out_units_join_nothing_and_get_each_layers_share_of_the_params():
    version = apply(None, config(params={"model": "v1", "colour": "blue"}))
    got = Snapshot(version).decide({"user": min(held(version)), "device": "d"}, {})
    assert [(each.reason, each.arm, each.label) for each in got] == [("holdout", None, "")] * 2
    assert [each.params for each in got] == [{"model": "v1", "size": 10}, {"colour": "blue"}]


def test_the_holdout_is_a_phase_that_sets_the_held_out_against_everyone_else():
    version = apply(None, config())
    snapshot, phase = Snapshot(version), version.phase("h")
    assert (phase.layer, phase.share, snapshot.holdout_unit_type) == (None, 0.2, "user")
    assert [(arm.name, arm.weight) for arm in phase.definition.arms] == [
        ("holdout", 2000),
        ("everyone_else", 8000),
    ]
    assert {snapshot.holdout_label({"user": unit}) for unit in held(version)} == {"h:1:holdout"}
    assert {snapshot.holdout_label({"user": unit}) for unit in members(version, "e")} == {"h:1:everyone_else"}
    assert snapshot.holdout_label({"device": "d"}) == ""


def test_launches_change_defaults_while_the_holdout_pins_what_it_had():
    first = apply(None, config())
    second = apply(first, config({"model": "v3", "size": 20}, params={"model": "v1", "size": 10}))
    unit = min(held(first))
    assert decisions(second)[unit] == decisions(first)[unit]
    assert second.holdout.phase == 1


@pytest.mark.parametrize("edit", [{"traffic": 0.1}, {"params": {"model": "v0"}}, {"params": {}}])
def test_a_smaller_or_differently_served_holdout_needs_a_new_phase_of_its_own_only(edit):
    first = apply(None, config())
    with pytest.raises(UnsafeEdit, match="give h `phase: 2`"):
        apply(first, config(**edit))
    second = apply(first, config(**edit, phase=2))
    assert set() < held(second) <= held(first)
    assert members(second, "e").items() >= members(first, "e").items()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (config() | {"holdout": None}, {}),
        (config(), {"traffic": 0.3, "phase": 2}),
        (config(), {"name": "h2"}),
        (config(), {"unit_type": "device", "phase": 2}),
    ],
)
def test_a_holdout_cannot_take_units_from_a_running_phase(before, after):
    first = apply(None, before)
    with pytest.raises(UnsafeEdit, match=r'takes units out of running experiments: \["e"\]'):
        apply(first, config(**after))
    assert apply(first, config(running={"phase": 2}, **after)).holdout.status == "running"


def test_removing_or_halting_the_holdout_releases_its_units_and_moves_no_others():
    first = apply(None, config())
    for ended in (apply(first, config() | {"holdout": None}), halt(first, "h")):
        assert (held(ended), Snapshot(ended).holdout_label({"user": "u1"})) == (set(), "")
        assert members(ended, "e").items() > members(first, "e").items()
        with pytest.raises(UnsafeEdit, match="takes units"):
            apply(ended, config(phase=2))
