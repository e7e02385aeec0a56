"""A bandit's config, its draws, and the removal of an arm."""

from collections import Counter

import mmh3
import pytest
from scipy import stats

from evenhand.assign.engine import Snapshot
from evenhand.assign.explanation import explain
from evenhand.assign.weights import PhaseWeights, Weights, newest
from evenhand.config.loading import from_tree
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions import edits, public_snapshot, ramp_and_ship
from evenhand.versions.plan import plan

WHO = {"author": "di", "now_ms": 1000}
ARMS = [{"name": name, "params": {"model": name}} for name in "abc"]


def applied(current=None, **fields):
    layer = {"defaults": {"model": "old"}}
    layer["experiments"] = {"rankers": {"kind": "bandit", "traffic": 1, "arms": ARMS} | fields}
    metrics = {"variety": {"distinct": "item", "of": "click", "better": "higher"}}
    tree = {"dimensions": ["country", "plan"], "metrics": metrics, "layers": {"ranking": layer}}
    return edits.apply(current, from_tree(tree), **WHO)


def weights(*buckets, time_ms=1, started_ms=1000, contexts=()):
    own = PhaseWeights(started_ms=started_ms, time_ms=time_ms, buckets=buckets, contexts=contexts)
    return Weights(phases={"rankers:1": own})


def draws(snapshot, count=20_000, **attributes):
    """One unit's requests, with ids that differ little."""
    found = (snapshot.decide({"user": "u1"}, attributes, None, str(n))[0] for n in range(count))
    return Counter((each.arm, each.propensity) for each in found)


def remove(version, arm):
    return edits.remove_arm(version, "rankers", arm, reason="slow", evidence=[{"p": 0}], **WHO)


@pytest.mark.parametrize(
    ("fields", "field", "advice"),
    [
        ({"floor": 0.34}, "floor", "at most 0.3333"),
        ({"floor": 0}, "floor", "0"),
        ({"every": "10ms"}, "every", "at least 1s"),
        ({"context": ["device"]}, "context[0]", "Add it to `dimensions`"),
        ({"context": ["plan", "plan"]}, "context[1]", "twice"),
        ({"arms": [ARMS[0], ARMS[1] | {"weight": 2}]}, "arms", "Remove the weights"),
        ({"primary": "variety"}, "primary", "`reward`"),
        ({"trigger": "search"}, "trigger", "Remove `trigger`"),
        ({"reward": "exposure"}, "reward", "such as click"),
        ({"guardrails": {"variety": 0.1}}, "guardrails.variety", "over a unit's requests"),
        ({"kind": "ab", "every": "1m"}, "every", "kind: bandit"),
        ({"kind": "ab", "floor": 0.1}, "floor", "kind: bandit"),
    ],
)
def test_a_wrong_bandit_is_refused_with_advice(fields, field, advice):
    with pytest.raises(InvalidConfig) as refused:
        applied(**fields)
    [detail] = refused.value.details
    assert detail.field.endswith(field) and advice in detail.message


def test_the_pace_and_the_floor_can_change_while_it_runs_and_the_question_cannot():
    running = applied()
    assert applied(running, every="5m", floor=0.2).running_bandits[0].key == "rankers:1"
    for fields in ({"context": ["plan"]}, {"reward": "purchase"}, {"kind": "ab"}, {"arms": ARMS[:2]}):
        with pytest.raises(UnsafeEdit):
            applied(running, **fields)


def test_the_draw_is_the_documented_hash():
    snapshot = Snapshot(applied(), weights(1000, 2500, 6500))
    for number in range(300):
        position = mmh3.hash(f"draw:rankers:1:Zoë:r{number}", signed=False) % 10_000
        expected = "a" if position < 1000 else "b" if position < 3500 else "c"
        [decision] = snapshot.decide({"user": "Zoë"}, {}, None, f"r{number}")
        assert (decision.arm, decision.params) == (expected, {"model": expected})


