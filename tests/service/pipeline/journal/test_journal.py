import asyncio
import json
import resource
import shutil
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand_service.pipeline.journal import frames, writer
from evenhand_service.pipeline.journal.paths import segments, used_bytes
from evenhand_service.pipeline.journal.reader import SourceReader
from evenhand_service.pipeline.journal.writer import Journal, JournalFull
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.loss_log import NOTE_KIND, LossLog, read_missing
from evenhand_service.state.stores import open_store
from tests.service.pipeline.traffic import exposures, running, write


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path)


@pytest.fixture
def journal(settings):
    with closing(Journal(settings)) as journal:
        yield journal


def items(found):
    return [int(json.loads(line)["item"]) for frame in found for line in frame.text.split(b"\n")]


def missing(settings):
    with closing(open_store(settings)) as store:
        return [(entry.kind, entry.records) for entry in read_missing(store).values()]


def read_abandoned(settings, journal, limit_bytes=1 << 20):
    journal.close()
    with closing(LossLog(settings)) as loss_log, closing(SourceReader(journal.directory, loss_log)) as reader:
        assert reader.adopt()
        found = []
        while not reader.finished:
            found += items(reader.read(limit_bytes))
    return found


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)


@contextmanager
def files_limited_to(size_bytes):
    """The kernel then cuts a write short and fails the next, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_record_gets_its_format_source_and_seq(journal):
    journal.append([7, 2**32 - 1], [b'"type":"a"}', b'"type":"100%"}'])
    [frame] = frames.decode(segments(journal.directory)[0].read_bytes()).frames
    assert frame.hashes == b"\x07\0\0\0\xff\xff\xff\xff"
    assert list(map(json.loads, frame.text.split(b"\n"))) == [
        {"format": 4, "source": journal.source, "seq": 0, "type": "a"},
        {"format": 4, "source": journal.source, "seq": 1, "type": "100%"},
    ]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_a_segment_cut_anywhere_gives_its_whole_frames_and_no_damage(sizes, data):
    encoded = [frames.encode(0, [1] * size, [b'{"format":1}'] * size) for size in sizes]
    cut = data.draw(st.integers(0, len(b"".join(encoded))))
    decoded = frames.decode(b"".join(encoded)[:cut])
    whole = [size for index, size in enumerate(sizes) if len(b"".join(encoded[: index + 1])) <= cut]
    assert [frame.records for frame in decoded.frames] == whole
    assert decoded.damaged_records == 0


def test_any_one_damaged_byte_costs_only_its_own_frame():
    encoded = [frames.encode(seq, [seq], [b'{"format":1}']) for seq in range(3)]
    for offset in range(len(encoded[1])):
        damaged = bytearray(encoded[1])
        damaged[offset] ^= 0x01
        decoded = frames.decode(encoded[0] + bytes(damaged) + encoded[2])
        assert [frame.seq for frame in decoded.frames] == [0, 2]


@pytest.mark.parametrize("limit_bytes", [1, 700, 1 << 20])
def test_records_come_back_in_order_across_segments(tmp_path, limit_bytes):
    settings = Settings(data_dir=tmp_path, journal_quota_bytes=200_000)
    journal = Journal(settings)
    write(journal, range(600), frame_records=7)
    assert len(segments(journal.directory)) > 3
    assert read_abandoned(settings, journal, limit_bytes) == list(range(600))
    assert missing(settings) == []


def test_a_reader_follows_a_live_writer_and_cannot_adopt_it(journal):
    reader = SourceReader(journal.directory, journal.loss_log)
    write(journal, range(3))
    assert not reader.adopt()
    assert items(reader.read(1 << 20)) == [0, 1, 2]
    assert reader.spent == []
    journal.seal()
    write(journal, range(3, 5))
    assert items(reader.read(1 << 20)) == [3, 4]
    assert reader.spent == segments(journal.directory)[:1]


def test_a_torn_last_frame_is_not_a_loss(settings, journal):
    write(journal, range(30), frame_records=10)
    [segment] = segments(journal.directory)
    segment.write_bytes(segment.read_bytes()[:-20])
    assert read_abandoned(settings, journal) == list(range(20))
    assert missing(settings) == []


@pytest.mark.parametrize("limit_bytes", [100, 1 << 20])
@pytest.mark.parametrize(("segment", "offset", "first"), [(0, 5, 0), (0, 200, 0), (0, -9, 10), (1, -9, 30)])
def test_damage_is_counted_once_and_the_rest_is_read(settings, journal, segment, offset, first, limit_bytes):
    write(journal, range(20), frame_records=10)
    journal.seal()
    write(journal, range(20, 40), frame_records=10)
    flip(segments(journal.directory)[segment], offset)
    for _ in range(2):
        found = read_abandoned(settings, journal, limit_bytes)
        assert found == [number for number in range(40) if not first <= number < first + 10]
        assert missing(settings) == [("lost", 10)]


def test_a_segment_of_a_newer_format_is_refused(settings, journal):
    write(journal, range(3))
    [segment] = segments(journal.directory)
    segment.rename(segment.with_suffix(".v2"))
    with pytest.raises(NewerFormat, match=r"format 2.*Upgrade"):
        read_abandoned(settings, journal)


def test_a_write_that_the_disk_cuts_short_leaves_nothing_behind(settings, journal):
    write(journal, range(10))
    with (
        pytest.raises(JournalFull, match="cannot be written"),
        files_limited_to(journal.backlog_bytes + 2500),
    ):
        journal.append(*exposures(range(100, 150)))
    write(journal, range(10, 12))
    assert read_abandoned(settings, journal) == list(range(12))
    assert missing(settings) == []


def test_the_last_of_the_disk_is_left_to_the_archive(settings, monkeypatch):
    usage = shutil.disk_usage(settings.data_dir)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=2**40, free=2**20))
    with closing(Journal(settings)) as journal, pytest.raises(JournalFull, match="disk"):
        write(journal, range(1))


def test_a_journal_that_cannot_be_made_refuses_records_but_starts(settings):
    (settings.data_dir / "journal").touch()
    with closing(Journal(settings)) as journal, pytest.raises(JournalFull):
        write(journal, range(1))


def test_the_quota_is_the_whole_nodes_and_frees_as_segments_go(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MEASURE_EVERY_S", 0.01)
    settings = Settings(data_dir=tmp_path, journal_quota_bytes=20_000)
    with closing(Journal(settings)) as first, pytest.raises(JournalFull, match="20000 bytes"):
        write(first, range(1000), frame_records=5)
    assert 19_000 < used_bytes(settings.journal_root) <= 20_000

    async def wait_for_room(journal):
        async with running(journal.run()), asyncio.timeout(60):
            while journal.backlog_bytes:
                await asyncio.sleep(0.01)

    with closing(Journal(settings)) as second:
        with pytest.raises(JournalFull):
            write(second, range(50))
        shutil.rmtree(first.directory)
        asyncio.run(wait_for_room(second))
        write(second, range(50))
        assert second.next_seq == 50


def test_unlogged_exposures_outlive_their_worker_and_an_emptied_store(settings, journal):
    journal.count_unlogged(2)
    journal.count_unlogged(3)
    journal.close()
    assert missing(settings) == [("unlogged", 5)]
    with closing(open_store(settings)) as store:
        store.drop_note(NOTE_KIND, *store.note_keys(NOTE_KIND))
    with closing(LossLog(settings)) as another_workers:
        another_workers.publish()
    assert missing(settings) == [("unlogged", 5)]


def test_unlogged_exposures_reach_the_store_though_the_disk_refuses_them(settings, journal):
    (settings.data_dir / "ledger").touch()
    journal.count_unlogged(4)
    journal.loss_log.publish()
    assert missing(settings) == [("unlogged", 4)]


@pytest.mark.parametrize("source_lives", [True, False])
def test_a_rewound_store_does_not_bring_back_a_backlog_that_was_delivered(settings, journal, source_lives):
    write(journal, range(3))
    journal.loss_log.set_backlog(journal.source, 3, since_ms=0)
    journal.loss_log.publish()
    with closing(open_store(settings)) as store:
        [older] = store.notes(NOTE_KIND).items()
        journal.loss_log.set_backlog(journal.source, 0, since_ms=0)
        journal.loss_log.publish()
        assert missing(settings) == []
        store.put_note(NOTE_KIND, *older)
    if not source_lives:
        shutil.rmtree(journal.directory)
    with closing(LossLog(settings)) as another_workers:
        another_workers.publish()
    assert missing(settings) == []


def test_a_backlog_stands_until_its_source_is_gone_even_if_no_worker_reported_that(settings, journal):
    write(journal, range(3))
    journal.loss_log.set_backlog(journal.source, 3, since_ms=0)
    journal.close()
    with closing(LossLog(settings)) as another_workers:
        another_workers.publish()
    assert missing(settings) == [("backlog", 3)]
    shutil.rmtree(journal.directory)
    with closing(LossLog(settings)) as another_workers:
        another_workers.publish()
    assert missing(settings) == []
