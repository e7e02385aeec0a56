"""When a reader asks history and when it waits, with the history process played by hand."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_analysis.aggregates.summary import Summary
from evenhand_service.results import freshness
from evenhand_service.results.queries import Query
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.history_answers import ANSWERS, Answer, Part, encode
from evenhand_service.state.history_status import HEARTBEAT, REQUESTS, Heartbeat
from evenhand_service.state.partition_status import DOCUMENT, Status
from tests.service.pipeline.traffic import CONFIG, Site
from tests.service.results import aged
from tests.support.waiting import eventually

TINY, SMALL, LARGE = 100_000, 2_000_000, 2_000_001


class Reader:
    """The consumer is at position 10. The reader's clock moves only as it sleeps."""

    def __init__(self, site, monkeypatch):
        self.store, self.slept_s, self.started_ms = site.store, 0.0, now_ms()
        self.query = Query(site.version, site.version.phase("trial"))
        self.freshness = freshness.Freshness(site.store, lambda: 1)
        status = Status(position=10, version=1, as_of_ms=now_ms(), lag=0)
        site.store.publish(0, 10, "w", {DOCUMENT: status.model_dump_json().encode()}, whole=True)
        self.clock = SimpleNamespace(monotonic=lambda: self.slept_s, sleep=self.sleep)
        monkeypatch.setattr(freshness, "time", self.clock)
        monkeypatch.setattr(freshness, "now_ms", lambda: self.started_ms)

    def sleep(self, seconds):
        self.slept_s += seconds

    def beat(self, **fields):
        self.store.put_note(
            *HEARTBEAT, Heartbeat(**{"time_ms": now_ms()} | fields).model_dump_json().encode()
        )

    def answer(self, position, age_ms):
        measures, as_of_ms = frozenset(self.query.all_measures), self.started_ms - age_ms
        part = Part(summary=Summary(), measures=measures, positions=(position,), as_of_ms=as_of_ms)
        answer = Answer(fingerprint=self.query.fingerprint, imports=0, erasures=0, parts=(part,))
        self.store.put_note(ANSWERS, self.query.key, encode({self.query.key: answer}))

    def read(self, by=None, **options):
        """Whether it asked, and for how many seconds it waited."""
        self.freshness.read([Query(self.query.version, self.query.phase, by)], lambda: None, **options)
        return bool(self.store.note_keys(REQUESTS)), round(self.slept_s, 1)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    with Site(tmp_path, CONFIG.replace("metrics: [], ", ""), partitions=1) as site:
        yield Reader(site, monkeypatch)


@pytest.mark.parametrize(
    ("records", "position", "age_ms", "polling", "expected"),
    [
        (TINY, 10, 60_000, False, (False, 0)),
        (TINY, 9, 100, False, (True, 3)),
        (TINY, 9, 4_000, True, (True, 0)),
        (SMALL, 9, 1_000, False, (False, 0)),
        (SMALL, 9, 2_000, False, (True, 0)),
        (SMALL, 9, 4_000, False, (True, 1.5)),
        (SMALL, 9, 6_000, True, (True, 1.5)),
        (LARGE, 9, 60_000, False, (True, 0)),
        (LARGE, 10, 60_000, False, (False, 0)),
    ],
)
def test_the_wait_follows_the_size_of_the_archive(reader, records, position, age_ms, polling, expected):
    reader.beat(records=records)
    reader.answer(position, age_ms)
    assert reader.read(polling=polling) == expected


def test_in_a_large_archive_only_a_first_breakdown_is_awaited(reader):
    reader.beat(records=LARGE)
    assert reader.read() == (True, 0)
    assert reader.read(by="country") == (True, 5)


@pytest.mark.parametrize(("records", "waited_s"), [(SMALL, 5), (LARGE, 0)])
def test_a_new_phases_report_waits_for_its_trend_only_in_a_small_archive(reader, records, waited_s):
    reader.beat(records=records)
    version = edits.apply(None, load_config(aged.config()), author="test", now_ms=now_ms())
    reader.freshness.read([Query(version, version.phase("trial"), topic="trend")], lambda: None)
    assert (reader.store.note_keys(REQUESTS), round(reader.slept_s)) == ({"trial:1/trend"}, waited_s)


@pytest.mark.parametrize("state", [{"time_ms": 0}, {"stalled": True}, {"failing": ["trial:1"]}])
def test_nobody_waits_for_a_history_that_cannot_answer(reader, state):
    reader.beat(**state)
    assert reader.read()[1] == 0


def test_only_a_few_of_a_workers_threads_wait(reader):
    reader.beat()
    gate, count = threading.Event(), freshness.MAX_WAITING + 5
    reader.clock.sleep = lambda _: gate.wait(60)
    with ThreadPoolExecutor(count) as pool:
        reads = [pool.submit(reader.read) for _ in range(count)]
        try:
            eventually(lambda: sum(each.done() for each in reads) == 5)
        finally:
            reader.answer(10, 0)
            gate.set()
