"""The promises about edits, over random runs of applies, halts and rollbacks."""

import copy
import random
from collections import Counter
from itertools import pairwise

import pytest

from evenhand.assign.engine import Snapshot
from evenhand.errors import UnsafeEdit
from evenhand.versions.model import Version
from evenhand.versions.plan import plan
from tests.assignment.configs import UNITS, apply, experiment, halt, rollback

LAYERS = ("a", "b")


def edit_at_random(file, rng):
    layer_name, name = rng.choice(LAYERS), rng.choice("wxyz")
    home = next((each for each in file["layers"].values() if name in each["experiments"]), None)
    kind = rng.choice(["field"] * 5 + ["phase"] * 3 + ["move", "delete", "default", "holdout"])
    if kind == "default":
        file["layers"][layer_name]["defaults"][f"p{layer_name}"] = rng.randrange(3)
    elif kind == "holdout":
        fields = {"name": rng.choice("gh"), "traffic": rng.choice([0.1, 0.2]), "phase": rng.randint(1, 6)}
        file["holdout"] = rng.choice([None, fields, fields])
        if rng.random() < 0.5:
            for layer in file["layers"].values():
                for each in layer["experiments"].values():
                    each["phase"] += 1
    elif home is None:
        added = experiment(0.2, phase=rng.randint(1, 9), targeting=rng.choice([{}, {"even": True}]))
        file["layers"][layer_name]["experiments"][name] = added
    elif kind == "phase":
        home["experiments"][name]["phase"] += 1
    elif kind == "field":
        choices = [
            *({"traffic": traffic} for traffic in (0, 0.15, 0.3, 0.45, 0.7)),
            *({"status": status} for status in ("draft", "running", "running", "stopped")),
            {"arms": [{"name": "control", "weight": rng.randint(1, 3)}, {"name": "treatment"}]},
            {"targeting": {"even": rng.random() < 0.5}},
            {"phase": 1},
        ]
        home["experiments"][name] |= rng.choice(choices)
    else:
        taken = home["experiments"].pop(name)
        if kind == "move":
            file["layers"][layer_name]["experiments"][name] = taken


def random_history(seed, outcomes):
    rng = random.Random(seed)
    empty = {"layers": {name: {"defaults": {}, "experiments": {}} for name in LAYERS}}
    history = [(apply(None, empty), empty)]
    for _ in range(60):
        (current, file), roll = history[-1], rng.random()
        if roll < 0.1 and current.phases:
            version = halt(current, rng.choice(current.phases).experiment)
        elif roll < 0.2:
            earlier, file = rng.choice(history[-6:])
            version = rollback(current, earlier)
            assert version.config == earlier.config
        else:
            file = copy.deepcopy(file)
            for _ in range(rng.randint(1, 2)):
                edit_at_random(file, rng)
            try:
                version = apply(current, file)
            except UnsafeEdit:
                outcomes["refused"] += 1
                continue
        assert apply(version, file) is version
        if version is not current:
            outcomes[version.action] += 1
            history.append((Version.model_validate_json(version.model_dump_json()), file))
    return [version for version, _ in history]


def arms_by_phase(version):
    snapshot, arms = Snapshot(version), {}
    for number, unit in enumerate(UNITS[:150]):
        labels = [each.label for each in snapshot.decide({"user": unit}, {"even": number % 2 == 0})]
        for label in filter(None, [*labels, snapshot.holdout_label({"user": unit})]):
            key, _, arm = label.rpartition(":")
            arms.setdefault(key, {})[unit] = arm
    return arms


def assert_buckets_are_sound(version):
    for allocation in version.allocations.values():
        ranges = sorted([*allocation.free, *(each for held in allocation.held.values() for each in held)])
        assert [start for start, _ in ranges] + [10_000] == [0] + [end for _, end in ranges]
        assert all(version.phase(name).status != "stopped" for name in allocation.held)
    for phase in version.phases:
        if phase.status == "running" and phase.layer:
            count = sum(end - start for start, end in version.buckets(phase.layer, phase.experiment))
            assert count == round(phase.definition.traffic * 10_000)


@pytest.mark.parametrize("batch", range(4))
def test_nobody_moves_within_a_phase_buckets_never_overlap_and_ended_stays_ended(batch):
    outcomes = Counter()
    for seed in range(batch * 25, batch * 25 + 25):
        history = [(version, arms_by_phase(version)) for version in random_history(seed, outcomes)]
        for (before, old_arms), (after, new_arms) in pairwise(history):
            assert after.version == before.version + 1
            assert_buckets_are_sound(after)
            running = {phase.key for phase in after.phases if phase.status == "running"}
            assert new_arms.keys() <= running
            assert len({key.partition(":")[0] for key in running}) == len(running)
            for key in running & old_arms.keys():
                assert new_arms[key].items() >= old_arms[key].items()
                outcomes["carried on"] += 1
            for phase in before.phases:
                assert phase.status == "running" or after.phase(phase.experiment, phase.phase) == phase
            planned = {(each.experiment, each.phase) for each in plan(before, after).phases}
            assert planned == {
                (each.experiment, each.phase) for each in after.phases if each not in before.phases
            }
    assert min(outcomes[each] for each in ("apply", "halt", "rollback", "refused", "carried on")) > 25
