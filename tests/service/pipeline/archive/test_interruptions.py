"""A writer is killed, or frozen while another works, at each call that it makes to the storage."""

import itertools
import shutil
import threading
from contextlib import suppress

import pytest

from evenhand_service.pipeline.archive import erasing
from evenhand_service.pipeline.archive.writer import ArchiveWriter, Fenced
from tests.service.pipeline.archive.logs import (
    DAY_MS,
    START_MS,
    Log,
    assert_tidy,
    counted,
    expected,
    import_of,
    keys_of,
    open_archive,
    record,
    traces,
)

GONE = "forget-me"
STORED = [
    record(0, id="x", time=START_MS + DAY_MS),
    record(1, unit=GONE),
    record(2, unit=GONE, time=START_MS + DAY_MS + 7),
]
WAITING = [record(3, id="x"), record(4, time=START_MS + DAY_MS)]
IMPORTED = [record(5), WAITING[1]]
LATER = [record(6, time=START_MS + DAY_MS + 9)]
ALL = STORED + WAITING

OPERATIONS = {
    "compact": (lambda writer: writer.compact(force=True), ALL),
    "import": (lambda writer: writer.add_import("i", import_of(IMPORTED)), [*ALL, IMPORTED[0]]),
    "erase": (lambda writer: writer.erase("e", keys_of(GONE), START_MS), [STORED[0], *WAITING]),
    "trim": (lambda writer: writer.trim(START_MS + DAY_MS), [STORED[0], STORED[2], WAITING[1]]),
}


class Killed(BaseException):
    pass


def interrupt(archive, at, action):
    """Calls `action(first)` before each call from the one numbered `at` on. Returns a list of those calls."""
    calls, late, lock = itertools.count(), [], threading.Lock()

    def wrap(method):
        def call(*args, **options):
            with lock:
                if next(calls) >= at:
                    late.append(method)
                    action(len(late) == 1)
            return method(*args, **options)

        return call

    for name in ("list", "open", "write", "delete", "move"):
        setattr(archive.storage, name, wrap(getattr(archive.storage, name)))
    return late


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Fresh copies of one archive, each with a log that goes on from it."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(erasing, "BATCH_RECORDS", 1)
    log = Log(open_archive(tmp_path / "seed"))
    log.append(STORED)
    ArchiveWriter(log.archive).compact(force=True)
    log.append(WAITING)

    def each():
        for at in itertools.count():
            shutil.copytree(tmp_path / "seed/archive", tmp_path / f"{at}/archive")
            own = Log(open_archive(tmp_path / str(at)))
            own.records.update({partition: list(records) for partition, records in log.records.items()})
            yield at, tmp_path / str(at), own

    return each()


def assert_done(name, directory, records):
    archive = open_archive(directory)
    assert counted(archive) == expected(records)
    assert_tidy(archive)
    manifest = archive.manifest()
    assert [each.records for each in manifest.imports] == ([1] if name == "import" else [])
    erasures = [(each.records, each.until_ms) for each in manifest.erasures]
    assert erasures == ([(2, STORED[2]["time"])] if name == "erase" else [])
    assert not manifest.unfinished_erasures
    assert bool(traces(directory, GONE)) == (name != "erase")


@pytest.mark.parametrize("error", [Killed, pytest.param(OSError, marks=pytest.mark.calibrate)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_writer_that_is_killed_or_fails_loses_and_doubles_nothing(copies, name, error):
    operate, after = OPERATIONS[name]

    def fail(first):
        if first or error is Killed:
            raise error

    for at, directory, log in copies:
        writer, late = None, interrupt(archive := open_archive(directory), at, fail)
        with suppress(error):
            operate(writer := ArchiveWriter(archive))
        if not late:
            break
        if name != "erase":
            assert counted(log.archive) in (expected(ALL), expected(after)), at
        if error is Killed or writer is None:
            writer = ArchiveWriter(log.archive)
        operate(writer)
        writer.compact(force=True)
        assert_done(name, directory, after)
    assert at > 15


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_writer_that_wakes_after_another_has_worked_harms_nothing(copies, name):
    operate, after = OPERATIONS[name]
    for at, directory, log in copies:
        writers = []

        def take_over(first, log=log, writers=writers):
            if first:
                writers.append(writer := ArchiveWriter(log.archive))
                operate(writer)
                log.append(LATER)
                writer.compact(force=True)

        late = interrupt(archive := open_archive(directory), at, take_over)
        with suppress(Fenced):
            writers.append(woken := ArchiveWriter(archive))
            operate(woken)
        if not late:
            break
        assert counted(log.archive) == expected(after + LATER), at
        survivors = []
        for writer in writers:
            with suppress(Fenced):
                writer.compact(force=True)
                writer.scrub()
                survivors.append(writer)
        assert len(survivors) == 1
        assert_done(name, directory, after + LATER)
    assert at > 15


def test_a_snapshot_is_whole_wherever_a_compaction_overtakes_it(copies):
    for at, directory, log in copies:

        def compact(first, log=log):
            if first:
                ArchiveWriter(log.archive).compact(force=True)

        late = interrupt(archive := open_archive(directory), at, compact)
        assert counted(archive) == expected(ALL)
        if not late:
            break
    assert at > 4
