import json
import subprocess
import sys

import pytest

from evenhand.assign import engine
from evenhand.assign.engine import Snapshot
from evenhand.assign.explanation import explain
from evenhand.bucketing import bucket
from evenhand.errors import NotFound
from evenhand.versions import public_snapshot
from tests.assignment.configs import UNITS, apply, decide, decisions, experiment, halt, one_layer

ARMS = [{"name": "control"}, {"name": "treatment", "params": {"model": "new"}}]
DEFAULTS = {"model": "old", "size": 10}


@pytest.mark.parametrize(
    ("rule", "matching", "others"),
    [
        ("DE", ["DE", ["DE"]], ["de", "US", "", 1, True, ["US"]]),
        (["US", "DE"], ["US", "DE"], ["FR", {"US": 1}]),
        (True, [True], [False, 1, 1.0, "true", "1"]),
        (False, [False], [True, 0, "", "false"]),
        (1, [1, 1.0, "1", "1.0", "+1", "1e0"], [True, "one", " 1", "1_0", "١"]),
        ("412", ["412", 412, 412.0], ["412.0", "0412", 413]),
        (["DE", "01067", "1.10", "1"], ["DE", "01067", 1067, 1.1, [1]], ["1067", "1.1", True, [2]]),
        (str(2**53 + 1), [2**53 + 1], [2**53, float(2**53)]),
        ({"not_in": ["10115", "x"]}, [10117, "10117", "010115"], [10115, 10115.0, "10115"]),
        ({"not_in": [10115]}, [10117, "10117"], [10115, "10115", "10115.0"]),
        ([1, "a", False], [1, "1", "a", False], [True, 0, "b"]),
        (2**53 + 1, [2**53 + 1, str(2**53 + 1)], [2**53, str(2**53)]),
        ({"lt": 100}, [30, "30", 99.9, "-5"], [100, "1000", "abc", "nan", "-inf", True, "9" * 5000]),
        ({"gt": 1, "lte": 3}, [2, 3, "1.5"], [1, 3.1]),
        ({"gte": 0}, [0, 412], [-1, False]),
        ({"not_in": ["US", 7]}, ["DE", 8, True, ["DE"]], ["US", 7, "7", ["DE", 7]]),
        (
            {"version_gte": "1.9"},
            ["1.9", "1.9.0", "1.10", "v2", 2, "1.9+b7"],
            ["1.8.9", "1.9-rc.1", 1.9, "x", True],
        ),
        ({"version_lt": "1.10"}, ["1.9", "1.1", "1.10.0-beta"], ["1.10", "1.10.0", "10", ""]),
        ({"version_gte": "2.0-rc.9"}, ["2.0-rc.10", "2.0"], ["2.0-rc.2", "2.0-beta", "2.0-1"]),
    ],
)
def test_targeting_compares_by_type_and_a_missing_attribute_never_matches(rule, matching, others):
    version = apply(None, one_layer(e=experiment(1, targeting={"x": rule})))
    assert [value for value in matching if decide(version, x=value).reason != "assigned"] == []
    assert [value for value in [*others, None] if decide(version, x=value).reason != "not_targeted"] == []
    assert decide(version).reason == "not_targeted"


def test_explain_and_the_published_snapshot_read_text_as_a_number_too():
    version = apply(None, one_layer(e=experiment(1, targeting={"zip": {"not_in": ["10115"]}})))
    assert (
        decide(public_snapshot.read(public_snapshot.for_callers(version)), zip=10115).reason == "not_targeted"
    )
    steps = explain(Snapshot(version), {"user": "u1"}, {"zip": 10115}).layers["ranking"].steps
    assert steps[-1] == 'zip is 10115, which fails the rule {"not_in": ["10115"]}.'


def test_every_rule_must_pass():
    version = apply(None, one_layer(e=experiment(1, targeting={"country": "DE", "build": {"gte": 412}})))
    assert decide(version, country="DE", build=412).reason == "assigned"
    assert decide(version, country="DE", build=411).reason == "not_targeted"
    assert decide(version, country="US", build=412).reason == "not_targeted"


def test_each_layer_answers_to_its_own_rules_whatever_its_neighbours_are():
    rules = [{"x": 1}, {"x": 1}, {"x": True}, {"x": True}, {}, {"x": 1}]
    layers = {
        f"l{n}": {"experiments": {f"e{n}": experiment(1, targeting=rule)}} for n, rule in enumerate(rules)
    }
    decided = Snapshot(apply(None, {"layers": layers})).decide({"user": "u"}, {"x": 1})
    assert [each.arm is not None for each in decided] == [True, True, False, False, True, True]


