"""The maintenance thread, stepped by hand, with the test in the place of the nodes and the consumers."""

import errno
from contextlib import ExitStack, closing

import pytest

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_service.history import erasures as erasure_steps
from evenhand_service.history import maintenance, retention
from evenhand_service.history.maintenance import Maintenance
from evenhand_service.history.stored_results import StoredResults
from evenhand_service.pipeline.archive import schedule
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state import archive_status, erasures, history_status
from evenhand_service.state.archive_status import read_archive_status
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.erasures import ErasureRequest, Node, read_progress
from evenhand_service.state.partition_status import DOCUMENT, MANIFEST_CHANGED, REPAIRS, Status
from evenhand_service.state.stores import StoreUnavailable, open_store
from tests.service.pipeline.archive.logs import (
    DAY_MS,
    PARTITIONS,
    Log,
    assert_tidy,
    names,
    open_archive,
    record,
)
from tests.support.traces import traces
from tests.support.waiting import eventually

UNIT = "forget-me-please"
RUNNING = "layers: {ranking: {experiments: {x: {traffic: 1, arms: [{name: a}, {name: b}]}}}}\n"
NOW_MS = now_ms()
TODAY_MS = NOW_MS - NOW_MS % DAY_MS


class Site:
    def __init__(self, directory, stack):
        self.directory, self._stack = directory, stack
        self.settings = Settings(data_dir=directory, partitions=PARTITIONS)
        self.store = stack.enter_context(closing(open_store(self.settings)))
        self.config_sync = ConfigSync(self.settings, self.store)
        self.archive = open_archive(directory)
        self.log, self._seq = Log(self.archive), 0
        self.maintenance = self.start()

    def start(self):
        started = Maintenance(self.settings, self.store, self.config_sync, open_archive(self.directory))
        return self._stack.enter_context(closing(started))

    def step(self, *others):
        for each in others or [self.maintenance]:
            for task in each._tasks:
                task.due_at = 0
            each.step()

    def apply(self, text, days_ago=0, config_sync=None):
        time_ms = NOW_MS - days_ago * DAY_MS
        return (config_sync or self.config_sync).commit(
            lambda current: edits.apply(current, load_config(text), author="a", now_ms=time_ms)
        )

    def send(self, days_ago, unit="u1", **options):
        """An event at the start of each of those dates."""
        seqs = range(self._seq, self._seq + len(days_ago))
        self._seq = seqs.stop
        times = (TODAY_MS - days * DAY_MS for days in days_ago)
        return self.log.append(
            [record(n, unit=unit, time=t) for n, t in zip(seqs, times, strict=True)], **options
        )

    def age(self, days):
        self.send(range(days))
        ArchiveWriter(self.archive).compact(force=True)

    def oldest(self):
        self.step()
        return (TODAY_MS - read_archive_status(self.store).first_ms) // DAY_MS

    def put(self, kind, key, note):
        self.store.put_note(kind, key, note.model_dump_json().encode())

    def publish(self, partition, **fields):
        position = len(self.log.records[partition])
        status = Status(
            **{"position": position, "version": 1, "as_of_ms": now_ms() + 60_000, "lag": 0} | fields
        )
        self.store.publish(
            partition, position, "w", {DOCUMENT: status.model_dump_json().encode()}, whole=True
        )

    def request(self, unit=UNIT):
        self.put(erasures.REQUESTS, (asked := ErasureRequest.of("user", [unit], None, now_ms())).id, asked)
        return asked.id

    def awaited(self, id):
        self.step()
        return read_progress(self.store, id).waiting_for


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "RECHECK_S", 0)
    monkeypatch.setattr(retention, "now_ms", lambda: NOW_MS)
    with ExitStack() as stack:
        yield Site(tmp_path, stack)


