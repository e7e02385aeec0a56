"""The faults that do lose data. Each loss must be reported, to the event, and spoil nothing else."""

from loadtest.bench.rig import Row
from tests.chaos.audit import audit
from tests.chaos.fleet import PARTITIONS, Fleet, patiently
from tests.chaos.process_control import frozen, unwritable
from tests.chaos.topic import Topic
from tests.chaos.traffic import Traffic
from tests.support.children import children

QUOTA_BYTES = 2 << 20
RATE = 8_000
EXPIRED_RECORDS = 100
"""In each partition."""


def losses(directory, seed, kafka, redis, namespace="losses"):
    servers = {"redis": redis.url, "kafka": kafka.bootstrap, "namespace": namespace}
    with Fleet(directory, consumers=1, journal_quota_bytes=QUOTA_BYTES, **servers) as fleet:
        [node] = fleet.nodes
        fleet.configure()
        # Compaction removes a repeat, after which nothing tells whether it had been lost.
        with Traffic(fleet.nodes, seed, RATE, repeated=0) as traffic:
            traffic.wait_for(RATE)
            # First, since a frozen broker causes redeliveries, and a gap's size would include them.
            expired = _expire_unread(fleet)
            with unwritable(children(node, "worker")):
                _wait_for_refusals(node, traffic)
            traffic.wait_for(traffic.acknowledged.count + RATE)
            with frozen(kafka):
                _wait_for_refusals(node, traffic)
            traffic.wait_for(traffic.acknowledged.count + RATE)

        fleet.settle()
        unlogged = node.gauge("exposures_unlogged_total")
        # A node passes its count on a moment later, and the monitor its verdict later still.
        patiently(lambda: node.status()["consumers"]["unlogged_exposures"] >= unlogged)
        for check in ("lost_events", "unlogged_exposures"):
            patiently(lambda check=check: node.gauge("health_failed", experiment="steady", check=check))
        lost, refused = node.gauge("lost_events"), node.gauge("events_refused_total")
        found = audit(fleet, traffic, lossy=True)

    def agree(measure, truth, **shown):
        result = ", ".join(f"{number:,.0f} in {place}" for place, number in shown.items())
        return Row(measure, result, f"{truth:,}", truth > 0 and set(shown.values()) == {truth})

    return [
        agree("Events that expired unread", expired, health=found.reported("lost_events"), Prometheus=lost),
        agree(
            "Exposures unlogged: full disk, quota",
            found.missing - expired,
            health=found.reported("unlogged_exposures"),
            Prometheus=unlogged,
        ),
        agree("Events refused with 503", traffic.refused.count, Prometheus=refused),
        *found.rows(),
    ]


def _expire_unread(fleet):
    [consumer], topic = fleet.consumers, Topic(fleet.settings)
    patiently(lambda: fleet.nodes[0].status()["consumers"]["as_of_ms"])
    fleet.flush_archive()
    for partition in range(PARTITIONS):
        read = fleet.outsider.archived_to(partition)
        before = read + EXPIRED_RECORDS
        patiently(lambda partition=partition, before=before: len(topic.tail(partition, before)) >= before)
        topic.expire(partition, before)
    consumer.start()
    return PARTITIONS * EXPIRED_RECORDS


def _wait_for_refusals(node, traffic):
    refused, unlogged = traffic.refused.count, node.gauge("exposures_unlogged_total")
    patiently(lambda: traffic.refused.count > refused)
    patiently(lambda: node.gauge("exposures_unlogged_total") > unlogged + 200)
