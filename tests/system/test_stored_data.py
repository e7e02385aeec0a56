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
