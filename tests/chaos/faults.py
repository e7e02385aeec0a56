"""The faults. Each takes the injector, a random generator and its targets, and mends what it broke."""

import copy
import shutil
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

from evenhand_service.pipeline.journal import frames
from tests.chaos import edits
from tests.chaos.fleet import PARTITIONS, PATIENCE_S, SESSION_S, patiently
from tests.chaos.process_control import (
    down,
    end_child,
    frozen,
    linger,
    on_kafka,
    rejoin,
    send,
    suspended,
    unwritable,
    wait_until_gone,
    with_its_consumer,
)
from tests.chaos.tripwire import Moment
from tests.support.children import children
from tests.support.waiting import eventually

REPLAYED_RECORDS = 20_000
COMPACTION_CHANGES = ("create events/", "create manifests/", "delete manifests/", "delete inbox/")


class Fault(NamedTuple):
    inject: Callable
    targets: tuple[str, ...]
    weight: int
    """How often it is drawn, once every fault has had a turn."""


FAULTS: dict[str, Fault] = {}


def fault(*targets, weight=1):
    def register(inject):
        FAULTS[inject.__name__] = Fault(inject, targets, weight)
        return inject

    return register


@fault("node", weight=12)
def worker_killed(injector, rng, node):
    end_child(node, rng, "worker", psutil.Process.kill)


@fault("node", weight=6)
def worker_terminated(injector, rng, node):
    end_child(node, rng, "worker", psutil.Process.terminate)


@fault("node", weight=0)
def worker_frozen_until_replaced(injector, rng, node):
    end_child(node, rng, "worker", psutil.Process.suspend)


@fault("node", "kafka", weight=2)
def worker_killed_with_a_backlog(injector, rng, node, kafka):
    with frozen(kafka):
        linger(rng)
        worker_killed(injector, rng, node)


@fault("node", weight=4)
def node_killed(injector, rng, node):
    with down(node, node.kill):
        linger(rng)


@fault("node", weight=2)
def supervisor_killed(injector, rng, node):
    with down(node, psutil.Process(node.pid).kill):
        linger(rng)


@fault("node", weight=3)
def node_terminated(injector, rng, node):
    with down(node, node.stop):
        linger(rng)


@fault("node", weight=3)
def node_killed_mid_frame(injector, rng, node):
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
def embedded_consumer_killed(injector, rng, node):
    rng.choice(eventually(lambda: children(node, "consumer"))).kill()


@fault("consumer", weight=5)
def consumer_killed(injector, rng, consumer):
    consumer.kill()
    linger(rng)
    rejoin(consumer)


@fault("consumer", weight=3)
def consumer_leaves_and_joins(injector, rng, consumer):
    consumer.stop(PATIENCE_S)
    time.sleep(rng.uniform(1, SESSION_S))
    rejoin(consumer)


@fault("consumer", weight=2)
def consumer_frozen_past_its_session(injector, rng, consumer):
    with frozen(consumer):
        time.sleep(2 * SESSION_S)


@fault("consumer", weight=2)
def consumer_state_deleted(injector, rng, consumer):
    consumer.kill()
    shutil.rmtree(consumer.data_dir, ignore_errors=True)
    rejoin(consumer)


@fault("consumer", weight=1)
def consumer_disk_full(injector, rng, consumer):
    with unwritable([psutil.Process(consumer.pid)]):
        time.sleep(SESSION_S)
    # It may give up, then or a moment later, and an orchestrator would start it again.
    injector.excused.add(consumer.pid)


def _history_process(injector, rng):
    """Stopped within a compaction, unless other faults keep one from starting. There may be none at all."""
    fleet = injector.fleet
    fleet.tripwire.arm(Moment("compaction", rng.choice(COMPACTION_CHANGES), rng.randint(1, 2)))
    fleet.hasten_compaction()
    caught = fleet.tripwire.catch(PATIENCE_S if injector.at_once == 1 else 2 * SESSION_S)
    injector.in_compactions += bool(caught)
    return [caught] if caught else fleet.history_processes()[:1]


@fault("history", weight=5)
def history_process_killed(injector, rng, _):
    send(signal.SIGKILL, *_history_process(injector, rng))


@fault("history", weight=2)
def history_process_frozen(injector, rng, _):
    with suspended(*_history_process(injector, rng)):
        linger(rng)


@fault("history", weight=0)
def history_process_frozen_until_replaced(injector, rng, _):
    with suspended(*(found := _history_process(injector, rng))):
        wait_until_gone(*found)


