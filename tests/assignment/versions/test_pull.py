"""A file in git and the dashboard edit one config."""

import json
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from evenhand.config.directory import Directory
from evenhand.config.loading import ConfigFile, from_tree, load_document, load_file
from evenhand.config.model import MAX_LAYERS
from evenhand.config.round_trip import rewrite
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions import edits, lifecycle, ramp_and_ship
from evenhand.versions.apply_file import apply_file
from evenhand.versions.pull import pull
from tests.assignment.configs import experiment
from tests.assignment.versions.test_apply_file import Store


def defined(layer, **fields):
    return experiment(0.02, arms=[{"name": "control"}, {"name": "new", "params": {layer: 99}}], **fields)


def start():
    return {
        "layers": {name: {"defaults": {name: 0}, "experiments": {f"{name}0": defined(name)}} for name in "ab"}
    }


class Team(Store):
    def outside(self, change):
        change(tree := self.current.config.model_dump())
        return self.keep(edits.apply(self.current, from_tree(tree), author="bo", now_ms=1))

    def ramp(self, name, traffic):
        return self.keep(ramp_and_ship.ramp(self.current, name, traffic, author="bo", now_ms=1))

    def plan(self, file, layers=()):
        return apply_file(self.current, file, self.history, author="ada", now_ms=1, layers=layers)

    def pull(self, file, **options):
        return pull(self.current, file, self.history, author="ada", **options)


def loaded(tree):
    return load_file(json.dumps(tree), checked=False)


def a0(config):
    return config.layers["a"].experiments["a0"]


def test_pull_keeps_the_files_own_edits_and_refuses_a_conflict_unless_forced():
    team, tree = Team(start()).ramp("a0", 0.3), start()
    tree["layers"]["a"]["experiments"]["a0"]["hypothesis"] = "mine"
    pulled = team.pull(loaded(tree))
    assert (a0(pulled.file.config).traffic, a0(pulled.file.config).hypothesis) == (0.3, "mine")
    assert pulled.changes == ["layers.a.experiments.a0.traffic: 0.02 → 0.3"]
    assert pulled.unapplied == ["layers.a.experiments.a0.hypothesis"]
    tree["layers"]["a"]["experiments"]["a0"]["traffic"] = 0.2
    with pytest.raises(UnsafeEdit, match=r"version 2, by bo, set it to 0\.3.*--force"):
        team.pull(loaded(tree))
    assert team.pull(loaded(tree), force=True).file == pulled.file


def test_a_pull_fills_in_a_key_that_was_left_empty():
    text = "layers:\n  a:\n    experiments:\n      a0:\n        hypothesis:\n        description:\n"
    text += "        traffic: 0.5\n        arms: [{name: control}, {name: new}]\n"
    filled = text.replace("hypothesis:", "hypothesis: It helps")
    assert rewrite({"f.yaml": text}, load_file(filled), split=False) == {"f.yaml": filled}


def test_a_value_from_an_earlier_pull_is_no_edit_of_the_files_own():
    team = Team(start()).ramp("a0", 0.3).outside(lambda tree: tree.update(retention="9d"))
    first = team.pull(loaded(start())).file
    team.ramp("a0", 0.4).outside(lambda tree: tree.update(retention=None))
    assert team.pull(first).file.config == team.current.config


def test_a_file_pulled_before_a_rollback_says_that_it_undoes_it():
    team = Team(start())
    team.keep(ramp_and_ship.ship(team.current, "a0", "new", author="bo", now_ms=1))
    pulled = team.pull(loaded(start())).file
    team.keep(edits.rollback(team.current, team.versions[0], author="cy", now_ms=1))
    applied = team.plan(pulled)
    assert "The file undoes version 3, by cy, on layers.a.defaults.a." in applied.settled
    assert "undoes version 3" in applied.version.note and not applied.version.file.reverts
    assert team.pull(pulled).file.config == team.current.config


def test_drift_names_a_whole_definition_without_printing_its_unused_keys():
    tree = start() | {"metrics": {"edited": {"count": "x"}, "gone": {"count": "x"}}}
    team = Team(tree).outside(lambda tree: tree.update(metrics={"edited": {"sum": "x"}}))
    team.outside(lambda tree: tree["layers"]["a"]["experiments"].update(a1=defined("a")))
    edited, gone, added = team.plan(loaded(tree)).standing
    assert (
        'set it to {"sum": "x"' in edited and 'The file has {"count": "x"' in edited and "null" not in edited
    )
    assert gone == "metrics.gone: version 2, by bo, removed it. The file still has it."
    assert added == "layers.a.experiments.a1: version 3, by bo, added it. The file lacks it."