@pytest.mark.parametrize("restarting", [False, True])
def test_an_erasure_waits_for_each_party_in_turn_and_names_it(site, restarting):
    def awaited():
        if restarting:
            site.maintenance = site.start()
        return site.awaited(id)

    site.apply(RUNNING)
    site.send([3, 2], UNIT)
    site.send([3])
    site.put(erasures.NODES, "embedded", Node(host="here", seen_ms=now_ms()))
    id = site.request()
    assert awaited() == "the consumer to archive the journal"
    site.put(erasures.NODES, "embedded", Node(host="here", seen_ms=now_ms(), cleared={id}))
    site.publish(0, as_of_ms=NOW_MS)
    assert awaited() == "the consumers of partitions 0, 1 to read the latest events"

    [in_memory] = site.send([1], UNIT, write=False)
    site.publish(0), site.publish(1)
    assert (
        awaited()
        == f"the consumer of partition {in_memory.partition} to write the latest events to the archive"
    )
    assert site.archive.manifest().erasures == ()
    site.log.write(in_memory)
    announced = site.store.note(*MANIFEST_CHANGED)
    assert awaited() == "the consumers of partitions 0, 1 to apply the erasure"
    assert site.store.note(*MANIFEST_CHANGED) != announced

    # A consumer that has not heard of the erasure yet archives a late event.
    site.send([5], UNIT)
    site.publish(0, erasures=1)
    assert awaited() == "the consumer of partition 1 to apply the erasure"
    site.publish(1, erasures=1)
    assert awaited() == "the history process to end its queries and drop its cached results"
    site.store.put_note("history", "report", UNIT.encode())
    site.store.drop_note("history", "report")
    assert traces(UNIT, site.directory)

    site.put(*history_status.HEARTBEAT, history_status.Heartbeat(erasures=1, released_erasures=1))
    assert awaited() is None
    done = read_progress(site.store, id)
    assert (done.done, done.records, site.store.note_keys(erasures.REQUESTS)) == (True, 3, set())
    assert traces(UNIT, site.directory) == []
    assert read_archive_status(site.store).events == 1


def test_a_later_request_is_not_finished_by_the_steps_of_an_earlier_one(site, monkeypatch):
    site.send([1], "second")
    first = site.request()
    assert site.awaited(first) == "the history process to end its queries and drop its cached results"
    second = site.request("second")
    assert site.awaited(second).startswith("an earlier erasure, which awaits the history process")
    site.put(*history_status.HEARTBEAT, history_status.Heartbeat(erasures=1, released_erasures=1))
    assert site.awaited(first) is None
    assert site.awaited(second) == "the history process to end its queries and drop its cached results"
    assert read_progress(site.store, second).records == 1

    monkeypatch.setattr(erasure_steps, "KEEP_MS", -1)
    site.step()
    assert site.store.note_keys(erasures.PROGRESS) == {second}


def test_an_emptied_store_does_not_pass_for_one_whose_nodes_have_all_cleared_their_journals(site):
    site.put(erasures.NODES, "embedded", Node(host="here", seen_ms=0))
    id = site.request()
    assert site.awaited(id) == "the consumer to archive the journal"
    site.store.drop_note(erasures.NODES, "embedded")
    site.store.drop_note(erasures.REQUESTS, id)
    site.step(), site.step()
    assert site.archive.manifest().erasures == ()


