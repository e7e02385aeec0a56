import random
import re
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand_analysis.aggregates.measures import REPEAT_MS
from evenhand_service.pipeline.archive import dated, draft, repeats, schedule, sorting, writer
from evenhand_service.pipeline.archive.commits import Committer
from evenhand_service.pipeline.archive.files import EventFile
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.manifest import DatedFile
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.loss_log import Missing
from tests.service.pipeline.archive.logs import (
    DAY_MS,
    START_MS,
    Log,
    assert_tidy,
    claims,
    counted,
    expected,
    names,
    open_archive,
    random_records,
    record,
    rows_of,
    stored_rows,
    table_of,
    traces,
)

ROOT = Path(__file__).parents[4]
LOST = Missing(kind="lost", records=10, since_ms=1, until_ms=2)


def tens(log, count):
    return [log.append([record(seq) for seq in range(at, at + 10)])[0] for at in range(0, 10 * count, 10)]


def seqs(rows):
    return sorted(row["seq"] for row in rows)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_flushes_and_compactions_counts_the_same(archive, monkeypatch, seed):
    rng, log, records = random.Random(seed), Log(archive), random_records(seed, 150, units=3)
    monkeypatch.setattr(draft, "CHUNK_RECORDS", rng.choice([16, 1000]))
    monkeypatch.setattr(repeats, "JUDGED_RECORDS", 10 if seed == 0 else 1000)
    compactor = ArchiveWriter(archive)
    for end in range(25, 151, 25):
        log.append(records[end - 25 : end] + rng.sample(records[:end], 3), overlap=rng.choice([0, 0, 9]))
        assert counted(archive) == expected(records[:end])
        if rng.random() < 0.7 or end == 150:
            compactor.compact(force=True)
            assert sorted(claims(stored_rows(archive))) == expected(records[:end])
    assert_tidy(archive)
    manifest = archive.manifest()
    assert set(Counter((file.directory, file.partition) for file in manifest.files).values()) == {1}
    firsts = {}
    for _, scope, time_ms, _ in claims(records):
        if phase := scope.partition(" ")[2]:
            firsts[phase] = min(time_ms, firsts.get(phase, time_ms))
    assert manifest.first_exposures_ms == firsts
    for partition, own in log.records.items():
        compacted = manifest.compacted(partition)
        assert compacted.position == compacted.cursor.anchor == len(own)


def test_compaction_and_snapshots_work_on_s3_as_on_a_path(tmp_path, archive_location, namespace):
    archive, records = open_archive(tmp_path, archive_location, namespace), random_records(0, 60, days=2)
    log, compactor = Log(archive), ArchiveWriter(archive)
    log.append(records[:30])
    compactor.compact(force=True)
    log.append(records[30:])
    before = Snapshot(open_archive(tmp_path, archive_location, namespace))
    compactor.compact(force=True)
    assert names(archive, "replaced")
    assert sorted(claims(rows_of(before))) == counted(archive) == expected(records)
    assert_tidy(archive)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize(("apart_ms", "kept"), [(REPEAT_MS, [0]), (REPEAT_MS + 1, [0, 1, 2])])
def test_a_removed_repeat_still_makes_a_repeat_of_the_next(archive, order, apart_ms, kept):
    log, compactor = Log(archive), ArchiveWriter(archive)
    for seq, nth in enumerate(order):
        log.append([record(seq, id="x", time=START_MS + nth * apart_ms, value=nth)])
        compactor.compact(force=True)
    assert sorted(row["value"] for row in stored_rows(archive)) == kept


def test_an_exact_retry_rewrites_nothing(archive):
    log, compactor = Log(archive), ArchiveWriter(archive)
    log.append([record(0, id="x", source="b" * 16)])
    compactor.compact(force=True)
    files = archive.manifest().files
    log.append([record(0, id="x")])
    compactor.compact(force=True)
    assert (archive.manifest().files, archive.manifest().repeats) == (files, ())


def test_a_repeated_exposure_keeps_only_its_new_phases(archive):
    arms = [["a:1:x"], ["a:1:y", "b:1:x"], ["b:1:x"]]
    Log(archive).append([record(seq, type="exposure", id="r", arms=each) for seq, each in enumerate(arms)])
    ArchiveWriter(archive).compact(force=True)
    assert [(row["repeat"], row["arms"]) for row in stored_rows(archive)] == [
        (False, arms[0]),
        (True, arms[2]),
    ]


