"""The live tier follows the archive: it drops old events, and takes up new metrics, imports and erasures."""

import secrets
import shutil
import threading
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.config.loading import load_config
from evenhand.durations import DAY_MS
from evenhand.protocol.records import body, unit_hash, unit_key
from evenhand.versions import edits
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.pipeline.consumer import builder, checkpoints, journal_feed, rebuilds, replay_archive
from evenhand_service.pipeline.consumer.manifest_watch import Archived, ManifestWatch
from evenhand_service.pipeline.journal.writer import Journal
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state import summary_documents
from evenhand_service.state.partition_status import MANIFEST_CHANGED, REPAIRS
from tests.service.pipeline.consumer.test_checkpoints import restart
from tests.service.pipeline.consumer.test_journal_feed import by_hand, consume
from tests.service.pipeline.traffic import CONFIG, PARTITIONS, Site, numbers_in, write

GUARDED = CONFIG.replace("traffic: 1,", "traffic: 1, guardrails: {latency_p95: 0.1},")


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        Archive(site.settings).pin(PARTITIONS)
        yield site


def maintain(site, action=lambda writer: writer.compact(force=True)):
    done = action(ArchiveWriter(Archive(site.settings)))
    site.store.put_note(*MANIFEST_CHANGED, secrets.token_bytes(8))
    return done


def send(site, kind, units, age_days=0.0, **details):
    time_ms = now_ms() - round(age_days * DAY_MS)
    with closing(Journal(site.settings)) as journal:
        journal.append(
            [unit_hash(u) for u in units], [body(kind, "user", u, time_ms, details) for u in units]
        )


def names(count):
    return [f"u{number}" for number in range(count)]


def everyone(site):
    phase = site.version.phase("trial")
    wanted = [summary_documents.counts_name(phase), summary_documents.quantiles_name(phase)]
    documents = (data for own in site.store.documents(PARTITIONS, wanted) for data in own.values())
    arms = [arm for data in documents for arm in summary_documents.load(data, []).exposed.arms.values()]
    return sum(arms[1:], arms[0])


def held(consumer):
    return sum(each.rollup.events_before(np.inf) for each in consumer.partitions.values())


def test_a_start_reads_only_what_running_phases_and_late_events_can_need(site):
    send(site, "click", names(500), age_days=200)
    send(site, "click", names(300), age_days=13)
    site.journal(range(500))
    consume(site, 500)
    maintain(site)
    with by_hand(site) as until:
        consumer = until(lambda: True)
        until(lambda: len(consumer.partitions) == PARTITIONS)
        assert held(consumer) == 800
        site.journal(range(500, 600))
        until(lambda: site.counted() == 600)
    assert site.completeness().lost_events == 0


def test_old_events_leave_a_running_consumer_once_they_are_compacted(site):
    send(site, "click", names(500), age_days=200, item="0")
    site.journal(range(500))
    with by_hand(site) as until:
        consumer = until(lambda: site.counted() == 500 and len(site.archived()) == 1000)
        assert held(consumer) == 1000
        maintain(site)
        until(lambda: held(consumer) == 500)
        site.journal(range(500, 600))
        until(lambda: site.counted() == 600)


