"""What the faults ask of the topic, beyond what an operator does to it."""

import asyncio

from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.service.pipeline import broker


class Topic(broker.Topic):
    def leaders(self):
        """For each partition, its leader's node id."""
        [description] = self._admin(lambda admin: admin.describe_topics([self.name]))
        return {each["partition"]: each["leader"] for each in description["partitions"]}

    def tail(self, partition, records):
        """The partition's last messages."""

        async def run():
            key, lines = TopicPartition(self.name, partition), []
            async with asyncio.timeout(30), AIOKafkaConsumer(bootstrap_servers=self._bootstrap) as consumer:
                consumer.assign([key])
                begin = (await consumer.beginning_offsets([key]))[key]
                end = (await consumer.end_offsets([key]))[key]
                consumer.seek(key, max(begin, end - records))
                while await consumer.position(key) < end:
                    lines += [each.value for each in (await consumer.getmany(timeout_ms=100)).get(key, [])]
            return lines

        return asyncio.run(run())
