"""Kafka over TLS and SASL, as a user who may read and write one topic and create none."""

import pytest

from evenhand_service.pipeline.kafka.durability import WEAKNESSES
from evenhand_service.pipeline.kafka.topic import KafkaUnavailable
from evenhand_service.runtime.settings import Settings
from tests.service.pipeline.broker import Topic
from tests.service.pipeline.traffic import PARTITIONS, Site, ensure
from tests.support.kafka import PASSWORD, USERNAME, KafkaCluster
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("secure"), secure=True, authorize=True) as cluster:
        yield cluster


def provide_topic(kafka, settings):
    topic = Topic(settings, kafka.bootstrap)
    topic.create(PARTITIONS)
    topic.allow(USERNAME)
    eventually(lambda: ensure(settings), ignoring=[KafkaUnavailable])


def test_records_pass_through_a_topic_that_someone_else_made(tmp_path, cluster, kafka):
    with Site(tmp_path, **cluster | kafka.secure_settings()) as site:
        provide_topic(kafka, site.settings)
        site.ship(range(300))
        with site.consumer(log_level="debug") as consumer:
            site.expect(300)
            eventually(lambda: site.store.note(*WEAKNESSES) == b"0")
            assert "its configs need DescribeConfigs" in consumer.log
            assert PASSWORD not in consumer.log


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_each_mechanism_signs_in_and_reports_a_wrong_password_as_one(cluster, kafka, mechanism):
    options = cluster | kafka.secure_settings(mechanism)
    provide_topic(kafka, Settings(**options))
    with pytest.raises(KafkaUnavailable, match="refused the user name or password") as raised:
        ensure(Settings(**options | {"kafka_password": "mistyped"}))
    assert "mistyped" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({}, "TOPIC_AUTHORIZATION_FAILED.*Have it made with 4 partitions"),
        ({"kafka_ca_file": None}, "untrusted certificate.*EVENHAND_KAFKA_CA_FILE"),
        ({"kafka_ca_file": None, "kafka_tls": False}, "EVENHAND_KAFKA_TLS"),
        (dict.fromkeys(["kafka_sasl_mechanism", "kafka_username", "kafka_password"]), "SASL"),
    ],
)
def test_a_failure_to_connect_names_its_remedy(cluster, kafka, change, advice):
    with pytest.raises(KafkaUnavailable, match=advice):
        ensure(Settings(**cluster | kafka.secure_settings() | change))
