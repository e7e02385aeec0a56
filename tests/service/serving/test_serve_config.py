"""`serve --config` across restarts: it serves, and undoes no launch."""

import shutil
from pathlib import Path

import pytest

from tests.support.evenhand import Server
from tests.support.waiting import eventually

CONFIG = """\
layers:
  ranking:
    defaults: {model: old}
    experiments:
      tower: {traffic: 0.2, arms: [{name: control}, {name: treatment, params: {model: new}}]}
"""


def model(server):
    return server.client.post("/v1/assign", json={"unit": "u1"}).json()["layers"]["ranking"]["params"][
        "model"
    ]


def log(server):
    return Path(f"{server.data_dir}.log").read_text()


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    root = tmp_path_factory.mktemp("shipped")
    (root / "experiments.yaml").write_text(CONFIG)
    with Server(root / "data", config=root / "experiments.yaml") as server:
        server.admin.post("/v1/experiments/tower/ship", json={"arm": "treatment"}).raise_for_status()
        eventually(lambda: list(root.glob("data/archive/*/config/00000002-*.json")))
        server.stop()
    return root / "data"


@pytest.mark.parametrize(
    ("text", "version", "words"),
    [
        (f"# a comment\n{CONFIG}", 2, "stands: layers.ranking.defaults.model: version 2, by admin"),
        (CONFIG.replace("traffic", "status: stopped, traffic"), 3, "outside the config file stands"),
        (CONFIG.replace("old", "other"), 2, "line 3: layers.ranking.defaults.model: version 2, by admin"),
        ("layers: [", 2, "Serving the last config, version 2, and NOT the file"),
        (None, 2, "NOT the file. Cannot read the config"),
    ],
    ids=["comment", "stopped", "conflict", "invalid", "missing"],
)
def test_a_restart_serves_the_ship_whatever_became_of_the_file(shipped, tmp_path, text, version, words):
    shutil.copytree(shipped, tmp_path / "data")
    if text:
        (tmp_path / "experiments.yaml").write_text(text)
    with Server(tmp_path / "data", config=tmp_path / "experiments.yaml") as server:
        assert (model(server), server.admin.get("/v1/config").json()["version"]) == ("new", version)
        assert words in log(server)


def test_with_only_the_archive_left_the_file_is_merged_with_the_restored_history(shipped, tmp_path):
    shutil.copytree(shipped / "archive", tmp_path / "data/archive")
    (tmp_path / "experiments.yaml").write_text(f"dimensions: [country]\n{CONFIG}")
    with Server(tmp_path / "data", config=tmp_path / "experiments.yaml") as server:
        assert model(server) == "new"
        shown = server.admin.get("/v1/config").json()
        assert (shown["version"], shown["dimensions"]) == (3, ["country"])


def test_an_unchanged_file_undoes_no_later_apply_after_the_store_is_lost(tmp_path):
    (path := tmp_path / "experiments.yaml").write_text(CONFIG.replace("0.2", "0"))
    with Server(tmp_path / "data", config=path) as server:
        server.apply(
            path.read_text().replace("model: old", "model: later").replace("traffic", "phase: 2, traffic")
        )
        server.stop()
    for file in (tmp_path / "data").glob("store.sqlite*"):
        file.unlink()
    with Server(tmp_path / "data", config=path) as server:
        assert model(server) == "later"
