"""The consumer over a journal: as a process, and stepped by hand where a test must hold it still."""

import asyncio
import shutil
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from evenhand.versions.model import Version
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.consumer import journal_feed, loop
from evenhand_service.pipeline.journal import frames
from evenhand_service.pipeline.journal.paths import segments, used_bytes
from evenhand_service.pipeline.journal.writer import Journal, JournalFull
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.state.loss_log import LossLog
from tests.service.pipeline.traffic import PARTITIONS, Site, exposures, numbers_in, running, write
from tests.support.waiting import eventually


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@contextmanager
def by_hand(site):
    """Gives a function that steps a consumer until a condition holds."""
    scratch = site.directory / "scratch"
    scratch.mkdir(exist_ok=True)
    with (
        closing(LossLog(site.settings)) as loss_log,
        closing(journal_feed.JournalFeed(site.settings, PARTITIONS, loss_log)) as feed,
    ):
        consumer = loop.Consumer(
            Archive(site.settings), feed, site.store, PARTITIONS, scratch, site.directory / "saves"
        )

        def until(check):
            def step():
                consumer.manifest_watch.step()
                consumer.step(site.version)
                return check()

            eventually(step, interval_s=0.01)
            return consumer

        try:
            yield until
        finally:
            consumer.close(60)


def consume(site, exposures):
    with by_hand(site) as until:
        until(lambda: site.counted() == exposures and site.completeness().as_of_ms)


def test_records_count_once_through_kills_and_a_clean_stop_leaves_only_the_archive(site):
    with closing(Journal(site.settings)) as journal, site.consumer() as consumer:
        write(journal, range(1000))
        site.expect(1000)
        consumer.kill()
        site.journal(range(1000, 1500))
        consumer.start()
        site.expect(1500)
        eventually(lambda: site.archived() == list(range(1500)))
        write(journal, range(1500, 2000))
        consumer.restart()
        site.expect(2000)
        journal.close()
        assert consumer.stop() == 0
    assert site.archived() == list(range(2000))
    assert list(site.settings.journal_root.iterdir()) == []
    assert list((site.settings.data_dir / "scratch").iterdir()) == []
    [kept] = Path(site.settings.archive).glob("*/config/*")
    assert Version.model_validate_json(kept.read_bytes()) == site.version


def test_a_second_consumer_waits_for_the_first_to_go(site):
    with site.consumer() as first, closing(Journal(site.settings)) as journal:
        write(journal, range(100))
        site.expect(100)
        first.freeze()
        write(journal, range(100, 200))
        with site.consumer("second") as second:
            eventually(lambda: "another consumer" in second.log)
            assert site.counted() == 100
            first.kill()
            site.expect(200)


def test_a_small_quota_keeps_freeing_itself(tmp_path):
    async def write_all(journal):
        refusals = 0
        async with running(journal.run()), asyncio.timeout(60):
            while journal.next_seq < 2000:
                try:
                    journal.append(*exposures(range(journal.next_seq, journal.next_seq + 20)))
                except JournalFull:
                    refusals += 1
                    await asyncio.sleep(0.05)
        return refusals

    with Site(tmp_path, journal_quota_bytes=100_000) as site, site.consumer():
        with closing(Journal(site.settings)) as journal:
            assert asyncio.run(write_all(journal)) > 0
        site.expect(2000)


def test_a_newer_record_stops_the_consumer_and_stays_in_the_journal(site):
    journal = site.journal(range(10))
    [segment] = segments(journal.directory)
    newer = b'{"format":5,"source":"%s"}' % journal.source.encode()
    segment.write_bytes(segment.read_bytes() + frames.encode(10, [0], [newer]))
    with site.consumer() as consumer:
        assert consumer.wait() == 1
        assert "Upgrade" in consumer.log
        assert "Traceback" not in consumer.log
    with pytest.raises(NewerFormat):
        consume(site, 10)
    assert segment.exists()


def test_an_unreadable_record_is_kept_aside_and_reported_lost(site):
    with closing(Journal(site.settings)) as journal:
        hashes, bodies = exposures(range(10))
        journal.append([5, *hashes], [b'"type":7}', *bodies])
    consume(site, 10)
    assert site.completeness().lost_events == 1
    [aside] = Path(site.settings.archive).glob("*/set-aside/*/*")
    assert aside.read_bytes().endswith(b'"type":7}\n')


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
@pytest.mark.parametrize("which", [0, 1])
def test_a_missing_or_damaged_archive_file_is_reported_and_results_go_on(site, harm, which):
    for numbers in (range(400), range(400, 800)):
        site.journal(numbers)
        consume(site, numbers.stop)
    victim = site.event_files()[which]
    lost = len(numbers_in(victim))
    harm(victim)
    consume(site, 800 - lost)
    assert site.completeness().lost_events == lost
    site.journal(range(800, 900))
    consume(site, 900 - lost)
    assert site.completeness().lost_events == lost


def test_an_emptied_store_is_filled_again_from_the_archive(site):
    site.journal(range(300))
    consume(site, 300)
    site.store.close()
    shutil.rmtree(site.settings.data_dir)
    with Site(site.directory) as again:
        consume(again, 300)
        assert again.completeness().lost_events == 0


def test_a_stalled_archive_holds_records_in_the_journal_and_not_in_memory(site, monkeypatch):
    working, real_write = threading.Event(), Archive.write
    monkeypatch.setattr(Archive, "write", lambda *given: (working.wait(), real_write(*given)))
    monkeypatch.setattr(loop, "FLUSH_BYTES", 10_000)
    monkeypatch.setattr(loop, "QUEUED_BYTES", 10_000)
    monkeypatch.setattr(journal_feed, "ROUND_BYTES", 50_000)
    site.journal(range(3000))
    written_bytes = used_bytes(site.settings.journal_root)
    with by_hand(site) as until:
        try:
            consumer = until(lambda: True)
            until(lambda: any(partition.position for partition in consumer.partitions.values()))
            for _ in range(50):
                consumer.step(site.version)
            assert sum(partition.position for partition in consumer.partitions.values()) < 1000
            assert used_bytes(site.settings.journal_root) == written_bytes
            assert site.completeness().missing_partitions == tuple(range(PARTITIONS))
        finally:
            working.set()
        until(lambda: site.counted() == 3000)
    assert site.archived() == list(range(3000))
