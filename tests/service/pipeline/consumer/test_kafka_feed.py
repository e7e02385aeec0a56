"""Consumers as processes, on real Kafka and Redis."""

import re
import sys
from contextlib import ExitStack

import pytest

from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.partition_status import assess
from tests.service.pipeline.broker import Topic
from tests.service.pipeline.traffic import PARTITIONS, Site, numbers_in
from tests.support.evenhand import Consumer, Server
from tests.support.redis import RedisServer
from tests.support.waiting import eventually


@pytest.fixture
def site(tmp_path, cluster):
    with Site(tmp_path, **cluster) as site:
        yield site


@pytest.fixture
def topic(site):
    return Topic(site.settings)


def share(consumer):
    """The partitions that it was last assigned."""
    found = re.findall(r"Assigned partitions \[(.*?)\]", consumer.log)
    return set(map(int, re.findall(r"\d+", found[-1]))) if found else set()


def segment(kafka, topic, partition):
    [path] = kafka.brokers[0].log_path.parent.glob(f"data/{topic.name}-{partition}/*.log")
    return path


def wait_for_balance(consumers):
    eventually(lambda: all(map(share, consumers)) and sum(len(share(c)) for c in consumers) == PARTITIONS)


def test_replays_foreign_messages_and_added_partitions_change_no_count(site, topic):
    site.ship(range(1000))
    with site.consumer() as consumer:
        site.expect(1000)
        originals = [topic.read(partition) for partition in range(PARTITIONS)]
        topic.grow(PARTITIONS + 2)
        for partition, lines in enumerate(originals):
            topic.send(partition, lines)
        topic.send(1, [*originals[0], b"not ours", None, b'{"format":5}'])
        topic.send(PARTITIONS, originals[0])
        site.ship(range(1000, 1500))
        site.expect(1500)
        assert [each.set_aside for each in site.statuses()] == [0, len(originals[0]) + 3, 0, 0]
        assert assess(site.statuses(), [], None, now_ms()).set_aside == len(originals[0]) + 3
        assert topic.committed() == 0
        assert consumer.stop() == 0
        assert site.archived() == list(range(1500))
        assert topic.committed() == 2500 + len(originals[0]) + 3
        consumer.start()
        site.expect(1500)
        assert site.statuses()[1].set_aside == len(originals[0]) + 3

        topic.send(2, [re.sub(rb'"format":\d+', b'"format":99', originals[2][0])])
        assert consumer.wait() == 1
        assert "Upgrade" in consumer.log


def test_a_gap_in_the_archive_is_read_again_from_kafka_or_else_reported(site, topic):
    with site.consumer() as consumer:
        for numbers in (range(400), range(400, 800)):
            site.ship(numbers)
            site.expect(numbers.stop)
            consumer.stop()
            if numbers.stop < 800:
                consumer.start()
        first_files = site.event_files()[::2]
        for path in first_files[:2]:
            assert len(numbers_in(path)) > 30
            path.unlink()
        topic.expire(1, before=30)
        consumer.start()
        site.expect(770, lost=30)
        assert consumer.stop() == 0
    assert len(site.archived()) == len(set(site.archived())) == 770


@pytest.mark.parametrize("codec", ["gzip", "lz4", "snappy", "zstd"])
def test_a_compressed_topic_is_read_by_the_group_and_again_for_a_gap(site, topic, codec, kafka_server):
    topic.create(PARTITIONS, **{"compression.type": codec})
    with site.consumer() as consumer:
        site.ship(range(20_000))
        site.expect(20_000)
        consumer.stop()
        first_files = site.event_files()
        site.ship(range(20_000, 20_400))
        consumer.start()
        site.expect(20_400)
        consumer.stop()
        first_files[0].unlink()
        consumer.start()
        site.expect(20_400)
        assert consumer.stop() == 0
    assert site.archived() == list(range(20_400))
    attributes = segment(kafka_server, topic, 0).read_bytes()[22]
    assert [None, "gzip", "snappy", "lz4", "zstd"][attributes & 7] == codec


