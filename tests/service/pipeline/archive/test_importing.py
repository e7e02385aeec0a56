import random
from collections import Counter

import pytest

from evenhand_service.pipeline.archive import draft, importing
from evenhand_service.pipeline.archive.manifest import Import
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from tests.service.pipeline.archive.logs import (
    START_MS,
    Log,
    assert_tidy,
    counted,
    expected,
    import_of,
    random_records,
    record,
    stored_rows,
)


def content(each):
    return each["unit"], each["type"], each["time"], each["value"] or 1, tuple(sorted(each.get("arms") or ()))


def union(present, imported):
    """Rows without an id as a union of multisets."""
    left, rows = Counter(content(each) for each in present if not each["id"]), list(present)
    for each in imported:
        if each["id"] or not left[content(each)]:
            rows.append(each)
        else:
            left[content(each)] -= 1
    return rows


@pytest.mark.parametrize("chunk_records", [8, 1000])
@pytest.mark.parametrize(("seed", "days"), [(0, 2), (1, 45)])
def test_overlapping_imports_add_each_event_once(archive, monkeypatch, seed, days, chunk_records):
    monkeypatch.setattr(draft, "CHUNK_RECORDS", chunk_records)
    monkeypatch.setattr(importing, "HELD_BYTES", 100 * chunk_records)
    rng, writer = random.Random(seed), ArchiveWriter(archive)
    records = [each | {"linked_arms": None} for each in random_records(seed, 120, days=days, units=2)]
    Log(archive).append(present := records[:50])
    writer.compact(force=True)
    for number in range(2):
        imported, before = rng.choices(records, k=70), stored_rows(archive)
        done = writer.add_import(str(number), import_of(imported, f"{number:016x}"))
        present = union(present, imported)
        assert counted(archive) == expected(present)
        added = [row["time"] for row in stored_rows(archive) if row["source"] == f"{number:016x}"]
        assert done.records == len(added) > 0
        assert done.first_ms <= min(added) <= max(added) <= done.last_ms
        assert before != stored_rows(archive)
    manifest = archive.manifest()
    exported = [
        {name: row[name] for name in SCHEMA.names} | {"value": row["value"] or 1}
        for row in stored_rows(archive)
    ]
    for number, again in enumerate((imported, exported), 2):
        done = writer.add_import(str(number), import_of(again, f"{number:016x}"))
        assert (
            done == Import(id=str(number), first_ms=0, last_ms=0, records=0) == archive.manifest().imports[-1]
        )
        assert archive.manifest().files == manifest.files
    assert_tidy(archive)


def test_an_imported_copy_loses_to_an_original_that_is_still_in_the_inbox(archive):
    originals = [record(0, id="x", dimensions=["a=1", "b=2"]), record(1)]
    Log(archive).append(originals)
    copies = [each | {"dimensions": ["a=1"]} for each in originals]
    assert ArchiveWriter(archive).add_import("i", import_of(copies, "0" * 16)).records == 0
    assert {row["source"] for row in stored_rows(archive)} == {"a" * 16}


def test_an_import_that_fails_part_way_adds_nothing_and_one_that_is_done_is_not_done_again(archive):
    def failing(tables):
        yield from tables
        raise ValueError("a bad row")

    writer, tables = ArchiveWriter(archive), import_of(random_records(0, 50, days=2, units=9))
    with pytest.raises(ValueError, match="a bad row"):
        writer.add_import("i", tables | {1: failing(tables[1])})
    assert (archive.manifest().imports, counted(archive)) == ((), [])
    assert_tidy(archive)
    done = writer.add_import("i", tables)
    assert writer.add_import("i", tables) == done
    assert archive.manifest().imports == (done,)


def test_an_import_lowers_first_exposures_and_respects_retention(archive):
    writer = ArchiveWriter(archive)
    writer.trim(START_MS)
    rows = [record(0, type="exposure", arms=["a:1:x"], time=START_MS + offset) for offset in (-1, 3)]
    assert writer.add_import("i", import_of(rows)).records == 1
    assert archive.manifest().first_exposures_ms == {"a:1": START_MS + 3}
