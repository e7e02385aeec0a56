"""What an operator might do to the topic."""

import asyncio

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.protocol.admin import CreateAclsRequest

from evenhand_service.pipeline.kafka.topic import topic_name
from tests.support.waiting import eventually


class Topic:
    def __init__(self, settings, bootstrap=None):
        self.name = topic_name(settings)
        self._group = f"{settings.namespace}.consumers"
        self._bootstrap = bootstrap or settings.kafka

    def _admin(self, act):
        async def run():
            admin = AIOKafkaAdminClient(bootstrap_servers=self._bootstrap)
            try:
                await admin.start()
                return await act(admin)
            finally:
                await admin.close()

        return asyncio.run(run())

    def create(self, partitions, replicas=1, **configs):
        new = NewTopic(self.name, partitions, replicas, topic_configs=configs)
        eventually(lambda: self._admin(lambda admin: admin.create_topics([new])).topic_errors[0][1] == 0)
        eventually(lambda: self.name in self._admin(lambda admin: admin.list_topics()))

    def allow(self, user):
        """To read and write the topic, and to join its consumer group."""
        topic, group, literal, read, write, allow = 2, 3, 3, 3, 4, 3
        for kind, name, operation in [
            (topic, self.name, read),
            (topic, self.name, write),
            (group, self._group, read),
        ]:
            request = CreateAclsRequest(kind, name, literal, f"User:{user}", "*", operation, allow)
            self._admin(lambda admin, request=request: admin._send_request(request))

    def delete(self):
        self._admin(lambda admin: admin.delete_topics([self.name]))
        eventually(lambda: self.name not in self._admin(lambda admin: admin.list_topics()))

    def grow(self, partitions):
        self._admin(lambda admin: admin.create_partitions({self.name: NewPartitions(partitions)}))

    def expire(self, partition, before):
        doomed = {TopicPartition(self.name, partition): RecordsToDelete(before)}
        self._admin(lambda admin: admin.delete_records(doomed))

    def committed(self):
        offsets = self._admin(lambda admin: admin.list_consumer_group_offsets(self._group))
        return sum(entry.offset for entry in offsets.values())

    def read(self, partition):
        async def run():
            key, lines = TopicPartition(self.name, partition), []
            options = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
            async with AIOKafkaConsumer(bootstrap_servers=self._bootstrap, **options) as consumer:
                consumer.assign([key])
                end = (await consumer.end_offsets([key]))[key]
                while await consumer.position(key) < end:
                    lines += [
                        record.value for record in (await consumer.getmany(timeout_ms=100)).get(key, [])
                    ]
            return lines

        return asyncio.run(run())

    def send(self, partition, lines):
        async def run():
            async with AIOKafkaProducer(bootstrap_servers=self._bootstrap, acks="all") as producer:
                sent = [await producer.send(self.name, line, b"key", partition=partition) for line in lines]
                await asyncio.gather(*sent)

        asyncio.run(run())
