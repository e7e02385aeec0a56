"""Users' files to offline reports: `ope.evaluate_policies`, `score.score_run` and `compare.compare_*`.

Each raises `tables.TableError`, with the place and the way forward, for input that it cannot use.
"""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""Hears what is being done, and the share of it that is finished where that is known."""

LARGEST = 1e15
"""Rewards and scores stay within this, so that their squares cannot overflow."""


def silent(doing: str, share: float | None) -> None:
    """The progress of a caller that wants none."""
