"""The processes that `evenhand serve` supervises."""

from contextlib import contextmanager, suppress

import psutil


def children(server, role):
    """The live ones whose role is "worker" or "consumer". The consumer starts a moment after the workers."""
    found = []
    for child in psutil.Process(server.pid).children():
        with suppress(psutil.Error):
            if role in child.cmdline():
                found.append(child)
    return found


@contextmanager
def consumer_suspended(server):
    """The supervisor is suspended too, or it would replace the consumer as frozen."""
    both = [psutil.Process(server.pid), *children(server, "consumer")]
    for process in both:
        process.suspend()
    try:
        yield
    finally:
        for process in reversed(both):
            process.resume()
