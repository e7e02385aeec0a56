import os
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive, EventFile, chain
from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.runtime.settings import Settings
from tests.service.pipeline.archive.logs import record


@pytest.fixture
def archive(tmp_path):
    return Archive(Settings(data_dir=tmp_path))


def encoded(start, end):
    table = pa.Table.from_pylist([{"source": "s", "seq": seq} for seq in range(start, end)], SCHEMA)
    return parquet.encode([table], parquet.Cursor(anchor=end, opened_ms=start))


def put(archive, *ranges):
    for start, end in ranges:
        archive.write(EventFile(0, start, end), encoded(start, end))


def replay(archive):
    high_water_marks = HighWaterMarks()
    tables = (table for file in chain(archive.files(0)) for table in archive.read(file).tables())
    return [seq for table in tables for seq in high_water_marks.admit(table)["seq"].to_pylist()]


def test_overlapping_files_replay_each_record_once(archive):
    put(archive, (0, 10), (0, 4), (5, 20), (6, 8), (20, 25))
    assert replay(archive) == list(range(25))


def test_what_a_killed_writer_left_is_swept_but_not_what_a_live_one_is_writing(archive, tmp_path):
    put(archive, (0, 10))
    [directory] = tmp_path.glob("archive/*/inbox/*")
    for name in (".old.partial", ".new.partial"):
        (directory / name).touch()
    os.utime(directory / ".old.partial", (0, 0))
    ArchiveWriter(archive)
    assert [path.name for path in directory.glob(".*")] == [".new.partial"]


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
        newer.setattr(parquet, "FORMAT", 6)
        newer.setattr("evenhand_service.pipeline.archive.files.FORMAT", 6)
        put(archive, (0, 1))
        archive.pin(4)
    for use in (lambda: replay(archive), lambda: archive.pin(4)):
        with pytest.raises(NewerFormat, match=r"format 6.*Upgrade"):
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
    new["properties"] = '{"surface":"search"}'
    new["propensities"] = ["rankers:1:b=0.125"]
    rows = [record(seq) | (new if seq >= 5 else {}) for seq in range(10)]
    whole = pa.Table.from_pylist(rows, SCHEMA)
    for seq in range(10):
        table, sink = whole.slice(seq, 1), pa.BufferOutputStream()
        metadata = {"evenhand.format": "1", "evenhand.cursor": "{}"}
        pq.write_table(table.drop_columns(list(new)).replace_schema_metadata(metadata), sink)
        data = sink.getvalue().to_pybytes() if seq < 5 else parquet.encode([table], parquet.Cursor())
        archive.write(EventFile(0, seq, seq + 1), data)
    return whole


@pytest.mark.parametrize("coded", [False, True])
def test_files_of_both_formats_read_whole(archive, coded):
    whole = put_both_formats(archive)
    tables = [table for file in chain(archive.files(0)) for table in archive.read(file).tables(coded=coded)]
    assert pa.concat_tables(table.cast(SCHEMA) for table in tables).equals(whole)


def test_files_of_both_formats_are_compacted_together_with_every_column(archive):
    whole = put_both_formats(archive)
    ArchiveWriter(archive).compact(force=True)
    [file] = archive.manifest().files
    assert pa.concat_tables(archive.read_dated(file, SCHEMA.names)).equals(whole)


@pytest.mark.parametrize("archive_location", ["s3"], indirect=True)
def test_an_object_that_is_deleted_once_it_is_open_counts_as_gone(archive_location, namespace, tmp_path):
    storage = Storage(archive_location, namespace)
    real = storage._fs

    def open_then_delete(path):
        file = real.open_input_file(path)
        real.delete_file(path)
        return file

    storage._fs = SimpleNamespace(open_input_file=open_then_delete, get_file_info=real.get_file_info)
    for read in (storage.read, storage.open, lambda name: storage.download(name, tmp_path / "copy")):
        Storage(archive_location, namespace).write("inbox", b"events")
        with pytest.raises(FileNotFoundError):
            read("inbox")