def test_shares_match_the_propensities_before_any_weights_in_each_context_and_after_a_removal():
    version = applied(context=["country", "plan"])
    contexts = [{"context": ["country=DE", "plan=3"], "buckets": [9000, 900, 100]}]
    published = weights(1000, 2500, 6500, contexts=contexts)
    for found, expected in (
        (draws(Snapshot(version)), {"a": 0.3333, "b": 0.3333, "c": 0.3334}),
        (draws(Snapshot(version, published), country="DE"), {"a": 0.1, "b": 0.25, "c": 0.65}),
        (draws(Snapshot(version, published), plan=3.0, country="DE"), {"a": 0.9, "b": 0.09, "c": 0.01}),
        (draws(Snapshot(remove(version, "a"), published), plan=3, country="DE"), {"b": 0.9, "c": 0.1}),
    ):
        assert dict(found.keys()) == expected
        assert stats.chisquare(list(found.values()), [20_000 * p for _, p in found]).pvalue > 0.001


def test_a_bandit_draws_only_for_targeted_units_and_keeps_overrides_out():
    snapshot = Snapshot(applied(targeting={"country": "DE"}, overrides={"qa": "b"}))
    outcomes = [snapshot.decide({"user": unit}, {"country": "US"}, None, "r")[0] for unit in ("u1", "qa")]
    assert [(x.reason, x.propensity, x.label) for x in outcomes] == [
        ("not_targeted", None, ""),
        ("override", None, ""),
    ]


def test_only_later_weights_of_this_very_phase_are_taken():
    version, held = applied(), weights(1000, 2500, 6500, time_ms=5)
    for other in (
        weights(3000, 3000, 4000, time_ms=4),
        weights(3000, 3000, 4000, time_ms=9, started_ms=7),
        weights(5000, 5000, time_ms=9),
        weights(5000, 5000, 0, time_ms=9),
        Weights(),
    ):
        assert newest(version, (held.phases, other.phases)) == held
    later = weights(3000, 3000, 4000, time_ms=6)
    assert newest(version, (held.phases, later.phases)) == later
    assert newest(applied(version, status="stopped"), [held.phases]) == Weights()


def test_a_removal_outlasts_applies_and_rollbacks_and_the_last_one_halts():
    first = applied(overrides={"u1": "b"})
    removed = remove(first, "b")
    assert remove(removed, "b") is removed and removed.note == "rankers: arm b removed: slow"
    edited = applied(removed, overrides={"u1": "b"}, every="2m")
    assert "no longer draws b" in plan(removed, edited).warnings[0]
    for version in (edited, edits.rollback(edited, first, **WHO)):
        shared = public_snapshot.for_callers(version)
        assert b"slow" not in shared
        assert {arm for arm, _ in draws(Snapshot(public_snapshot.read(shared)), 200)} == {"a", "c"}
    assert len(draws(Snapshot(applied(removed, phase=2)), 200)) == 3
    alone = remove(removed, "a")
    assert draws(Snapshot(alone), 50) == {("c", 1.0): 50}
    assert remove(alone, "c").phase("rankers").status == "halted"
    with pytest.raises(InvalidConfig, match="not an arm"):
        remove(first, "d")
    with pytest.raises(UnsafeEdit, match="not a bandit"):
        remove(applied(kind="ab"), "b")


def test_shipping_an_arm_ends_the_draws_and_warns_of_a_removed_one():
    version = remove(applied(), "b")
    assert (
        "b was removed from rankers by di. slow"
        in ramp_and_ship.plan_shipping(version, "rankers", "b").warnings
    )
    [decision] = Snapshot(ramp_and_ship.ship(version, "rankers", "c", **WHO)).decide({"user": "u1"}, {})
    assert (decision.params, decision.propensity) == ({"model": "c"}, None)


def test_an_explanation_gives_the_chances_and_the_draw():
    snapshot = Snapshot(applied(), weights(1000, 2500, 6500))
    found = explain(snapshot, {"user": "u1"}, {}, None, "r1").layers["ranking"]
    assert found.arm == snapshot.decide({"user": "u1"}, {}, None, "r1")[0].arm
    assert "a 10%, b 25%, c 65%" in found.steps[-2] and "draw:rankers:1:u1:r1" in found.steps[-1]
    assert "only an example" in explain(snapshot, {"user": "u1"}, {}).layers["ranking"].steps[-1]