def test_a_failing_erasure_says_why_and_holds_up_no_other_task(site, monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    site.age(30)
    site.apply("retention: 10d")
    site.publish(0), site.publish(1)
    id = site.request()
    with monkeypatch.context() as patch:
        patch.setattr(ArchiveWriter, "erase", fail)
        assert site.awaited(id).endswith("will be tried again: no space left")
        assert site.oldest() == 10
        assert read_archive_status(site.store).errors == {"Erasing units": "no space left"}
    assert site.awaited(id).endswith("to apply the erasure")
    assert read_archive_status(site.store).errors == {}


def test_nothing_is_trimmed_by_default_and_then_whole_dates_go_and_none_reads_as_lost(site):
    site.age(60)
    site.apply("layers: {}")
    assert (site.oldest(), read_archive_status(site.store).trimmed_before_ms) == (59, None)
    site.apply("retention: 30d")
    assert site.oldest() == 30
    status = read_archive_status(site.store)
    assert (status.events, status.trimmed_before_ms) == (31, TODAY_MS - 30 * DAY_MS)
    assert Snapshot(site.archive).missing == []


def test_a_phase_keeps_its_events_and_history_until_its_results_are_stored(site):
    site.age(100)
    site.apply(RUNNING + "retention: 1d", days_ago=10)
    assert site.oldest() == 10 + 84
    ended = site.apply("retention: 1d", days_ago=9)
    assert site.oldest() == 10 + 84
    StoredResults(site.archive).save(ended.phase("x"), {})
    assert site.oldest() == 1


@pytest.fixture
def step_at(site, monkeypatch):
    """Starts a process whose clock is some days ahead. Gives the same for the date that it has trimmed to."""

    def step(days):
        with monkeypatch.context() as patch:
            for module in (retention, maintenance):
                patch.setattr(module, "now_ms", lambda: NOW_MS + days * DAY_MS)
            site.step(site.start())
        return (site.archive.manifest().trimmed_before_ms - TODAY_MS) // DAY_MS

    return step


def test_a_clock_that_leaps_ahead_for_less_than_a_day_trims_nothing_more(site, step_at):
    site.age(40)
    site.apply("retention: 30d")
    days = [0, 3650, 3650, 0, 3651, 20, 0, 1, 2]
    assert list(map(step_at, days)) == [-30] * 7 + [-29, -28]
    assert Snapshot(site.archive).records == 29


def test_retention_follows_a_day_behind_a_server_that_seldom_runs(site, step_at):
    site.apply("retention: 30d")
    assert list(map(step_at, [0, 7, 14, 21, 22])) == [-30, -30, -23, -16, -8]


def test_events_are_kept_again_once_a_clock_that_ran_ahead_is_corrected(site, step_at):
    site.age(3)
    site.apply("retention: 30d")
    assert step_at(3650) == 3620
    assert step_at(-10_000) == 3620
    site.send([0])
    assert step_at(0) == 0
    ArchiveWriter(site.archive).compact(force=True)
    assert Snapshot(site.archive).records == 1


def fill_disk(site, monkeypatch):
    """From now on, the archive can take only as much as it gives up."""

    def used_bytes():
        return sum(entry.size_bytes for entry in site.archive.storage.list(recursive=True))

    def write_if_room(storage, name, data):
        if used_bytes() + len(data) > size_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(storage, name, data)

    size_bytes, write = used_bytes(), Storage.write
    monkeypatch.setattr(Storage, "write", write_if_room)


@pytest.mark.parametrize("restarting", [False, True])
def test_retention_frees_a_disk_that_has_no_room_for_a_manifest(site, monkeypatch, restarting):
    site.age(30)
    site.apply("layers: {}")
    site.step()
    fill_disk(site, monkeypatch)
    site.apply("retention: 10d")
    site.maintenance = site.start() if restarting else site.maintenance
    site.step()
    assert (site.oldest(), read_archive_status(site.store).errors) == (10, {})
    assert Snapshot(site.archive).missing == []
    assert_tidy(site.archive)


def test_a_full_disk_gives_up_the_replaced_files_so_that_compaction_goes_on(site, monkeypatch):
    for _ in range(3):
        site.age(10)
    site.step()
    site.send([0])
    fill_disk(site, monkeypatch)
    monkeypatch.setattr(schedule, "DUE_FILES", 1)
    assert names(site.archive, "replaced")
    site.step()
    site.step()
    assert (names(site.archive, "inbox"), read_archive_status(site.store).events) == ([], 31)


def test_a_stale_config_trims_nothing(site, monkeypatch):
    def down():
        raise StoreUnavailable("down")

    site.age(60)
    site.apply("retention: 10d")
    site.apply("retention: 50d", config_sync=ConfigSync(site.settings, site.store))
    with monkeypatch.context() as patch:
        patch.setattr(site.store, "head", down)
        assert site.oldest() == 59
    assert site.oldest() == 59
    assert site.oldest() == 50


def test_a_fenced_process_leaves_its_rival_alone_until_that_falls_silent(site, monkeypatch):
    def claims():
        return len(list(site.directory.rglob("*.claim")))

    monkeypatch.setattr(maintenance, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(archive_status, "SILENT_MS", 1000)
    site.step()
    rival, until_ms = site.start(), now_ms() + 2500
    eventually(lambda: site.step(rival, site.maintenance) or now_ms() > until_ms)
    assert claims() == 2
    rival.close()
    eventually(lambda: site.step() or claims() == 3)


def test_a_hole_in_the_inbox_asks_its_consumer_for_one_repair(site):
    site.send([1], write=False)
    [file] = site.send([1])
    site.step()
    asked = site.store.notes(REPAIRS)
    assert list(asked) == [str(file.partition)]
    site.step()
    assert site.store.notes(REPAIRS) == asked
    assert read_archive_status(site.store).uncompacted_files == 1


def test_a_damaged_file_is_named(site):
    site.age(2)
    name = site.archive.manifest().files[0].name
    site.archive.storage.write(name, site.archive.storage.read(name)[::-1])
    site.step()
    status = read_archive_status(site.store)
    assert (status.damaged_files, status.events) == ((name,), 1)
