import gc
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand_service.pipeline.archive import snapshot as snapshots
from evenhand_service.pipeline.archive.dated import open_coded
from evenhand_service.pipeline.archive.snapshot import Snapshot
from tests.service.pipeline.archive.logs import (
    START_MS,
    Log,
    counted,
    expected,
    random_records,
    record,
    rows_of,
)


@pytest.mark.parametrize("in_memory_bytes", [0, snapshots.IN_MEMORY_BYTES])
@pytest.mark.parametrize("seed", range(3))
def test_the_tail_has_no_redeliveries_or_repeats(archive, monkeypatch, seed, in_memory_bytes):
    monkeypatch.setattr(snapshots, "IN_MEMORY_BYTES", in_memory_bytes)
    log, records = Log(archive), random_records(seed, 300)
    for start in range(0, 300, 100):
        log.append(records[start : start + 100], overlap=7)
        assert counted(archive) == expected(records[: start + 100])
    snapshot = Snapshot(archive)
    assert snapshot.positions == {partition: len(own) for partition, own in log.records.items()}
    assert snapshot.latest_ms == max(each["time"] for each in records)
    assert not snapshot.missing


def test_opening_a_file_leaves_no_garbage_for_the_collector(tmp_path):
    pq.write_table(pa.table({"type": ["click"]}), path := str(tmp_path / "events.parquet"))
    open_coded(path).close()
    gc.collect()
    open_coded(path).close()
    assert gc.collect() == 0


def test_an_empty_archive_has_no_shards(archive):
    snapshot = Snapshot(archive)
    assert (list(snapshot.shards()), snapshot.records, snapshot.positions) == ([], 0, {0: 0, 1: 0})


def test_gaps_and_damaged_inbox_files_are_missing_and_nothing_is_moved(archive):
    log = Log(archive)
    files = [log.append([record(seq) for seq in range(at, at + 10)])[0] for at in range(0, 40, 10)]
    archive.delete(files[1])
    archive.write(files[3], b"not Parquet")
    snapshot = Snapshot(archive)
    assert [row["seq"] for row in rows_of(snapshot)] == [*range(10), *range(20, 30)]
    assert [each.records for each in snapshot.missing] == [10, 10]
    assert len(archive.files(files[0].partition)) == 3


def test_a_phases_first_exposure_may_be_in_either_list_of_arms(archive):
    exposures = [{"linked_arms": ["a:1:x"]}, {"arms": ["a:1:y", "a:2:x"]}, {"arms": ["a:2:y"]}]
    Log(archive).append([record(seq, type="exposure", **each) for seq, each in enumerate(exposures)])
    firsts = list(map(Snapshot(archive).first_exposure_ms, ["a:1", "a:2", "a:3"]))
    assert firsts == [START_MS, START_MS + 1, None]


def test_an_inbox_file_is_read_once_for_all_snapshots(archive, monkeypatch):
    log, reads, read = Log(archive), [], archive.read
    monkeypatch.setattr(archive, "read", lambda file: reads.append(file.start) or read(file))
    for seq in range(3):
        log.append([record(seq)])
        assert len(counted(archive)) == seq + 1
    assert reads == [0, 1, 2]


def test_what_consumers_import_does_not_load_duckdb():
    modules = ", ".join(f"evenhand_service.pipeline.archive.{name}" for name in ("files", "tombstones"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('duckdb' in sys.modules)"], check=True
    )
