"""Redis and Kafka for the benchmark. They share the load generator's core."""

import asyncio
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from evenhand_service.runtime.settings import Settings
from loadtest.bench.rig import API_KEY, Bench, on_core
from tests.service.pipeline.broker import Topic
from tests.support.evenhand import Server
from tests.support.kafka import KafkaCluster
from tests.support.redis import RedisServer

PARTITIONS = 12


@dataclass(frozen=True)
class Namespace:
    settings: dict[str, str]
    topic: Topic

    def records(self) -> int:
        """How many the topic holds."""

        async def count() -> int:
            async with AIOKafkaConsumer(
                self.topic.name, bootstrap_servers=self.settings["kafka"]
            ) as consumer:
                keys = [TopicPartition(self.topic.name, number) for number in range(PARTITIONS)]
                return sum((await consumer.end_offsets(keys)).values())

        return asyncio.run(count())

    @contextmanager
    def node(self, bench: Bench, config: dict[str, Any]) -> Iterator[Server]:
        """One worker on the server's core."""
        with on_core(bench.server_core):
            server = Server(bench.scratch / secrets.token_hex(4), api_key=API_KEY, **self.settings).start()
        with server:
            server.apply(json.dumps(config))
            yield server


@dataclass(frozen=True)
class Servers:
    redis: RedisServer
    kafka: KafkaCluster

    @contextmanager
    def namespace(self) -> Iterator[Namespace]:
        settings = {"redis": self.redis.url, "kafka": self.kafka.bootstrap, "namespace": secrets.token_hex(4)}
        topic = Topic(Settings(**settings))
        topic.create(PARTITIONS, **{"file.delete.delay.ms": "0"})
        yield Namespace(settings, topic)
        topic.delete()


@contextmanager
def servers(bench: Bench) -> Iterator[Servers]:
    directory = bench.scratch / secrets.token_hex(4)
    kafka = KafkaCluster(directory, properties={"log.segment.delete.delay.ms": 0})
    # Tests start Kafka quickly. Here it must run quickly, so as to hold neither contender back.
    kafka.brokers[0].env["_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=4 -Xmx1g"
    with RedisServer(directory / "redis") as redis, kafka:
        yield Servers(redis, kafka)
