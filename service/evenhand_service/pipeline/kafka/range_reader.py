"""Reading a past range of one partition, outside the consumer group."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from evenhand_service.pipeline.kafka.decoding import fetch
from evenhand_service.pipeline.kafka.log_cursor import Batch, Expired, anchor_of, batch_of
from evenhand_service.pipeline.kafka.topic import TIMEOUT_MS, KafkaUnavailable, stop_client


async def read_range(
    options: dict[str, Any], key: TopicPartition, offsets: range, later: int, checksum: int
) -> AsyncGenerator[Batch | Expired, None]:
    """What Kafka retains of `offsets`. Nothing, unless the record at `later` has the checksum `checksum`."""
    consumer = AIOKafkaConsumer(**options, enable_auto_commit=False, auto_offset_reset="none")

    async def more() -> list[Any]:
        if records := await fetch(consumer, key, TIMEOUT_MS):
            return records
        raise TimeoutError

    try:
        await asyncio.wait_for(consumer.start(), TIMEOUT_MS / 1000)
        consumer.assign([key])
        consumer.seek(key, later)
        begin = (await consumer.beginning_offsets([key]))[key]
        if begin >= offsets.stop or later >= (await consumer.end_offsets([key]))[key]:
            return
        if anchor_of((await more())[0]) != checksum:
            return
        if begin > offsets.start:
            yield Expired(begin)
        consumer.seek(key, max(begin, offsets.start))
        while await consumer.position(key) < offsets.stop:
            if records := [record for record in await more() if record.offset < offsets.stop]:
                yield batch_of(records)
        yield Batch([], offsets.stop, None)
    except (KafkaError, TimeoutError) as error:
        raise KafkaUnavailable(f"cannot read {key.topic} again: {error!r}") from error
    finally:
        await stop_client(consumer)
