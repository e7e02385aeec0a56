"""What a version costs does not grow with the history, and a long history survives what a short one does."""

import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from evenhand.versions import edits
from evenhand_service.pipeline.archive import config_archiver
from evenhand_service.pipeline.archive.config_archiver import ConfigArchiver
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.local_cache import LocalCache
from evenhand_service.state.config_sync.phase_delta import SPAN
from evenhand_service.state.config_sync.version_chain import ChainedVersion, compressed, decompressed
from evenhand_service.state.stores import StoreUnavailable
from evenhand_service.state.stores.base import VERSIONS
from evenhand_service.state.stores.sqlite import SqliteStore
from tests.service.state.aged_history import aged_history, stepping
from tests.service.state.nodes import applying, halting

FROZEN = Path(__file__).parents[2] / "system/stored"
LENGTH = 2 * SPAN + 5


@pytest.fixture(scope="module")
def year():
    return list(aged_history(3000))


@pytest.fixture
def archive(tmp_path):
    return Archive(Settings(data_dir=tmp_path / "archived"))


@pytest.fixture
def calls(monkeypatch):
    """Counts the reads and listings of the store, the local cache and the archive."""
    counts = Counter()
    # Nodes also compare their histories now and then, which on a slow machine would fall within a test.
    monkeypatch.setattr("evenhand_service.state.config_sync.sync_and_restore._EXCHANGE_EVERY_S", 3600)

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            # A server of another test's fixture may be polling its own store meanwhile.
            if threading.current_thread() is threading.main_thread():
                counts[f"{owner.__name__}.{name}"] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    for owner, names in [
        (SqliteStore, ["note", "note_keys"]),
        (LocalCache, ["read", "numbers"]),
        (Storage, ["read", "list", "write"]),
    ]:
        for name in names:
            count(owner, name)
    return counts


def grown(config_sync, steps):
    return [config_sync.commit(stepping(step)) for step in steps]


def cached(directory):
    return {path.name: path.read_bytes() for path in directory.glob("versions/*/0*.json")}


def stored_sizes(history):
    chained, sizes = None, []
    for version in history:
        chained = ChainedVersion.after(chained, version)
        sizes.append(len(chained.data))
    return chained, sizes


def assert_flat(sizes):
    month, latest = sizes[250 - 3 * SPAN : 250], sizes[-3 * SPAN :]
    assert sum(latest) < 1.05 * sum(month)
    assert max(latest) < 1.1 * max(month)


def test_a_stored_version_is_no_larger_after_a_year_than_after_a_month(year):
    latest, sizes = stored_sizes(year)
    assert len(year[-1].phases) - len(year[-1].running_phases) == 999
    assert_flat(sizes)
    assert len(latest.links) == 3000 // SPAN + 3000 % SPAN


def test_versions_are_kept_compressed_in_the_store_and_the_cache(start_config_sync, tmp_path):
    history = grown(config_sync := start_config_sync(), range(LENGTH))
    whole_bytes = sum(stored_sizes(history)[1])
    for kept in (cached(tmp_path / "node"), config_sync._store.notes(VERSIONS)):
        assert len(kept) == LENGTH
        assert sum(map(len, kept.values())) < whole_bytes / 3


def test_an_archived_version_is_no_larger_after_a_year_than_after_a_month(year, archive, monkeypatch):
    sizes = []
    monkeypatch.setattr(archive.storage, "write", lambda _, data: sizes.append(len(data)))
    archive.write_versions(year)
    assert len(sizes) == 3000
    assert_flat(sizes)


def test_a_phase_that_is_edited_again_and_again_does_not_repeat_its_changes():
    history = [None]
    for number in range(600):
        history.append(applying(x={"description": f"{number:03}"})(history[-1]))
    assert_flat(stored_sizes(history[1:])[1])


def test_every_version_reads_back_as_it_was_made(start_config_sync, archive):
    grown(start_config_sync(), range(LENGTH))
    history, restarted = list(aged_history(LENGTH)), start_config_sync()
    ConfigArchiver(archive, restarted).step()
    expected = [version.model_dump_json() for version in history]
    for versions in (restarted.history(), map(restarted.version, range(1, LENGTH + 1)), archive.history()):
        assert [version.model_dump_json() for version in versions] == expected
    assert archive.latest_version() == history[-1]


def test_an_edit_reads_one_record_in_each_process_and_lists_nothing(start_config_sync, archive, calls):
    writer, reader = start_config_sync(), start_config_sync()
    grown(writer, range(LENGTH))
    for _ in range(5):
        reader.refresh()
    archiver = ConfigArchiver(archive, reader)
    archiver.step()
    for step in range(LENGTH, LENGTH + SPAN):
        before = reader.current
        calls.clear()
        assert writer.commit(stepping(step)) == reader.refresh()
        archiver.step()
        assert calls == {"SqliteStore.note": 2, "Storage.write": 1}
        assert reader.current.phases[0] is before.phases[0]


def test_a_restart_reads_only_the_bases_and_lists_the_history_from_memory(start_config_sync, archive, calls):
    first = start_config_sync()
    history = grown(first, range(LENGTH))
    ConfigArchiver(archive, first).step()
    calls.clear()
    restarted = start_config_sync()
    assert restarted.refresh() == history[-1]
    ConfigArchiver(archive, restarted).step()
    listed = [(each.version, each.time_ms, each.author, each.action, each.note) for each in history]
    assert list(restarted.revisions()) == listed[::-1]
    assert (calls["LocalCache.read"], calls["SqliteStore.note"], calls["Storage.read"]) == (7, 0, 0)
    ended = [phase for phase in restarted.current.phases if phase.final_metrics]
    assert len(ended) == 22 and len({id(phase.final_metrics["m0"]) for phase in ended}) == 1


