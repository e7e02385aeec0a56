"""An import adds all its new rows or none, once, and never an erased unit's."""

import itertools
import json
import os
from collections import Counter
from dataclasses import astuple, replace
from pathlib import Path

import pyarrow as pa
import pytest

from evenhand.errors import InvalidInput
from evenhand.protocol.records import unit_hash
from evenhand.versions.model import EMPTY_VERSION
from evenhand_service.history import export, import_files
from evenhand_service.history.engine import open_engine
from evenhand_service.history.export_files import write_file
from evenhand_service.history.imports import apply_staged, erase_staged
from evenhand_service.history.location import without_credentials
from evenhand_service.history.staging import Staging
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from tests.service.history.offline_site import (
    CONFIG,
    DAY_MS,
    NOW_MS,
    Offline,
    clicks,
    intercepting,
    quiet,
    survives,
)
from tests.support.evenhand import evenhand


@pytest.fixture
def site(tmp_path):
    return Offline(tmp_path / "data")


def staged_files(site):
    return [
        Path(site.archive.storage.uri(e.name)) for e in site.archive.storage.list("imports", recursive=True)
    ]


def staged_units(site):
    tables = (
        pa.ipc.open_stream(p.read_bytes()[8:]).read_all() for p in staged_files(site) if p.suffix == ".arrow"
    )
    return {unit for table in tables for unit in table["unit"].to_pylist()}


def stage(site, events):
    """As a command does, short of the marker."""
    with site.site() as opened:
        staging = Staging.new(opened.archive)
    kinds, units, times = zip(*events, strict=True)
    columns = {"type": kinds, "unit_type": ["user"] * len(units), "unit": units}
    table = pa.table(columns | {"time": pa.array(times, pa.timestamp("ms", "UTC"))})
    return staging, import_files._stage([table], staging, site.settings.partitions)


def maintain(site):
    return apply_staged(ArchiveWriter(archive := site.archive), archive)


def test_each_row_is_counted_as_what_it_was(site):
    site.add(clicks([1, 2]))
    site.erase("u2")
    ArchiveWriter(site.archive).trim(NOW_MS - 100 * DAY_MS)
    site.consume(clicks([3]))
    events = clicks(range(1, 6)) + clicks([6], days_ago=[200]) + clicks([5], days_ago=[30])
    assert astuple(site.add(events)) == (12, 5, 4, 2, 1)
    assert site.events() == Counter(event for event in events if event[1] not in ("u2", "u6"))
    assert astuple(site.add(events)) == (12, 0, 9, 2, 1)
    assert not staged_files(site)


def test_retention_keeps_the_history_that_a_phase_needs(site):
    counts = site.configure(CONFIG + "\nretention: 2d").add(clicks([1], days_ago=[1, 10, 400]))
    assert (counts.new, counts.older_than_retention) == (2, 1)


def test_rows_go_to_the_partitions_that_the_api_gives_them(tmp_path, monkeypatch):
    monkeypatch.setattr(import_files, "BUFFER_BYTES", 1)
    site = Offline(tmp_path / "data", partitions=5)
    other = tmp_path / "other.csv"
    other.write_text(f"unit,time,type,value\né,{NOW_MS},view,2\n")
    assert site.run_import(site.file(clicks(range(50))), other, site.file(clicks(range(50, 60)))).new == 121
    for file in (archive := site.archive).manifest().files:
        units = pa.concat_tables(archive.read_dated(file, ["unit"]))["unit"].to_pylist()
        assert {unit_hash(unit) % 5 for unit in units} == {file.partition}


def test_a_bad_row_in_the_last_file_imports_nothing(site, tmp_path, monkeypatch):
    monkeypatch.setattr(import_files, "BUFFER_BYTES", 1)
    (bad := tmp_path / "bad.csv").write_text(f"type,unit,time\nclick,u1,{NOW_MS}\nclick,,{NOW_MS}\n")
    with pytest.raises(InvalidInput, match=r"bad\.csv, line 3: unit is empty"):
        site.run_import(site.file(clicks(range(9))), site.file(clicks(range(9, 20))), bad)
    assert not staged_files(site)
    assert not maintain(site)
    assert not site.events()


def test_killed_at_any_point_it_is_all_or_nothing_and_can_be_repeated(tmp_path, monkeypatch):
    events, outcomes = clicks(range(6), days_ago=[30]), set()
    for changes in itertools.count():
        site = Offline(tmp_path / str(changes))
        path = site.file(events)
        if survives(monkeypatch, changes, lambda: site.run_import(path)):  # noqa: B023
            break
        with site.site():
            maintain(site)
        outcomes.add(site.events().total())
        site.run_import(path)
        assert site.events() == Counter(events)
    assert outcomes == {0, 6}


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(8) + b"1")]
)
def test_a_staging_that_is_not_whole_is_refused_and_holds_up_no_other(site, harm):
    first, files = stage(site, clicks(range(9)))
    harm(max(staged_files(site)))
    first.complete(files)
    second, files = stage(site, clicks([9]))
    second.complete(files)
    assert [each.id for each in maintain(site)] == [second.id]
    assert first.outcome().finished and first.outcome().error
    assert site.events() == Counter(clicks([9]))


