"""The admin commands, as processes, against a real `evenhand serve`."""

import json
import subprocess
import sys
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.support.evenhand import Server
from tests.support.evenhand import evenhand as run_command
from tests.support.process import free_port

CONFIG = """\
layers:
  ranking:
    defaults: {model: old}
    experiments:
      tower:
        traffic: 0.5
        arms: [{name: control}, {name: treatment, params: {model: "[bold]new"}}]
        targeting: {beta: true, build: {gte: 412}}
"""


def evenhand(*arguments, status=0, **variables):
    done = run_command(*arguments, status=status, **variables)
    return done.stdout if status == 0 or "--json" in arguments else done.stderr


@pytest.fixture
def write(tmp_path):
    def write(old="", new=""):
        (path := tmp_path / "experiments.yaml").write_text(CONFIG.replace(old, new))
        return path

    return write


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "data", admin_token=None) as server:
        yield server


@pytest.fixture
def run(server):
    """Finds the token that the server generated."""
    return partial(evenhand, EVENHAND_URL=server.url, EVENHAND_DATA_DIR=str(server.data_dir))


def test_validate_needs_no_server_and_points_at_the_line(write, tmp_path):
    assert "is valid. Layers: 1. Experiments: 1." in evenhand("config", "validate", write())
    path = write("targeting", "targetting")
    said = evenhand("config", "validate", path, status=1)
    assert f"{path}:8: layers.ranking.experiments.tower.targetting: " in said
    assert 'Did you mean "targeting"?' in said
    path = write("      tower:", "      other: {traffic: 0.8, arms: [{name: a}, {name: b}]}\n      tower:")
    (error,) = json.loads(evenhand("config", "validate", path, "--json", status=1))["errors"]
    assert (error["line"], "20% is still free" in error["detail"]) == (7, True)
    assert "absent: No such file" in evenhand("config", "validate", tmp_path / "absent", status=1)


def test_plan_shows_the_traffic_or_the_errors_and_changes_nothing(run, write):
    assert "0% → 50%" in run("config", "plan", write())
    assert run("config", "apply", write()) == "Applied version 1: tower started at 50%.\n"
    (phase,) = json.loads(run("config", "plan", write("0.5", "0.8"), "--json"))["phases"]
    assert (phase["action"], phase["traffic_before"], phase["traffic_after"]) == ("update", 0.5, 0.8)

    lower = write("0.5", "0.2")
    said = run("config", "plan", lower, status=1)
    assert "would be refused" in said
    assert f"{lower}:6: layers.ranking.experiments.tower.traffic: going from 0.5 to 0.2" in said
    assert json.loads(run("config", "apply", lower, "--json", status=1))["refused"]
    assert json.loads(run("config", "show"))["version"] == 1


def test_apply_can_insist_on_the_version_that_it_replaces(run, write):
    assert "Applied version 1" in run("config", "apply", write(), "--first")
    assert "version 1 stands" in run("config", "apply", write("0.5", "0.6"), "--first")
    assert "at version 1, not 7" in run("config", "apply", write("0.5", "0.6"), "--if-version", 7, status=1)
    assert "Applied version 2" in run("config", "apply", write("0.5", "0.6"), "--if-version", 1)


def test_a_halt_outlasts_an_apply_and_a_rollback_and_the_history_tells_it(run, write):
    run("config", "apply", write(), "--author", "Zoë")
    assert 'Did you mean "tower"?' in run("halt", "towr", status=1)
    assert "Halted tower in version 2" in run("halt", "tower", "--reason", "[red]slow\x1b[2J\nagain")
    assert "had already ended" in run("halt", "tower")
    assert "tower stands halted" in run("config", "apply", write("old", "older"))
    assert "tower stands halted" in run("config", "rollback", 1)
    assert json.loads(run("config", "show"))["layers"]["ranking"]["defaults"] == {"model": "old"}
    assert "99" in run("config", "rollback", 99, status=1)

    _, *rows = run("config", "history").splitlines()
    assert [row.split()[5] for row in rows] == ["apply", "halt", "apply", "rollback"]
    assert "Zoë" in rows[0]
    assert rows[1].endswith(r"tower: [red]slow\x1b[2J\nagain")


def test_explain_agrees_with_assign(run, server, write):
    run("config", "apply", write("0.5", "1"))
    request = {"unit": "u2", "attributes": {"beta": True, "build": 412}}
    assigned = server.client.post("/v1/assign", json=request).json()["layers"]["ranking"]
    said = run("explain", "u2", "-a", "beta:=true", "-a", "build=412")
    assert f"ranking: tower, phase 1, arm {assigned['arm']} (assigned)" in said
    assert json.dumps(assigned["params"]) in said
    assert 'beta is "true", which fails the rule true.' in run("explain", "u2", "-a", "beta=true")
    told = json.loads(run("explain", "d1", "--unit-type", "device", "--json"))
    assert told["layers"]["ranking"]["reason"] == "missing_unit"
    assert "ranking" in run("explain", "u2", "--layer", "rankin", status=1)


