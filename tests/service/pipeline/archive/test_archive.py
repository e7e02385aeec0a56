import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.pipeline.archive import compaction, parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile, VanishedFile, chain
from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.runtime.settings import Settings


@pytest.fixture
def archive(tmp_path):
    return Archive(Settings(data_dir=tmp_path))


def encoded(start, end):
    table = pa.Table.from_pylist([{"source": "s", "seq": seq} for seq in range(start, end)], SCHEMA)
    return parquet.encode([table], parquet.Cursor(anchor=end, opened_ms=start))


def put(archive, *ranges):
    for start, end in ranges:
        archive.write(EventFile(0, start, end), encoded(start, end))


def ranges(archive):
    return sorted((file.start, file.end) for file in archive.files(0))


def replay(archive):
    high_water_marks = HighWaterMarks()
    tables = (table for file in chain(archive.files(0)) for table in archive.read(file).tables())
    return [seq for table in tables for seq in high_water_marks.admit(table)["seq"].to_pylist()]


def tens(first, last):
    return [(start, start + 10) for start in range(first, last, 10)]


def test_overlapping_files_replay_each_record_once(archive):
    put(archive, (0, 10), (0, 4), (5, 20), (6, 8), (20, 25))
    assert replay(archive) == list(range(25))


def test_compaction_leaves_one_file_with_no_duplicates_and_the_cursor_to_go_on(archive_location, namespace):
    archive = Archive(Settings(archive=archive_location, namespace=namespace))
    put(archive, *tens(10, 100), (15, 35), (11, 12))
    compaction.compact(archive, 0)
    with pytest.raises(VanishedFile):
        archive.read(EventFile(0, 10, 20))
    [file] = archive.files(0)
    contents = archive.read(file)
    assert (file.start, file.end) == (10, 100)
    assert pa.concat_tables(contents.tables())["seq"].to_pylist() == list(range(10, 100))
    assert contents.cursor == parquet.Cursor(anchor=100, opened_ms=10)


def test_compaction_never_hides_a_gap(archive):
    put(archive, *tens(0, 80), *tens(90, 170))
    compaction.compact(archive, 0)
    assert ranges(archive) == [(0, 80), (90, 170)]


def test_a_compaction_cut_short_changes_nothing_and_is_finished_later(archive):
    put(archive, *tens(30, 80), (0, 80))
    assert replay(archive) == list(range(80))
    compaction.compact(archive, 0)
    assert ranges(archive) == [(0, 80)]


def test_a_damaged_file_is_set_aside_and_stops_only_one_compaction(archive, tmp_path):
    put(archive, *tens(0, 100))
    archive.write(EventFile(0, 10, 20), encoded(10, 20)[:-1])
    with pytest.raises(parquet.DamagedFile):
        compaction.compact(archive, 0)
    compaction.compact(archive, 0)
    assert ranges(archive) == [(0, 10), (20, 100)]
    [kept] = tmp_path.glob("archive/*/set-aside/*/*.damaged")
    assert kept.read_bytes() == encoded(10, 20)[:-1]


def test_what_a_killed_writer_left_is_swept_but_not_what_a_live_one_is_writing(archive, tmp_path):
    put(archive, (0, 10))
    [directory] = tmp_path.glob("archive/*/inbox/*")
    for name in (".old.partial", ".new.partial"):
        (directory / name).touch()
    os.utime(directory / ".old.partial", (0, 0))
    compaction.compact(archive, 0)
    assert [path.name for path in directory.glob(".*")] == [".new.partial"]


def test_a_month_of_small_flushes_leaves_few_files_and_little_rewriting():
    files, most, rewritten = [], 0, 0
    flushes, size = 30 * 24 * 30, 20_000
    for number in range(flushes):
        files.append(EventFile(0, number, number + 1, size))
        while run := compaction.choose(files):
            merged = EventFile(0, run[0].start, run[-1].end, sum(file.size_bytes for file in run))
            files = chain([*files, merged])
            rewritten += merged.size_bytes
        most = max(most, len(files))
    assert most < 40
    assert rewritten < 10 * flushes * size


def test_no_damaged_byte_gives_wrong_records():
    data = encoded(0, 50)
    detected = 0
    for offset in range(len(data)):
        damaged = data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :]
        try:
            tables = list(parquet.Contents("file", damaged).tables())
        except (parquet.DamagedFile, NewerFormat):
            detected += 1
        else:
            assert pa.concat_tables(tables).equals(next(parquet.Contents("file", data).tables())), offset
    assert detected


def test_a_file_or_an_archive_of_a_newer_format_is_refused(archive, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(parquet, "FORMAT", 4)
        newer.setattr("evenhand_service.pipeline.archive.files.FORMAT", 4)
        put(archive, (0, 1))
        archive.pin(4)
    for use in (lambda: replay(archive), lambda: archive.pin(4)):
        with pytest.raises(NewerFormat, match=r"format 4.*Upgrade"):
            use()


def test_an_archive_refuses_another_number_of_partitions(archive):
    archive.pin(4)
    archive.pin(4)
    with pytest.raises(InvalidInput, match="has 4 partitions, but the store has 12"):
        archive.pin(12)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1/x", "s3://key:hidden@bucket/x?region=here&colour=red"])
def test_a_bad_archive_url_is_explained_without_its_key(url):
    with pytest.raises(InvalidInput, match=r"EVENHAND_ARCHIVE.*s3://BUCKET") as raised:
        Archive(Settings(archive=url))
    assert "hidden" not in str(raised.value)


def put_both_formats(archive):
    """Ten files, of which the first five are as format 1 wrote them."""
    new = {"linked_arms": ["grid:1:wide"], "other_unit_types": ["device"], "lengths": [0, 3]}
    rows = [{"source": "s", "seq": seq, "type": "click"} | (new if seq >= 5 else {}) for seq in range(10)]
    whole = pa.Table.from_pylist(rows, SCHEMA)
    for seq in range(10):
        table, sink = whole.slice(seq, 1), pa.BufferOutputStream()
        metadata = {"evenhand.format": "1", "evenhand.cursor": "{}"}
        pq.write_table(table.drop_columns(list(new)).replace_schema_metadata(metadata), sink)
        data = sink.getvalue().to_pybytes() if seq < 5 else parquet.encode([table], parquet.Cursor())
        archive.write(EventFile(0, seq, seq + 1), data)
    return whole


@pytest.mark.parametrize("coded", [False, True])
def test_files_of_both_formats_read_whole_before_and_after_they_are_merged(archive, coded):
    whole = put_both_formats(archive)
    for files in (10, 1):
        assert len(archive.files(0)) == files
        tables = [
            table for file in chain(archive.files(0)) for table in archive.read(file).tables(coded=coded)
        ]
        assert pa.concat_tables(table.cast(SCHEMA) for table in tables).equals(whole)
        compaction.compact(archive, 0)
