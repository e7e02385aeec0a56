"""A backup is consistent and always usable, and a restore gives back all of it but what was erased since."""

import gzip
import itertools
import json
import os
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.history import erasure_sources
from evenhand_service.history.backup import back_up
from evenhand_service.history.backup_files import BackupFiles, Content
from evenhand_service.history.installation import unserved
from evenhand_service.history.repair import repair
from evenhand_service.history.restore import read_index, restore
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.results import lasting_notes
from evenhand_service.results.reports import MONITOR_STATE
from evenhand_service.state import erasures, loss_log
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store
from tests.service.history.offline_site import CONFIG, NOW_MS, Offline, clicks, intercepting, quiet, survives
from tests.support.evenhand import evenhand

COMPACTED, IN_INBOX = clicks(range(6)), clicks(range(6), days_ago=[0])
EVENTS = Counter(COMPACTED + IN_INBOX)
RESULTS = "results/tower-1.json.gz"


@pytest.fixture
def live(tmp_path):
    live = Offline(tmp_path / "live").configure()
    live.add(COMPACTED)
    live.consume(IN_INBOX)
    live.archive.storage.write(RESULTS, gzip.compress(b"{}"))
    return live


@pytest.fixture
def place(tmp_path):
    return BackupFiles(str(tmp_path / "backup"))


@pytest.fixture
def restored(tmp_path, place):
    numbers = itertools.count()

    def restored(later=(), target=None):
        target = target or Offline(tmp_path / f"restored-{next(numbers)}")
        with unserved(target.settings):
            restore(place, read_index(place), target.settings, later, quiet)
        return target

    return restored


def backup(live, place, **options):
    with live.site() as site:
        return back_up(site, place, 60, quiet, **options)


def repaired(live, place):
    with live.site() as site:
        return repair(site, place, read_index(place), quiet)


def rot(storage, name):
    """Flips a bit, and keeps the size and the time of modification."""
    path = Path(storage.uri(name))
    data, before = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 20] ^= 0x80
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def without(unit):
    return Counter(event for event in EVENTS if event[1] != unit)


def units_in(directory):
    tables = map(pq.ParquetFile, Path(directory).rglob("*.parquet"))
    return {unit for table in tables for unit in table.read(["unit"])["unit"].to_pylist()}


def test_everything_that_cannot_be_recomputed_comes_back(live, place, restored):
    live.configure(CONFIG + "\ndimensions: [country]")
    live.archive.storage.write("set-aside/partition=00/0-1.txt", b"not a record\n")
    lost = loss_log.Missing(kind="lost", records=3, since_ms=1, until_ms=2)
    with closing(open_store(live.settings)) as store:
        store.put_note(MONITOR_STATE, "tower:1", b'{"alarms": {}}')
        store.put_note(lasting_notes.WEBHOOK_SENT, "tower:1", b"1")
        store.put_note(loss_log.NOTE_KIND, "lost-a", lost.model_dump_json().encode())
        backlog = lost.model_copy(update={"kind": "backlog"})
        store.put_note(loss_log.NOTE_KIND, "backlog-a", backlog.model_dump_json().encode())
        history = list(ConfigSync(live.settings, store).history())
    backup(live, place)
    new = restored(target=Offline(live.settings.data_dir.with_name("new"), partitions=12))
    assert new.events() == EVENTS
    for name in (RESULTS, "set-aside/partition=00/0-1.txt"):
        assert new.archive.storage.read(name) == live.archive.storage.read(name)
    with closing(open_store(new.settings)) as store:
        config_sync = ConfigSync(new.settings, store)
        assert (list(config_sync.history()), config_sync.partitions()) == (history, 2)
        assert store.note(MONITOR_STATE, "tower:1") == b'{"alarms": {}}'
        assert store.note(lasting_notes.WEBHOOK_SENT, "tower:1") == b"1"
        assert loss_log.read_missing(store) == {"lost-a": lost}


