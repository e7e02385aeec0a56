import pytest

from evenhand.versions.plan import plan
from tests.assignment.configs import apply, experiment, halt, one_layer


def test_a_plan_shows_each_phases_traffic_and_what_is_left_free():
    first = apply(None, one_layer({"k": 1}, a=experiment(0.1), b=experiment(0.2), c=experiment(0.1)))
    second = one_layer({"k": 2}, a=experiment(0.5), b=experiment(0.1, phase=2), c=experiment(0.1))
    second["layers"]["ranking"]["experiments"]["d"] = experiment(status="draft")
    planned = plan(first, apply(first, second | {"metrics": {"likes": {"count": "like"}}}))
    assert (planned.current_version, planned.version, planned.changed) == (1, 2, True)
    assert [(p.experiment, p.phase, p.action, p.traffic_before, p.traffic_after) for p in planned.phases] == [
        ("a", 1, "update", 0.1, 0.5),
        ("b", 1, "stop", 0.2, 0),
        ("b", 2, "start", 0, 0.1),
    ]
    assert [(each.free_before, each.free_after) for each in planned.layers] == [(0.6, 0.3)]
    assert planned.settings == [
        "Metric likes is added.",
        "Default k of layer ranking goes from 1 to 2.",
        "Experiment d is added, and is not running.",
    ]


def test_an_unchanged_file_plans_nothing_but_warns_of_a_halt():
    halted = halt(apply(None, one_layer(e=experiment())), "e")
    planned = plan(halted, apply(halted, one_layer(e=experiment())))
    assert (planned.changed, planned.phases, planned.layers, planned.settings) == (False, [], [], [])
    assert planned.warnings == [
        "e stays halted, although the config says running. Set `phase: 2` to start afresh."
    ]


def test_a_param_with_no_default_is_warned_of_as_a_likely_typo():
    arms = [{"name": "a"}, {"name": "b", "params": {"modle": "new"}}]
    (warning,) = plan(None, apply(None, one_layer({"model": "old"}, e=experiment(arms=arms)))).warnings
    assert '"modle", which has no default' in warning


def test_warmup_and_excluded_units_change_on_a_running_experiment_and_are_spelled_out():
    first = apply(None, one_layer(e=experiment()) | {"exclude_units": ["qa"]})
    bots = [f"bot{number}" for number in range(7)]
    second = apply(first, one_layer(e=experiment(warmup="5m")) | {"exclude_units": bots})
    listed, planned = '"bot0", "bot1", "bot2", "bot3", "bot4" and 2 more', plan(first, second)
    assert [(each.action, each.summary) for each in planned.phases] == [("update", "warmup none → 5m")]
    assert planned.settings == [
        f"The results of every phase, past ones too, now leave out {listed}.",
        'The results of every phase, past ones too, again count "qa".',
    ]
    assert second.note == f'e warmup none → 5m; results now leave out {listed}; results again count "qa"'


def kept_for(retention):
    return one_layer(e=experiment()) | ({"retention": retention} if retention else {})


@pytest.mark.parametrize(("old", "new"), [(None, "400d"), ("400d", "8w")])
def test_setting_or_shortening_retention_warns_that_events_are_deleted(old, new):
    first = apply(None, kept_for(old))
    second = apply(first, kept_for(new))
    planned = plan(first, second)
    assert planned.settings == [f"Retention goes from {old or 'for ever'} to {new}."]
    (warning,) = planned.warnings
    assert warning.startswith(f"Events older than {new} will be deleted from the archive, and this cannot be")
    assert second.note == f"retention {old or 'for ever'} → {new}, so older events are deleted"


@pytest.mark.parametrize("new", [None, "400d"])
def test_lengthening_retention_deletes_nothing_and_brings_nothing_back(new):
    first = apply(None, kept_for("8w"))
    planned = plan(first, apply(first, kept_for(new)))
    assert planned.settings == [
        f"Retention goes from 8w to {new or 'for ever'}. Deleted events do not come back."
    ]
    assert planned.warnings == []
