"""Ways to break a process, and to wait for what follows."""

import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
from aiokafka.errors import KafkaError

from tests.chaos.fleet import PATIENCE_S, SESSION_S
from tests.support.children import children
from tests.support.waiting import eventually


def linger(rng):
    time.sleep(rng.uniform(0.1, 1.5))


def wait_until_gone(*processes):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return True

    eventually(lambda: all(map(gone, processes)), timeout_s=PATIENCE_S)


@contextmanager
def down(node, end):
    with node.disturbed():
        family = psutil.Process(node.pid).children()
        end()
        wait_until_gone(*family)
        yield
        node.restart()


@contextmanager
def frozen(process):
    process.freeze()
    try:
        yield
    finally:
        process.thaw()


@contextmanager
def suspended(*processes):
    """Another fault may end them meanwhile."""
    send(signal.SIGSTOP, *processes)
    try:
        yield
    finally:
        send(signal.SIGCONT, *processes)


def send(number, *processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def with_its_consumer(history_process):
    """An orphan's parent is no process of the fleet."""
    with suppress(psutil.NoSuchProcess):
        parent = history_process.parent()
        if parent and os.getpid() in [each.pid for each in parent.parents()]:
            return [parent, history_process]
    return [history_process]


@contextmanager
def repeatedly(action, interval_s):
    """In a thread, which raises its error at the end."""
    stop = threading.Event()

    def run():
        while not stop.wait(interval_s):
            action()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        try:
            yield
        finally:
            stop.set()
    running.result()


@contextmanager
def unwritable(processes):
    """With a file size limit of zero the kernel refuses every write, as on a full disk. It needs no root."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    yield
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.rlimit(resource.RLIMIT_FSIZE, before)


def end_child(node, rng, role, how):
    child = rng.choice(eventually(lambda: children(node, role)))
    with node.disturbed():
        how(child)
        wait_until_gone(child)


def rejoin(consumer):
    """Start it and let it get partitions, so that its next fault does not meet it still importing."""
    joined = consumer.log.count("Assigned partitions")
    consumer.start()
    # With Redis or Kafka down, it cannot.
    with suppress(AssertionError):
        eventually(lambda: consumer.log.count("Assigned partitions") > joined, timeout_s=2 * SESSION_S)


def on_kafka(call):
    """An election may be under way."""
    return eventually(call, timeout_s=PATIENCE_S, interval_s=0.5, ignoring=(KafkaError, OSError))
