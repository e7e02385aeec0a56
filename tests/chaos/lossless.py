"""The stages whose faults must lose nothing: a cluster, and one embedded server."""

import re
from contextlib import ExitStack
from typing import NamedTuple

from loadtest.bench.rig import Row
from tests.chaos.audit import audit, none, some
from tests.chaos.fleet import Fleet, patiently
from tests.chaos.injector import Injector
from tests.chaos.process_control import repeatedly
from tests.chaos.traffic import Traffic
from tests.support.kafka import KafkaCluster
from tests.support.redis import RedisServer

LONG = ("kafka_frozen_for_a_minute",)
UNTIL_REPLACED = ("worker_frozen_until_replaced", "history_process_frozen_until_replaced")
RARE = ("kafka_killed", *UNTIL_REPLACED, "redis_rewound_past_a_halt")
AT_START = ("redis_down_at_start", "kafka_down_at_start")
COMPACT_EVERY_S = 2


class Size(NamedTuple):
    faults: int
    events: int
    rate: int
    thorough: bool
    """Three brokers, each fault alone as well, and the faults that take long."""


FULL = Size(faults=200, events=5_000_000, rate=16_000, thorough=True)
SHORT = Size(faults=25, events=50_000, rate=3_000, thorough=False)


def cluster(directory, seed, size=FULL):
    brokers = 3 if size.thorough else 1
    kafka, redis = KafkaCluster(directory / "kafka", brokers=brokers), RedisServer(directory / "redis")
    servers = {"redis": redis.url, "kafka": kafka.bootstrap, "kafka_replication": brokers}
    with ExitStack() as stack:
        stack.callback(kafka.kill)
        fleet = Fleet(directory, nodes=2, consumers=3 if size.thorough else 2, **servers)
        stack.enter_context(fleet.with_tripwire())
        stack.enter_context(redis)
        fleet.configure()
        injector = Injector(fleet, seed, kafka=kafka, redis=redis)
        with (
            Traffic(fleet.nodes, seed, size.rate) as traffic,
            repeatedly(fleet.hasten_compaction, COMPACT_EVERY_S),
        ):
            traffic.wait_for(size.rate)
            kafka.start()
            injector.injected += AT_START
            if size.thorough:
                names = injector.possible(without=LONG)
                injector.run(names, at_once=1, rest_s=0.2)
                schedule = [*LONG, *RARE, *RARE]
            else:
                names = injector.possible(without=(*LONG, "kafka_leader_lost", *UNTIL_REPLACED))
                schedule = names
            schedule = schedule + injector.draw(
                names, max(0, size.faults - len(injector.injected) - len(schedule))
            )
            injector.run(schedule, at_once=5, rest_s=0.5, progress=traffic.progress_towards(size.events))
            traffic.wait_for(size.events)
            patiently(fleet.outsider.compacted_records)
        rows = _rows(injector, audit(fleet, traffic), size.faults, size.events)
        takeovers = some("Takeovers from a frozen writer", injector.takeovers, int(size.thorough))
        return [*rows, *_compaction_rows(injector, size.thorough), takeovers]


def embedded(directory, seed, *, faults=24, events=300_000, rate=10_000, only=None):
    with Fleet(directory).with_tripwire() as fleet:
        fleet.configure()
        injector = Injector(fleet, seed)
        with (
            Traffic(fleet.nodes, seed, rate) as traffic,
            repeatedly(fleet.hasten_compaction, COMPACT_EVERY_S),
        ):
            traffic.wait_for(rate)
            names = only or injector.possible(without=RARE)
            injector.run(names + injector.draw(names, faults - len(names)), at_once=1, rest_s=0.7)
            traffic.wait_for(max(events, traffic.acknowledged.count + rate))
        rows = _rows(injector, audit(fleet, traffic), faults, events)
        return rows if only else [*rows, *_compaction_rows(injector, thorough=True)]


def _compaction_rows(injector, thorough):
    """In a short run, whether a fault meets a compaction depends on the machine."""
    return [
        some("Events compacted", injector.fleet.outsider.compacted_records()),
        some("Faults in the middle of a compaction", injector.in_compactions, int(thorough)),
    ]


def _rows(injector, found, faults, events):
    count = len(injector.injected)
    injected = f"{count}, of {len(set(injector.injected))} kinds; {injector.overlapping} overlapping"
    acknowledged = f"{found.acknowledged:,}; {found.unanswered:,} got no answer"
    replaced = sum(
        len(re.findall(r"The worker \S+ \S+ is frozen", node.log)) for node in injector.fleet.nodes
    )
    return [
        Row("Faults injected", injected, f"at least {faults}", count >= faults),
        Row("Events acknowledged", acknowledged, f"at least {events:,}", found.acknowledged >= events),
        *found.lossless_rows(),
        none("Processes that ended unprovoked", injector.crashes),
        none(
            "Workers that hung unprovoked", replaced - injector.injected.count("worker_frozen_until_replaced")
        ),
    ]
