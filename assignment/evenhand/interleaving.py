"""Interleaving: two rankings merged into one list, so that clicks on it show which ranker people prefer.

The method is team drafting in competitive pairs. A ranker is credited only where the two disagree, and
a coin decides which of a pair stands higher, so a user who clicks by position alone favours neither.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, filterfalse
from typing import Generic, TypeVar

from evenhand.bucketing import BUCKETS, bucket

Item = TypeVar("Item", bound=Hashable)


@dataclass(slots=True)
class Page(Generic[Item]):
    items: list[Item]
    arms: list[str | None]
    """The ranker that a click on each item is credited to, if any."""

    @property
    def pairs(self) -> list[Item]:
        """The credited items. Those at even positions belong to the ranker that went first."""
        return list(compress(self.items, self.arms))


def coin(experiment: str, phase: int, unit: str, request: str) -> int:
    """The index of the arm that goes first. It is frozen, as a request's later pages must get the same."""
    return int(bucket(f"coin:{experiment}:{phase}:{unit}:{request}") >= BUCKETS // 2)


def merge(
    rankings: Mapping[str, Sequence[Item]], first: str, k: int | None = None, offset: int = 0
) -> Page[Item]:
    """`k` items of the merged list from `offset` on, or all that are left.

    `rankings` holds two rankers' lists by name, best item first. `first` names the winner of a fair coin.
    Each round takes both rankers' best unused item. The same item is served once, uncredited. Different
    ones are served as a pair, in the coin's order, each credited to its ranker. When one list runs out,
    the rest of the other follows uncredited. So does half a pair, where the page's edge cuts it.

    >>> merge({"old": "abcd", "new": "acde"}, first="new", k=4)
    Page(items=['a', 'c', 'b', 'd'], arms=[None, 'new', 'old', None])
    """
    if len(rankings) != 2 or first not in rankings or not all(rankings):
        raise ValueError(f"Give two named rankings, one of them {first!r}. Got {list(rankings)}.")
    if offset < 0 or (k is not None and k < 0):
        raise ValueError(f"k and offset must not be negative. Got {k} and {offset}.")
    one, other = rankings
    second = other if one == first else one
    stop = len(rankings[one]) + len(rankings[other]) if k is None else offset + k
    merged = _draft(rankings[first], rankings[second], first, second, stop)
    items, arms = list(merged)[offset:stop], list(merged.values())[offset:stop]
    if arms and arms[0] == second:
        arms[0] = None
    if arms and arms[-1] == first:
        arms[-1] = None
    return Page(items, arms)


def length(ranking: Sequence[Item], limit: int) -> int:
    """How many distinct items a ranking has, up to `limit`."""
    distinct = len(set(ranking[:limit]))
    return min(len(set(ranking)), limit) if distinct < limit < len(ranking) else distinct


def _draft(
    leading: Sequence[Item], trailing: Sequence[Item], first: str, second: str, count: int
) -> dict[Item, str | None]:
    """At least `count` items, if there are as many, each with its credit."""
    merged: dict[Item, str | None] = {}
    used = merged.__contains__
    # The filters are lazy, so each round sees what the rounds before it took.
    for a, b in zip(filterfalse(used, leading), filterfalse(used, trailing), strict=False):
        if a == b:
            merged[a] = None
        else:
            merged[a] = first
            merged[b] = second
        if len(merged) >= count:
            return merged
    return merged | dict.fromkeys(filterfalse(used, chain(leading, trailing)))