def test_a_batch_that_cannot_be_decoded_is_named_and_holds_up_only_its_partition(site, topic, kafka_server):
    def flip_a_bit():
        with segment(kafka_server, topic, 2).open("r+b") as file:
            byte = file.read(100)[-1]
            file.seek(99)
            file.write(bytes([byte ^ 1]))

    site.ship(range(1000))
    behind = len(topic.read(2))
    flip_a_bit()
    with site.consumer() as consumer:
        eventually(lambda: f"offset 0 of {topic.name}, partition 2: CorruptRecordException" in consumer.log)
        eventually(lambda: site.counted() == 1000 - behind)
        assert site.completeness().missing_partitions == (2,)
        flip_a_bit()
        site.expect(1000)
        assert consumer.log.count("Assigned partitions") == 1


def test_the_offset_in_the_log_is_the_damaged_batchs_own_and_deleting_it_ends_the_wait(
    site, topic, kafka_server
):
    site.ship(range(1000))
    damaged = len(topic.read(2))
    site.ship(range(1000, 1040))
    end = len(topic.read(2))
    with segment(kafka_server, topic, 2).open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"\0")
    with site.consumer() as consumer:
        eventually(lambda: f"the batch at offset {damaged} of {topic.name}, partition 2" in consumer.log)
        topic.expire(2, before=end)
        site.expect(1040 - end, lost=end)
        assert consumer.log.count("Assigned partitions") == 1


@pytest.mark.parametrize(
    ("session_s", "timeout_ms"), [(10, 2_000), pytest.param(45, 10_000, marks=pytest.mark.calibrate)]
)
def test_a_restarted_consumer_and_the_survivor_wait_out_a_long_session(site, session_s, timeout_ms):
    """The quick case has a session that is as much longer than the client's timeouts."""
    code = f"from evenhand_service.pipeline.kafka import topic; topic.TIMEOUT_MS = {timeout_ms}; "
    code += "from evenhand_service.pipeline.consumer.process import Settings, run; run(Settings())"
    survivor, killed = consumers = [site.consumer(name, kafka_session_s=session_s) for name in "ab"]
    for consumer in consumers:
        consumer.command = [sys.executable, "-c", code]
    site.ship(range(400))
    with survivor, killed:
        wait_for_balance(consumers)
        site.expect(400)
        killed.restart()
        site.ship(range(400, 800))
        eventually(lambda: site.counted() == 800, timeout_s=session_s + 60)
        assert "Reading from Kafka failed" not in survivor.log + killed.log


def test_records_that_expired_unread_are_reported_lost_even_after_a_restart(site, topic):
    site.ship(range(400))
    with site.consumer() as consumer:
        site.expect(400)
        consumer.stop()
        read = [status.position for status in site.statuses()]
        site.ship(range(400, 800))
        topic.expire(0, before=read[0] + 25)
        topic.expire(1, before=read[1])
        for _ in range(2):
            consumer.start()
            site.expect(775, lost=25)
            consumer.stop()


def test_a_recreated_topic_is_read_from_its_start_however_far_it_has_grown(site, topic):
    site.ship(range(400))
    with site.consumer(kafka_session_s=30) as consumer:
        site.expect(400)
        for numbers in (range(400, 440), range(440, 2000)):
            consumer.freeze()
            topic.delete()
            site.ship(numbers)
            consumer.thaw()
            site.expect(numbers.stop)
        consumer.stop()
        topic.delete()
        site.ship(range(2000, 5000))
        consumer.start()
        site.expect(5000)


def test_records_that_went_with_a_topic_before_they_were_archived_do_not_freeze_results(site, topic):
    site.ship(range(400))
    with site.consumer() as consumer:
        site.expect(400)
        consumer.kill()
        topic.delete()
        site.ship(range(400, 440))
        consumer.start()
        eventually(lambda: site.counted() == 40)
        assert site.completeness().lost_events >= 360