def test_the_inbox_is_due_by_files_by_records_and_by_age(archive, monkeypatch):
    log, compactor = Log(archive), ArchiveWriter(archive)
    for seq in range(schedule.DUE_FILES):
        assert not compactor.compact()
        log.append([record(seq)])
    assert compactor.compact()
    log.append([record(seq) for seq in range(100, 100 + schedule.DUE_RECORDS)])
    assert compactor.compact()
    log.append([record(10**6)])
    assert not compactor.compact()
    monkeypatch.setattr(writer, "now_ms", lambda: now_ms() + schedule.DUE_AFTER_MS)
    assert compactor.compact()
    assert_tidy(archive)


def test_a_long_inbox_is_compacted_in_steps(archive, monkeypatch):
    monkeypatch.setattr(writer, "STEP_RECORDS", 20)
    monkeypatch.setattr(schedule, "DUE_AFTER_MS", -1000)
    tens(Log(archive), 5)
    compactor, sizes = ArchiveWriter(archive), []
    while compactor.compact():
        sizes.append(len(stored_rows(archive)))
    assert sizes == [20, 40, 50]


def test_a_gap_is_passed_only_once_declared_and_a_file_put_back_is_recovered(archive):
    log, compactor = Log(archive), ArchiveWriter(archive)
    files = tens(log, 5)
    partition, lost = files[0].partition, EventFile(files[0].partition, 10, 30)
    for file in files[1:3]:
        archive.delete(file)
    archive.write_gap(files[1], LOST)
    compactor.compact(force=True)
    assert (compactor.needs_repair, seqs(stored_rows(archive))) == ({partition: 10}, list(range(10)))

    archive.write_gap(lost, LOST.model_copy(update={"records": 20}))
    compactor.compact(force=True)
    assert not compactor.needs_repair
    assert sum(each.records for each in Snapshot(archive).missing) == 20
    assert_tidy(archive)

    log.write(EventFile(partition, 5, 20))
    log.write(EventFile(partition, 15, 22, legacy=True))
    for _ in range(2):
        snapshot = Snapshot(archive)
        assert seqs(rows_of(snapshot)) == [*range(22), *range(30, 50)]
        assert sum(each.records for each in snapshot.missing) == 8
        compactor.compact()
        assert_tidy(archive)

    log.records[partition].append(record(50))
    log.write(EventFile(partition, 0, 51))
    for _ in range(2):
        snapshot = Snapshot(archive)
        assert (seqs(rows_of(snapshot)), snapshot.missing) == (list(range(51)), [])
        compactor.compact()
        assert_tidy(archive)


@pytest.mark.parametrize("damaged", [1, 2])
def test_a_damaged_inbox_file_is_set_aside_and_waits_for_repair(archive, damaged):
    log, compactor = Log(archive), ArchiveWriter(archive)
    file = tens(log, 3)[damaged]
    archive.write(file, archive.storage.read(file.name)[:-1])
    for _ in range(2):
        compactor.compact(force=True)
        assert compactor.needs_repair == {file.partition: file.start}
    assert names(archive, "set-aside") == [f"set-aside/{file.stem}.damaged"]
    log.write(file)
    compactor.compact(force=True)
    assert (compactor.needs_repair, seqs(stored_rows(archive))) == ({}, list(range(30)))


def test_trimming_deletes_whole_dates_and_keeps_them_out(archive):
    log, compactor = Log(archive), ArchiveWriter(archive)
    log.append([record(day, time=START_MS + day * DAY_MS + 5) for day in range(4)])
    compactor.compact(force=True)
    compactor.trim(START_MS + 2 * DAY_MS + 1000)
    compactor.trim(START_MS)
    log.append([record(4, time=START_MS + 2 * DAY_MS - 1), record(5, time=START_MS + 2 * DAY_MS)])
    for _ in range(2):
        snapshot = Snapshot(archive)
        assert (seqs(rows_of(snapshot)), snapshot.missing) == ([2, 3, 5], [])
        compactor.compact(force=True)
    assert archive.manifest().trimmed_before_ms == START_MS + 2 * DAY_MS
    assert_tidy(archive)


@pytest.mark.parametrize("killed", [False, True])
def test_trimming_leaves_no_replaced_file_of_its_dates_and_keeps_the_others(archive, monkeypatch, killed):
    log, compactor = Log(archive), ArchiveWriter(archive)
    for seq in (0, 2):
        log.append([record(seq, item="expired"), record(seq + 1, item="kept", time=START_MS + DAY_MS)])
        compactor.compact(force=True)
    root = Path(archive.storage.root)
    assert traces(root / "replaced", "expired")
    kept = traces(root / "replaced", "kept")
    if killed:
        with monkeypatch.context() as patch, pytest.raises(AttributeError):
            patch.delattr(Committer, "_retire")
            compactor.trim(START_MS + DAY_MS)
        ArchiveWriter(archive)
    else:
        compactor.trim(START_MS + DAY_MS)
    assert not traces(root, "expired")
    assert kept and traces(root / "replaced", "kept") == kept


