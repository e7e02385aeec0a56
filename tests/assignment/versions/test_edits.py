import json

import pytest
from pydantic import ValidationError

from evenhand.config.loading import load_config
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions import edits
from evenhand.versions.model import Version
from tests.assignment.configs import UNITS, apply, decisions, experiment, halt, members, one_layer, rollback

CONTROL, TREATMENT = {"name": "control"}, {"name": "treatment", "params": {"boost": 1}}


def config(*, defaults=None, metrics=None, layer="ranking", unit_type="user", **fields):
    tested = experiment(arms=[CONTROL, TREATMENT], targeting={"country": ["US", "DE"]}, mde=0.05) | fields
    defaults = {"boost": 0, "size": 10} | (defaults or {})
    layers = {layer: {"unit_type": unit_type, "defaults": defaults, "experiments": {"e": tested}}}
    return {"metrics": metrics or {}, "layers": layers}


UNSAFE = [
    ("traffic", {"traffic": 0.4}),
    ("arms", {"arms": [TREATMENT, CONTROL]}),
    ("arms", {"arms": [CONTROL, TREATMENT, {"name": "third"}]}),
    ("arms", {"arms": [CONTROL | {"weight": 2}, TREATMENT]}),
    ("arms[1].params", {"arms": [CONTROL, TREATMENT | {"params": {"boost": 2}}]}),
    ("arms[1].params", {"arms": [CONTROL, TREATMENT | {"params": {"boost": True}}]}),
    ("defaults.boost", {"defaults": {"boost": False}}),
    ("targeting.country", {"targeting": {"country": ["US", "DE", "FR"]}}),
    ("targeting.country", {"targeting": {}}),
    ("trigger", {"trigger": "reranked"}),
    ("mde", {"mde": 0.1}),
    ("primary", {"primary": "latency_p95"}),
    ("metrics.ctr", {"metrics": {"ctr": {"ratio": ["click", "view"]}}}),
    ("metrics.ctr", {"metrics": {"ctr": {"ratio": ["click", "exposure"], "better": "lower"}}}),
    ("metrics.ctr", {"metrics": {"ctr": {"ratio": ["click", "exposure"], "cap": 5}}}),
    ("unit_type", {"unit_type": "device"}),
    ("layers.other.experiments.e", {"layer": "other"}),
]


@pytest.mark.parametrize(("field", "edit"), UNSAFE)
def test_an_unsafe_edit_needs_a_new_phase_or_a_stop(field, edit):
    first = apply(None, config())
    with pytest.raises(UnsafeEdit) as refused:
        apply(first, config(**edit))
    (error,) = refused.value.details
    assert error.field.endswith(field)
    assert "`phase: 2`" in error.message

    restarted = apply(first, config(**edit, phase=2))
    assert [(each.phase, each.status) for each in restarted.phases] == [(1, "stopped"), (2, "running")]
    stopped = apply(first, config(**edit, status="stopped")).phase("e")
    assert (stopped.status, stopped.definition) == ("stopped", first.phase("e").definition)


@pytest.mark.parametrize(
    "edit",
    [
        {"description": "new", "hypothesis": "faster"},
        {"guardrails": {"latency_p95": 0.1}},
        {"min_duration": "1d", "max_duration": "2w"},
        {"metrics": {"revenue": {"sum": "purchase"}}},
        {"defaults": {"size": 20}},
        {"targeting": {"country": ["DE", "US"]}},
        {"arms": [CONTROL | {"weight": 50}, TREATMENT | {"weight": 50}]},
    ],
)
def test_a_safe_edit_keeps_the_phase_and_its_buckets(edit):
    first = apply(None, config())
    second = apply(first, config(**edit))
    assert second.version == 2
    assert [(each.phase, each.status) for each in second.phases] == [(1, "running")]
    assert second.allocations == first.allocations


def test_editing_a_description_moves_nobody():
    first = apply(None, one_layer(e=experiment()))
    assert decisions(apply(first, one_layer(e=experiment(description="Clearer")))) == decisions(first)


def test_nobody_leaves_or_changes_arm_in_a_ramp():
    version, before = None, {}
    for traffic in (0.01, 0.1, 0.5, 1):
        version = apply(version, one_layer(e=experiment(traffic)))
        after = members(version, "e")
        assert after.items() > before.items()
        before = after
    assert len(before) == len(UNITS)
    assert [each.summary for each in version.phase("e").changes][:2] == ["started at 1%", "traffic 1% → 10%"]


