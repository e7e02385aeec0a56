"""The commands that keep a config in git, and `evenhand list`, against real workers."""

import json
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from evenhand_service.cli.main import app
from evenhand_service.runtime.settings import Settings
from evenhand_service.serving.startup import prepare_embedded
from tests.service.api.harness import TOKEN, running_worker

HOW_TO = Path(__file__).parents[3] / "docs/how-to/config-in-git.md"
RANKING = """\
# Ranking's own.
layers:
  ranking:
    defaults: {model: old}
    experiments:
      tower:
        traffic: 0.2  # for now
        arms: [{name: control}, {name: treatment, params: {model: new}}]
"""


def run(*arguments, status=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout if status == 0 or {"--json", "--markdown"} & set(arguments) else done.stderr


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENHAND_ADMIN_TOKEN", TOKEN)
    with ExitStack() as stack:

        def start(name="data", config=None):
            worker = stack.enter_context(running_worker(tmp_path / name, config=config))
            monkeypatch.setenv("EVENHAND_URL", f"http://127.0.0.1:{worker.port}")
            return worker

        yield start


def ship(worker):
    worker.admin.post("/v1/experiments/tower/ship", json={"arm": "treatment"}).raise_for_status()


def test_the_how_tos_commands_promote_a_ship_from_staging_to_production(start, monkeypatch):
    staging, production = start("staging", "dimensions: [country]\n" + RANKING), start("production")
    text = HOW_TO.read_text().replace("$STAGING", f"http://127.0.0.1:{staging.port}")
    text = text.replace("$PRODUCTION", f"http://127.0.0.1:{production.port}")
    first, check, merge, pull, promote = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)

    def follow(block, status=0):
        *earlier, last = [shlex.split(line.partition(" > ")[0]) for line in block.splitlines()]
        for program, *arguments in earlier:
            Path(*arguments).mkdir() if program == "mkdir" else run(*arguments)
        return run(*last[1:], status=status)

    def use(token):
        monkeypatch.setenv("EVENHAND_TOKEN", token)

    viewer, editor = (
        staging.admin.post("/v1/tokens", json={"name": f"ci-{role}", "role": role}).json()["token"]
        for role in ("viewer", "editor")
    )
    use(viewer)
    follow(first)
    file = Path("experiments/ranking.yaml")
    assert {path.name for path in file.parent.iterdir()} == {"ranking.yaml", "shared.yaml"}
    file.write_text(RANKING.replace("0.2", "0.3"))
    assert "| ranking | tower | 1 | 20% → 30% |" in follow(check)
    use(editor)
    assert "Applied version 2" in follow(merge)
    use(viewer)
    ship(staging)
    assert re.search("(?s)Changes made outside the file.*`evenhand config pull`", follow(check, status=1))
    assert follow(pull) == "Nothing to change: version 3 stands.\n"
    assert (
        file.read_text() == RANKING.replace("0.2", "0.3").replace("old", "new") + "        status: stopped\n"
    )
    use(TOKEN)
    follow(promote)
    assert production.client.post("/v1/assign", json={"unit": "u"}).json()["layers"]["ranking"]["params"] == {
        "model": "new"
    }


def test_a_plan_fails_if_the_editor_may_not_apply_it(start, monkeypatch):
    owned = RANKING.replace("    defaults", "    owners: [others]\n    defaults")
    made = start(config=owned).admin.post("/v1/tokens", json={"name": "ci", "role": "editor"})
    monkeypatch.setenv("EVENHAND_TOKEN", made.json()["token"])
    Path("f.yaml").write_text(owned.replace("0.2", "0.3"))
    planned = json.loads(run("config", "plan", "f.yaml", "--json", status=1))
    assert planned["refused"] and "ci is not an owner" in planned["errors"][0]["detail"]


