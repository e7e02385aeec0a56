"""Allocates a layer's buckets to its experiments."""

from collections.abc import Iterable, Mapping

from pydantic import Field
from typing_extensions import Self

from evenhand.bucketing import BUCKETS
from evenhand.config.fields import Model

Ranges = tuple[tuple[int, int], ...]


def size(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


class Allocation(Model):
    """Every bucket is in exactly one range, `[start, end)`, of `held` or `free`."""

    held: dict[str, Ranges] = Field(default_factory=dict)
    # A queue, least recently used first, so that one experiment's carryover fades before the next.
    free: Ranges = ((0, BUCKETS),)

    def keeping(self, experiments: Iterable[str]) -> Self:
        """Frees the buckets of all other experiments."""
        kept = set(experiments)
        freed = sorted(each for name, ranges in self.held.items() if name not in kept for each in ranges)
        held = {name: ranges for name, ranges in self.held.items() if name in kept}
        return type(self)(held=held, free=_joined([*self.free, *freed]))

    def growing(self, counts: Mapping[str, int]) -> Self:
        """Gives each experiment, in order, that many more buckets. There must be enough free."""
        held, free = dict(self.held), list(reversed(self.free))
        for name, count in counts.items():
            ranges = list(held.get(name, ()))
            while count:
                start, end = free.pop()
                if start + count < end:
                    free.append((start + count, end))
                    end = start + count
                ranges.append((start, end))
                count -= end - start
            held[name] = _joined(sorted(ranges))
        return type(self)(held=held, free=tuple(reversed(free)))


def _joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: list[tuple[int, int]] = []
    for start, end in ranges:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
    return tuple(joined)
