import asyncio
import json

import pytest

from evenhand.protocol.records import body, unit_hash
from evenhand_service.pipeline.journal.paths import segments, used_bytes
from evenhand_service.pipeline.kafka.topic import KafkaUnavailable
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from tests.service.pipeline.broker import Topic
from tests.service.pipeline.traffic import PARTITIONS, Site, ensure, write
from tests.support.kafka import KafkaCluster
from tests.support.process import free_port
from tests.support.waiting import eventually


@pytest.fixture
def site(tmp_path, cluster):
    with Site(tmp_path, **cluster) as site:
        yield site


def shipped(site):
    """The numbers in the topic, having checked that each is in its unit's partition."""
    numbers = []
    for partition in range(PARTITIONS):
        records = list(map(json.loads, Topic(site.settings).read(partition)))
        assert {unit_hash(record["unit"]) % PARTITIONS for record in records} <= {partition}
        numbers += [int(record["item"]) for record in records]
    return sorted(numbers)


def test_a_frame_of_many_batches_arrives_whole_and_leaves_the_journal_empty(site):
    async def ship():
        async with site.worker() as (journal, shipper):
            write(journal, range(20_000), frame_records=20_000)
            assert await shipper.drain(60)
            assert shipper.shipped == 20_000

    asyncio.run(ship())
    assert shipped(site) == list(range(20_000))
    assert used_bytes(site.settings.journal_root) == 0


def test_a_dead_workers_journal_is_adopted_by_exactly_one_of_the_living(site):
    dead = site.journal(range(500))
    [segment] = segments(dead.directory)
    segment.write_bytes(segment.read_bytes()[:-1])

    async def adopt():
        async with site.worker(), site.worker():
            await asyncio.to_thread(eventually, lambda: not dead.directory.exists())

    asyncio.run(adopt())
    assert shipped(site) == list(range(450))
    assert site.completeness().lost_events == 0


def test_a_topic_with_a_small_limit_loses_only_the_record_that_cannot_fit(site):
    Topic(site.settings).create(PARTITIONS, **{"max.message.bytes": "4000"})

    async def ship():
        async with site.worker() as (journal, shipper):
            write(journal, range(200))
            journal.append([0], [body("huge", "user", "u", now_ms(), {"item": "x" * 5000})])
            write(journal, range(200, 400))
            assert await shipper.drain(60)

    asyncio.run(ship())
    assert shipped(site) == list(range(400))
    assert site.completeness().lost_events == 1


def test_a_topic_with_too_few_partitions_is_explained(site):
    Topic(site.settings).create(2)
    with pytest.raises(KafkaUnavailable, match=r"has 2 partitions.*--partitions 4"):
        ensure(site.settings)


def test_kafka_down_at_start_and_then_killed_loses_nothing_and_shows_as_backlog(tmp_path, cluster, caplog):
    kafka = KafkaCluster(tmp_path / "kafka")

    async def until(check):
        await asyncio.to_thread(eventually, check)

    async def live_through(site, consumer):
        async with site.worker() as (journal, shipper):
            write(journal, range(1000))
            assert not await shipper.drain(0.1)
        assert site.completeness().lag_events == 1000, "it shows after the worker has gone"
        async with site.worker() as (journal, shipper):
            await until(lambda: all("cannot connect to Kafka" in log for log in (caplog.text, consumer.log)))
            await asyncio.to_thread(kafka.start)
            await until(lambda: site.counted() == 1000 and site.completeness().lag_events == 0)
            write(journal, range(1000, 2000))
            await until(lambda: shipper.shipped == 2000)
            kafka.kill()
            write(journal, range(2000, 3000))
            await until(lambda: site.completeness().lag_events >= 1000)
            await asyncio.to_thread(kafka.start)
            assert await shipper.drain(60)
            await until(lambda: site.completeness().lag_events == 0)

    try:
        with Site(tmp_path, **cluster | {"kafka": kafka.bootstrap}) as site, site.consumer() as consumer:
            asyncio.run(live_through(site, consumer))
            site.expect(3000)
    finally:
        kafka.kill()


def test_a_broker_that_is_down_is_not_mistaken_for_a_wrong_password(cluster):
    with pytest.raises(KafkaUnavailable, match="cannot connect"):
        ensure(Settings(**cluster | {"kafka": f"127.0.0.1:{free_port()}"}))
