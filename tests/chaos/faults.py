"""The faults. Each takes the storm, a random generator and its targets, and mends what it broke."""

import copy
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

from evenhand_service.pipeline.archive.files import Archive, chain
from evenhand_service.pipeline.journal import frames
from tests.chaos import edits
from tests.chaos.fleet import PARTITIONS, PATIENCE_S, SESSION_S, patiently
from tests.chaos.levers import down, end_child, frozen, linger, on_kafka, rejoin, unwritable
from tests.support.children import children
from tests.support.waiting import eventually

REPLAYED_RECORDS = 20_000


class ErrorDetail(NamedTuple):
    inject: Callable
    targets: tuple[str, ...]
    weight: int
    """How often it is drawn, once every fault has had a turn."""


FAULTS: dict[str, ErrorDetail] = {}


def fault(*targets, weight=1):
    def register(inject):
        FAULTS[inject.__name__] = ErrorDetail(inject, targets, weight)
        return inject

    return register


@fault("node", weight=12)
def worker_killed(storm, rng, node):
    end_child(node, rng, "worker", psutil.Process.kill)


@fault("node", weight=6)
def worker_terminated(storm, rng, node):
    end_child(node, rng, "worker", psutil.Process.terminate)


@fault("node", weight=0)
def worker_frozen_until_replaced(storm, rng, node):
    end_child(node, rng, "worker", psutil.Process.suspend)


@fault("node", "kafka", weight=2)
def worker_killed_with_a_backlog(storm, rng, node, kafka):
    with frozen(kafka):
        linger(rng)
        worker_killed(storm, rng, node)


@fault("node", weight=4)
def node_killed(storm, rng, node):
    with down(node, node.kill):
        linger(rng)


@fault("node", weight=2)
def supervisor_killed(storm, rng, node):
    with down(node, psutil.Process(node.pid).kill):
        linger(rng)


@fault("node", weight=3)
def node_terminated(storm, rng, node):
    with down(node, node.stop):
        linger(rng)


@fault("node", weight=3)
def node_killed_mid_frame(storm, rng, node):
    with down(node, node.kill):
        for source in node.data_dir.glob("journal/*/*"):
            for last in sorted(source.glob("*.v*"))[-1:]:
                whole = frames.decode(last.read_bytes())
                seq = whole.frames[-1].seq + whole.frames[-1].records if whole.frames else int(last.stem)
                frame = frames.encode(seq, [0] * 3, [b'{"format":1,"type":"never acknowledged"}'] * 3)
                with last.open("r+b") as file:
                    file.truncate(file.seek(whole.used_bytes))
                    file.write(frame[: rng.randrange(1, len(frame))])


@fault("embedded", weight=6)
def embedded_consumer_killed(storm, rng, node):
    rng.choice(eventually(lambda: children(node, "consumer"))).kill()


@fault("consumer", weight=5)
def consumer_killed(storm, rng, consumer):
    consumer.kill()
    linger(rng)
    rejoin(consumer)


@fault("consumer", weight=3)
def consumer_leaves_and_joins(storm, rng, consumer):
    consumer.stop(PATIENCE_S)
    time.sleep(rng.uniform(1, SESSION_S))
    rejoin(consumer)


@fault("consumer", weight=2)
def consumer_frozen_past_its_session(storm, rng, consumer):
    with frozen(consumer):
        time.sleep(2 * SESSION_S)


@fault("consumer", weight=2)
def consumer_state_deleted(storm, rng, consumer):
    consumer.kill()
    shutil.rmtree(consumer.data_dir, ignore_errors=True)
    rejoin(consumer)


@fault("consumer", weight=1)
def consumer_disk_full(storm, rng, consumer):
    with unwritable([psutil.Process(consumer.pid)]):
        time.sleep(SESSION_S)
    # It may give up, then or a moment later, and an orchestrator would start it again.
    storm.excused.add(consumer.pid)


@fault("kafka", weight=0)
def kafka_killed(storm, rng, kafka):
    kafka.restart()


@fault("kafka", weight=2)
def kafka_frozen(storm, rng, kafka):
    with frozen(kafka):
        linger(rng)
        linger(rng)


@fault("kafka", weight=0)
def kafka_frozen_for_a_minute(storm, rng, kafka):
    with frozen(kafka):
        time.sleep(60)


