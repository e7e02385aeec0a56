"""Hashes units into buckets. This is frozen: any change moves the units of every running experiment."""

from collections.abc import Sequence
from itertools import accumulate

import mmh3

BUCKETS = 10_000
murmur = mmh3.mmh3_32_uintdigest


def bucket(text: str) -> int:
    return murmur(text.encode()) % BUCKETS


# Names cannot hold a colon, so no two salts followed by units spell the same text.
def layer_salt(layer: str) -> str:
    return f"layer:{layer}:"


def arm_salt(experiment: str, phase: int) -> str:
    return f"arm:{experiment}:{phase}:"


def draw_salt(experiment: str, phase: int) -> str:
    """A bandit hashes it with `UNIT:ID`."""
    return f"draw:{experiment}:{phase}:"


def holdout_salt(name: str) -> str:
    return f"holdout:{name}:"


def arm_limits(weights: Sequence[int]) -> list[int]:
    """For each arm, the first bucket past its own."""
    total = sum(weights)
    return [BUCKETS * so_far // total for so_far in accumulate(weights)]


def bucket_count(share: float) -> int:
    """Rounds down, so that six sixths fit in a layer. The epsilon keeps 0.0003 from becoming 2 buckets."""
    return int(share * BUCKETS + 1e-6)