@pytest.mark.parametrize("rest", [{"a": experiment(0.3, status="stopped")}, {}], ids=["stopped", "deleted"])
def test_ending_an_experiment_frees_its_buckets_and_leaves_its_neighbour_alone(rest):
    first = apply(None, one_layer(a=experiment(0.3), b=experiment(0.3)))
    second = apply(first, one_layer(**rest, b=experiment(0.3)), now_ms=5000)
    assert members(second, "b") == members(first, "b") != {}
    assert (members(second, "a"), second.phase("a").status, second.phase("a").ended_ms) == (
        {},
        "stopped",
        5000,
    )


def test_buckets_go_in_file_order_and_then_the_longest_unused_first():
    version = apply(None, one_layer(b=experiment(0.3), a=experiment(0.3), c=experiment(0.3)))
    assert [version.buckets("ranking", name) for name in "bac"] == [
        ((0, 3000),),
        ((3000, 6000),),
        ((6000, 9000),),
    ]
    version = apply(version, one_layer(b=experiment(0.3), c=experiment(0.3)))
    version = apply(version, one_layer(c=experiment(0.3)))
    version = apply(version, one_layer(c=experiment(0.3), d=experiment(0.5)))
    assert version.buckets("ranking", "d") == ((0, 1000), (3000, 6000), (9000, 10000))


def test_an_oversubscribed_layer_is_refused_with_the_share_still_free():
    first = apply(None, one_layer(a=experiment(0.7)))
    with pytest.raises(UnsafeEdit, match=r"b\.traffic: 0\.4 oversubscribes layer ranking: 30% is still free"):
        apply(first, one_layer(b=experiment(0.4), a=experiment(0.7)))


def test_six_sixths_fit_in_a_layer():
    assert len(apply(None, one_layer(**{name: experiment(1 / 6) for name in "abcdef"})).phases) == 6


def test_a_deleted_experiment_comes_back_only_in_a_new_phase():
    deleted = apply(apply(None, config()), one_layer())
    with pytest.raises(UnsafeEdit, match=r"phase 1 of e has ended.*`phase: 2`"):
        apply(deleted, config())
    back = apply(deleted, config(phase=2))
    assert (back.phase("e").key, back.phase("e", 1).status) == ("e:2", "stopped")


@pytest.mark.parametrize("edit", [{"phase": 1}, {"phase": 2, "status": "draft"}])
def test_a_running_phase_cannot_go_backwards(edit):
    with pytest.raises(UnsafeEdit, match="going back"):
        apply(apply(None, config(phase=2)), config(**edit))


def test_moving_to_another_layer_in_a_new_phase_frees_the_old_buckets():
    first = apply(None, one_layer(e=experiment()))
    moved = apply(first, {"layers": {"ranking": {}, "ui": {"experiments": {"e": experiment(phase=2)}}}})
    assert members(moved, "e", "ranking") == {} != members(moved, "e", "ui")


def test_a_halt_serves_the_defaults_and_keeps_its_buckets_until_stopped():
    first = apply(None, one_layer(e=experiment(0.6)))
    halted = halt(first, "e", evidence={"z": 5})
    phase = halted.phase("e")
    assert (halted.version, halted.action, halted.author, halted.time_ms) == (2, "halt", "bo", 2000)
    assert (phase.status, phase.ended_ms, phase.halt.evidence) == ("halted", 2000, {"z": 5})
    assert {unit for unit, each in decisions(halted).items() if each.reason == "halted"} == set(
        members(first, "e")
    )
    with pytest.raises(UnsafeEdit, match=r"40% is still free.*Halted ones keep their share"):
        apply(halted, one_layer(e=experiment(0.1), f=experiment(0.5)))
    freed = apply(halted, one_layer(e=experiment(0.6, status="stopped"), f=experiment(1)))
    assert (freed.phase("e"), len(members(freed, "f"))) == (phase, len(UNITS))


def test_a_halted_phase_never_runs_again_whatever_a_file_says():
    halted = halt(apply(None, config()), "e")
    assert apply(halted, config()) is halted
    for _, edit in [*UNSAFE, ("", {"traffic": 1})]:
        assert apply(halted, config(**edit)).phases == halted.phases
    with pytest.raises(UnsafeEdit, match="has ended"):
        apply(apply(halted, config(status="stopped")), config())
    assert apply(halted, config(phase=2)).phase("e").status == "running"


