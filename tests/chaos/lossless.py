"""The stages whose faults must lose nothing: a cluster, and one embedded server."""

from contextlib import ExitStack
from typing import NamedTuple

from loadtest.bench.rig import Row
from tests.chaos.audit import audit, none
from tests.chaos.fleet import Fleet
from tests.chaos.injector import Injector
from tests.chaos.traffic import Traffic
from tests.support.kafka import KafkaCluster
from tests.support.redis import RedisServer

LONG = ("kafka_frozen_for_a_minute",)
RARE = ("kafka_killed", "worker_frozen_until_replaced", "redis_rewound_past_a_halt")
AT_START = ("redis_down_at_start", "kafka_down_at_start")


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
        fleet = stack.enter_context(Fleet(directory, nodes=2, consumers=3 if size.thorough else 2, **servers))
        stack.enter_context(redis)
        fleet.configure()
        injector = Injector(fleet, seed, kafka=kafka, redis=redis)
        with Traffic(fleet.nodes, seed, size.rate) as traffic:
            traffic.wait_for(size.rate)
            kafka.start()
            injector.injected += AT_START
            if size.thorough:
                names = injector.possible(without=LONG)
                injector.run(names, at_once=1, rest_s=0.2)
                schedule = [*LONG, *RARE, *RARE]
            else:
                names = injector.possible(
                    without=(*LONG, "kafka_leader_lost", "worker_frozen_until_replaced")
                )
                schedule = names
            schedule = schedule + injector.draw(
                names, max(0, size.faults - len(injector.injected) - len(schedule))
            )
            injector.run(schedule, at_once=5, rest_s=0.5, progress=traffic.progress_towards(size.events))
            traffic.wait_for(size.events)
        return _rows(injector, audit(fleet, traffic), size.faults, size.events)


def embedded(directory, seed, *, faults=24, events=300_000, rate=10_000, only=None):
    with Fleet(directory) as fleet:
        fleet.configure()
        injector = Injector(fleet, seed)
        with Traffic(fleet.nodes, seed, rate) as traffic:
            traffic.wait_for(rate)
            names = only or injector.possible(without=RARE)
            injector.run(names + injector.draw(names, faults - len(names)), at_once=1, rest_s=0.7)
            traffic.wait_for(max(events, traffic.acknowledged.count + rate))
        return _rows(injector, audit(fleet, traffic), faults, events)


def _rows(injector, found, faults, events):
    count = len(injector.injected)
    injected = f"{count}, of {len(set(injector.injected))} kinds; {injector.overlapping} overlapping"
    acknowledged = f"{found.acknowledged:,}; {found.unanswered:,} got no answer"
    return [
        Row("Faults injected", injected, f"at least {faults}", count >= faults),
        Row("Events acknowledged", acknowledged, f"at least {events:,}", found.acknowledged >= events),
        *found.lossless_rows(),
        none("Processes that ended unprovoked", injector.crashes),
    ]
