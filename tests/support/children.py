"""The processes that `evenhand serve` supervises."""

from contextlib import suppress

import psutil


def children(server, role):
    """The live ones whose role is "worker" or "consumer". The consumer starts a moment after the workers."""
    found = []
    for child in psutil.Process(server.pid).children():
        with suppress(psutil.Error):
            if role in child.cmdline():
                found.append(child)
    return found
