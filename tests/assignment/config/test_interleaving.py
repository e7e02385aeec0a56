import json

import pytest

from evenhand.assign.engine import Snapshot
from evenhand.assign.explanation import explain
from evenhand.config.loading import load_config
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions.plan import plan
from evenhand_service.cli.plan_output import print_plan
from tests.assignment.configs import apply, decide, experiment, members, one_layer

ARMS = [{"name": "old", "params": {"depth": 2}}, {"name": "new", "params": {"model": "tower"}}]


def config(**fields):
    merged = experiment(**{"traffic": 1, "kind": "interleaving", "arms": ARMS} | fields)
    return one_layer({"model": "gbdt", "depth": 1}, merged=merged)


def test_assign_names_both_rankers_and_gives_the_controls_params_to_a_caller_that_ignores_them():
    version = apply(None, config())
    decision = decide(version)
    old, new = {"model": "gbdt", "depth": 2}, {"model": "tower", "depth": 1}
    assert json.loads(b"{%b}" % decision.json)["ranking"] == {
        "experiment": "merged",
        "phase": 1,
        "arm": "old",
        "params": old,
        "reason": "interleave",
        "rankers": {"old": old, "new": new},
    }
    assert decision.label == ""
    assert set(members(version, "merged").values()) == {"old"}


def test_it_takes_the_same_units_as_an_ab_test_would():
    merged, split = (
        members(apply(None, config(traffic=0.3, kind=k)), "merged") for k in ("interleaving", "ab")
    )
    assert merged.keys() == split.keys()


def test_an_overridden_unit_gets_one_ranker():
    decision = decide(apply(None, config(overrides={"u1": "new"})))
    assert (decision.arm, decision.reason, decision.rankers) == ("new", "override", None)


@pytest.mark.parametrize(
    ("field", "value", "remedy"),
    [
        ("arms", [*ARMS, {"name": "third"}], "two rankers, not 3"),
        ("arms", [ARMS[0], ARMS[1] | {"weight": 9}], "Remove the weights"),
        ("trigger", "reranked", "Remove `trigger`"),
        ("guardrails", {"latency_p95": 0.1}, "Remove `guardrails`"),
        ("primary", "latency_p95", "Remove `primary`"),
        ("metrics", ["ctr"], "Remove `metrics`"),
        ("mde", 4, "0.04 for 52% against 48%"),
        ("kind", "interleave", "'interleaving'"),
    ],
)
def test_options_that_need_separate_groups_are_refused_with_a_way_forward(field, value, remedy):
    with pytest.raises(InvalidConfig) as refused:
        load_config(json.dumps(config(**{field: value})))
    (error,) = refused.value.details
    assert error.path[-1] == field
    assert remedy in error.message


def test_the_applied_config_loads_again():
    version = apply(None, config(mde=0.04))
    assert load_config(json.dumps(version.as_file())) == version.config


@pytest.mark.parametrize(("before", "after"), [("interleaving", "ab"), ("ab", "interleaving")])
def test_changing_kind_needs_a_new_phase(before, after):
    version = apply(None, config(kind=before))
    with pytest.raises(UnsafeEdit, match=r"kind.*`phase: 2`"):
        apply(version, config(kind=after))
    assert apply(version, config(kind=after, phase=2)).phase("merged").definition.kind == after


def test_redefining_ctr_does_not_touch_an_interleaving():
    redefined = config() | {"metrics": {"ctr": {"ratio": ["click", "view"]}}}
    assert apply(apply(None, config()), redefined).phase("merged").status == "running"


def test_explain_and_plan_say_that_both_rankers_run(capsys):
    version = apply(None, config())
    explained = explain(Snapshot(version), {"user": "u1"}, {}).layers["ranking"]
    assert "run old and new" in explained.steps[-1]
    assert explained.rankers["new"]["model"] == "tower"
    print_plan(plan(None, version).model_dump())
    assert "callers run both rankers" in capsys.readouterr().out
