"""A short run of the fault suite. Nothing here depends on how fast the machine is."""

from tests.chaos import lossless, lossy, maintenance
from tests.chaos.audit import misses


def test_a_cluster_counts_every_acknowledged_event_once_through_overlapping_faults(tmp_path):
    assert misses(lossless.cluster(tmp_path, seed=1, size=lossless.SHORT)) == []


def test_what_is_truly_lost_is_reported_to_the_event(tmp_path, kafka_server, redis_server, namespace):
    assert misses(lossy.losses(tmp_path, 1, kafka_server, redis_server, namespace)) == []


def test_a_kill_inside_each_operation_on_the_archive_loses_and_doubles_nothing(tmp_path):
    assert misses(maintenance.embedded(tmp_path, seed=1, size=maintenance.SHORT)) == []
