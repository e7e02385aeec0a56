"""Config sync with a healthy store, and with a damaged local cache."""

import json
from pathlib import Path

import pytest

from evenhand.config.loading import load_file
from evenhand.errors import InvalidConfig, NotFound, VersionConflict
from evenhand.versions.apply_file import apply_file
from evenhand.versions.model import Version
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.state.config_sync.version_chain import compressed, decompressed, digest_of
from tests.service.state.nodes import applying, config_text, halting, statuses


def test_edits_are_numbered_and_one_that_changes_nothing_is_not_stored(start_config_sync):
    config_sync = start_config_sync()
    assert (config_sync.refresh(), list(config_sync.history())) == (None, [])
    versions = [config_sync.commit(edit) for edit in (applying(x={}), applying(x={}), halting("x"))]
    assert [version.version for version in versions] == [1, 1, 2]
    assert list(start_config_sync().history()) == [versions[0], versions[2]]
    assert config_sync.version(1) == versions[0]


@pytest.mark.parametrize("number", [-1, 0, 2])
def test_a_version_that_never_was_is_unknown(start_config_sync, number):
    config_sync = start_config_sync()
    config_sync.commit(applying(x={}))
    with pytest.raises(NotFound):
        config_sync.version(number)


def test_an_edit_meant_for_an_older_version_changes_nothing(start_config_sync):
    config_sync, other = start_config_sync(), start_config_sync()
    config_sync.commit(applying(x={}), expected=0)
    other.commit(halting("x"))
    with pytest.raises(VersionConflict, match="version 2, not 1"):
        config_sync.commit(applying(y={}), expected=1)
    assert other.refresh().version == 2


def test_a_restart_with_the_same_file_undoes_no_newer_edit(start_config_sync, tmp_path):
    path = tmp_path / "experiments.yaml"
    path.write_text(config_text(x={}))
    config_sync = start_config_sync()
    config_sync.apply_file_if_changed(path)
    edited = config_sync.commit(applying(x={}, y={}))
    assert start_config_sync().apply_file_if_changed(path) == edited
    path.write_text(config_text(x={"traffic": 0.2}))
    assert statuses(start_config_sync().apply_file_if_changed(path)) == {"x:1": "running", "y:1": "running"}


def test_a_comment_does_not_bring_back_a_file_that_another_has_replaced(start_config_sync, tmp_path, caplog):
    path, config_sync = tmp_path / "experiments.yaml", start_config_sync()
    path.write_text(config_text(x={}))
    config_sync.apply_file_if_changed(path)
    other = load_file(config_text(x={}, y={}))
    edited = config_sync.commit(
        lambda now: apply_file(now, other, config_sync.history, author="a", now_ms=0).version
    )
    path.write_text(f"# a comment\n{config_text(x={})}")
    assert start_config_sync().apply_file_if_changed(path) == edited
    assert "the file that was applied after it stands" in caplog.text


def test_a_format_1_history_restored_from_the_archive_keeps_its_digests(start_config_sync, tmp_path):
    frozen = Path(__file__).parents[2] / "system/stored/format-1"
    archived = sorted(frozen.glob("archive/evenhand/config/*.json"))
    start_config_sync().recover(Version.model_validate_json(path.read_bytes()) for path in archived)
    restored, original = (
        {path.name: path.read_bytes() for path in root.glob("versions/embedded/0*.json")}
        for root in (tmp_path / "node", frozen)
    )
    assert restored == original and len(restored) == 2


def test_a_refused_file_is_refused_with_its_line_at_every_start(start_config_sync, tmp_path):
    start_config_sync().commit(applying(x={"traffic": 0.5}))
    path = tmp_path / "experiments.yaml"
    path.write_text(config_text(x={}))
    for _ in range(2):
        with pytest.raises(InvalidConfig) as error:
            start_config_sync().apply_file_if_changed(path)
        assert error.value.details[0].line == 1


def test_a_deleted_database_is_restored(start_config_sync, tmp_path):
    version = start_config_sync().commit(applying(x={}))
    for path in (tmp_path / "node").glob("store.*"):
        path.unlink()
    assert start_config_sync().refresh() == version


def test_a_damaged_copy_is_passed_over_and_fetched_again(start_config_sync, tmp_path):
    config_sync = start_config_sync()
    first, second = config_sync.commit(applying(x={})), config_sync.commit(halting("x"))
    [path] = tmp_path.rglob("00000002-*")
    whole = path.read_bytes()
    path.write_bytes(compressed(decompressed(whole).replace(b"slow", b"fast")))
    config_sync = start_config_sync()
    assert config_sync.current == first
    assert config_sync.refresh() == second
    assert path.read_bytes() == whole


def test_a_halt_works_when_no_copy_can_be_written(start_config_sync, tmp_path, caplog):
    config_sync = start_config_sync()
    config_sync.refresh()
    (tmp_path / "node/versions").write_text("in the way")
    config_sync.commit(applying(x={}))
    assert statuses(config_sync.commit(halting("x"))) == {"x:1": "halted"}
    assert len(list(config_sync.history())) == 2
    assert "Cannot keep a local copy" in caplog.text


def test_a_copy_in_a_newer_format_is_refused_and_left_alone(start_config_sync, tmp_path):
    start_config_sync().commit(applying(x={}))
    data = json.dumps({"format": 4}).encode()
    path = tmp_path / f"node/versions/embedded/00000002-{digest_of(data)}.json"
    path.write_bytes(data)
    with pytest.raises(NewerFormat, match="Upgrade"):
        start_config_sync()
    assert path.exists()
