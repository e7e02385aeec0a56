"""The history process's parts, driven by hand over the archive that a real server left."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

import pytest

from evenhand.config.loading import load_config
from evenhand.protocol.records import unit_key
from evenhand.versions import edits
from evenhand_service.history.answering import heartbeats, runners, views
from evenhand_service.history.answering.engines import OnDemand
from evenhand_service.history.answering.scheduler import Scheduler
from evenhand_service.history.duckdb_engine import DuckDBEngine, Interrupted
from evenhand_service.history.engine import open_engine
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.results.queries import Query
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.history_answers import ANSWERS, decode
from evenhand_service.state.history_status import REQUESTS
from evenhand_service.state.history_unit_ids import UNIT_IDS, WANTED, read_unit_ids
from evenhand_service.state.partition_status import MANIFEST_CHANGED
from tests.chaos.process_control import repeatedly
from tests.service.results.aged import DAY_MS, Site, config, visits
from tests.support.evenhand import Server
from tests.support.waiting import eventually

TESTS = Path(__file__).parents[2]


@pytest.fixture
def archived(site):
    site.apply(config(), now_ms() - 60_000)
    site.log(visits(now_ms() - 50_000))
    site.start()
    eventually(lambda: site.values("revenue") == (1, 3))
    assert site.server.stop() == 0
    site.store.drop_note(ANSWERS, "trial:1")
    return site


@pytest.fixture
def scheduling(archived):
    tasks = []

    def start():
        tasks.extend(
            (
                scheduler := Scheduler(
                    archived.settings, archived.store, archived.config_sync, archived.archive
                )
            ).tasks()
        )
        return scheduler

    yield start
    for task in tasks:
        task.stop(10)


@pytest.mark.parametrize("query", ["summarize", "look_up"])
def test_a_query_in_flight_cannot_write_back_what_an_erasure_discarded(
    archived, scheduling, monkeypatch, query
):
    key, store, real = unit_key("user", "control-0"), archived.store, getattr(runners, query)
    entered, erased, written = threading.Event(), threading.Event(), []

    def slow(*arguments, **options):
        found = real(*arguments, **options)
        entered.set()
        erased.wait(60)
        return found

    put_note = store.put_note
    monkeypatch.setattr(store, "put_note", lambda *note: written.append(note) or put_note(*note))
    monkeypatch.setattr(runners, query, slow)
    store.put_note(*((WANTED, str(key), b"trial:1") if query == "look_up" else (REQUESTS, "trial:1", b"1")))
    scheduler = scheduling()
    assert entered.wait(60)
    ArchiveWriter(archived.archive).erase("one", [key], now_ms())
    store.put_note(*MANIFEST_CHANGED, b"one")
    eventually(lambda: scheduler.heartbeats.last.erasures == 1)
    assert scheduler.heartbeats.last.released_erasures == 0, "the query still holds the old files"
    written.clear()
    erased.set()
    eventually(lambda: scheduler.heartbeats.last.released_erasures == 1)
    if query == "look_up":
        eventually(lambda: read_unit_ids(store, 1).ids == {str(key): None})
        assert not any(b"control-0" in note[2] for note in written if note[:2] == UNIT_IDS)
    else:
        eventually(lambda: store.note(ANSWERS, "trial:1"))
        answers = [
            decode(value)[name] for kind, name, value in written if (kind, name) == (ANSWERS, "trial:1")
        ]
        assert {each.parts[0].summary.exposed.arms["control"].units for each in answers} == {199}


def test_a_failed_query_that_nobody_asks_for_again_leaves_the_heartbeat(tmp_path):
    site, now_s = Site(tmp_path), time.monotonic()
    beats = heartbeats.Heartbeats(site.archive, site.store, views.Views(site.archive, site.store))
    beats.failing |= {"recent": now_s - 60, "forgotten": now_s - heartbeats.FORGOTTEN_S - 1}
    with closing(site.store):
        beats.step()
    assert beats.last.failing == ("recent",)


def test_a_runner_gives_way_between_shards_to_a_more_urgent_one(archived, monkeypatch):
    monkeypatch.setattr("evenhand_service.pipeline.archive.snapshot.SHARD_RECORDS", 1)
    urgent = runners.Runner(OnDemand(archived.settings))
    patient = runners.Runner(OnDemand(archived.settings), [urgent])
    version, snapshot, order = archived.config_sync.current, Snapshot(archived.archive), []
    query, begun = Query(version, version.phase("trial")), threading.Event()

    def summarize(engine, pausing, spec, measures, clock_ms, **options):
        for _ in pausing.shards(0, now_ms()):
            order.append(clock_ms)
            if order == ["patient"]:
                pool.submit(urgent.summarize, snapshot, query, {}, "urgent", whole=False)
                begun.wait(60)
            elif order == ["patient", "urgent"]:
                begun.set()
                threading.Event().wait(0.3)

    monkeypatch.setattr(runners, "summarize", summarize)
    with ThreadPoolExecutor(1) as pool:
        patient.summarize(snapshot, query, {}, "patient", whole=False)
    assert order == ["patient", "urgent", "urgent", "patient"]


@pytest.mark.parametrize(("extra", "first"), [({}, "newer"), ({"retention": "400d"}, "older")])
def test_with_retention_the_oldest_results_are_stored_first(site, extra, first):
    for days_ago, names in ((50, ["older"]), (40, ["newer"]), (30, [])):
        site.apply(config(names=names, extra=extra), now_ms() - days_ago * DAY_MS)
    site.start()
    paths = eventually(lambda: len(found := site.stored_files()) == 2 and found)
    assert min(paths, key=lambda path: path.stat().st_mtime_ns).name.startswith(first)


def test_the_overview_lists_a_phase_that_ended_under_format_1(tmp_path):
    shutil.copytree(TESTS / "system" / "stored" / "format-1", tmp_path / "data")
    with Server(tmp_path / "data") as server:

        def ended():
            listings = server.admin.get("/v1/experiments").json()["experiments"]
            (found,) = (each["results"] for each in listings if each["status"] == "halted")
            return found and found["units"] and found

        assert eventually(ended)["decision"] == "hold"


def test_stored_results_of_format_1_open_and_match_their_phase():
    """The file is never made again. A change to `Summary` or to the fingerprint must keep this passing."""
    answers = decode((Path(__file__).parent / "stored-results-1.json.gz").read_bytes())
    version = edits.apply(None, load_config(config()), author="test", now_ms=1_700_000_000_000)
    version = edits.apply(
        version, load_config(config(status="stopped")), author="test", now_ms=1_700_086_400_000
    )
    for by in (None, "country"):
        query = Query(version, version.phase("trial"), by)
        assert query.is_answered(answers[query.key]) and answers[query.key].fingerprint == query.fingerprint
    assert answers["trial:1"].parts[0].summary.exposed.arms["treatment"].events["purchase"].sum == 600


def test_in_a_large_archive_a_new_metric_does_not_wait_for_a_slow_query(archived, scheduling, monkeypatch):
    monkeypatch.setattr("evenhand_service.history.answering.scheduler.SMALL_RECORDS", 0)
    store, real, entered, released = archived.store, runners.breakdown, threading.Event(), threading.Event()

    asked = []

    def breakdown(engine, snapshot, spec, measures, *arguments, **options):
        asked.append(list(measures))
        entered.set()
        released.wait(120)
        return real(engine, snapshot, spec, measures, *arguments, **options)

    def measures(key):
        parts = decode(note)[key].parts if (note := store.note(ANSWERS, key)) else ()
        return {measure for part in parts for measure in part.measures}

    monkeypatch.setattr(runners, "breakdown", breakdown)
    scheduling()
    eventually(lambda: measures("trial:1"))
    store.put_note(REQUESTS, "trial:1/by/country", b"1")
    assert entered.wait(60)
    archived.apply(config(metrics={"buyers": {"any": "purchase"}}))
    try:
        eventually(lambda: "any:purchase::" in measures("trial:1"))
        assert not measures("trial:1/by/country")
    finally:
        released.set()
    eventually(lambda: "sum:purchase::" in measures("trial:1/by/country"))
    assert asked[0] == ["ratio:click/exposure:1000.0:"], "the primary comes first, by itself"
    eventually(lambda: measures("trial:1/by/country"))


def test_in_a_large_archive_a_reader_does_not_wait_for_a_phase_that_has_just_ended(
    archived, scheduling, monkeypatch
):
    monkeypatch.setattr("evenhand_service.history.answering.scheduler.SMALL_RECORDS", 0)
    monkeypatch.setattr("evenhand_service.history.answering.background.Background.step", lambda *_: None)
    store, real, entered, released = archived.store, runners.summarize, threading.Event(), threading.Event()

    def summarize(*arguments, whole, **options):
        if whole:
            entered.set()
            released.wait(120)
        return real(*arguments, whole=whole, **options)

    monkeypatch.setattr(runners, "summarize", summarize)
    scheduling()
    eventually(lambda: store.note(ANSWERS, "trial:1"))
    archived.apply(config(status="stopped"))
    try:
        assert entered.wait(60)
        store.put_note(REQUESTS, "trial:1/by/country", b"1")
        eventually(lambda: store.note(ANSWERS, "trial:1/by/country"))
    finally:
        released.set()
    eventually(lambda: any(part.whole for part in decode(store.note(ANSWERS, "trial:1"))["trial:1"].parts))


def test_no_members_are_on_the_disk_once_an_erasure_is_released(archived, monkeypatch):
    scheduler = Scheduler(archived.settings, archived.store, archived.config_sync, archived.archive)
    monkeypatch.setattr("evenhand_service.history.stored_members.MIN_RECORDS", 1)
    (writer := ArchiveWriter(archived.archive)).compact(force=True)
    version, root = archived.config_sync.current, archived.settings.members_root
    query = Query(version, version.phase("trial"))
    later_ms = now_ms() + 2 * DAY_MS
    scheduler._quick.summarize(Snapshot(archived.archive), query, query.all_measures, later_ms, whole=False)
    assert list(root.glob("*/*"))
    writer.erase("one", [unit_key("user", "control-0")], now_ms())
    scheduler.heartbeats.step()
    assert (scheduler.heartbeats.last.released_erasures, list(root.glob("*/*"))) == (1, [])


def test_a_runner_gives_way_within_a_shard(archived):
    urgent = runners.Runner(OnDemand(archived.settings))
    patient, snapshot = runners.Runner(OnDemand(archived.settings), [urgent]), Snapshot(archived.archive)
    with (
        patient.running(snapshot) as (engine, pausing),
        ThreadPoolExecutor(1) as pool,
        engine.reading(next(pausing.shards(0, now_ms()))),
    ):
        with urgent.running(snapshot):
            counted = pool.submit(engine.store, "copied", "select seq from events")
            assert not wait([counted], 0.3).done
        assert counted.result() == 800


def test_a_long_statement_is_interrupted_for_a_more_urgent_runner_and_run_again(archived, monkeypatch):
    urgent = runners.Runner(OnDemand(archived.settings))
    patient, snapshot = runners.Runner(OnDemand(archived.settings), [urgent]), Snapshot(archived.archive)
    queries = iter(["select sum(hash(range)) from range(1000000000000)", "select count(*) as n from events"])
    real, engines = DuckDBEngine.batches, []

    def batches(engine, *_, **__):
        engines.append(engine)
        return real(engine, next(queries))

    monkeypatch.setattr(DuckDBEngine, "batches", batches)
    with (
        patient.running(snapshot) as (engine, pausing),
        ThreadPoolExecutor(1) as pool,
        engine.reading(next(pausing.shards(0, now_ms()))),
    ):
        counted = pool.submit(list, engine.batches(""))
        eventually(lambda: engines and not wait([counted], 1).done)
        with urgent.running(snapshot):
            eventually(lambda: patient.paused_s)
            assert not counted.done()
        assert [batch.to_pylist() for batch in counted.result()] == [[{"n": 800}]]


def test_a_pair_of_threads_waits_as_long_as_one(archived, monkeypatch):
    monkeypatch.setattr(runners, "_LONGEST_PAUSE_FOR_FIRST_S", 1)
    urgent = runners.Runner(OnDemand(archived.settings))
    patient, snapshot = runners.Runner(OnDemand(archived.settings), [urgent]), Snapshot(archived.archive)
    with patient.running(snapshot) as (_, pausing), ThreadPoolExecutor(2) as pool:
        next(pausing.shards(0, now_ms()))
        with urgent.running(snapshot):
            began = time.monotonic()
            list(pool.map(patient._pause, [snapshot] * 2))
            assert time.monotonic() - began >= 1


def test_a_shard_is_interrupted_only_once(archived):
    with (
        open_engine(archived.settings) as engine,
        repeatedly(engine.interrupt, 0.001),
        engine.reading(next(Snapshot(archived.archive).shards())),
    ):
        query = "select count(*) as n from range(20000000) where hash(range) + 1 > 0"
        with pytest.raises(Interrupted):
            list(engine.batches(query))
        assert [batch.to_pylist() for batch in engine.batches(query)] == [[{"n": 20_000_000}]]


def test_a_paused_query_ends_when_an_erasure_comes(archived, monkeypatch):
    monkeypatch.setattr(runners, "_LONGEST_PAUSE_FOR_FIRST_S", 600)
    scheduler = Scheduler(archived.settings, archived.store, archived.config_sync, archived.archive)
    version, snapshot = archived.config_sync.current, Snapshot(archived.archive)
    query = Query(version, version.phase("trial"))
    with ThreadPoolExecutor(1) as pool, scheduler._quick.running(snapshot):
        paused = pool.submit(scheduler._unasked.summarize, snapshot, query, {}, now_ms(), whole=False)
        eventually(lambda: scheduler._unasked.paused_s)
        ArchiveWriter(archived.archive).erase("one", [unit_key("user", "control-0")], now_ms())
        scheduler.heartbeats.step()
        assert isinstance(paused.exception(60), heartbeats.Erased)


def test_a_query_waits_for_compaction_rather_than_hold_a_long_inbox_in_memory(archived, monkeypatch):
    monkeypatch.setattr(views, "MAX_INBOX_RECORDS", 100)
    own = views.Views(archived.archive, archived.store)
    with pytest.raises(views.NotReady, match="being compacted"):
        own.current()
    ArchiveWriter(archived.archive).compact(force=True)
    assert own.current().snapshot.records == 800