def test_params_are_the_defaults_overlaid_and_the_bytes_say_the_same():
    version = apply(None, one_layer(DEFAULTS, e=experiment(arms=ARMS)))
    by_arm = {each.arm: each for each in decisions(version).values()}
    treated = {"model": "new", "size": 10}
    assert {arm: each.params for arm, each in by_arm.items()} == {
        None: DEFAULTS,
        "control": DEFAULTS,
        "treatment": treated,
    }
    assert json.loads(b"{%s}" % by_arm["treatment"].json) == {
        "ranking": {
            "experiment": "e",
            "phase": 1,
            "arm": "treatment",
            "params": treated,
            "reason": "assigned",
        }
    }
    assert json.loads(b"{%s}" % by_arm[None].json) == {
        "ranking": {
            "experiment": None,
            "phase": None,
            "arm": None,
            "params": DEFAULTS,
            "reason": "no_experiment",
        }
    }
    assert (by_arm["treatment"].label, by_arm[None].label) == ("e:1:treatment", "")


def test_an_override_beats_buckets_and_targeting_but_is_not_analysed_and_yields_to_a_halt():
    forced = experiment(0, arms=ARMS, targeting={"country": "DE"}, overrides={"qa": "treatment"})
    version = apply(None, one_layer(DEFAULTS, e=forced))
    got = decide(version, "qa")
    assert (got.reason, got.arm, got.params["model"], got.label) == ("override", "treatment", "new", "")
    assert decide(halt(version, "e"), "qa").params == DEFAULTS


def test_a_draft_serves_nobody():
    version = apply(None, one_layer(e=experiment(1, status="draft", overrides={"u1": "control"})))
    assert {each.reason for each in decisions(version).values()} == {"no_experiment"}
    assert version.phases == []


def test_each_layer_hashes_its_own_unit_type():
    types = {"a": "user", "b": "device", "c": "user"}
    layers = {name: {"unit_type": kind, "experiments": {name: experiment(1)}} for name, kind in types.items()}
    snapshot = Snapshot(apply(None, {"layers": layers}))
    assert [each.reason for each in snapshot.decide({"user": "u"}, {})] == [
        "assigned",
        "missing_unit",
        "assigned",
    ]
    arms = [[each.arm for each in snapshot.decide({"user": unit, "device": "d"}, {})] for unit in UNITS[:50]]
    assert [len(set(column)) for column in zip(*arms, strict=True)] == [2, 1, 2]


def test_only_the_layers_asked_for_are_hashed_and_they_come_in_that_order(monkeypatch):
    layers = {f"l{n}": {"experiments": {f"e{n}": experiment(1)}} for n in range(50)}
    snapshot, hashed, murmur = Snapshot(apply(None, {"layers": layers})), [], engine.murmur
    monkeypatch.setattr(engine, "murmur", lambda data: hashed.append(data) or murmur(data))
    assert [each.layer for each in snapshot.decide({"user": "u"}, {}, ["l7", "l2"])] == ["l7", "l2"]
    assert hashed == [b"layer:l7:u", b"arm:e7:1:u", b"layer:l2:u", b"arm:e2:1:u"]
    assert snapshot.decide({"user": "u"}, {}, []) == []


def test_an_unknown_layer_is_named_with_the_nearest_known_one():
    with pytest.raises(NotFound, match=r'"rankng" is not a layer\. Did you mean "ranking"'):
        Snapshot(apply(None, one_layer())).decide({"user": "u"}, {}, ["rankng"])


def test_explain_gives_the_decision_and_ends_on_the_step_that_settled_it():
    config = one_layer(
        a=experiment(0.3, overrides={"u1": "control"}),
        b=experiment(0.2, targeting={"country": "DE", "build": {"gte": 5}}),
        c=experiment(0.2),
    )
    snapshot = Snapshot(halt(apply(None, config | {"holdout": {"name": "h", "traffic": 0.1}}), "c"))
    seen = set()
    for units in [{"device": "d"}, *({"user": unit} for unit in UNITS[:100])]:
        unit, (decision,) = units.get("user"), snapshot.decide(units, {"country": "DE"})
        told = explain(snapshot, units, {"country": "DE"}).layers["ranking"]
        last_steps = {
            "assigned": f'bucket("arm:a:1:{unit}") is {bucket(f"arm:a:1:{unit}")}, inside {decision.arm}\'s',
            "override": 'a overrides "u1" to control',
            "not_targeted": 'build is missing, which fails the rule {"gte": 5}',
            "halted": "halted (slow)",
            "holdout": "inside the holdout's [0, 1000)",
            "no_experiment": f"is {bucket(f'layer:ranking:{unit}')}, which no experiment holds",
            "missing_unit": "randomises by user",
        }
        assert (told.reason, told.arm) == (decision.reason, decision.arm)
        assert last_steps[told.reason] in told.steps[-1]
        seen.add(told.reason)
    assert seen == set(last_steps)


def test_importing_all_of_evenhand_loads_nothing_of_the_server():
    script = (
        "import evenhand, importlib, pkgutil, sys\n"
        "for each in pkgutil.iter_modules(evenhand.__path__, 'evenhand.'):\n"
        "    importlib.import_module(each.name)\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "evenhand.assign.engine" in loaded
    server = {
        "evenhand_service",
        "evenhand_analysis",
        "fastapi",
        "uvicorn",
        "redis",
        "aiokafka",
        "numpy",
        "pyarrow",
    }
    assert loaded & server == set()
