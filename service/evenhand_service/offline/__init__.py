"""Offline evaluation of users' files: `ope.evaluate_policies`, `score.score_run` and `compare.compare_*`.

For input that it cannot use, each raises `InvalidInput` with the line and the remedy.
"""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""Is called with the current stage, and the share of it that is finished if that is known."""

LARGEST = 1e15
"""Rewards and scores stay within this, so that their squares cannot overflow."""


def silent(stage: str, share: float | None) -> None:
    """The default `Progress`, which reports nothing."""
