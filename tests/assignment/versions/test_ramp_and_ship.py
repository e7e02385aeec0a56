"""Ramping and shipping."""

import pytest

from evenhand.errors import InvalidConfig
from evenhand.versions import ramp_and_ship
from tests.assignment.configs import apply, decisions, experiment, halt, members, one_layer

ARMS = [{"name": "control"}, {"name": "treatment", "params": {"model": "new"}}]
DEFAULTS = {"model": "old", "depth": 3}
HOLDOUT = {"holdout": {"name": "held", "traffic": 0.1}}


def running(defaults=DEFAULTS, more=None, **fields):
    return apply(None, one_layer(defaults, tower=experiment(0.2, arms=ARMS, **fields)) | (more or {}))


def ship(version, arm="treatment", name="tower"):
    return ramp_and_ship.ship(version, name, arm, author="di", now_ms=5000)


def ramp(version, traffic):
    return ramp_and_ship.ramp(version, "tower", traffic, author="di", now_ms=5000)


def test_a_ramp_adds_units_and_moves_none():
    before, after = members(version := running(), "tower"), members(ramp(version, 0.6), "tower")
    assert before.items() < after.items()


@pytest.mark.parametrize(("traffic", "words"), [(0.1, "drops units"), (1.5, "is not a share")])
def test_a_ramp_is_refused_where_the_same_file_would_be(traffic, words):
    with pytest.raises(InvalidConfig, match=words):
        ramp(running(), traffic)


def test_a_halted_experiment_cannot_be_ramped():
    with pytest.raises(InvalidConfig, match="tower is halted"):
        ramp(halt(running(), "tower"), 0.6)


@pytest.mark.parametrize(("arm", "model"), [("treatment", "new"), ("control", "old")])
def test_shipping_gives_every_unit_the_arm_and_is_safe_to_repeat(arm, model):
    shipped = ship(running(), arm)
    assert all(each.params == {"model": model, "depth": 3} for each in decisions(shipped).values())
    named = '; default model of layer ranking "old" → "new"' if model == "new" else ""
    assert (shipped.phase("tower").status, shipped.note) == ("stopped", f"tower: shipped arm {arm}{named}")
    assert not shipped.allocations["ranking"].held
    assert ship(shipped, arm) is shipped


def test_held_out_units_keep_what_they_had():
    shipped = ship(version := running(more=HOLDOUT))
    served = {(each.reason, each.params["model"]) for each in decisions(shipped).values()}
    assert served == {("holdout", "old"), ("no_experiment", "new")}
    assert shipped.holdout.phase == 1
    assert (
        'Held-out units keep model at "old".'
        in ramp_and_ship.plan_shipping(version, "tower", "treatment").settings
    )


def test_the_plan_warns_of_units_that_the_experiment_did_not_speak_for():
    version = running({}, HOLDOUT, targeting={"country": "DE"})
    targeted, unpinned = ramp_and_ship.plan_shipping(version, "tower", "treatment").warnings
    assert "targeted by country" in targeted and "held-out units get it too" in unpinned


def test_shipping_may_not_change_the_control_of_another_running_experiment():
    version = apply(None, one_layer(DEFAULTS, tower=experiment(arms=ARMS), rival=experiment(arms=ARMS)))
    with pytest.raises(InvalidConfig, match="rival is running"):
        ship(version)


def test_only_an_arm_of_an_ab_test_can_be_shipped():
    with pytest.raises(InvalidConfig, match='Did you mean "treatment"'):
        ship(running(), "treatmnt")
    with pytest.raises(InvalidConfig, match="preference, not lift"):
        ship(running(kind="interleaving"))
    with pytest.raises(InvalidConfig, match="is the holdout"):
        ship(running(more=HOLDOUT), "everyone_else", "held")