def test_a_checkpoint_goes_on_through_events_that_have_been_compacted_since(site, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_RECORDS", 300)
    site.journal(range(2000))
    assert restart(site, 2000) == 0
    site.journal(range(2000, 2400))
    assert restart(site, 2400) == 2000
    maintain(site)
    assert restart(site, 2400) == 2000


def test_an_id_that_is_sent_again_every_week_counts_once_after_its_first_copy_has_left(site):
    for age_days in (35, 28, 21, 14, 7):
        send(site, "purchase", names(10), age_days, id="order")
    site.journal(range(500))
    consume(site, 500)
    maintain(site)
    send(site, "purchase", names(10), id="order")
    send(site, "purchase", names(3), id="another")
    with by_hand(site) as until:
        until(lambda: everyone(site).count("purchase"))
    assert everyone(site).count("purchase") == 3


def test_counts_go_on_while_a_new_guardrail_is_counted_and_nothing_is_counted_twice(site, monkeypatch):
    site.journal(range(500))
    with by_hand(site) as until:
        until(lambda: site.counted() == 500)
        send(site, "latency", names(500), value=5.0)
        until(lambda: everyone(site).count("latency") == 500)
        release, build = threading.Event(), builder.Builder.build
        monkeypatch.setattr(builder.Builder, "build", lambda *a, **k: (build(*a, **k), release.wait())[0])
        site.version = edits.apply(site.version, load_config(GUARDED), author="test", now_ms=now_ms())
        try:
            for start in range(500, 800, 100):
                site.journal(range(start, start + 100))
                until(lambda start=start: site.counted() == start + 100)
            assert list(everyone(site).quantiles) == ["quantile:dwell:1000.0:"]
        finally:
            release.set()
        key = site.version.config.metrics["latency_p95"].key

        def observed():
            return sum(each.observations.total for each in everyone(site).quantiles.get(key, {}).values())

        until(lambda: observed() == 500)
        assert site.counted() == 800


def import_clicks(site, age_days, units=40):
    source = secrets.token_hex(8)
    rows = [
        {"source": source, "seq": seq, "type": "click", "unit_type": "user", "unit": unit}
        | {"time": now_ms() - age_days * DAY_MS}
        for seq, unit in enumerate(names(units))
    ]
    tables = {
        number: [pa.Table.from_pylist([r for r in rows if unit_hash(r["unit"]) % 4 == number], SCHEMA)]
        for number in range(PARTITIONS)
    }
    maintain(site, lambda writer: writer.add_import(source, tables))


def test_an_import_reaches_running_results_and_one_too_old_to_matter_costs_no_rebuild(site, monkeypatch):
    site.journal(range(500))
    with by_hand(site) as until:
        until(lambda: site.counted() == 500)
        import_clicks(site, age_days=3)
        consumer = until(lambda: all(status.imports == 1 for status in site.statuses()))
        assert (held(consumer), site.counted()) == (540, 500)
        monkeypatch.delattr(rebuilds.Rebuilds, "_start")
        import_clicks(site, age_days=100)
        until(lambda: all(status.imports == 2 for status in site.statuses()))


def test_an_erased_unit_leaves_results_and_checkpoints_and_a_journal_cannot_bring_it_back(site, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_RECORDS", 300)
    site.journal(range(2000))
    restart(site, 2000)
    before = set((site.directory / "saves").rglob("*.pickle"))
    with by_hand(site) as until:
        until(lambda: site.counted() == 2000)
        maintain(site, lambda writer: writer.erase("e", np.array([unit_key("user", "u7")]), now_ms()))
        until(lambda: all(status.erasures == 1 for status in site.statuses()))
        assert site.counted() == 1996
        assert before and not before & set((site.directory / "saves").rglob("*.pickle"))
        send(site, "exposure", ["u7", "u8"], age_days=1, arms=["trial:1:control"], item="0")
        until(lambda: site.counted() >= 1997)
        assert site.counted() == 1997
        send(site, "exposure", ["u7"], arms=["trial:1:control"], item="0")
        until(lambda: site.counted() == 1998)
    assert len(site.archived()) == 1998


def test_a_damaged_compacted_file_counts_as_lost_until_it_is_put_back(site):
    site.journal(range(400))
    consume(site, 400)
    maintain(site)
    victim = site.event_files()[0]
    whole, lost = victim.read_bytes(), len(numbers_in(victim))
    victim.write_bytes(whole[:99] + bytes([whole[99] ^ 1]) + whole[100:])
    with by_hand(site) as until:
        until(lambda: site.completeness().lost_events == lost)
        assert site.counted() == 400 - lost
        maintain(site, ArchiveWriter.scrub)
        until(lambda: True)
        victim.write_bytes(whole)
        maintain(site, ArchiveWriter.scrub)
        until(lambda: site.counted() == 400)
        assert site.completeness().lost_events == 0


@pytest.mark.parametrize("which", [0, 1])
def test_a_repair_declares_a_lost_inbox_file_so_that_compaction_can_pass_it(site, which):
    with by_hand(site) as until:
        for numbers in (range(400), range(400, 800)):
            site.journal(numbers)
            until(lambda numbers=numbers: site.counted() == len(site.archived()) == numbers.stop)
        victim = site.event_files()[which]
        lost = len(numbers_in(victim))
        victim.unlink()
        site.store.put_note(REPAIRS, "0", b"1")
        until(lambda: site.completeness().lost_events == lost)
        site.journal(range(800, 900))
        until(lambda: site.counted() == len(site.archived()) == 900 - lost)
    maintain(site)
    assert not Archive(site.settings).files(0)


def caught_up(site, until):
    began_ms = now_ms()
    until(lambda: all(status and (status.as_of_ms or 0) > began_ms for status in site.statuses()))


def archive_in_files(site, *batches):
    """Returns partition 0's inbox files, one for each batch, all from one source."""
    with closing(Journal(site.settings)) as journal:
        for numbers in batches:
            write(journal, numbers)
            consume(site, numbers.stop)
    return site.event_files()[: len(batches)]


def test_a_file_that_proves_damaged_half_way_is_refilled_whole(site, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_RECORDS", 10)
    victim, _ = archive_in_files(site, range(400), range(400, 800))
    retained, data = pq.ParquetFile(victim).read().cast(SCHEMA), bytearray(victim.read_bytes())
    column = pq.read_metadata(victim).row_group(2).column(1)
    data[column.data_page_offset + column.total_compressed_size - 1] ^= 1
    victim.write_bytes(data)

    def refill(_, partition, after, cursor):
        yield partition.ingest(retained, end=after.start)

    monkeypatch.setattr(journal_feed.JournalFeed, "refill", refill)
    with by_hand(site) as until:
        caught_up(site, until)
    assert list(site.directory.rglob("*.damaged"))
    assert (site.counted(), site.archived()) == (800, list(range(800)))


def test_a_file_that_is_put_back_and_compacted_during_a_build_is_counted(site, monkeypatch):
    victim, _ = archive_in_files(site, range(400), range(400, 800))
    consume(site, 800)
    whole = victim.read_bytes()
    victim.unlink()
    with by_hand(site) as until:
        caught_up(site, until)
    assert site.completeness().lost_events
    maintain(site)
    counted = site.counted()
    site.journal(range(800, 1200))
    consume(site, counted + 400)
    run = replay_archive.Replay.run

    def put_back_and_run(replay, archived):
        if replay._partition.number == 0 and archived.manifest.compacted(0).gaps:
            victim.write_bytes(whole)
            maintain(site)
        run(replay, archived)

    monkeypatch.setattr(replay_archive.Replay, "run", put_back_and_run)
    with by_hand(site) as until:
        until(lambda: not site.completeness().lost_events)
        assert site.counted() == 1200


def test_the_gap_of_a_lost_last_file_spans_all_of_its_records(site):
    with by_hand(site) as until, closing(Journal(site.settings)) as journal:
        for numbers in (range(400), range(400, 800)):
            write(journal, numbers)
            consumer = until(lambda numbers=numbers: site.counted() == numbers.stop)
        consumer.flush_request = b"now"
        until(lambda: len(site.archived()) == 800)
        victim = site.event_files()[0]
        last_ms = max(pq.ParquetFile(victim).read()["time"].cast(pa.int64()).to_pylist())
        victim.unlink()
        site.store.put_note(REPAIRS, "0", b"1")
        until(lambda: site.completeness().lost_events)
    [gap] = site.statuses()[0].gaps
    assert gap.until_ms >= last_ms


@contextmanager
def restored_afterwards(site, monkeypatch):
    """The archive goes back to what it was, and the checkpoints that were made meanwhile stay."""
    archive, backup = site.directory / "archive", site.directory / "backup"
    site.journal(range(2000))
    consume(site, 2000)
    shutil.copytree(archive, backup)
    monkeypatch.setattr(checkpoints, "MIN_RECORDS", 300)
    yield
    assert len(list((site.directory / "saves").rglob("*.pickle"))) == PARTITIONS
    shutil.rmtree(archive)
    backup.rename(archive)


def test_a_checkpoint_with_an_import_that_a_restore_undid_is_ignored(site, monkeypatch):
    with restored_afterwards(site, monkeypatch):
        import_clicks(site, age_days=3, units=40)
        restart(site, 2000)
    import_clicks(site, age_days=3, units=70)
    with by_hand(site) as until:
        caught_up(site, until)
        assert held(until(lambda: True)) == 2070


def test_a_checkpoint_with_an_erasure_that_a_restore_undid_is_deleted_by_the_next(site, monkeypatch):
    def erase(id, *units):
        maintain(site, lambda writer: writer.erase(id, [unit_key("user", unit) for unit in units], now_ms()))

    with restored_afterwards(site, monkeypatch):
        erase("first", "u7")
        with by_hand(site) as until:
            until(lambda: all(status.erasures == 1 for status in site.statuses()))
    before = set((site.directory / "saves").rglob("*.pickle"))
    erase("second", "u8", "u9")
    with by_hand(site) as until:
        caught_up(site, until)
        until(lambda: all(status.erasures == 1 for status in site.statuses()))
        assert site.counted() == 1992
        assert not before & set((site.directory / "saves").rglob("*.pickle"))


@pytest.mark.parametrize("watched", ["outdated", "unread"])
def test_a_rollup_built_before_the_config_came_is_not_taken_for_whole(site, monkeypatch, watched):
    site.version = edits.apply(None, load_config(CONFIG), author="test", now_ms=now_ms() - 50 * DAY_MS)
    send(site, "exposure", names(100), age_days=40, arms=["trial:1:control"])
    site.journal(range(500))
    consume(site, 600)
    outdated = Archived.read(Archive(site.settings))
    maintain(site)
    version, site.version = site.version, None
    with by_hand(site) as until:
        with monkeypatch.context() as patch:
            patch.setattr(ManifestWatch, "step", lambda _: None)
            consumer = until(lambda: True)
            until(lambda: len(consumer.partitions) == PARTITIONS)
            assert held(consumer) == 500
            consumer.manifest_watch.latest = outdated if watched == "outdated" else None
            site.version = version
            until(lambda: True)
            assert not any(each.publishable for each in consumer.partitions.values())
        caught_up(site, until)
        assert site.counted() == 600


def test_a_trim_deletes_the_checkpoints_that_hold_its_dates_though_no_partition_is_owned(site, monkeypatch):
    def saved():
        return len(list((site.directory / "saves").rglob("*.pickle")))

    monkeypatch.setattr(checkpoints, "MIN_RECORDS", 300)
    send(site, "click", ["u0"], age_days=20)
    site.journal(range(2000))
    restart(site, 2000)
    assert saved() == PARTITIONS
    maintain(site)
    monkeypatch.setattr(journal_feed.JournalFeed, "owned", lambda _: frozenset())
    with by_hand(site) as until:
        consumer = until(lambda: True)
        maintain(site, lambda writer: writer.trim(now_ms() - 18 * DAY_MS))
        until(lambda: consumer.manifest_watch.latest.manifest.trimmed_before_ms)
    assert saved() == PARTITIONS - 1
