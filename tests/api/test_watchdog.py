"""A worker whose event loop has stopped is replaced."""

from evenhand_service.serving.supervisor import CHECK_S, FROZEN_S, STARTING_S, Watchdog
from tests.chaos import lossless
from tests.chaos.audit import misses


def alarms(watchdog, seconds):
    return any(watchdog.frozen() for _ in range(round(seconds / CHECK_S)))


def test_silence_is_allowed_for_long_at_the_start_and_briefly_after_each_heartbeat():
    beats = 7
    watchdog = Watchdog(lambda: beats)
    assert not alarms(watchdog, STARTING_S - 1)
    for _ in range(3):
        beats += 1
        assert not alarms(watchdog, FROZEN_S - 1)
    assert alarms(watchdog, 2)
    assert alarms(Watchdog(lambda: beats), STARTING_S + 1)


def test_a_frozen_worker_is_replaced_and_what_it_acknowledged_counts_once(tmp_path):
    freeze = ["worker_frozen_until_replaced"]
    assert misses(lossless.embedded(tmp_path, seed=1, faults=1, events=1_000, rate=1_000, only=freeze)) == []