def test_a_later_backup_copies_only_what_changed_and_drops_an_erased_unit(live, place, restored):
    first = backup(live, place)
    assert (first.copied_files, backup(live, place).copied_files) == (first.files, 0)
    live.consume(more := clicks([7], days_ago=[0]))
    assert backup(live, place).copied_files == 1
    live.erase("u1")
    backup(live, place)
    assert "u1" not in units_in(place.location)
    new = restored()
    assert new.events() == without("u1") + Counter(more)
    assert new.add(COMPACTED).erased == 2


@pytest.mark.parametrize("erasing", [False, True])
def test_the_archive_may_change_before_any_read(live, place, restored, monkeypatch, tmp_path, erasing):
    """At each point in turn, the inbox is compacted, and with `erasing` files are replaced with no grace."""
    monkeypatch.setattr("evenhand_service.history.backup_files._THREADS", 1)
    for point in itertools.count():
        shutil.copytree(live.settings.data_dir, tmp_path / str(point))
        own, reads = Offline(tmp_path / str(point)), itertools.count()

        def change(storage, _, own=own, reads=reads, point=point):
            if storage.root != place.storage.root and next(reads) == point:
                own.erase("u1") if erasing else ArchiveWriter(own.archive).compact(force=True)

        shutil.rmtree(place.location, ignore_errors=True)
        with own.site() as site, intercepting(monkeypatch, change, ["read"]):
            done = back_up(site, place, 60, quiet)
        if next(reads) <= point:
            break
        new = restored()
        assert not done.damaged_files
        assert new.events() == (without("u1") if new.archive.manifest().erasures else EVENTS)
    assert point > 8


def test_a_backup_that_is_killed_leaves_the_earlier_or_the_later(
    live, place, restored, monkeypatch, tmp_path
):
    backup(live, place)
    shutil.copytree(place.location, tmp_path / "earlier")
    live.erase("u1")
    seen = []
    for changes in itertools.count():
        shutil.rmtree(place.location)
        shutil.copytree(tmp_path / "earlier", place.location)
        finished = survives(monkeypatch, changes, lambda: backup(live, place))
        seen.append([EVENTS, without("u1")].index(restored().events()))
        if finished:
            break
    assert seen == sorted(seen) and seen.count(0) > 1 and seen.count(1) > 1


def test_a_restore_that_is_killed_cannot_be_consumed_and_can_be_repeated(
    live, place, restored, monkeypatch, tmp_path
):
    backup(live, place)
    live.erase("u1")
    later = erasure_sources.of_place(str(live.settings.data_dir), live.settings, "evenhand")
    for changes in itertools.count(1, 3):
        target = Offline(tmp_path / str(changes))
        if survives(monkeypatch, changes, lambda: restored(later, target)):  # noqa: B023
            break
        with pytest.raises(InvalidInput):
            target.archive.pin(2)
        assert restored(later, target).events() == without("u1")
    assert changes > 15
    assert "u1" not in units_in(target.settings.data_dir)


def test_erasures_come_from_a_later_backup_and_from_requests_under_way(live, place, restored, tmp_path):
    def request(unit):
        asked = erasures.ErasureRequest.of("user", [unit], None, NOW_MS)
        with closing(open_store(live.settings)) as store:
            store.put_note(erasures.REQUESTS, asked.id, asked.model_dump_json().encode())

    request("u0")
    backup(live, place)
    live.erase("u1")
    request("u2")
    backup(live, later := BackupFiles(str(tmp_path / "later")))
    new = restored(erasure_sources.of_place(later.location, live.settings, "evenhand"))
    assert units_in(new.settings.data_dir) == {"u3", "u4", "u5"}
    assert new.add(COMPACTED).erased == 6
    with pytest.raises(InvalidInput, match="neither a complete backup nor an archive"):
        erasure_sources.of_place(str(tmp_path / "nothing"), live.settings, "evenhand")