def test_one_two_and_three_consumers_give_the_same_report(tmp_path, cluster, archive_location):
    with Site(tmp_path, archive=archive_location, **cluster) as site, ExitStack() as stack:
        site.ship(range(3000))
        consumers = [stack.enter_context(site.consumer("first"))]
        site.expect(3000)
        alone = site.report().arms
        consumers[0].stop()
        # From here on, only the archive has the records.
        for partition, status in enumerate(site.statuses()):
            Topic(site.settings).expire(partition, before=status.position)
        assert all(Archive(site.settings).files(partition) for partition in range(PARTITIONS))
        consumers[0].start()
        site.expect(3000)
        for name in ("second", "third"):
            consumers.append(stack.enter_context(site.consumer(name)))
            wait_for_balance(consumers)
            site.expect(3000)
            assert site.report().arms == alone
        assert consumers[0].log.count("Rebuilt partition") == PARTITIONS, "it rebuilt one that it had kept"


def test_a_frozen_consumer_that_wakes_after_its_partitions_moved_spoils_nothing(site):
    site.ship(range(1000))
    with site.consumer("zombie") as zombie:
        site.expect(1000)
        zombie.freeze()
        site.ship(range(1000, 2000))
        with site.consumer("heir") as heir:
            site.expect(2000)
            zombie.thaw()

            def shared():
                assert site.counted() == 2000 or pytest.fail("the totals went back")
                return 0 < len(share(zombie)) < PARTITIONS

            eventually(shared)
            site.ship(range(2000, 3000))
            site.expect(3000)
            assert (zombie.stop(), heir.stop()) == (0, 0)
    assert len(site.archived()) > 3000, "the two should have written files that overlap"
    with site.consumer("later"):
        site.expect(3000)


def test_a_stalled_redis_stops_no_archiving_and_an_emptied_one_is_filled_again(tmp_path, cluster):
    with (
        RedisServer(tmp_path / "redis") as redis,
        Site(tmp_path, **cluster | {"redis": redis.url}) as site,
        site.consumer() as consumer,
    ):
        site.ship(range(500))
        site.expect(500)
        redis.flush()
        site.expect(500)
        redis.freeze()
        site.ship(range(500, 1000))
        eventually(lambda: "Publishing results failed" in consumer.log)
        assert consumer.stop() == 0
        assert site.archived() == list(range(1000))


def test_halts_and_results_go_on_after_a_failover_that_leaves_a_stale_replica_up(tmp_path, cluster):
    with (
        RedisServer(tmp_path / "redis") as redis,
        Site(tmp_path, **cluster | {"redis": redis.url}) as site,
        site.consumer() as consumer,
        Server(tmp_path / "writer", **site.options) as writer,
        Server(tmp_path / "reader", **site.options) as reader,
    ):

        def seen_by_reader():
            report = reader.admin.get("/v1/experiments/trial/results").json()
            return report.get("status"), sum(arm["exposures"] for arm in report.get("arms", {}).values())

        site.ship(range(500))
        eventually(lambda: seen_by_reader() == ("running", 500))
        with redis.failover(follow=False):
            site.ship(range(500, 1000))
            writer.admin.post("/v1/experiments/trial/halt").raise_for_status()
            eventually(lambda: seen_by_reader() == ("halted", 1000))
            eventually(lambda: {status.version for status in site.statuses()} == {2})
            assert consumer.running


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "needs --redis and --kafka"),
        (["--redis", "redis://127.0.0.1:1"], "both --redis and --kafka"),
        (["--redis", "redis://127.0.0.1:1", "--kafka", "127.0.0.1:1", "--archive", "ftp://x"], "s3://BUCKET"),
    ],
)
def test_consume_explains_a_bad_option(tmp_path, arguments, advice):
    with Consumer(tmp_path / "data", *arguments) as consumer:
        assert consumer.wait() == 1
        assert advice in consumer.log
        assert "Traceback" not in consumer.log
