"""Waiting for another process without timing it."""

import time


def eventually(check, *, timeout_s=60, interval_s=0.05, ignoring=()):
    """Call `check` until it returns something true, and return that.

    A failed assertion, or an exception in `ignoring`, means "not yet", and is raised at the deadline.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {timeout_s} s"
            return result
        except (AssertionError, *ignoring):
            if time.monotonic() > deadline:
                raise
        time.sleep(interval_s)
