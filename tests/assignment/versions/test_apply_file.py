"""A change made outside the file stays in effect until the file changes that same value."""

import json
import random
from collections import Counter
from contextlib import suppress

import pytest

from evenhand.config.loading import load_file
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions import edits, ramp_and_ship
from evenhand.versions.apply_file import apply_file
from evenhand.versions.model import Version
from evenhand_service.state.config_sync import merge_histories
from tests.assignment.configs import experiment, one_layer

ARMS = [{"name": "control"}, {"name": "treatment", "params": {"model": "new"}}]
HOLDOUT = {"holdout": {"name": "held", "traffic": 0.1}}


def file(model="old", depth=3, **fields):
    return one_layer(
        {"model": model, "depth": depth}, tower=experiment(**{"traffic": 0.2, "arms": ARMS} | fields)
    )


class Store:
    """Each version is read back from its JSON, as a restart would."""

    def __init__(self, first):
        self.versions = []
        self.apply(first)

    @property
    def current(self):
        return self.versions[-1] if self.versions else None

    @property
    def defaults(self):
        return self.current.config.layers["ranking"].defaults

    @property
    def tower(self):
        phase = self.current.phase("tower")
        return phase.phase, phase.status, phase.definition.traffic

    def keep(self, version):
        if version is not self.current:
            self.versions.append(Version.model_validate_json(version.model_dump_json()))
        return self

    def apply(self, config, author="ada"):
        loaded = load_file(json.dumps(config))
        applied = apply_file(self.current, loaded, self.history, author=author, now_ms=1)
        self.keep(applied.version)
        return applied

    def history(self, first):
        return [each for each in self.versions if each.version >= first]

    def ship(self, name="tower"):
        return self.keep(ramp_and_ship.ship(self.current, name, "treatment", author="di", now_ms=1))

    def ramp(self, traffic=0.6, name="tower"):
        return self.keep(ramp_and_ship.ramp(self.current, name, traffic, author="di", now_ms=1))

    def halt(self, name="tower"):
        return self.keep(edits.halt(self.current, name, author="bo", reason="slow", now_ms=1))

    def roll_back(self, number):
        return self.keep(edits.rollback(self.current, self.versions[number - 1], author="cy", now_ms=1))

    def in_format_1(self):
        old = {"format": 1, "file": None, "edited_from": None}
        self.versions = [each.model_copy(update=old) for each in self.versions]
        return self


def test_an_unchanged_file_changes_nothing_and_lists_what_stands():
    store = Store(file()).ramp().ship()
    assert store.apply(file()).standing == [
        'layers.ranking.defaults.model: version 3, by di, set it to "new". The file has "old".',
        "layers.ranking.experiments.tower.traffic: version 2, by di, set it to 0.6. The file has 0.2.",
        'layers.ranking.experiments.tower.status: version 3, by di, set it to "stopped". '
        'The file has "running".',
    ]
    assert store.current.version == 3


@pytest.mark.parametrize("upgraded", [False, True])
@pytest.mark.parametrize(
    ("edited", "tower"),
    [
        (file(depth=4), (1, "stopped", 0.6)),
        (file(status="stopped"), (1, "stopped", 0.6)),
        (one_layer({"model": "old", "depth": 3}), (1, "stopped", 0.6)),
        (file(phase=2), (2, "running", 0.2)),
        (file(phase=2, traffic=0.05), (2, "running", 0.05)),
    ],
)
def test_a_ship_stands_whatever_the_file_does_with_the_experiment(edited, tower, upgraded):
    store = Store(file()).ramp().ship()
    (store.in_format_1() if upgraded else store).apply(edited)
    assert (store.defaults["model"], store.tower, store.current.version) == ("new", tower, 4)
    assert store.current.note


def test_a_ramp_stands_through_its_phase_and_the_history_says_when_the_next_replaces_it():
    store = Store(file()).ramp()
    store.apply(file(description="edited"))
    assert store.tower == (1, "running", 0.6)
    store.halt().apply(file(phase=2))
    assert store.tower == (2, "running", 0.2)
    assert "the file replaces version 2 on layers.ranking.experiments.tower.traffic" in store.current.note


def test_a_conflict_names_the_version_and_its_advice_keeps_the_launch():
    store = Store(file()).ship()
    store.apply(file(depth=4))
    with pytest.raises(UnsafeEdit) as refused:
        store.apply(file("newer", depth=4))
    assert str(refused.value) == (
        'layers.ranking.defaults.model: version 2, by di, set it to "new", and this file would have '
        'set it to "newer". Write "new" in the file to keep that. '
        "Once that is applied, the file can change it again."
    )
    store.apply(file("new", depth=4))
    assert store.current.note == "the file agrees with version 2 on layers.ranking.defaults.model"
    store.apply(file("old", depth=4))
    assert store.current.note == 'default model of layer ranking "new" → "old"'