def test_a_file_is_sorted_keeps_large_types_apart_and_names_no_unit_in_its_footer(archive, monkeypatch):
    monkeypatch.setattr(dated, "LARGE_TYPE_RECORDS", 20)
    monkeypatch.setattr(dated, "GROUP_RECORDS", 50)
    monkeypatch.setattr(draft, "CHUNK_RECORDS", 32)
    rng = random.Random(0)
    types = ["a"] * 3 + ["b"] * 4 + ["click"] * 330 + ["d"] * 5 + ["é"] * 90
    rng.shuffle(types)
    Log(archive).append(
        [record(n, type=kind, unit=f"person-{rng.randrange(9)}") for n, kind in enumerate(types)]
    )
    ArchiveWriter(archive).compact(force=True)
    for file in archive.manifest().files:
        groups = list(archive.read_dated(file))
        whole = pa.concat_tables(groups).select(["type", "unit_key", "time"])
        assert whole.equals(whole.sort_by([(name, "ascending") for name in whole.column_names]))
        for kinds in (set(group["type"].to_pylist()) for group in groups):
            assert len(kinds) == 1 or not kinds & {"click", "é"}
        assert max(map(len, groups)) <= 70
        assert "person" not in repr(pq.read_metadata(archive.storage.uri(file.name)).to_dict())
    assert seqs(stored_rows(archive)) == list(range(len(types)))


def test_a_merge_holds_a_bounded_part_of_a_unit_that_has_most_records():
    rng, read, written = random.Random(1), 0, []

    def stream(first):
        nonlocal read
        units = ["bot" if rng.random() < 0.9 else f"u{n}" for n in range(500)]
        rows = [
            record(first + n, unit=unit, time=START_MS + rng.randrange(50)) for n, unit in enumerate(units)
        ]
        [(_, table)] = sorting.by_date(with_keys(table_of(rows)))
        for start in range(0, 500, 10):
            read += 10
            yield table[start : start + 10]

    for table in sorting.merge([stream(first) for first in (0, 500, 1000)], 10):
        assert read - sum(map(len, written)) <= 3 * 20
        written.append(table)
    whole = pa.concat_tables(written)
    assert sorted(whole["seq"].to_pylist()) == list(range(1500))
    assert whole.equals(whole.sort_by([("unit_key", "ascending"), ("time", "ascending")]))


@pytest.mark.parametrize("batch", [5, 400, 25_000])
def test_a_day_of_compactions_leaves_few_files_and_little_rewriting(batch):
    def file(records):
        fields = {"partition": 0, "size_bytes": 0, "checksum": "", "position": 0, "records": records}
        return DatedFile(name=f"events/d/{rng.random()}", first_ms=START_MS, last_ms=START_MS, **fields)

    def merge(now):
        nonlocal files, rewritten
        while group := next(schedule.merges(files, now, backlog=False), None):
            files = [*(each for each in files if each not in group), file(sum(f.records for f in group))]
            rewritten += files[-1].records

    rng, files, most, rewritten = random.Random(0), [], 0, 0
    for _ in range(720):
        files.append(file(batch))
        merge(START_MS)
        most = max(most, len(files))
    assert most <= 35
    assert rewritten <= 720 * (2 * batch + schedule.SMALL_RECORDS / 4)
    merge(START_MS + 2 * DAY_MS)
    assert len(files) == 1
    files.append(file(1))
    merge(START_MS + 2 * DAY_MS)
    assert len(files) == (1 if batch == 5 else 2)
    merge(START_MS + 9 * DAY_MS)
    assert len(files) == 1


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_frozen_archive_migrates_and_the_manuals_queries_agree(tmp_path, stored):
    shutil.copytree(ROOT / "tests/system/stored" / stored / "archive", tmp_path / "archive")
    archive = open_archive(tmp_path)
    released = f"""SELECT type, count(*) FROM (SELECT DISTINCT ON (source, seq) *
        FROM read_parquet('{archive.storage.root}/events/*/*.parquet', union_by_name = true)) GROUP BY type"""
    counts, before = sorted(duckdb.sql(released).fetchall()), counted(archive)
    assert ArchiveWriter(archive).compact()
    assert_tidy(archive)
    assert counted(archive) == before
    assert b'"format": 5' in archive.storage.read("archive.json")
    query = re.search("```sql\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.S)[1]
    for each in (released, query.replace("ARCHIVE/NAMESPACE", archive.storage.root)):
        assert sorted(duckdb.sql(each).fetchall()) == counts
