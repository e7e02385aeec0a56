"""Two shards at a time."""

import random
import threading

import pytest

from evenhand_service.history.shard_pairs import in_pairs
from tests.service.history.archives import Archived
from tests.service.pipeline.rollup import world


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand_service.pipeline.archive.snapshot.SHARD_RECORDS", 1)
    snapshot = Archived(tmp_path).add(world.records(random.Random(0), 100, 20), compact=True)
    return [next(snapshot.shards())] * 8


def test_each_thread_has_its_own_tables_and_only_one_runs_python(engine, shards):
    numbers, threads, found, inside = iter(range(8)), set(), [], threading.Lock()

    def work(own, shard):
        number = next(numbers)
        with own.reading(shard):
            own.store("own", f"select {number} as number")
            assert inside.acquire(blocking=False)
            threading.Event().wait(0.01)
            inside.release()
            threads.add(threading.get_ident())
            [batch] = own.batches("select * from own")
            found.append((number, batch["number"][0].as_py()))

    in_pairs(engine, shards, work)
    assert (sorted(found), len(threads)) == ([(number, number) for number in range(8)], 2)


@pytest.mark.parametrize("in_main", [True, False])
def test_a_failure_in_either_thread_is_raised_and_leaves_the_engine_usable(engine, shards, in_main):
    def work(own, shard):
        with own.reading(shard):
            if (threading.current_thread() is threading.main_thread()) == in_main:
                own.store("lost", "select * from read_parquet('no such file')")

    def endless():
        while True:
            yield shards[0]

    with pytest.raises(OSError, match="query of the archive failed"):
        in_pairs(engine, endless(), work)
    counts = []

    def count(own, shard):
        with own.reading(shard):
            counts.append(own.store("copied", "select seq from events"))

    in_pairs(engine, shards, count)
    assert len(counts) == 8 and len(set(counts)) == 1
