import orjson
import pytest

from evenhand_service.pipeline.archive.files import VanishedFile
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from tests.service.pipeline.archive.logs import (
    DAY_MS,
    START_MS,
    Log,
    assert_tidy,
    counted,
    expected,
    import_of,
    keys_of,
    names,
    open_archive,
    random_records,
    record,
    rows_of,
    stored_rows,
    traces,
)

GONE = "forget-me"


def with_gone(records):
    return [
        each | {"unit": GONE, "dimensions": [f"who={GONE}"]} if each["unit"] == "u0" else each
        for each in records
    ]


def others(records):
    return [each for each in records if each["unit"] != GONE]


def test_an_erased_unit_leaves_no_trace_and_cannot_come_back(tmp_path, archive_location, namespace):
    archive = open_archive(tmp_path, archive_location, namespace)
    log, writer, records = Log(archive), ArchiveWriter(archive), with_gone(random_records(0, 120, days=3))
    for start in (0, 30):
        log.append(records[start : start + 30])
        writer.compact(force=True)
    log.append(records[60:90])
    rows = [row for row in rows_of(Snapshot(archive)) if row["unit"] == GONE]
    assert traces(tmp_path, GONE)

    erasure = writer.erase("../e 1", keys_of(GONE, "nobody"), START_MS + 3 * DAY_MS)
    assert (erasure.records, archive.manifest().erasures) == (len(rows), (erasure,))
    assert not traces(tmp_path, GONE)
    assert not names(archive, "replaced")
    assert counted(archive) == expected(others(records[:90]))
    assert writer.erase("../e 1", keys_of(GONE, "nobody"), 0) == erasure

    log.append(records[90:])
    assert counted(archive) == expected(others(records))
    writer.compact(force=True)
    assert writer.add_import("i", import_of([each for each in records if each["unit"] == GONE])).records == 0
    assert counted(archive) == expected(others(records))
    assert not traces(tmp_path, GONE)
    assert_tidy(archive)


def test_only_files_with_the_unit_are_rewritten_and_its_later_events_count(archive):
    log, writer = Log(archive), ArchiveWriter(archive)
    ahead = record(1, unit=GONE, time=START_MS + DAY_MS + 500)
    log.append([record(0), ahead])
    writer.compact(force=True)
    [untouched] = [file for file in archive.manifest().files if file.first_ms == START_MS]
    assert writer.erase("e", keys_of(GONE), START_MS + DAY_MS).until_ms == ahead["time"]
    assert archive.manifest().files == (untouched,)
    log.append([ahead | {"seq": 2}, ahead | {"seq": 3, "time": ahead["time"] + 1}])
    writer.compact(force=True)
    assert sorted(row["seq"] for row in stored_rows(archive)) == [0, 3]


def test_set_aside_damaged_and_blocked_files_lose_the_unit_too(archive, tmp_path):
    log, writer = Log(archive), ArchiveWriter(archive)
    log.append([record(0, unit=GONE), record(1, unit=GONE, time=START_MS + DAY_MS)])
    writer.compact(force=True)
    damaged = archive.manifest().files[0]
    archive.storage.write(damaged.name, GONE.encode())
    [hole] = log.append([record(2, unit=GONE)])
    archive.write(hole, GONE.encode())
    log.append([record(3, unit=GONE), record(4, unit=GONE, unit_type="device")])
    kept = [b"noise", orjson.dumps(record(0)), b"forget-men"]
    lines = [b'{"unit":"forget\\u002dme","ty', b"user=forget-me&x", orjson.dumps(record(0, unit=GONE))]
    archive.write_set_aside(hole, lines + kept)

    assert writer.erase("e", keys_of(GONE), START_MS).records == 2
    assert archive.storage.read(f"set-aside/{hole.stem}.txt").splitlines() == kept
    snapshot = Snapshot(archive)
    assert [row["unit_type"] for row in rows_of(snapshot)] == ["device"]
    assert [each.records for each in snapshot.missing] == [1, 1]
    assert sorted(path.parts[-3] for path in traces(tmp_path / "archive", GONE)) == ["inbox", "set-aside"]

    archive.write_set_aside(hole, lines)
    writer.compact(force=True)
    assert not names(archive, "set-aside")


def test_a_snapshot_from_before_an_erasure_does_not_fetch_the_unit_after_it(archive):
    writer = ArchiveWriter(archive)
    Log(archive).append([record(0, unit=GONE)])
    writer.compact(force=True)
    snapshot = Snapshot(archive)
    writer.erase("e", keys_of(GONE), START_MS)
    with pytest.raises(VanishedFile):
        rows_of(snapshot)


@pytest.mark.parametrize(
    ("line", "held"),
    [
        (b'{"unit_type":"user","unit":"u1","time":20}', True),
        (b'{"unit_type":"user","unit":"u1","time":21}', False),
        (b'{"unit_type":"device","unit":"u1","time":5}', False),
        (b'{"unit": "u1", "ti', True),
        (b'{"unit": 7}', True),
        (b'{"unit":"u10","item":"u1"}', False),
        (b'{"unit":"\xff\\ud800"}', False),
        (b"", False),
    ],
)
def test_a_tombstone_knows_a_line_by_its_unit_and_time(line, held):
    assert Tombstones([(keys_of("u1", "7"), 10), (keys_of("u1"), 20)]).holds(line) == held


def test_an_erased_units_dimension_is_left_in_no_dictionary(archive):
    rows = [record(n, unit=unit, dimensions=[f"email={unit}"]) for n, unit in enumerate([GONE, *"abcdefgh"])]
    Log(archive).append([*rows, record(9, unit="a")])
    (writer := ArchiveWriter(archive)).compact(force=True)
    writer.erase("e", keys_of(GONE), START_MS)
    tables = [table for file in archive.manifest().files for table in archive.read_dated(file, coded=True)]
    chunks = [chunk for table in tables for chunk in table["dimensions"].chunks]
    assert sorted(text for chunk in chunks for text in chunk.values.dictionary.to_pylist()) == [
        f"email={unit}" for unit in "abcdefgh"
    ]
    assert [row["dimensions"] for row in stored_rows(archive) if row["unit"] == "a"] == [["email=a"], None]


def test_an_erasure_is_in_the_manifest_before_its_first_file_is_read(archive, monkeypatch):
    Log(archive).append([record(0, unit=GONE)])
    (writer := ArchiveWriter(archive)).compact(force=True)
    fetch, begun = archive.copies.fetch, []

    def fetching(*args):
        begun.append(len(archive.manifest().unfinished_erasures))
        return fetch(*args)

    monkeypatch.setattr(archive.copies, "fetch", fetching)
    writer.erase("e", keys_of(GONE), START_MS)
    assert begun == [1]
