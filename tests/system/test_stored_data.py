"""Data directories as each format wrote them. They are never made again: every release must open them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from evenhand_service.history import filters
from evenhand_service.history.engine import open_engine
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.schema import DATED
from evenhand_service.pipeline.archive.snapshot import Shard
from evenhand_service.runtime.settings import Settings
from tests.chaos.outsider import Outsider
from tests.support.evenhand import ADMIN_TOKEN, Server, evenhand
from tests.support.waiting import eventually

STORED = Path(__file__).parent / "stored"
IMPORTED_AT = "2027-01-02T17:13:41.309578+00:00"
# Python imports this at start. While the file `held` exists, nothing is compacted.
HOLD = """
import pathlib, sys
if "evenhand_service.history.process" in sys.orig_argv:
    from evenhand_service.pipeline.archive.writer import ArchiveWriter
    held, compact = pathlib.Path(__file__).with_name("held"), ArchiveWriter.compact
    ArchiveWriter.compact = lambda self: not held.exists() and compact(self)
"""


def test_a_format_1_store_archive_and_journal_open_whole(tmp_path):
    """Units 0 to 19 are archived, one experiment is halted, and units 10 to 29 are in the journal."""
    shutil.copytree(STORED / "format-1", tmp_path / "data")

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
    shutil.copytree(STORED / "format-2", tmp_path / "data")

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
        (shipped,) = server.admin.get("/v1/experiments?outcome=shipped").json()["experiments"]
        for page in ("/", f"/experiments/{shipped['experiment']}"):
            assert f"Shipped {shipped['shipped']['arm']}" in server.admin.get(page).text


def test_a_format_3_store_archive_and_journal_open_whole(tmp_path):
    """Each visit is an exposure and a purchase of 2.5. Units 0 to 19 came for `settled`, since trimmed.

    They came again for `kept` and `halted`, and those visits are compacted, as are imported refunds of units
    0 to 4. Units 20 to 24 are in the inbox, and 20 to 29 in the journal. Two purchases were sent twice, and
    one more unit was erased.
    """
    shutil.copytree(STORED / "format-3", tmp_path / "data")
    rows = [f"refund,{unit},{IMPORTED_AT},1" for unit in ("u0", "u1", "u2", "u3", "u4", "erased-unit")]
    (tmp_path / "again.csv").write_text(
        "\n".join(["type,unit,time,value", *rows, "refund,u0,2026-11-23T12:00:00Z,1"])
    )

    def counts(experiment):
        """For control and treatment: units, exposures, refunds and revenue."""
        report = final_report(server, experiment, by="country")
        assert report["health"]["lost_events"]["observed"] == {"events": 0}
        revenue, segments = report["metrics"]["revenue"]["values"], report["breakdown"]["segments"]
        total = sum(arm["units"] for arm in report["arms"].values())
        assert {name: 2 * sum(each["units"].values()) for name, each in segments.items()} == {
            "DE": total,
            "US": total,
        }
        return [
            (
                arm["units"],
                arm["exposures"],
                arm["events"].get("refund", {"count": 0})["count"],
                round(revenue[name] * arm["units"], 6),
            )
            for name, arm in report["arms"].items()
        ]

    with Server(tmp_path / "data") as server:
        eventually(lambda: counts("kept") == [(16, 18, 2, 45), (14, 17, 3, 42.5)])
        assert counts("halted") == [(8, 8, 0, 20), (12, 12, 0, 30)]
        assert counts("settled") == [(12, 12, 0, 30), (8, 8, 0, 20)]
        versions = server.admin.get("/v1/config/history").json()["versions"]
        assert [version["action"] for version in versions] == [*["apply"] * 4, "halt"]
        assert (
            Archive(Settings(data_dir=tmp_path / "data")).latest_version().phase("halted", 1).status
            == "halted"
        )

        options = ("--url", server.url, "--data-dir", server.data_dir, "--json")
        imported = evenhand("import", tmp_path / "again.csv", *options, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
        assert json.loads(imported.stdout) == {
            "read": 7,
            "new": 0,
            "already_present": 5,
            "erased": 1,
            "older_than_retention": 1,
        }
        archive = server.admin.get("/v1/archive/status").json()["archive"]
        assert (archive["damaged_files"], archive["errors"]) == ([], {})


def test_a_format_4_store_archive_and_journal_open_with_their_properties(tmp_path):
    """Each visit is an exposure and a click. Units 0 to 19 are compacted, as are three imported refunds.

    Units 20 to 24 are in the inbox, and all are in the journal. Unit n clicked on the surface `search` unless
    3 divides n, at position n % 4 + 1, and is `new` unless 5 divides n.
    """
    shutil.copytree(STORED / "format-4", tmp_path / "data")

    def clicks():
        report = final_report(server, "kept")
        filtered = [report["metrics"][name]["values"] for name in ("search_clicks", "top_clicks")]
        return [
            (arm["units"], *(round(each[name] * arm["units"], 6) for each in filtered))
            for name, arm in report["arms"].items()
        ]

    with Server(tmp_path / "data") as server:
        eventually(lambda: clicks() == [(16, 11, 8), (14, 9, 4)])
        request = {"unit": "u0", "attributes": {"segments": ["beta"], "joined": "2026-01-01"}}
        assert server.client.post("/v1/assign", json=request).json()["layers"]["ranking"]["arm"]
        evenhand("export", "--data-dir", server.data_dir, "-o", tmp_path / "events.parquet")
    rows = pq.read_table(tmp_path / "events.parquet").to_pylist()

    def sent(kind, *names):
        return {tuple(row[f"property:{name}"] for name in names) for row in rows if row["type"] == kind}

    assert sent("click", "query", "score", "new") == {(f'"é" {n}', n / 4, n % 5 != 0) for n in range(30)}
    assert sent("refund", "reason", "days") == {("late", n) for n in range(3)}


def test_a_format_5_store_archive_and_journal_open_with_a_bandits_draws_and_weights(tmp_path):
    """Units 0 to 59 drew evenly, and are compacted. Then c was removed. Each draw of b was clicked.

    Units 60 to 69 are in the inbox, and 60 to 79 in the journal.
    """
    shutil.copytree(STORED / "format-5", tmp_path / "data")
    stored = json.loads((tmp_path / "data/weights/evenhand.json").read_text())["phases"]["kept:1"]

    def weights():
        found = server.client.get("/v1/weights").json()["phases"]["kept:1"]
        assert found["buckets"] == [1000, 9000, 0]
        return found

    with Server(tmp_path / "data") as server:
        first_ms = weights()["time_ms"]
        assert first_ms >= stored["time_ms"]
        eventually(lambda: weights()["time_ms"] > first_ms)
        evenhand("export", "--data-dir", server.data_dir, "-o", tmp_path / "events.parquet")
    rows = pq.read_table(tmp_path / "events.parquet").to_pylist()
    assert Counter(row["propensities"] for row in rows if row["type"] == "exposure") == {
        "kept:1:a=0.3333": 28,
        "kept:1:b=0.3333": 14,
        "kept:1:c=0.3334": 18,
        "kept:1:a=0.1": 4,
        "kept:1:b=0.9": 16,
    }


def test_files_with_and_without_properties_are_queried_together(tmp_path):
    old, new = (sorted(map(str, STORED.glob(f"format-{n}/archive/*/events/*/*.parquet"))) for n in (3, 4))
    none = DATED.empty_table()
    query = f"select count(*) as events from events where {filters.matches({'reason': 'late'})}"
    with open_engine(Settings(data_dir=tmp_path)) as engine:
        for paths, expected in ((old, 0), (old + new, 3), (new + old, 3)):
            with engine.reading(Shard(paths, paths, none, none.select(["source", "seq"]))):
                assert [batch.to_pylist() for batch in engine.batches(query)] == [[{"events": expected}]]


def final_report(server, experiment, **query):
    """One in which both tiers have read everything."""

    def read():
        path = f"/v1/experiments/{experiment}/results"
        report = server.admin.get(path, params=query).raise_for_status().json()
        assert report["complete"] and not report["pending"], report["freshness"]
        assert not query.get("by") or (report["breakdown"]["as_of"] and not report["breakdown"]["pending"])
        return report

    return eventually(read)


def figures(report):
    """What a report says that does not depend on the date."""

    def estimates(metrics):
        return {
            name: (
                each["values"],
                each["units"],
                [(c["difference"], c["se"]) for c in each["comparisons"].values()],
            )
            for name, each in metrics.items()
        }

    segments = report["breakdown"]["segments"] if report["breakdown"] else {}
    credits = {
        key: (report["interleaving"] or {}).get(key) for key in ("clicks", "won", "lost", "empty_lists")
    }
    return {
        "arms": report["arms"],
        "metrics": estimates(report["metrics"]),
        "segments": {name: (each["units"], estimates(each["metrics"])) for name, each in segments.items()},
        "interleaving": credits,
        "lost": report["health"]["lost_events"]["observed"],
    }


def every_result(server, units):
    """Of each phase as it was stored, and of the running ones again once they are halted."""

    def read(experiment):
        by = {"by": dimensions[0]} if dimensions and experiment == "kept" else {}
        report = final_report(server, experiment, **by)
        return report["status"], figures(report)

    dimensions = server.admin.get("/v1/config").json()["dimensions"]
    names = [each["experiment"] for each in server.admin.get("/v1/experiments").json()["experiments"]]
    eventually(lambda: sum(arm["units"] for arm in read("kept")[1]["arms"].values()) == units)
    stored = {name: read(name) for name in names}
    running = [name for name in names if stored[name][0] == "running"]
    for name in running:
        server.admin.post(f"/v1/experiments/{name}/halt").raise_for_status()
    return stored, {name: read(name) for name in running}


@pytest.mark.parametrize(("name", "units"), [("format-1", 18), ("format-2", 30)])
def test_migration_changes_no_result_of_a_running_or_an_ended_phase(tmp_path, name, units):
    first, second = (shutil.copytree(STORED / name, tmp_path / each) for each in ("first", "second"))
    archive = Outsider(first / "archive" / "evenhand")
    (tmp_path / "sitecustomize.py").write_text(HOLD)
    (tmp_path / "held").touch()
    server = Server(first)
    server.env["PYTHONPATH"] = str(tmp_path)
    with server:
        before = every_result(server, units)
        assert len(archive.legacy_files()) == 2 and not archive.compacted_records()
        (tmp_path / "held").unlink()
        eventually(lambda: not archive.inbox())
        assert server.stop() == 0

    # Only the migrated events carry over, the journal's among them, so no result can come from a cache.
    shutil.rmtree(second / "journal")
    shutil.rmtree(second / "archive")
    shutil.copytree(first / "archive", second / "archive", ignore=shutil.ignore_patterns("config", "results"))
    shutil.copytree(STORED / name / "archive/evenhand/config", second / "archive/evenhand/config")
    with Server(second) as server:
        after = every_result(server, units)

    assert after == before
    stored, halted = before
    assert {status for status, _ in stored.values()} > {"running"}
    assert halted["kept"][1]["arms"] == stored["kept"][1]["arms"]
