"""Two changes to how aiokafka hands over the records that it has fetched."""

from typing import Any

from aiokafka import TopicPartition
from aiokafka.consumer.fetcher import FetchResult, PartitionRecords

from evenhand_service.pipeline.kafka.topic import KafkaUnavailable

_getall = FetchResult.getall


class Undecodable(KafkaUnavailable):
    """A batch is corrupt, or in a format that the client does not know."""

    def __init__(self, key: TopicPartition, offset: int, cause: Exception) -> None:
        super().__init__(
            f"cannot decode the batch at offset {offset} of {key.topic}, partition {key.partition}: {cause!r}"
        )
        self.key = key


def patch_fetcher() -> None:
    """In this process, have aiokafka hand over records as it decoded them, and say where it could not.

    They have all that is read here, and copying each into a `ConsumerRecord` costs half a microsecond.
    """
    PartitionRecords._consumer_record = lambda self, partition, record: record
    FetchResult.getall = _getall_or_say_where


def _getall_or_say_where(result: FetchResult, max_records: int | None = None) -> Any:
    try:
        return _getall(result, max_records)
    except Exception as error:
        raise Undecodable(
            result._topic_partition, result._partition_records.next_fetch_offset, error
        ) from error
