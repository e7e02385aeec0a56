"""A process that has frozen is replaced, and one that is only busy is not."""

import pytest

from evenhand_service.runtime.supervisor import CHECK_S, FROZEN_S, STARTING_S, Watchdog
from tests.chaos import lossless
from tests.chaos.audit import misses
from tests.service.api.harness import CONFIG
from tests.support.children import children
from tests.support.evenhand import Server
from tests.support.waiting import eventually

# Python imports this at start. Once `armed` exists, the next call of the method runs the statement, once.
TRAP = """
import os, pathlib, signal, sys, time
if "consumer" in sys.orig_argv:
    from evenhand_service.pipeline.consumer.loop import Consumer
    from evenhand_service.state.stores.sqlite_file import SqliteFile
    here, write, step = pathlib.Path(__file__).parent, SqliteFile.write, Consumer.step

    def trap(place):
        if place == {place!r} and (here / "armed").exists():
            (here / "armed").rename(here / "entered")
            {statement}
            (here / "left").touch()

    SqliteFile.write = lambda self, work: write(self, lambda db: trap("write") or work(db))
    Consumer.step = lambda self, version: trap("round") or step(self, version)
"""
BUSY_S = FROZEN_S + 4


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


def trapped_server(directory, place, statement):
    (directory / "sitecustomize.py").write_text(TRAP.format(place=place, statement=statement))
    server = Server(directory / "data")
    server.env["PYTHONPATH"] = str(directory)
    return server


def spring(server):
    """Returns the consumer, once it is in the trap."""
    server.apply(CONFIG)
    eventually(lambda: server.admin.get("/v1/status").json()["consumers"]["as_of_ms"])
    [consumer] = children(server, "consumer")
    (server.data_dir.parent / "armed").touch()
    eventually((server.data_dir.parent / "entered").exists)
    return consumer


@pytest.mark.parametrize(
    "freeze", ["os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(600)"], ids=["process", "thread"]
)
def test_a_halt_lands_although_the_consumer_is_frozen_in_a_write(tmp_path, freeze):
    with trapped_server(tmp_path, "write", freeze) as server:
        frozen = spring(server)
        server.client.post("/v1/assign", json={"unit": "u1"}).raise_for_status()
        assert server.admin.post("/v1/experiments/two-tower/halt").status_code == 200

        def exposures():
            arms = server.admin.get("/v1/experiments/two-tower/results").json()["arms"]
            return sum(arm["exposures"] for arm in arms.values())

        eventually(lambda: exposures() == 1)
        assert not frozen.is_running() and "is frozen" in server.log


@pytest.mark.parametrize(
    "work",
    [
        # One call that never lets go of the interpreter, so that no other thread runs.
        f"any(map((time.monotonic() + {BUSY_S}).__lt__, iter(time.monotonic, None)))",
        pytest.param(f"time.sleep({BUSY_S})", marks=pytest.mark.calibrate),
    ],
    ids=["computing", "waiting"],
)
def test_a_consumer_in_a_long_round_is_left_alone(tmp_path, work):
    with trapped_server(tmp_path, "round", work) as server:
        busy = spring(server)
        eventually(lambda: (tmp_path / "left").exists() or not busy.is_running())
        assert children(server, "consumer") == [busy] and "frozen" not in server.log
