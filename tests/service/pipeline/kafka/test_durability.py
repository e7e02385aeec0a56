"""The topic that Evenhand creates keeps what it acknowledges, and one that may not is reported."""

import asyncio

import pytest
from aiokafka.errors import UnknownTopicOrPartitionError

from evenhand_service.pipeline.kafka.durability import topic_configs, weaknesses
from evenhand_service.pipeline.kafka.topic import (
    KafkaUnavailable,
    client_options,
    describe_durability,
    topic_name,
)
from evenhand_service.runtime.settings import Settings
from tests.service.api.harness import scrape
from tests.service.pipeline.broker import Topic
from tests.service.pipeline.traffic import PARTITIONS, Site, ensure
from tests.support.evenhand import Server
from tests.support.kafka import KafkaCluster
from tests.support.waiting import eventually

WEAK_BROKER = {"min.insync.replicas": 1, "unclean.leader.election.enable": "true"}
NEVER = str(2**63 - 1)
KAFKA_DEFAULTS = {
    "min.insync.replicas": "1",
    "flush.messages": NEVER,
    "unclean.leader.election.enable": "false",
}


@pytest.fixture(scope="module")
def three_brokers(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("kafka"), brokers=3, properties=WEAK_BROKER) as kafka:
        yield kafka


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, (3, "2", NEVER)), (2, (2, "1", "1")), (1, (1, "1", "1"))]
)
def test_a_new_topic_has_each_record_on_two_brokers_or_on_disk(three_brokers, namespace, setting, expected):
    servers = {"redis": "redis://127.0.0.1:1", "kafka": three_brokers.bootstrap}
    settings = Settings(namespace=namespace, kafka_replication=setting, **servers)
    ensure(settings)
    _, replicas, configs = eventually(
        lambda: asyncio.run(describe_durability(topic_name(settings), client_options(settings))),
        ignoring=[KafkaUnavailable, UnknownTopicOrPartitionError],
    )
    assert (replicas, configs["min.insync.replicas"], configs["flush.messages"]) == expected
    assert list(weaknesses(replicas, replicas, configs)) == []


def test_a_weaker_topic_works_and_is_reported(tmp_path, three_brokers, redis_server, namespace):
    with Site(tmp_path, redis=redis_server.url, kafka=three_brokers.bootstrap, namespace=namespace) as site:
        Topic(site.settings).create(PARTITIONS, 3, **{"flush.messages": "1"})
        site.ship(range(100))
        with site.consumer() as consumer, Server(tmp_path / "server", **site.options) as server:
            site.expect(100)
            eventually(lambda: scrape(server.client).get(("evenhand_topic_weaknesses",)) == 2)
            assert "lacks min.insync.replicas=2" in consumer.log
            assert "lacks unclean.leader.election.enable=false" in consumer.log


def test_half_of_the_replicas_rounded_up_must_be_in_sync():
    assert [topic_configs(replicas)["min.insync.replicas"] for replicas in range(1, 6)] == list("11223")


@pytest.mark.parametrize(
    ("replicas", "wanted", "changes", "advice"),
    [
        (3, 3, {"min.insync.replicas": "3"}, []),
        (2, 2, {"min.insync.replicas": "2"}, []),
        (3, 3, {}, ["min.insync.replicas=2"]),
        (1, 1, {"min.insync.replicas": "2"}, ["flush.messages=1"]),
        (1, 3, {}, ["Raise it to 3", "flush.messages=1"]),
        (1, 3, None, ["Raise it to 3"]),
        (3, 3, None, []),
    ],
)
def test_each_weakness_names_its_remedy(replicas, wanted, changes, advice):
    found = list(weaknesses(replicas, wanted, None if changes is None else KAFKA_DEFAULTS | changes))
    assert len(found) == len(advice) and all(words in text for words, text in zip(advice, found, strict=True))
