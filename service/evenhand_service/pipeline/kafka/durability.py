"""What the topic needs to keep an acknowledged record. A node deletes its own copy once Kafka has it."""

from collections.abc import Iterator, Mapping

MAX_REPLICATION = 3
WEAKNESSES = ("topic", "weaknesses")
"""The store's note of how many weaknesses the last check found."""


def default_replication(brokers: int) -> int:
    return min(MAX_REPLICATION, brokers)


def topic_configs(replicas: int) -> dict[str, str]:
    """Half of the replicas, rounded up, must have a record, so that one broker can stop without an outage.

    Where that is one replica, only its disk can keep the record through a power cut.
    """
    in_sync = (replicas + 1) // 2
    configs = {"min.insync.replicas": str(in_sync), "unclean.leader.election.enable": "false"}
    return configs | ({"flush.messages": "1"} if in_sync == 1 else {})


def weaknesses(replicas: int, wanted_replicas: int, configs: Mapping[str, str] | None) -> Iterator[str]:
    """How a topic falls short of one that Evenhand would create. `configs` is None if they are hidden."""
    if replicas < wanted_replicas:
        yield (
            f"its replication factor is {replicas}. Raise it to {wanted_replicas} with "
            f"kafka-reassign-partitions, or accept it with EVENHAND_KAFKA_REPLICATION={replicas}"
        )
    if configs is None:
        return
    in_sync = min(replicas, int(configs.get("min.insync.replicas", 1)))
    for name, wanted in topic_configs(replicas).items():
        if name == "min.insync.replicas":
            enough = in_sync >= int(wanted)
        else:
            enough = configs.get(name, wanted) == wanted or (name == "flush.messages" and in_sync > 1)
        if not enough:
            yield f"it lacks {name}={wanted}. Add that with kafka-configs --alter --add-config"