def test_a_directory_is_served_and_the_servers_refusals_name_its_files(start, tmp_path):
    (file := tmp_path / "config/teams/ranking.yml").parent.mkdir(parents=True)
    file.write_text(RANKING)
    Path("config/.draft.yaml").write_text("[")
    Path("config/shared.json").write_text('{"dimensions": ["country"]}')
    prepare_embedded(Settings(data_dir=tmp_path / "data", config=tmp_path / "config"))
    assert start().admin.get("/v1/config").json()["dimensions"] == ["country"]
    file.write_text(RANKING.replace("0.2", "0.1"))
    assert "config/teams/ranking.yml:7: layers.ranking.experiments.tower.traffic: going" in run(
        "config", "apply", "config", status=1
    )
    Path("config/copy.yaml").write_text(RANKING)
    (error,) = json.loads(run("config", "validate", "config", "--json", status=1))["errors"]
    assert (error["file"], error["line"], "copy.yaml:3" in error["detail"]) == (
        "config/teams/ranking.yml",
        3,
        True,
    )


def test_pull_keeps_a_link_and_a_mode_and_writes_nothing_on_a_conflict(start):
    ship(start(config=RANKING))
    real, link = Path("real.yaml"), Path("link.yaml")
    real.write_text(mine := RANKING.replace("old", "mine"))
    real.chmod(0o600)
    link.symlink_to(real)
    assert "link.yaml:4: layers.ranking.defaults.model: version 2" in run("config", "pull", link, status=1)
    assert real.read_text() == mine
    run("config", "pull", link, "--force")
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and "{model: new}" in real.read_text()
    run("config", "pull", "new.yaml")
    assert not json.loads(run("config", "plan", "new.yaml", "--json"))["changed"]
    real.write_text("")
    assert "the config is empty" in run("config", "pull", real, status=1)


def test_a_markdown_plan_shows_a_users_text_as_text(start):
    start(config=RANKING)
    words = "<img src=x> [a](b) *c* `d` | @all"
    Path("f.yaml").write_text(
        RANKING.replace("{model: old}", f"{{model: old, note: '{words}'}}")
        + f"  other: {{defaults: {{x: '{words}'}}}}"
    )
    for status in (0, 1):
        tokens = MarkdownIt().parse(run("config", "plan", "f.yaml", "--markdown", status=status))
        (shown,) = [each for each in tokens if "img" in each.content][-1:]
        assert [each.type for each in shown.children] == ["text"]
        assert words.replace("@", "@\u2060") in shown.children[0].content
        Path("f.yaml").write_text(RANKING.replace("0.2", f"'{words}'"))


def test_a_deleted_experiment_is_found_everywhere_with_its_ship_and_conclusion(start):
    notes = "        owner: Zoë\n        tags: [Retrieval]\n        guardrails: {latency_p95: 0.1}\n"
    other = "  layout: {experiments: {grid: {traffic: 0.1, arms: [{name: a}, {name: b}]}}}\n"
    worker = start(config=RANKING + notes + other)
    ship(worker)
    worker.admin.put(
        "/v1/config", content=RANKING + notes + "        conclusion: <b>Cold</b> starts improved\n" + other
    ).raise_for_status()
    worker.admin.put(
        "/v1/config", content="layers:\n  ranking: {defaults: {model: new}}\n" + other
    ).raise_for_status()
    wanted = {
        "search": "STARTS cold",
        "owner": "zoë",
        "tag": "retrieval",
        "layer": "ranking",
        "metric": "latency_p95",
        "outcome": "shipped",
    }
    for name, value in wanted.items():
        (found,) = json.loads(run("list", f"--{name}", value, "--json"))["experiments"]
        assert (found["experiment"], found["status"], found["in_config"]) == ("tower", "stopped", False)
        assert re.findall(
            'id="experiment-(.*?)"', worker.admin.get("/experiments", params={name: value}).text
        ) == ["tower"]
    assert re.search(r"shipped treatment, by admin, 20.* UTC .*Zoë .*<b>Cold</b> starts", run("list"))
    assert run("list", "--search", "cold", "--outcome", "running") == "No experiment matches.\n"
    (error,) = worker.admin.get("/v1/experiments?outcome=won").json()["errors"]
    assert (error["field"], "'shipped'" in error["detail"]) == ("query.outcome", True)
    assert re.search(r"admin +ship +tower: shipped arm treatment", run("config", "history"))
    for address in ("/", "/experiments", "/history"):
        page = worker.admin.get(address).text
        assert "Shipped" in page and "&lt;b&gt;Cold&lt;/b&gt; starts" in page