def with_properties(path, objects):
    event = {"type": "click", "unit": "u", "time": NOW_MS - DAY_MS}
    path.write_text("\n".join(json.dumps(event | {"properties": each}) for each in objects))
    return path


def stored_properties(site):
    tables = (table for file in site.archive.manifest().files for table in site.archive.read_dated(file))
    texts = (text or "{}" for table in tables for text in table["properties"].to_pylist())
    return sorted(json.dumps(json.loads(text), sort_keys=True) for text in texts)


@pytest.mark.parametrize("name", ["export.csv", "export.parquet"])
def test_an_export_imports_back_to_the_same_properties(site, tmp_path, name):
    mixed = [7, "7", -2.5, "-2.5", True, "true", "", " a ", "=1+1", "'x", '"q"', "a,\nb", 2**63, "null", "é"]
    objects = [{"mixed": each, "Text": str(each), "text": "a,", " n": -n} for n, each in enumerate(mixed)]
    objects += [{"price": 0.1, "flag": False}, {"price": 3}, {}]
    assert site.run_import(with_properties(tmp_path / "a.jsonl", objects)).new == len(objects)
    with open_engine(site.settings) as engine:
        tables = export.tables(engine, Snapshot(site.archive), EMPTY_VERSION, export.Request(), NOW_MS)
        write_file(tables, path := tmp_path / name)
    (other := Offline(tmp_path / "other")).run_import(path)
    assert stored_properties(other) == sorted(json.dumps(each, sort_keys=True) for each in objects)
    assert site.run_import(path).new == 0


def test_events_without_an_id_that_differ_only_in_a_property_are_both_kept(site, tmp_path):
    for sku, new in (("a", 1), ("b", 1), ("a", 0)):
        assert site.run_import(with_properties(tmp_path / "a.jsonl", [{"sku": sku}])).new == new


def test_only_an_abandoned_staging_is_swept(site):
    stage(site, clicks([1]))
    waiting, files = stage(site, clicks([2]))
    waiting.complete(files)
    for path in staged_files(site):
        os.utime(path, (0, 0))
    stage(site, clicks([3]))
    maintain(site)
    assert (staged_units(site), site.events()) == ({"u3"}, Counter(clicks([2])))


def test_an_erasure_reaches_rows_that_are_being_staged(site):
    staging, files = stage(site, clicks(range(6)))
    (torn := staged_files(site)[0].with_name(".torn.partial")).write_bytes(b"u1")
    site.erase("u1")
    erase_staged(site.archive)
    assert not torn.exists()
    assert staged_units(site) == {"u0", "u2", "u3", "u4", "u5"}
    staging.complete(files)
    maintain(site)
    assert (staging.outcome().rows, site.events()) == (10, Counter(clicks([0, 2, 3, 4, 5])))


def test_an_erased_units_dimension_leaves_the_staged_files_dictionaries(site):
    with site.site() as opened:
        staging = Staging.new(opened.archive)
    values = pa.array(["email=u1@example.com", "email=u2@example.com"]).dictionary_encode()
    columns = {"type": ["click"] * 2, "unit_type": ["user"] * 2, "unit": ["u1", "u2"]}
    columns["time"] = pa.array([NOW_MS - DAY_MS] * 2, pa.timestamp("ms", "UTC"))
    staging.write(0, 0, pa.table(columns | {"dimensions": pa.ListArray.from_arrays([0, 1, 2], values)}))
    site.erase("u1")
    erase_staged(site.archive)
    [data] = [path.read_bytes() for path in staged_files(site)]
    assert (b"u1@" in data, b"u2@" in data) == (False, True)


def test_an_erasure_that_is_done_just_before_a_file_appears_reaches_it_too(site, monkeypatch):
    erased = []

    def erase_once(_, name):
        if name.endswith(".arrow") and not erased:
            erased.append(site.erase("u1"))
            erase_staged(site.archive)

    with intercepting(monkeypatch, erase_once, ["write"]):
        stage(site, clicks([1]))
    assert erased and not staged_units(site)


def test_a_server_that_does_not_take_the_rows_is_given_up_on_and_takes_them_later(site):
    with site.site() as opened, pytest.raises(InvalidInput, match=r"checked and staged.*has not added them"):
        import_files.import_files(replace(opened, running=True), [site.file(clicks([1]))], (), 0.2, quiet)
    maintain(site)
    assert site.events() == Counter(clicks([1]))


def test_the_command_on_a_first_day(site):
    path, options = site.file(clicks(range(3))), ("--data-dir", site.settings.data_dir)
    said = evenhand("import", path, *options).stdout
    assert "Read 6 rows: 6 new, 0 already present, 0 erased, 0 older than retention." in said
    assert json.loads(evenhand("import", path, *options, "--json").stdout)["already_present"] == 6
    with site.site():
        assert "Another command is using" in evenhand("import", path, *options, status=1).stderr


def test_it_does_not_become_the_writer_of_an_archive_that_is_not_its_own(site, tmp_path):
    site.add(clicks([1]))
    with pytest.raises(InvalidInput, match="may be a running server's"):
        Offline(tmp_path / "other", archive=site.settings.archive_location).add(clicks([2]))


def test_a_location_is_published_without_its_key():
    assert without_credentials("s3://key:p%40ss@bucket/a@b?region=x") == "s3://bucket/a@b?region=x"
    assert without_credentials("/data/a@b") == "/data/a@b"
