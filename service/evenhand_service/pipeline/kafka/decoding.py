"""Fetching one partition's records, so that a batch that cannot be decoded is traced to its partition."""

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition, errors

from evenhand_service.pipeline.kafka.topic import KafkaUnavailable

_REFETCH_MS = 2_000


class Undecodable(KafkaUnavailable):
    """A batch is corrupt, or in a format that the client does not know."""


async def fetch(consumer: AIOKafkaConsumer, key: TopicPartition, timeout_ms: int = 0) -> list[ConsumerRecord]:
    try:
        return list((await consumer.getmany(key, timeout_ms=timeout_ms)).get(key, []))
    except Exception as error:
        # aiokafka decodes inside `getmany`, and lets each codec's own exceptions through.
        undecodable = errors.CorruptRecordException | errors.UnsupportedCodecError
        if isinstance(error, errors.KafkaError) and not isinstance(error, undecodable):
            raise
        where = f"offset {await _failing_offset(consumer, key)} of {key.topic}, partition {key.partition}"
        raise Undecodable(f"cannot decode the batch at {where}: {error!r}") from error


async def _failing_offset(consumer: AIOKafkaConsumer, key: TopicPartition) -> int:
    """Fetch the same batches again and decode one record at a time. The caller must seek afterwards."""
    start: int = await consumer.position(key)
    consumer.seek(key, start)
    try:
        timeout_ms = _REFETCH_MS
        while await consumer.getmany(key, timeout_ms=timeout_ms, max_records=1):
            timeout_ms = 0
    except Exception:
        return int(await consumer.position(key))
    return start