def test_a_layer_goes_with_its_ramp_but_not_with_its_shipped_default():
    assert not Store(file()).ramp().apply({"layers": {}}).version.config.layers
    with pytest.raises(UnsafeEdit, match=r"defaults\.model: version 2, by di"):
        Store(file()).ship().apply({"layers": {"renamed": file()["layers"]["ranking"]}})


def test_an_error_that_an_outside_change_causes_names_it():
    crowded = file()
    crowded["layers"]["ranking"]["experiments"]["other"] = experiment(0.5)
    with pytest.raises(UnsafeEdit, match=r"(?s)oversubscribes.*version 2, by di, set it to 0\.6"):
        Store(file()).ramp().apply(crowded)


def test_the_holdout_keeps_what_a_ship_gave_it_and_its_successor_does_not():
    store = Store(file() | HOLDOUT).ship()
    store.apply(file("new", status="stopped") | HOLDOUT)
    assert store.current.config.holdout.params == {"model": "old"}
    store.apply(file("new", status="stopped") | {"holdout": {"name": "next", "traffic": 0.1}})
    assert store.current.config.holdout.params == {}


def test_a_rollback_stands_and_can_undo_a_ship():
    store = Store(file())
    store.apply(file(depth=4))
    store.ship().roll_back(1)
    assert store.current.note == (
        'to version 1; default model of layer ranking "new" → "old"; default depth of layer ranking 4 → 3'
    )
    assert len(store.apply(file(depth=4, description="edited")).standing) == 1
    assert store.defaults == {"model": "old", "depth": 3}


def test_a_copy_can_undo_a_ship_that_it_shows_but_not_a_later_one():
    store = Store(file())
    stale = store.current.as_file()
    store.ship().apply(stale | {"dimensions": ["country"]})
    assert (store.defaults["model"], store.current.config.dimensions) == ("new", ("country",))
    store.apply(file("old", status="stopped") | {"version": 3, "dimensions": ["country"]})
    store.apply(file(depth=4))
    assert (store.defaults, store.current.config.dimensions) == ({"model": "old", "depth": 4}, ("country",))


def test_a_copy_can_be_edited_again_and_again_but_conflicts_with_another_persons():
    store = Store(file())
    for depth in (4, 5, 3, 6):
        store.apply(file(depth=depth) | {"version": 1})
        assert store.defaults["depth"] == depth
    with pytest.raises(UnsafeEdit, match=r"version 5, by ada.*copy of version 1"):
        store.apply(file(depth=7) | {"version": 1}, author="eve")


def test_a_file_with_another_servers_version_is_never_taken_for_a_copy():
    store = Store(file() | {"version": 2}).ship()
    store.apply(file(depth=4) | {"version": 2})
    assert store.defaults == {"model": "new", "depth": 4}


def test_a_copy_of_a_lost_version_is_refused():
    store = Store(file()).ramp().ship()
    del store.versions[0]
    with pytest.raises(UnsafeEdit, match="version 1 is no longer in the history"):
        store.apply(file() | {"version": 1})


def test_format_1_credits_the_file_with_its_own_edits_and_none_that_came_before_them():
    store = Store(file())
    store.apply(file(depth=4), author="eve")
    store.ship()
    store.apply(store.current.as_file() | {"dimensions": ["country"]}, author="admin")
    store.apply(file(depth=5), author="eve")
    store.in_format_1().apply(file(depth=6))
    assert (store.defaults, store.current.config.dimensions) == ({"model": "new", "depth": 6}, ("country",))


def test_a_ship_after_the_upgrade_stands_though_no_file_is_recorded_yet():
    store = Store(file()).in_format_1().ramp().ship()
    store.apply(file(depth=4))
    assert store.defaults == {"model": "new", "depth": 4}


def test_joining_a_diverged_history_keeps_the_file_and_names_a_default_that_was_set_aside():
    kept, lost = Store(file()).ramp(0.3).ramp(0.4), Store(file()).ship()
    kept.keep(merge_histories.join(kept.current, lost.current, [lost.current], now_ms=1))
    assert 'default model of layer ranking "new" → "old"' in kept.current.note
    assert kept.current.file == kept.versions[-2].file is not None


LAYERS = "abc"
KEYS = [(name, key) for name in LAYERS for key in ("model", "size", "traffic", "status", "phase")]