def test_a_damaged_backup_restores_nothing_and_the_next_backup_mends_it(live, place, restored, tmp_path):
    backup(live, place)
    rot(place.storage, Content.listed(file := live.archive.manifest().files[0]).name)
    with pytest.raises(InvalidInput, match=f"Nothing was restored: .*{file.name}"):
        restored(target=(target := Offline(tmp_path / "new")))
    assert [path.name for path in target.settings.data_dir.iterdir()] == ["serve.lock"]
    place.storage.delete(Content.listed(live.archive.manifest().files[1]).name)
    assert (backup(live, place).copied_files, backup(live, place, verify=True).copied_files) == (1, 1)
    rot(place.storage, "index.json")
    assert restored(target=target).events() == EVENTS
    rot(place.storage, "index.json.copy")
    with pytest.raises(InvalidInput, match="cannot be used"):
        restored()


def test_damage_in_the_archive_never_replaces_a_sound_copy(live, place, restored, tmp_path):
    backup(live, place)
    archive = live.archive
    names = sorted([archive.manifest().files[0].name, archive.files(0)[0].name, RESULTS])
    for name in names:
        Path(archive.storage.uri(name)).write_bytes(b"damaged")
    assert backup(live, BackupFiles(str(tmp_path / "other"))).damaged_files == names
    assert not backup(live, place).damaged_files
    assert restored().events() == EVENTS


def test_a_sound_copy_of_a_damaged_file_does_not_bring_back_an_erased_unit(live, place, restored):
    backup(live, place)
    file = live.archive.manifest().files[0]
    unit = next(live.archive.read_dated(file))["unit"][0].as_py()
    rot(live.archive.storage, file.name)
    live.erase(unit)
    assert backup(live, place).repairable_files == [file.name]
    assert repaired(live, place).repaired == [file.name]
    for each in (restored(), live):
        assert each.events() == without(unit)
        assert unit not in units_in(each.settings.data_dir)


def test_a_repair_puts_back_only_what_is_damaged_or_missing(live, place):
    erasure = live.erase("u1")
    live.consume(more := clicks(range(7, 12), days_ago=[0]))
    backup(live, place)
    assert not repaired(live, place).repaired
    archive, storage = live.archive, live.archive.storage
    first, second, *_ = (file.name for file in archive.manifest().files)
    rot(storage, first)
    missing = [second, archive.files(0)[0].name, RESULTS]
    for name in (*missing, *(entry.name for entry in storage.list("erasures"))):
        storage.delete(name)
    done = repaired(live, place)
    assert set(done.repaired) == {first, *missing, f"the keys of erasure {erasure.id}"}
    assert live.events() == without("u1") + Counter(more)
    live.add(clicks([20], days_ago=[90]))
    storage.delete(newer := min(live.archive.manifest().files, key=lambda file: file.first_ms).name)
    done = repaired(live, place)
    assert (done.repaired, done.not_in_backup) == ([], [newer])


def test_what_is_refused(live, place, tmp_path):
    def refusal(*arguments):
        return evenhand(*arguments, status=1).stderr

    here, new = ("--data-dir", live.settings.data_dir), ("--data-dir", tmp_path / "new")
    assert "no complete backup" in refusal("restore", place.location, *new)
    assert "No embedded server has used" in refusal("backup", place.location, *new)
    assert "inside the archive" in refusal("backup", live.archive.storage.uri("copy"), *here)
    backup(live, place)
    assert "is not empty" in refusal("restore", place.location, *here)
    assert "is not empty" in refusal("restore", place.location, *here, "--archive", tmp_path / "archive")
    other = Offline(tmp_path / "other").configure()
    with pytest.raises(InvalidInput, match="another service"):
        backup(other, place)
    with pytest.raises(InvalidInput, match="another service"):
        repaired(other, place)
    (live.settings.journal_root / "source").mkdir()
    with pytest.raises(InvalidInput, match="did not stop cleanly"):
        backup(live, place)
    done = evenhand("restore", place.location, *new, "--json")
    assert "No later erasures were given" in done.stderr
    assert json.loads(done.stdout)["erasures_given"] is False
