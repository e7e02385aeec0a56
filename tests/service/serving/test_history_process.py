"""The history process lives and dies with the consumer that owns partition 0."""

import os
from contextlib import suppress

import psutil
import pytest

from evenhand_service.history.process import NICENESS
from evenhand_service.pipeline.consumer import history_child
from evenhand_service.runtime.settings import Settings
from tests.support.children import children
from tests.support.evenhand import Server
from tests.support.waiting import eventually


def history_process(server, other_than=None):
    def find():
        with suppress(psutil.Error):
            for consumer in children(server, "consumer"):
                for child in consumer.children():
                    if child != other_than and child.nice() == min(19, os.nice(0) + NICENESS):
                        return child
        return None

    return eventually(find, timeout_s=60)


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_it_is_replaced_when_it_or_its_consumer_is_killed_and_stops_with_the_server(tmp_path):
    with Server(tmp_path / "data") as server:
        first = history_process(server)
        consumer = first.parent()
        first.kill()
        second = history_process(server, first)
        assert second.parent() == consumer
        consumer.kill()
        eventually(lambda: gone(second))
        third = history_process(server, second)
        assert server.stop() == 0
        assert gone(third)


@pytest.mark.parametrize(
    ("owned", "joining_s", "kept"),
    [({0, 1}, 0, True), (set(), 60, True), ({1}, 60, False), (set(), 0, False)],
)
def test_a_consumer_keeps_the_cached_members_only_while_it_may_lead(
    tmp_path, monkeypatch, owned, joining_s, kept
):
    """Another leader's erasures would not reach them."""
    monkeypatch.setattr(history_child, "_JOINING_S", joining_s)
    settings, looks = Settings(data_dir=tmp_path), []
    (left := settings.members_root / "left").mkdir(parents=True)
    with history_child.supervising_history(settings, lambda: False, lambda: looks.append(1) or owned):
        eventually(lambda: len(looks) > 1)
    assert left.exists() == kept


@pytest.mark.calibrate
def test_it_is_replaced_when_it_freezes(tmp_path):
    with Server(tmp_path / "data") as server:
        frozen = history_process(server)
        consumer = frozen.parent()
        eventually(lambda: frozen.num_threads() > 2 and frozen.status() == psutil.STATUS_SLEEPING)
        frozen.suspend()
        eventually(lambda: gone(frozen), timeout_s=200)
        assert history_process(server, frozen).parent() == consumer
