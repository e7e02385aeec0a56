"""Allocates a layer's buckets to its experiments."""

from collections.abc import Collection, Iterable
from typing import Annotated

from pydantic import Field
from typing_extensions import Self

from evenhand.bucketing import BUCKETS
from evenhand.config.fields import OMITTED_IF_EMPTY, Model

Ranges = tuple[tuple[int, int], ...]


def size(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


class Allocation(Model):
    """Every bucket is in exactly one range, `[start, end)`, of `held`, `reserved` or `free`."""

    held: dict[str, Ranges] = Field(default_factory=dict)
    # A queue, least recently used first, so that one experiment's carryover fades before the next.
    free: Ranges = ((0, BUCKETS),)
    # Kept for a ramp's later steps. They serve the defaults, and no other experiment can take them.
    reserved: Annotated[dict[str, Ranges], OMITTED_IF_EMPTY] = Field(default_factory=dict)

    def keeping(self, experiments: Iterable[str]) -> Self:
        """Frees the buckets of all other experiments."""
        kept = set(experiments)
        freed = sorted(each for name, ranges in self.held.items() if name not in kept for each in ranges)
        held = {name: ranges for name, ranges in self.held.items() if name in kept}
        return self.model_copy(update={"held": held, "free": _joined([*self.free, *freed])})

    def without_reserves(self, experiments: Collection[str]) -> Self:
        """Their reserved buckets served nobody, so they go back to the head of the queue."""
        freed = [each for name in experiments for each in self.reserved.get(name, ())]
        reserved = {name: ranges for name, ranges in self.reserved.items() if name not in experiments}
        return self.model_copy(update={"reserved": reserved, "free": _joined([*freed, *self.free])})

    def taken_by(self, experiment: str) -> int:
        return size(self.held.get(experiment, ())) + size(self.reserved.get(experiment, ()))

    def growing(self, experiment: str, held: int, reserved: int = 0) -> Self:
        """Brings the experiment's buckets to these counts, from its reserve first. Enough must be free."""
        own = self.held.get(experiment, ())
        more, queue = _split(self.without_reserves([experiment]).free, held - size(own))
        reserve, free = _split(queue, reserved)
        reserves = self.reserved | {experiment: reserve}
        return type(self)(
            held=self.held | {experiment: _joined(sorted([*own, *more]))},
            free=free,
            reserved={name: ranges for name, ranges in reserves.items() if ranges},
        )


def _split(queue: Ranges, count: int) -> tuple[Ranges, Ranges]:
    """The first `count` buckets, and the rest."""
    first, rest = [], []
    for start, end in queue:
        cut = min(end, start + count)
        count -= cut - start
        first += [(start, cut)] * (start < cut)
        rest += [(cut, end)] * (cut < end)
    return tuple(first), tuple(rest)


def _joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: list[tuple[int, int]] = []
    for start, end in ranges:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
    return tuple(joined)