def test_halting_twice_or_on_an_earlier_phases_evidence_changes_nothing():
    halted = halt(apply(None, config()), "e")
    assert halt(halted, "e") is halted
    restarted = apply(halted, config(phase=2))
    assert halt(restarted, "e", phase=1) is restarted


def test_halting_an_unknown_experiment_suggests_a_known_one():
    with pytest.raises(edits.NotFound, match='Did you mean "tower"'):
        halt(apply(None, one_layer(tower=experiment())), "towr")


def test_rollback_restores_defaults_and_carries_on_what_it_safely_can():
    first = apply(None, config())
    back = rollback(apply(first, config(defaults={"size": 20}, description="x")), first)
    assert (back.version, back.action, back.config) == (3, "rollback", first.config)
    assert (back.phase("e").status, back.phase("e").definition.description) == ("running", "")
    assert rollback(back, first) is back


@pytest.mark.parametrize("later", [{"traffic": 0.9}, {"phase": 2}, {"phase": 2, "layer": "other"}])
def test_rollback_halts_what_it_would_have_to_alter_and_the_old_file_still_applies(later):
    first = apply(None, config())
    back = rollback(apply(first, config(**later)), first)
    assert back.phase("e").halt.reason.startswith("rollback to version 1")
    assert "running" not in {each.status for each in back.phases}
    assert apply(back, config(description="x")).phases == back.phases


def test_rollback_stops_later_experiments_and_revives_none():
    first = apply(None, one_layer(a=experiment()))
    back = rollback(apply(first, one_layer(b=experiment())), first)
    assert [each.status for each in back.phases] == ["stopped", "stopped"]


def test_a_unit_once_overridden_stays_out_of_the_analysis():
    first = apply(None, config(overrides={"qa-2": "control"}))
    assert apply(first, config(overrides={"qa-1": "control"})).phase("e").overridden == ("qa-1", "qa-2")


def test_an_ended_phase_keeps_its_metrics_and_gains_later_ones():
    first = apply(None, config(metrics={"spend": {"sum": "purchase"}, "gone": {"any": "visit"}}))
    later = apply(first, config(phase=2, metrics={"spend": {"sum": "order"}, "new": {"count": "like"}}))
    old, new = (later.metrics_of(each) for each in later.phases)
    assert (old["spend"].events, new["spend"].events) == (("purchase",), ("order",))
    assert (old.keys() - new.keys(), "new" in old) == ({"gone"}, True)
    assert later.valued_events == {"order", "latency"}


def test_a_list_of_metrics_cannot_hide_the_primary_or_a_guardrail():
    file = one_layer(e=experiment(metrics=["a"], guardrails={"latency_p95": 0.1}))
    version = apply(None, file | {"metrics": {"a": {"any": "a"}, "b": {"any": "b"}}})
    assert list(version.metrics_of(version.phase("e"))) == ["ctr", "latency_p95", "a"]


def test_a_slow_clock_cannot_end_a_phase_before_it_started():
    assert halt(apply(None, config(), now_ms=9000), "e").phase("e").ended_ms == 9000


def test_a_config_built_in_code_is_checked_too():
    with pytest.raises(InvalidConfig, match='"nope" is not a metric'):
        apply(None, config(primary="nope"))


def test_a_version_survives_json_and_its_shown_config_applies_as_no_change():
    retained = {"any": "visit", "window": {"from": "7d", "to": "14d"}}
    targeting = {"a": True, "b": [1, "1", 1.5], "c": {"not_in": [], "gt": 0, "version_lt": "1.10"}}
    file = config(
        metrics={"r": retained}, targeting=targeting, defaults={"none": None, "deep": {"a": [None, "😀"]}}
    )
    version = halt(apply(None, file | {"holdout": {"name": "h", "traffic": 0.1}}), "e")
    stored = version.model_dump_json()
    assert Version.model_validate_json(stored).model_dump_json() == stored
    assert edits.apply(version, load_config(json.dumps(version.as_file())), author="", now_ms=0) is version


def test_a_version_in_a_newer_format_is_refused():
    with pytest.raises(ValidationError, match="Upgrade Evenhand"):
        Version.model_validate(apply(None, config()).model_dump() | {"format": 4})
