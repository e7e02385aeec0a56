"""What an editor may change, over HTTP, where every edit passes through one check."""

import json

import pytest

from evenhand_service.people.principal import Principal
from tests.service.api.harness import bearer, problem, running_worker


def layer(name, status="running", **fields):
    arms = [{"name": "control"}, {"name": "new", "params": {name: 2}}]
    experiment = {"traffic": 0.2, "arms": arms, "status": status, "primary": f"{name}_revenue"}
    return {"defaults": {name: 1}, "experiments": {f"{name}-test": experiment}} | fields


CONFIG = {
    "holdout": {"name": "held", "traffic": 0.01},
    "metrics": {
        f"{name}_revenue": {"sum": name} for name in ("later", "mine", "named", "open", "theirs", "unused")
    },
    "layers": {
        "mine": layer("mine", owners=["my-team"]),
        "named": layer("named", owners=["An-Editor"]),
        "open": layer("open"),
        "later": layer("later", "draft", owners=["their-team"]),
        "theirs": layer("theirs", owners=["their-team"]),
    },
}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=json.dumps(CONFIG)) as running:
        yield running


@pytest.fixture(scope="module")
def editor(worker):
    asked = {"name": "an-editor", "role": "editor", "groups": ["my-team"]}
    return bearer(worker.admin.post("/v1/tokens", json=asked).json()["token"])


def edited(worker, path, value):
    config = at = worker.admin.get("/v1/config").json()
    *parents, last = path.split(".")
    for name in parents:
        at = at[name]
    at.pop(last) if value is None else at.update({last: value})
    return config


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("layers.theirs.experiments.theirs-test.traffic", 0.5, "belongs to their-team"),
        ("layers.theirs.experiments.theirs-test.description", "x", "belongs to their-team"),
        ("layers.theirs.owners", ["my-team"], "belongs to their-team"),
        ("layers.theirs", None, "belongs to their-team"),
        ("layers.open.owners", ["my-team"], "only an admin may give it owners"),
        ("layers.gift", {"owners": ["their-team"]}, "among its owners"),
        ("holdout.description", "x", "`holdout` affects every layer"),
        ("metrics.later_revenue", {"sum": "other"}, "later-test decides on the metric"),
        ("exclude_units", ["u1"], "`exclude_units` affects every layer"),
        ("retention", "400d", "Only an admin"),
    ],
)
def test_an_editor_changes_nothing_that_is_another_teams(worker, editor, path, value, words):
    config = edited(worker, path, value)
    plan = worker.anonymous.post("/v1/config/plan", json=config, headers=editor).raise_for_status().json()
    assert any(words in reason for reason in plan["refusals"])
    assert words in problem(worker.anonymous.put("/v1/config", json=config, headers=editor), 403)["detail"]
    assert worker.admin.get("/v1/config").json()["version"] == config["version"]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        *((f"layers.{name}.experiments.{name}-test.traffic", 0.5) for name in ("mine", "named", "open")),
        ("layers.fresh", {"owners": ["my-team"]}),
        ("metrics.unused_revenue", {"sum": "other"}),
    ],
)
def test_an_editor_changes_what_it_owns_or_nobody_does_in_its_own_name(worker, editor, path, value):
    headers = editor | {"Evenhand-Author": "someone-else"}
    done = worker.anonymous.put("/v1/config", json=edited(worker, path, value), headers=headers).json()
    assert (done["changed"], done["author"], done["self_declared"]) == (True, "an-editor", False)


def test_neither_a_ship_nor_a_rollback_gets_round_the_owners_but_a_halt_is_anyones(worker, editor):
    def post(path, **body):
        return worker.anonymous.post(path, json=body, headers=editor)

    config = edited(worker, "layers.theirs.experiments.theirs-test.description", "Theirs to say")
    worker.admin.put("/v1/config", json=config).raise_for_status()
    problem(post("/v1/config/rollback", version=config["version"]), 403)
    problem(post("/v1/experiments/theirs-test/ship", arm="new"), 403)
    assert post("/v1/experiments/theirs-test/halt").json()["halted"] == ["theirs-test"]
    restarted = edited(worker, "layers.theirs.experiments.theirs-test.phase", 2)
    problem(worker.anonymous.put("/v1/config", json=restarted, headers=editor), 403)
    assert post("/v1/experiments/mine-test/ship", arm="new").json()["changed"]
    assert worker.admin.get("/v1/audit").json()["entries"][0]["action"] == "ship"


@pytest.mark.parametrize(
    ("path", "value", "field"),
    [("layers.theirs.defaults.added", 1, "layers.theirs"), ("retention", "400d", "retention")],
)
def test_an_editors_file_does_not_expose_anothers_change_to_being_undone(worker, editor, path, value, field):
    worker.admin.put("/v1/config", json=edited(worker, path, value)).raise_for_status()
    pulled = worker.admin.post("/v1/config/pull").json()["config"]
    refused = problem(worker.anonymous.put("/v1/config", json=pulled, headers=editor), 403)
    assert f"takes over a change to {field} " in refused["detail"]
    worker.anonymous.put("/v1/config?layer=mine", json=pulled, headers=editor).raise_for_status()
    standing = worker.admin.post("/v1/config/plan?layer=theirs", json=CONFIG).json()["standing"]
    assert any(each.startswith("layers.theirs.defaults.added") for each in standing)


def test_a_past_holdouts_name_is_not_an_editors_to_reuse(worker, editor):
    worker.admin.put("/v1/config", json=edited(worker, "holdout", None)).raise_for_status()
    config = edited(
        worker, "layers.open.experiments.held", layer("open", "draft")["experiments"]["open-test"]
    )
    assert (
        "`holdout`" in problem(worker.anonymous.put("/v1/config", json=config, headers=editor), 403)["detail"]
    )


def test_the_audit_log_names_a_change_of_owners(worker):
    worker.admin.put("/v1/config", json=edited(worker, "layers.later.owners", ["all"])).raise_for_status()
    detail = worker.admin.get("/v1/audit").json()["entries"][0]["detail"]
    assert detail == 'owners of layer later ["their-team"] → ["all"]'


def test_a_name_matches_an_owner_in_any_ascii_case_and_no_other_way():
    assert Principal(name="Kiosk@Example.com", role="editor").is_among(["kiosk@example.com"])
    assert not Principal(name="\N{KELVIN SIGN}iosk@example.com", role="editor").is_among(
        ["kiosk@example.com"]
    )