@fault("kafka", weight=1)
def kafka_leader_lost(storm, rng, kafka):
    leader = rng.choice(on_kafka(lambda: [each for each in storm.topic.leaders().values() if each > 0]))
    kafka.brokers[leader - 1].kill()
    on_kafka(lambda: not {leader, -1} & set(storm.topic.leaders().values()))
    kafka.start()


@fault("kafka", weight=2)
def topic_replayed(storm, rng, kafka):
    partition = rng.randrange(PARTITIONS)
    lines = on_kafka(lambda: storm.topic.tail(partition, REPLAYED_RECORDS))
    on_kafka(lambda: storm.topic.send(partition, lines) or True)


@fault("kafka", weight=1)
def partitions_added(storm, rng, kafka):
    on_kafka(lambda: storm.topic.grow(len(storm.topic.leaders()) + 1) or True)


@fault("kafka", "consumer", weight=2)
def archived_offsets_expired(storm, rng, kafka, consumer):
    """Harmless, provided that the archive really has them."""
    consumer.stop(PATIENCE_S)
    rejoin(consumer)
    for partition in range(PARTITIONS):
        end = 0
        for file in chain(Archive(storm.fleet.settings).files(partition)):
            end = file.end if file.start <= end else end
        on_kafka(lambda partition=partition, end=end: storm.topic.expire(partition, before=end) or True)


@fault("redis", weight=6)
def redis_killed(storm, rng, redis):
    redis.save()
    redis.kill()
    linger(rng)
    redis.start()


@fault("redis", weight=3)
def redis_frozen(storm, rng, redis):
    with frozen(redis):
        time.sleep(rng.uniform(0.5, 4))


@fault("redis", weight=6)
def redis_flushed(storm, rng, redis):
    redis.flush()


@fault("redis", weight=4)
def redis_rewound_to_its_last_copy(storm, rng, redis):
    redis.restart()


@fault("redis", "node", weight=3)
def redis_failed_over(storm, rng, redis, node):
    """The new primary lacks the last edit, and the old one stays up until the node has made another."""

    def edit():
        patiently(lambda: edits.put(node, edits.ramp(edits.read(node))).raise_for_status())

    with redis.failover(lagging=edit, follow=rng.random() < 0.5):
        edit()
        linger(rng)


@fault("redis", "node", weight=3)
def redis_rewound_past_an_edit(storm, rng, redis, node):
    redis.save()
    patiently(lambda: edits.put(node, edits.ramp(edits.read(node))).raise_for_status())
    redis.restart()


@fault("redis", "kafka", "node", weight=1)
def redis_rewound_past_a_backlog(storm, rng, redis, kafka, node):
    """The older copy tells of records on their way, from a journal that has since been delivered."""
    with frozen(kafka):
        time.sleep(2.5)
        redis.save()
        sources = list(node.data_dir.glob("journal/*/[!.]*"))
        worker_killed(storm, rng, node)
    with suppress(AssertionError):
        eventually(lambda: not all(source.exists() for source in sources), timeout_s=10)
    time.sleep(1)
    redis.restart()


@fault("redis", "node", weight=2)
def node_restarted_without_redis(storm, rng, redis, node):
    redis.kill()
    node_killed(storm, rng, node)
    linger(rng)
    redis.start()


@fault("redis", "node", "node", weight=3)
def applies_racing(storm, rng, redis, *nodes):
    def race():
        config = edits.read(nodes[0])
        rivals = [edits.ramp(copy.deepcopy(config), step) for step in (0.001, 0.002)]
        with ThreadPoolExecutor() as pool:
            statuses = [response.status_code for response in pool.map(edits.put, nodes, rivals)]
        if statuses == [200, 200]:
            raise RuntimeError(f"Two applies both replaced version {config['version']}")
        return 200 in statuses

    patiently(race)


@fault("redis", "node", weight=0)
def redis_rewound_past_a_halt(storm, rng, redis, node):
    redis.save()
    patiently(lambda: edits.halt(node) or True)
    phase = edits.experiment(patiently(lambda: edits.read(node)), "restarted").get("phase", 1)
    storm.fleet.halted.add(f"restarted:{phase}")
    redis.restart()
    linger(rng)
    patiently(lambda: edits.put(node, edits.restart(edits.read(node))).raise_for_status())