@fault("history", "consumer", weight=3)
def history_process_frozen_with_its_consumer(injector, rng, *_):
    """It wakes in the middle of a commit, after another process has claimed the manifest and written one."""
    outsider = injector.fleet.outsider
    for process in _history_process(injector, rng):
        # With Kafka down, nobody can take over.
        with suspended(*with_its_consumer(process)), suppress(AssertionError):
            epoch = outsider.epoch()
            eventually(lambda epoch=epoch: outsider.epoch() > epoch, timeout_s=6 * SESSION_S)
            injector.takeovers += 1
            linger(rng)


@fault("kafka", weight=0)
def kafka_killed(injector, rng, kafka):
    kafka.restart()


@fault("kafka", weight=2)
def kafka_frozen(injector, rng, kafka):
    with frozen(kafka):
        linger(rng)
        linger(rng)


@fault("kafka", weight=0)
def kafka_frozen_for_a_minute(injector, rng, kafka):
    with frozen(kafka):
        time.sleep(60)


@fault("kafka", weight=1)
def kafka_leader_lost(injector, rng, kafka):
    leader = rng.choice(on_kafka(lambda: [each for each in injector.topic.leaders().values() if each > 0]))
    kafka.brokers[leader - 1].kill()
    # If the other replicas have not yet caught up after a crash, Kafka rightly waits for this broker.
    restart_s = time.monotonic() + 20
    on_kafka(
        lambda: time.monotonic() > restart_s or not {leader, -1} & set(injector.topic.leaders().values())
    )
    kafka.start()


@fault("kafka", weight=2)
def topic_replayed(injector, rng, kafka):
    partition = rng.randrange(PARTITIONS)
    lines = on_kafka(lambda: injector.topic.tail(partition, REPLAYED_RECORDS))
    on_kafka(lambda: injector.topic.send(partition, lines) or True)


@fault("kafka", weight=1)
def partitions_added(injector, rng, kafka):
    on_kafka(lambda: injector.topic.grow(len(injector.topic.leaders()) + 1) or True)


@fault("kafka", "consumer", weight=2)
def archived_offsets_expired(injector, rng, kafka, consumer):
    """Harmless, provided that the archive really has them."""
    consumer.stop(PATIENCE_S)
    rejoin(consumer)
    for partition in range(PARTITIONS):
        end = injector.fleet.outsider.archived_to(partition)
        on_kafka(lambda partition=partition, end=end: injector.topic.expire(partition, before=end) or True)


@fault("redis", weight=6)
def redis_killed(injector, rng, redis):
    redis.save()
    redis.kill()
    linger(rng)
    redis.start()


@fault("redis", weight=3)
def redis_frozen(injector, rng, redis):
    with frozen(redis):
        time.sleep(rng.uniform(0.5, 4))


@fault("redis", weight=6)
def redis_flushed(injector, rng, redis):
    redis.flush()


@fault("redis", weight=4)
def redis_rewound_to_its_last_copy(injector, rng, redis):
    redis.restart()


@fault("redis", "node", weight=3)
def redis_failed_over(injector, rng, redis, node):
    """The new primary lacks the last edit, and the old one stays up until the node has made another."""

    def edit():
        patiently(lambda: edits.put(node, edits.ramp(edits.read(node))).raise_for_status())

    with redis.failover(lagging=edit, follow=rng.random() < 0.5):
        edit()
        linger(rng)


@fault("redis", "node", weight=3)
def redis_rewound_past_an_edit(injector, rng, redis, node):
    redis.save()
    patiently(lambda: edits.put(node, edits.ramp(edits.read(node))).raise_for_status())
    redis.restart()


@fault("redis", "kafka", "node", weight=1)
def redis_rewound_past_a_backlog(injector, rng, redis, kafka, node):
    """The older copy tells of records on their way, from a journal that has since been delivered."""
    with frozen(kafka):
        time.sleep(2.5)
        redis.save()
        sources = list(node.data_dir.glob("journal/*/[!.]*"))
        worker_killed(injector, rng, node)
    with suppress(AssertionError):
        eventually(lambda: not all(source.exists() for source in sources), timeout_s=10)
    time.sleep(1)
    redis.restart()


@fault("redis", "node", weight=2)
def node_restarted_without_redis(injector, rng, redis, node):
    redis.kill()
    node_killed(injector, rng, node)
    linger(rng)
    redis.start()


@fault("redis", "node", "node", weight=3)
def applies_racing(injector, rng, redis, *nodes):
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
def redis_rewound_past_a_halt(injector, rng, redis, node):
    redis.save()
    patiently(lambda: edits.halt(node) or True)
    phase = edits.experiment(patiently(lambda: edits.read(node)), "restarted").get("phase", 1)
    injector.fleet.halted.add(f"restarted:{phase}")
    redis.restart()
    linger(rng)
    patiently(lambda: edits.put(node, edits.restart(edits.read(node))).raise_for_status())