def test_a_rollback_reaches_a_version_that_is_no_base(start_config_sync):
    history = grown(start_config_sync(), range(LENGTH))
    restarted = start_config_sync()
    earlier = restarted.version(SPAN + 3)
    version = restarted.commit(lambda now: edits.rollback(now, earlier, author="a", now_ms=0))
    assert version.config == history[SPAN + 2].config
    assert start_config_sync().refresh() == version


@pytest.mark.parametrize("loss", ["flushed", "rewound"])
def test_one_refresh_restores_all_that_a_fresh_node_needs_even_with_no_local_copy(
    redis, node, tmp_path, loss
):
    config_sync = node("a")
    grown(config_sync, range(5))
    redis.save()
    latest = grown(config_sync, range(5, LENGTH))[-1]
    redis.flush() if loss == "flushed" else redis.restart()
    shutil.rmtree(tmp_path / "a/versions")
    config_sync.refresh()
    assert node("fresh").refresh() == latest
    redis.kill()
    assert node("fresh").current == latest


def test_an_edit_after_an_eviction_can_be_read_by_a_fresh_node(redis, node):
    config_sync = node("a")
    grown(config_sync, range(LENGTH))
    redis.call("DEL", "evenhand:notes:versions")
    assert config_sync.commit(stepping(LENGTH)) == node("fresh").refresh()


def test_a_node_that_was_away_copies_the_versions_that_it_missed(redis, node):
    writer, away = node("writer"), node("away")
    history = grown(writer, range(2))
    away.refresh()
    history += grown(writer, range(2, LENGTH))
    for _ in range(4):
        away.refresh()
    redis.kill()
    assert list(node("away").history()) == history


def test_a_damaged_base_is_fetched_again_and_no_old_version_is_served_meanwhile(redis, node, tmp_path):
    latest = grown(node("a"), range(LENGTH))[-1]
    [path] = tmp_path.glob(f"a/versions/*/{SPAN:08}-*")
    whole = path.read_bytes()
    path.write_bytes(compressed(decompressed(whole).replace(b"ann", b"bob")))
    restarted = node("a")
    assert restarted.current is None
    assert restarted.refresh() == latest
    assert path.read_bytes() == whole


def test_a_version_whose_base_the_store_has_lost_is_not_served_in_part(redis, node, tmp_path):
    grown(node("a"), range(LENGTH))
    [path] = tmp_path.glob(f"a/versions/*/{SPAN:08}-*")
    redis.call("HDEL", "evenhand:notes:versions", path.stem.partition("-")[2])
    with pytest.raises(StoreUnavailable, match="lost its latest config"):
        node("fresh").refresh()
    assert node("a").refresh() == node("fresh").refresh()


@pytest.mark.parametrize("edits_meanwhile", [2, SPAN + 9])
def test_long_histories_that_diverged_are_joined_and_archived(redis, node, archive, edits_meanwhile):
    first, stale = node("first"), node("stale")
    grown(first, range(SPAN - 2))
    redis.save()
    grown(first, range(SPAN - 2, 2 * SPAN - 2))
    halted = first.commit(halting(name := first.current.running_phases[-1].experiment))
    stale.refresh()
    archiver = ConfigArchiver(archive, first)
    archiver.step()
    redis.restart()
    other = node("other")
    for number in range(edits_meanwhile):
        other.commit(applying("cyd", x={"description": str(number)}))
    joined = first.refresh()
    assert joined == other.refresh() == node("fresh").refresh()
    assert {phase.key for phase in joined.phases} == {"x:1", *(phase.key for phase in halted.phases)}
    assert joined.phase(name).halt.author == "bob"
    for number in range(SPAN):
        latest = other.commit(applying(y={"description": str(number)}))
    assert stale.refresh() == first.refresh() == latest
    archiver.step()
    assert archive.latest_version() == latest
    assert list(archive.history()) == list(first.history())


@pytest.mark.parametrize("start", [None, "format-1", "format-2"])
def test_the_archive_alone_restores_the_same_records(start_config_sync, tmp_path, start):
    if start:
        shutil.copytree(FROZEN / start, tmp_path / "node")
    archive, config_sync = Archive(Settings(data_dir=tmp_path / "node")), start_config_sync()
    frozen, archiver = cached(tmp_path / "node"), ConfigArchiver(archive, config_sync)
    for step in range(LENGTH):
        config_sync.commit(stepping(step))
        archiver.step()
    restored = start_config_sync("restored")
    ConfigArchiver(archive, restored).step()
    assert restored.current == config_sync.current == start_config_sync().current
    assert cached(tmp_path / "restored") == cached(tmp_path / "node")
    assert frozen.items() <= cached(tmp_path / "restored").items()
    assert [each.version for each in restored.revisions()] == list(range(LENGTH + len(frozen), 0, -1))


@pytest.mark.parametrize("damage", ["deleted", "cut", "altered"])
def test_a_damaged_base_in_the_archive_is_written_again(start_config_sync, archive, monkeypatch, damage):
    monkeypatch.setattr(config_archiver, "CHECK_EVERY_S", 0)
    config_sync = start_config_sync()
    grown(config_sync, range(LENGTH))
    archiver = ConfigArchiver(archive, config_sync)
    archiver.step()
    [path] = Path(archive.storage.root).glob(f"config/{2 * SPAN:08}-*")
    whole = path.read_bytes()
    path.write_bytes(whole[:100] if damage == "cut" else whole.replace(b'"ann"', b'"anm"'))
    if damage == "deleted":
        path.unlink()
    archiver.step()
    assert path.read_bytes() == whole
