"""Data directories as each format wrote them. They are never made again: every release must open them."""

import shutil
from pathlib import Path

from tests.support.evenhand import Server
from tests.support.waiting import eventually


def test_a_format_1_store_archive_and_journal_open_whole(tmp_path):
    """Units 0 to 19 are archived, one experiment is halted, and units 10 to 29 are in the journal."""
    shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "data")

    def counts():
        arms = server.admin.get("/v1/experiments/kept/results").json()["arms"]
        purchases = {name: arm["events"].get("purchase", {}).get("sum") for name, arm in arms.items()}
        return {name: (arm["units"], arm["exposures"], purchases[name]) for name, arm in arms.items()}

    with Server(tmp_path / "data") as server:
        eventually(lambda: counts() == {"control": (8, 12, 20.0), "treatment": (10, 13, 25.0)})
        versions = server.admin.get("/v1/config/history").json()["versions"]
        assert [version["action"] for version in versions] == ["apply", "halt"]
        answers = [
            server.client.post("/v1/assign", json={"unit": unit}).json() for unit in ("u0", "u1", "u7")
        ]
        served = [(each["layers"]["ranking"]["arm"], each["layers"]["ranking"]["reason"]) for each in answers]
        assert served == [("treatment", "assigned"), (None, "halted"), ("control", "assigned")]


def test_a_format_2_store_archive_journal_and_ledger_open_whole(tmp_path):
    """Units 0 to 19 are archived and 10 to 29 journalled. One experiment was shipped, and u3 is excluded."""
    shutil.copytree(Path(__file__).parent / "stored" / "format-2", tmp_path / "data")

    def results(experiment):
        return server.admin.get(f"/v1/experiments/{experiment}/results").json()

    def counts():
        arms = results("kept")["arms"]
        purchases = {name: arm["events"].get("purchase", {}).get("sum") for name, arm in arms.items()}
        return {name: (arm["units"], arm["exposures"], purchases[name]) for name, arm in arms.items()}

    with Server(tmp_path / "data") as server:
        eventually(lambda: counts() == {"control": (19, 26, 65.0), "treatment": (11, 14, 35.0)})
        eventually(lambda: results("merged")["interleaving"]["empty_lists"] == {"a": 0, "b": 19})
        assert results("kept")["health"]["dropped_events"]["observed"] == {"events": 7}
        config = server.admin.get("/v1/config").json()
        assert (config["exclude_units"], config["layers"]["ranking"]["defaults"]) == (
            ["u3"],
            {"model": "new"},
        )
        assert config["layers"]["layout"]["experiments"]["kept"]["warmup"] == "5m"