def test_a_layer_is_applied_from_a_file_that_holds_only_it():
    whole = start() | {"metrics": {"shared": {"count": "x"}}, "dimensions": ["country"]}
    team = Team(whole).ramp("b0", 0.3)
    part = {
        "metrics": {"own": {"count": "y"}, "unused": {"count": "z"}},
        "layers": {"a": start()["layers"]["a"]},
    }
    part["layers"]["a"]["experiments"]["a0"]["metrics"] = ["shared", "own"]
    applied = team.plan(loaded(part), ["a"])
    config = team.keep(applied.version).current.config
    assert (list(config.metrics)[2:], config.dimensions) == (["shared", "own"], ("country",))
    assert (applied.standing, len(applied.skipped), "metrics.unused" in applied.skipped[0]) == ([], 1, True)
    whole["layers"]["b"]["experiments"]["b0"]["traffic"] = 0.2
    with pytest.raises(UnsafeEdit, match="version 2, by bo"):
        team.plan(loaded(whole), ["b"])
    with pytest.raises(InvalidConfig, match='the file has no layer "b"'):
        team.plan(loaded(part), ["b"])
    assert team.pull(loaded(part), layers=["a"]).file == loaded(part)
    assert list(team.pull(loaded(part), layers=["b"]).file.config.layers) == ["a", "b"]


@pytest.mark.parametrize("fields", [{"status": "draft"}, {"status": "stopped", "phase": 2}])
def test_reusing_a_deleted_experiments_name_keeps_its_conclusion(fields):
    team = Team(file := start())
    for experiments in (
        {"a0": defined("a", status="stopped", conclusion="It helped.")},
        {},
        {"a0": defined("a", **fields)},
    ):
        file["layers"]["a"]["experiments"] = experiments
        team.apply(file)
    assert team.current.phase("a0").definition.conclusion == "It helped."


def test_a_restart_leaves_the_conclusion_with_the_phase_that_it_is_about():
    who = {"author": "bo", "now_ms": 1}
    ended = lifecycle.update(Team(start()).current, "a0", {"status": "stopped", "conclusion": "No."}, **who)
    again = lifecycle.update(ended, "a0", lifecycle.starting(ended, "a0"), **who)
    assert [again.phase("a0", number).definition.conclusion for number in (1, 2)] == ["No.", ""]


def test_one_more_layer_cannot_pass_the_limit_on_layers():
    team = Team({"layers": {f"l{number}": {} for number in range(MAX_LAYERS)}})
    with pytest.raises(InvalidConfig, match=f"at most {MAX_LAYERS}"):
        team.plan(loaded({"layers": {"more": {}}}), ["more"])


def flat(config):
    """Each value by its path, computed apart from the merge that is under test."""
    tree = config.model_dump(mode="json")
    values = {("metrics", name): metric for name, metric in tree["metrics"].items()}
    for name, layer in tree["layers"].items():
        values |= {("layers", name, "defaults", key): value for key, value in layer["defaults"].items()}
        for key, fields in layer["experiments"].items():
            values |= {("layers", name, "experiments", key, field): v for field, v in fields.items()}
    return values


def edit(tree, rng, kind):
    layer = rng.choice("ab")
    experiments = tree["layers"][layer]["experiments"]
    chosen = experiments[rng.choice(list(experiments))]
    if kind == "create":
        experiments.setdefault(
            f"{layer}{rng.randrange(4)}", defined(layer, status=rng.choice(["draft", "running"]))
        )
    elif kind == "metric":
        tree["metrics"][f"m{rng.randrange(2)}"] = {"count": f"e{rng.randrange(3)}"}
    else:
        chosen |= {
            "edit": {"tags": [f"t{rng.randrange(3)}"], "hypothesis": f"h{rng.randrange(3)}"},
            "conclusion": {"conclusion": rng.choice(["", "won", "lost: #1"])},
            "stop": {"status": "stopped"},
            "restart": {"status": "running", "phase": chosen["phase"] + 1},
            "traffic": {"traffic": round(chosen["traffic"] + 0.01, 2)},
        }[kind]


DASHBOARD = [
    "create",
    "edit",
    "start",
    "stop",
    "conclusion",
    "delete",
    "metric",
    "yaml",
    "halt",
    "ramp",
    "ship",
    "rollback",
]


def change_in_dashboard(team, rng, kind):
    """By the edits that the dashboard's forms make."""
    now, layer = team.current, rng.choice("ab")
    started, name = rng.choice(list(now.latest_phases)), rng.choice([e.name for e in now.config.entries()])
    drafts = [each.name for each in now.config.entries() if not now.phase(each.name)]
    opened = rng.choice(team.versions[-3:])
    edit(typed := opened.config.model_dump(), rng, rng.choice(["edit", "traffic", "create"]))
    function, *arguments = {
        "create": (
            lifecycle.create,
            f"{layer}{rng.randrange(1, 4)}",
            lifecycle.Placement(layer),
            defined(layer, status=rng.choice(["draft", "running"])),
        ),
        "edit": (lifecycle.update, name, {"tags": [f"t{rng.randrange(3)}"], "hypothesis": "theirs"}),
        "start": (lifecycle.update, name, lifecycle.starting(now, name)),
        "stop": (lifecycle.stop, started),
        "conclusion": (lifecycle.update, name, {"conclusion": rng.choice(["", "won", "lost: #1"])}),
        "delete": (lifecycle.delete_draft, rng.choice(drafts or [name])),
        "metric": (lifecycle.define_metric, f"m{rng.randrange(2)}", {"count": f"e{rng.randrange(3)}"}),
        "yaml": (lifecycle.replace_config, opened, from_tree(typed)),
        "halt": (partial(edits.halt, reason=""), started),
        "ramp": (ramp_and_ship.ramp, started, round(now.phase(started).share + 0.02, 2)),
        "ship": (
            partial(ramp_and_ship.ship, versions=lambda number: team.versions[number - 1]),
            started,
            rng.choice(["new", "new", "control"]),
        ),
        "rollback": (edits.rollback, opened),
    }[kind]
    with suppress(InvalidConfig):
        team.keep(function(now, *arguments, author="bo", now_ms=1))
    return team.current is not now