def as_config(values):
    """One experiment to a layer. `values` is flat, so that the test merges nothing as the product does."""
    layers = {}
    for name in LAYERS:
        arms = [
            {"name": "control"},
            {"name": "treatment", "params": {f"model_{name}": values[name, "phase"]}},
        ]
        fields = {key: values[name, key] for key in ("traffic", "status", "phase")}
        defaults = {f"{key}_{name}": values[name, key] for key in ("model", "size")}
        layers[name] = {"defaults": defaults, "experiments": {name: experiment(arms=arms, **fields)}}
    return {"layers": layers}


def as_values(version):
    layers = version.config.layers
    return {
        (name, key): layers[name].defaults[f"{key}_{name}"]
        if key in ("model", "size")
        else getattr(layers[name].experiments[name], key)
        for name, key in KEYS
    }


def edit_outside(store, rng):
    name, kind = rng.choice(LAYERS), rng.choice(["ship", "ramp", "ramp", "halt", "rollback", "copy"])
    if kind == "ramp":
        store.ramp(rng.choice([0.2, 0.4, 0.6]), name)
    elif kind == "rollback":
        store.roll_back(rng.randint(max(1, store.current.version - 3), store.current.version))
    elif kind == "copy":
        shown = store.current.as_file()
        shown["layers"][name]["defaults"][f"size_{name}"] = rng.randrange(4)
        store.apply(shown, author="eve")
    else:
        getattr(store, kind)(name)


def edit_file(values, now, rng):
    edited = dict(values)
    for name, key in rng.sample(KEYS, rng.randint(0, 2)):
        choices = {
            "traffic": [0.2, 0.4, 0.6],
            "status": ["running", "stopped"],
            "phase": [values[name, "phase"] + 1],
        }
        edited[name, key] = rng.choice([now[name, key], *choices.get(key, range(4))])
    return edited


@pytest.mark.parametrize("batch", range(3))
def test_no_outside_change_is_undone_silently_and_no_edit_of_the_file_is_lost(batch):
    seen = Counter()
    for seed in range(batch * 12, batch * 12 + 12):
        rng, start = (
            random.Random(seed),
            {"model": 0, "size": 0, "traffic": 0.1, "status": "running", "phase": 1},
        )
        last = {(name, key): start[key] for name, key in KEYS}
        store, changed_in = Store(as_config(last)), {}
        for _ in range(40):
            before, now = store.current, as_values(store.current)
            if rng.random() < 0.45:
                with suppress(InvalidConfig):
                    edit_outside(store, rng)
                changed_in |= {
                    key: store.current for key in KEYS if as_values(store.current)[key] != now[key]
                }
            else:
                edited = edit_file(last, now, rng)
                last = apply_and_check(store, last, edited, changed_in, seen)
            for name, key in KEYS:
                if key in ("model", "size") and as_values(store.current)[name, key] != now[name, key]:
                    assert f"default {key}_{name} " in store.current.note
            for old, new in zip(before.phases, store.current.phases, strict=False):
                assert old.status == "running" or new == old.model_copy(update={"ship": new.ship})
    assert min(seen[each] for each in ("stood", "agreed", "conflict", "applied", "next phase")) >= 3, seen


def apply_and_check(store, last, edited, changed_in, seen):
    """Returns the file that is the last applied afterwards."""
    now = as_values(store.current)
    restarted = {
        (name, key)
        for name, key in KEYS
        if key in ("traffic", "status")
        and edited[name, "phase"] > max(last[name, "phase"], now[name, "phase"])
    }
    conflicts = [key for key in KEYS if len({last[key], now[key], edited[key]}) == 3 and key not in restarted]
    try:
        applied = store.apply(as_config(edited))
    except UnsafeEdit as refused:
        assert edited != last
        for key in conflicts:
            assert f"version {changed_in[key].version}, by {changed_in[key].author}," in str(refused)
            seen["conflict"] += 1
        return last
    assert not conflicts
    after = as_values(store.current)
    for key in KEYS:
        if key in restarted and last[key] != now[key] != edited[key]:
            assert f"replaces version {changed_in[key].version} " in " ".join(applied.settled)
            seen["next phase"] += 1
        if edited[key] != last[key] or key in restarted:
            assert after[key] == edited[key]
            seen["agreed" if now[key] == edited[key] != last[key] else "applied"] += 1
        else:
            assert after[key] == now[key]
        if after[key] != edited[key]:
            assert any(f"version {changed_in[key].version}, by" in each for each in applied.standing)
            seen["stood"] += 1
    count = len(store.versions)
    assert store.apply(as_config(edited)).version.version == count
    return edited
