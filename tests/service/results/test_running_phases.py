"""A running phase's report, from both tiers of a real server."""

import gzip
import json
import sqlite3
from contextlib import closing, suppress

import pytest

from evenhand.protocol.records import unit_key
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.history_answers import ANSWERS, decode
from evenhand_service.state.history_status import read_heartbeat
from evenhand_service.state.history_unit_ids import UNIT_IDS
from evenhand_service.state.partition_status import FLUSH_REQUEST
from tests.service.api.harness import scrape
from tests.service.results.aged import config, visits
from tests.service.serving.test_history_process import history_process
from tests.support.evenhand import ADMIN_TOKEN, evenhand
from tests.support.waiting import eventually

BUYERS = {"buyers": {"any": "purchase"}}
BOT = "the-bot-4711"


def units(report):
    return [arm["units"] for arm in report["arms"].values()]


def answer(site):
    return (note := site.store.note(ANSWERS, "trial:1")) and decode(note)["trial:1"]


def notes_holding(site, text):
    with closing(sqlite3.connect(site.settings.data_dir / "store.sqlite")) as db:
        rows = db.execute("SELECT kind, key, value FROM notes").fetchall()

    def plain(value):
        with suppress(gzip.BadGzipFile):
            return gzip.decompress(value)
        return value

    return {(kind, key) for kind, key, value in rows if text.encode() in key.encode() + plain(value)}


@pytest.fixture
def running(site):
    site.apply(config(), now_ms() - 60_000)
    site.log(visits(now_ms() - 50_000))
    site.start()
    eventually(lambda: site.values("revenue") == (1, 3))
    return site


def test_a_report_of_a_tiny_archive_agrees_with_itself_and_nothing_is_computed_twice(running):
    running.log(visits(now_ms() - 40_000, units=300))
    report = eventually(lambda: units(found := running.report(by="country")) == [300, 300] and found)
    assert (report["pending"], report["breakdown"]["pending"]) == ([], [])
    assert report["metrics"]["revenue"]["units"] == {"control": 300, "treatment": 300}
    assert report["metrics"]["revenue"]["values"]["control"] == pytest.approx(5 / 3)
    assert report["breakdown"]["segments"]["DE"]["units"] == {"control": 150, "treatment": 150}
    assert report["exploratory_as_of"] and report["breakdown"]["as_of"]

    before = running.store.note(ANSWERS, "trial:1"), running.store.note(*FLUSH_REQUEST)
    later = eventually(lambda: (found := running.report())["as_of"] > report["as_of"] and found)
    assert later["exploratory_as_of"] == later["as_of"]
    assert (running.store.note(ANSWERS, "trial:1"), running.store.note(*FLUSH_REQUEST)) == before


def test_a_new_metric_is_computed_unasked_and_alone_and_reaches_prometheus(running):
    (earlier,) = answer(running).parts
    running.apply(config(metrics=BUYERS))
    parts = eventually(lambda: len(found := answer(running).parts) == 2 and found)
    assert {part.measures for part in parts} == {earlier.measures, frozenset({"any:purchase::"})}
    gauge = "evenhand_metric_value", "treatment", "trial", "buyers", "1"
    eventually(lambda: scrape(running.server.admin).get(gauge) == 1)


def test_without_history_verdicts_and_halts_go_on_and_what_is_missing_says_so(running):
    history = history_process(running.server)
    history.suspend()
    running.apply(config(metrics=BUYERS))
    eventually(lambda: not read_heartbeat(running.store).alive(now_ms()))
    report = running.report(by="country")
    assert (report["complete"], units(report), report["pending"]) == (True, [200, 200], ["buyers"])
    assert list(report["metrics"]["revenue"]["values"].values()) == [1, 3]
    assert list(report["metrics"]["buyers"]["values"].values()) == [None, None]
    assert "buyers is still being computed" in report["freshness"]
    assert "buyers" not in report["health"]["silent_metrics"]["detail"]
    assert (report["breakdown"]["segments"], report["breakdown"]["as_of"]) == ({}, None)
    page = running.server.admin.get("/experiments/trial?by=country").text
    assert "The breakdown is still being computed" in page and "No exposure has carried" not in page

    def printed(*options):
        command = "results", "trial", "--url", running.server.url, "--json", *options
        return json.loads(evenhand(*command, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN).stdout)

    assert printed("--wait", "0")["pending"] == ["buyers"]
    history.kill()
    assert printed()["metrics"]["buyers"]["values"] == {"control": 1, "treatment": 1}


def test_only_one_note_names_an_outlier_and_an_erasure_discards_it(running):
    time_ms = now_ms() - 30_000
    running.log(
        [
            ("exposure", BOT, time_ms, {"arms": ["trial:1:control"]}),
            ("purchase", BOT, time_ms, {"value": 1e6}),
        ]
    )
    eventually(lambda: f"among them '{BOT}'" in running.report()["health"]["outliers"]["detail"])
    assert notes_holding(running, BOT) == {UNIT_IDS}
    key = str(unit_key("user", BOT))
    assert (ANSWERS, "trial:1") in notes_holding(running, key)

    with running.stopped():
        ArchiveWriter(running.archive).erase("one", [int(key)], now_ms())
    assert read_heartbeat(running.store).erasures == 1
    assert not notes_holding(running, BOT) and (ANSWERS, "trial:1") not in notes_holding(running, key)
    eventually(lambda: running.report()["metrics"]["revenue"]["units"]["control"] == 200)
    assert BOT not in running.server.log


def test_a_damaged_file_shows_as_lost_events(running):
    with running.stopped():
        writer = ArchiveWriter(running.archive)
        writer.compact(force=True)
        file = running.archive.manifest().files[0]
        running.archive.storage.write(file.name, bytes(file.size_bytes))
    # A query is the first to read it.
    eventually(
        lambda: running.report(by="country")["health"]["lost_events"]["observed"]["events"] == file.records
    )
    assert scrape(running.server.admin)["evenhand_lost_events",] == file.records
    status = evenhand("status", "--url", running.server.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN).stdout
    assert f"{file.records:,} events" in status