def test_a_wrong_token_says_where_the_right_one_comes_from(run):
    said = run("config", "history", status=1, EVENHAND_ADMIN_TOKEN="wrong-secret")
    assert "--data-dir" in said
    assert "does not take the admin token in EVENHAND_ADMIN_TOKEN" in said
    assert "wrong-secret" not in said


def test_a_missing_token_says_where_it_was_sought(server, tmp_path):
    said = evenhand("status", "--url", server.url, "--data-dir", tmp_path / "elsewhere", status=1)
    assert f"there is no {tmp_path}/elsewhere/admin-token" in said


def test_a_full_disk_gets_a_message(tmp_path):
    (scores := tmp_path / "scores.csv").write_text("old,new\n1,2\n2,1\n")
    compare = ["offline", "compare", scores, "--control", "old", "--treatment", "new"]
    assert "Free some space" in evenhand(*compare, "--html", "/dev/full", status=1)


def test_short_help_is_taken_and_so_are_the_other_config_commands_options(write):
    assert "is valid" in evenhand("config", "validate", write(), "--url", f"http://127.0.0.1:{free_port()}")
    assert "--json" in evenhand("config", "show", "-h")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["halt", "tower"], "Cannot reach 127.0.0.1:"),
        (["halt", "tower", "--url", "127.0.0.1:1"], "--url must look like"),
        (["halt", "../config"], "is not an experiment's name"),
        (["explain", "u1", "-a", "country"], "Write NAME=VALUE"),
        (["explain", "u1", "-a", "country:=DE"], "For text, write country=DE"),
    ],
)
def test_bad_arguments_get_a_message(arguments, words):
    assert words in evenhand(*arguments, status=1, EVENHAND_URL=f"http://127.0.0.1:{free_port()}")


def test_another_kind_of_server_is_not_mistaken_for_evenhand():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as other:
        Thread(target=other.handle_request, daemon=True).start()
        said = evenhand("config", "history", "--url", f"http://127.0.0.1:{other.server_port}", status=1)
    assert "answered 501, but not as Evenhand does" in said


def test_help_loads_nothing_heavy():
    script = "import sys, evenhand_service.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert loaded & {"numpy", "pyarrow", "fastapi", "httpx", "redis", "aiokafka", "pydantic"} == set()


def test_ship_shows_its_plan_and_then_changes_the_defaults(run, write):
    run("config", "apply", write())
    planned = run("ship", "tower", "--arm", "treatment", "--plan")
    assert 'goes from "old" to "[bold]new"' in planned and "The verdict is not to ship treatment" in planned
    assert json.loads(run("config", "show"))["version"] == 1
    assert "Shipped treatment in version 2" in run("ship", "tower", "--arm", "treatment")
    assert json.loads(run("config", "show"))["layers"]["ranking"]["defaults"] == {"model": "[bold]new"}


def test_dashboard_prints_a_link_whose_code_signs_in(run, server):
    url, code = run("dashboard").strip().split("/#code=")
    assert url == server.url
    assert server.client.post("/sign-in", data={"secret": code}).is_success


def test_a_ship_stands_through_plan_and_apply_until_an_edited_copy_undoes_it(run, write, tmp_path):
    run("config", "apply", write())
    run("ship", "tower", "--arm", "treatment", "--author", "Zoë")
    stopped = write("traffic: 0.5", "traffic: 0.5\n        status: stopped")
    stands = 'model: version 2, by Zoë (self-declared), set it to "[bold]new". The file has "old".'
    stands = f"layers.ranking.defaults.{stands}"
    assert stands in run("config", "plan", stopped)
    assert stands in run("config", "apply", stopped)
    other = write("model: old", "model: other")
    assert f"{other}:3: layers.ranking.defaults.model: version 2, by Zoë" in run(
        "config", "apply", other, status=1
    )

    shown = json.loads(run("config", "show"))
    assert shown["layers"]["ranking"]["defaults"] == {"model": "[bold]new"}
    shown["layers"]["ranking"]["defaults"]["model"] = "old"
    (copy := tmp_path / "copy.json").write_text(json.dumps(shown))
    assert (
        run("config", "apply", copy)
        == 'Applied version 4: default model of layer ranking "[bold]new" → "old".\n'
    )
