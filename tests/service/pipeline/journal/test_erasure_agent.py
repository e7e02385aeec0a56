"""A node acknowledges an erasure only once its journal has moved past it, and forgets nothing meanwhile."""

import asyncio
from contextlib import closing

import pytest

from evenhand_service.pipeline.journal.erasure_agent import ErasureAgent
from evenhand_service.pipeline.journal.paths import seal_requests, segments, written_segments
from evenhand_service.pipeline.journal.writer import Journal
from evenhand_service.runtime.settings import Settings
from evenhand_service.state import erasures
from evenhand_service.state.erasures import ErasureProgress, ErasureRequest, read_nodes, read_request
from evenhand_service.state.stores import open_store
from tests.service.pipeline.traffic import running, write
from tests.support.redis import RedisServer
from tests.support.traces import traces
from tests.support.waiting import eventually

REQUEST = ErasureRequest.of("user", ["forget-me-please"], "ticket for forget-me-please", 1000)


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr("evenhand_service.pipeline.journal.erasure_agent.HEARTBEAT_S", 0)


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path)


@pytest.fixture
def store(settings):
    with closing(open_store(settings)) as store:
        yield store


def cleared(agent, store):
    agent.step()
    [node] = read_nodes(store).values()
    return REQUEST.id in node.cleared


def test_every_idle_writer_closes_its_segment_and_only_earlier_segments_are_awaited(settings, store):
    async def run(agent, journals):
        async with running(*(journal.run() for journal in journals)):
            for journal in journals:
                write(journal, range(10))
            *earlier, last = written_segments(settings.journal_root)
            agent.submit(REQUEST)
            assert not cleared(agent, store)
            await asyncio.to_thread(eventually, lambda: all(segments(j.directory)[1:] for j in journals))
            write(journals[0], range(10, 20))
            for path in earlier:
                path.unlink()
            assert not cleared(agent, store)
            last.unlink()
            assert cleared(agent, store)
            assert len(written_segments(settings.journal_root)) == 1
            assert not seal_requests(settings.journal_root)

    with (
        closing(Journal(settings)) as one,
        closing(Journal(settings)) as other,
        closing(ErasureAgent(settings, store)) as agent,
    ):
        asyncio.run(run(agent, [one, other]))


def test_another_worker_takes_over_and_awaits_a_dead_workers_journal(settings, store):
    with closing(Journal(settings)) as dead:
        write(dead, range(10))
    with closing(ErasureAgent(settings, store)) as second:
        with closing(ErasureAgent(settings, store)) as first:
            first.step()
            second.submit(REQUEST)
        assert not cleared(second, store)
        segments(dead.directory)[0].unlink()
        assert cleared(second, store)


def test_a_node_that_stops_stays_listed_only_if_it_leaves_records_behind(settings, store):
    with closing(ErasureAgent(settings, store)) as agent:
        agent.step()
        assert read_nodes(store)
    assert not read_nodes(store)
    with closing(ErasureAgent(settings, store)) as agent, closing(Journal(settings)) as journal:
        agent.step()
        write(journal, range(1))
    assert read_nodes(store)


def test_any_node_restores_the_request_and_the_node_that_is_down_to_an_emptied_redis(tmp_path):
    with RedisServer(tmp_path / "redis") as redis:
        down, up = (Settings(data_dir=tmp_path / name, redis=redis.url, kafka="unused:1") for name in "ab")
        with closing(open_store(up)) as store, closing(ErasureAgent(up, store)) as survivor:
            with closing(ErasureAgent(down, store)) as agent, closing(Journal(down)) as journal:
                write(journal, range(1))
                agent.submit(REQUEST)
                agent.step()
            [name] = read_nodes(store)
            survivor.step()
            assert not traces("forget-me-please", tmp_path, redis_url=redis.url)

            redis.flush()
            survivor.step()
            assert read_request(store, REQUEST.id) == REQUEST
            assert not read_nodes(store)[name].cleared

            store.drop_note(erasures.NODES, name)
            survivor.step()
            done = ErasureProgress.of(REQUEST).model_copy(update={"done": True})
            store.put_note(erasures.PROGRESS, REQUEST.id, done.model_dump_json().encode())
            store.drop_note(erasures.REQUESTS, REQUEST.id)
            survivor.step()
            redis.flush()
            survivor.step()
            assert read_request(store, REQUEST.id) is None
            assert name not in read_nodes(store), "a node that was forgotten came back"
