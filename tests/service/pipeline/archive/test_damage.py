import os
from contextlib import suppress
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from evenhand_service.pipeline.archive import commits, local_copies, scrubbing
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from tests.service.pipeline.archive.logs import (
    DAY_MS,
    START_MS,
    Log,
    assert_tidy,
    counted,
    expected,
    keys_of,
    names,
    open_archive,
    random_records,
    record,
    rows_of,
    traces,
)


def flip(archive, name, offset=30, *, silently=False):
    path = Path(archive.storage.uri(name))
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if silently else 1)))
    return data


def damaged(archive):
    return [file.name for file in archive.manifest().files if file.damaged]


@pytest.fixture
def filled(archive):
    log, writer = Log(archive), ArchiveWriter(archive)
    log.append(records := random_records(0, 60, days=3))
    writer.compact(force=True)
    writer.scrub()
    return log, writer, records


@pytest.mark.parametrize("harm", [flip, lambda archive, name: archive.storage.delete(name)])
def test_a_harmed_file_is_never_read_counts_as_lost_and_is_taken_back(archive, filled, harm, tmp_path):
    log, writer, records = filled
    file = archive.manifest().files[0]
    data = archive.storage.read(file.name)
    harm(archive, file.name)
    with pytest.raises(DamagedFile, match=file.name):
        list(open_archive(tmp_path).read_dated(file))
    with pytest.raises(DamagedFile, match=file.name):
        counted(archive)
    assert [each.records for each in Snapshot(archive).missing] == [file.records]
    writer.scrub()
    assert damaged(archive) == [file.name]

    more = [each | {"seq": each["seq"] + 60} for each in random_records(1, 60, days=3)]
    log.append(more)
    writer.compact(force=True)
    assert damaged(archive) == [file.name]
    archive.storage.write(file.name, data)
    writer.scrub()
    assert (damaged(archive), Snapshot(archive).missing) == ([], [])
    assert counted(archive) == expected(records + more)
    assert_tidy(archive)


def test_compaction_marks_a_damaged_file_rather_than_merge_it(archive):
    log, writer = Log(archive), ArchiveWriter(archive)
    log.append([record(0)])
    writer.compact(force=True)
    flip(archive, name := archive.manifest().files[0].name)
    log.append([record(1)])
    writer.compact(force=True)
    assert (damaged(archive), [row["seq"] for row in rows_of(Snapshot(archive))]) == ([name], [1])


def test_silent_damage_is_found_within_a_day_a_bounded_amount_at_a_time(archive, filled, monkeypatch):
    _, writer, _ = filled
    manifest = archive.manifest()
    flip(archive, manifest.files[0].name, silently=True)
    assert not writer.scrub()
    assert not damaged(archive)
    monkeypatch.setattr(scrubbing, "now_ms", lambda: now_ms() + DAY_MS)
    monkeypatch.setattr(scrubbing, "STEP_BYTES", 1)
    steps = 1
    while writer.scrub():
        steps += 1
    assert (steps, damaged(archive)) == (len(manifest.files + manifest.repeats), [manifest.files[0].name])


def test_a_file_put_back_after_an_erasure_loses_the_unit(archive, tmp_path):
    writer = ArchiveWriter(archive)
    Log(archive).append([record(0, unit="forget-me")])
    writer.compact(force=True)
    data = flip(archive, name := archive.manifest().files[0].name)
    writer.erase("e", keys_of("forget-me"), START_MS)
    archive.storage.write(name, data)
    writer.scrub()
    assert (archive.manifest().files, traces(tmp_path, "forget-me")) == ((), [])


def test_a_damaged_manifest_has_a_copy_and_never_reads_as_empty(archive, filled, tmp_path):
    _, writer, records = filled
    first, copy = (name for name in names(archive, "manifests") if ".json" in name)
    flip(archive, first, 200)
    assert counted(open_archive(tmp_path)) == expected(records)
    flip(archive, copy, 5)
    before = names(archive, "events")
    for _ in range(2):
        with pytest.raises(DamagedFile, match="manifest"):
            open_archive(tmp_path).manifest()
        for name in (first, copy):
            archive.storage.delete(name)
    writer.scrub()
    assert counted(open_archive(tmp_path)) == expected(records)

    for name in names(archive, "manifests"):
        archive.storage.delete(name)
    with pytest.raises(DamagedFile, match="manifest is missing"):
        ArchiveWriter(open_archive(tmp_path))
    assert names(archive, "events") == before


def test_replaced_files_go_after_a_while_and_a_shard_keeps_its_own(archive, monkeypatch, tmp_path):
    log, writer = Log(archive), ArchiveWriter(archive)
    log.append([record(0)])
    writer.compact(force=True)
    [shard] = Snapshot(archive).shards()
    log.append([record(1)])
    writer.compact(force=True)
    writer.scrub()
    assert names(archive, "replaced")
    monkeypatch.setattr(commits, "now_ms", lambda: now_ms() + commits.KEEP_REPLACED_MS + 1000)
    writer.scrub()
    assert not names(archive, "replaced")
    [path] = map(Path, shard.paths)
    assert path.exists()
    del shard
    assert not list((tmp_path / "scratch").rglob("*.parquet"))


def test_a_file_that_was_scrubbed_is_verified_again_only_once_it_changes(
    archive, filled, monkeypatch, tmp_path
):
    restarted, checks = open_archive(tmp_path), []
    ArchiveWriter(restarted).scrub()
    with monkeypatch.context() as patch:
        patch.setattr(restarted.copies, "verify", lambda file, _: checks.append(file))
        assert counted(restarted) == expected(filled[2])
    assert not checks
    flip(archive, archive.manifest().files[0].name)
    with pytest.raises(DamagedFile):
        counted(restarted)


def test_downloads_are_cached_within_a_bound(archive, filled, monkeypatch, tmp_path):
    def other_disk(source, target):
        if "/archive/" in str(source):
            raise OSError(18, "Invalid cross-device link")
        link(source, target)

    link, downloads, download = os.link, [], archive.storage.download
    monkeypatch.setattr(os, "link", other_disk)
    monkeypatch.setattr(archive.storage, "download", lambda *args: downloads.append(download(*args)))
    for _ in range(2):
        assert counted(archive) == expected(filled[2])
    assert len(downloads) == len(archive.manifest().files)

    monkeypatch.setattr(local_copies, "CACHE_BYTES", 10_000)
    reader = open_archive(tmp_path / "other", str(tmp_path / "archive"))
    assert counted(reader) == expected(filled[2])
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "other").rglob("*.parquet")) <= 10_000


@pytest.mark.parametrize("offset", [30, -20])
@pytest.mark.parametrize("rewriter", ["merge", "repeat", "erasure"])
def test_damage_since_a_file_was_verified_is_not_rewritten_with_a_valid_checksum(archive, rewriter, offset):
    log, writer = Log(archive), ArchiveWriter(archive)
    log.append([record(0, id="x", time=START_MS + 9), record(1, unit_type="other")])
    writer.compact(force=True)
    counted(archive)
    [file] = archive.manifest().files
    flip(archive, file.name, offset % file.size_bytes, silently=True)
    if rewriter != "erasure":
        log.append([record(2, id="x" if rewriter == "repeat" else None)])
    for _ in range(2):
        with suppress(OSError, pa.ArrowInvalid, duckdb.Error):
            writer.compact(force=True)
            if rewriter == "erasure":
                writer.erase("e", keys_of("u1"), START_MS)
    assert damaged(archive) == [file.name]
    assert [row["seq"] for row in rows_of(Snapshot(archive))] == ([] if rewriter == "erasure" else [2])