def apply_and_check(team, file, last, layers, touched, seen):
    before, stated, applied = team.current, flat(file.config), team.plan(file, layers)
    old, new = flat(before.config), flat(applied.version.config)
    stated = (
        {p: v for p, v in stated.items() if p[1] in layers}
        | {p: v for p, v in last.items() if p[1] not in layers}
        if layers
        else stated
    )
    for path in {*old, *new, *stated, *last}:
        file_changed, outside_changed = (each.get(path) != last.get(path) for each in (stated, old))
        if path in touched and new.get(path) != old.get(path):
            name = path[3] if path[2:3] == ("experiments",) else path[1]
            assert any(f".{name}" in sentence for sentence in applied.settled), path
        if file_changed or new.get(path) != old.get(path):
            touched.discard(path)
        phase = (*path[:4], "phase")
        restarted = stated.get(phase, 0) > max(last.get(phase, 1e9), old.get(phase, 0))
        if restarted and (path[-1] in ("traffic", "status") or phase not in old):
            # A ramp, a stop and a deletion end with their phase, and the apply says so.
            assert new.get(path) == stated.get(path)
        elif file_changed:
            assert new.get(path) == stated.get(path)
            assert not outside_changed or old.get(path) == new.get(path), path
        else:
            assert new.get(path) == old.get(path), path
            seen["stood", bool(layers)] += outside_changed
    for was, now in zip(before.phases, applied.version.phases, strict=False):
        assert was.ship == now.ship and (
            was.status == "running" or (was.status, was.halt) == (now.status, now.halt)
        )
    team.keep(applied.version)
    return stated


def interleave(seed, seen):
    rng, team = random.Random(seed), Team(start())
    texts = {
        f"{name}.yaml": f"# Team {name}\nlayers:\n  {name}:\n    defaults: {{{name}: 0}}  # served\n"
        f"    experiments:\n      {name}0: {json.dumps(defined(name))}\n# End\n"
        for name in "ab"
    }
    file = load_document(Directory(texts))
    last, touched = flat(file.config), set()
    for _ in range(30):
        side = rng.choices(["dashboard", "file", "apply", "pull"], [8, 3, 5, 2])[0]
        kinds = ["edit", "create", "stop", "restart", "conclusion", "metric"]
        try:
            if side == "dashboard":
                old = flat(team.current.config)
                if not change_in_dashboard(team, rng, side := rng.choice(DASHBOARD)):
                    continue
                new = flat(team.current.config)
                touched |= {path for path in {*old, *new} if old.get(path) != new.get(path)}
            elif side == "file":
                edit(tree := file.config.model_dump(), rng, rng.choice([*kinds, "traffic"]))
                file = ConfigFile(from_tree(tree))
            elif side == "apply":
                last = apply_and_check(team, file, last, rng.choice([[], [], ["a"], ["b"]]), touched, seen)
            else:
                pulled, own = team.pull(file, force=True), flat(file.config) != last
                texts = rewrite(texts, pulled.file, split=True)
                file = load_document(Directory(texts))
                assert file == pulled.file and (own or not pulled.unapplied)
                assert all(
                    texts[f"{n}.yaml"].startswith("# Team")
                    and "# served" in texts[f"{n}.yaml"]
                    and texts[f"{n}.yaml"].endswith("# End\n")
                    for n in "ab"
                )
                if not pulled.unapplied:
                    planned = team.plan(file)
                    assert (planned.changed, planned.standing) == (False, [])
                    assert (planned.version.config, planned.version.phases) == (
                        team.current.config,
                        team.current.phases,
                    )
                    seen["empty plan"] += bool(pulled.changes)
            seen[side] += 1
        except UnsafeEdit:
            assert side != "pull"
            seen["refused", side] += 1


@pytest.mark.parametrize("seeds", [30, pytest.param(400, marks=pytest.mark.calibrate)])
def test_no_dashboard_change_is_undone_silently_and_after_a_pull_the_plan_is_empty(seeds):
    seen = Counter()
    for seed in range(seeds):
        interleave(seed, seen)
    wanted = [*DASHBOARD, "empty plan", ("stood", True), ("stood", False), ("refused", "apply")]
    assert all(seen[each] >= 3 for each in wanted), seen
