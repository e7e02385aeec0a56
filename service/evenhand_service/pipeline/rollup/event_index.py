"""An index of a partition's recent events, by unit and by id. All but the newest events are on disk.

It is a log-structured merge tree. Each batch is a sorted run, and small runs of like size merge at once.
Large ones form levels, whose runs cover successive ranges of keys, and levels of like size merge a run at a
time. So a lookup searches a few runs, however many there are. Files are mapped, and memory holds only what
the operating system chooses to cache.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from evenhand_analysis.aggregates.arrays import Ints, ranges
from evenhand_service.pipeline.rollup.events import ID_MASK, UNIT_SHIFT, Events
from evenhand_service.pipeline.rollup.runs import Run, merge_cuts

_FAN_IN = 4
_SMALL_RUN = 1 << 11
_FULL_RUN = 1 << 19
"""Making a longer run would hold up results for too long."""

Level = list[Run]


@dataclass
class _Merge:
    levels: list[Level]
    cuts: list[Ints]
    made: Level = field(default_factory=list)


class EventIndex:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._levels: list[Level] = []
        self._newest: list[Run] = []
        self._merge: _Merge | None = None

    def append(self, events: Events) -> None:
        replaced: list[Run] = []
        while peers := self._peers(len(events)):
            del self._newest[-len(peers) :]
            replaced += peers
            events = Events.concatenate([*(run.kept() for run in peers), events]).sorted()
        run = Run.stored(events, self._directory)
        if len(events) >= _FULL_RUN:
            self._levels.append([run])
        else:
            self._newest.append(run)
        for old in replaced:
            old.delete()

    def merge(self, *, everything: bool = False) -> bool:
        """Make one run of a larger level. False if no merge is due."""
        if not (merge := self._merge or self._plan_merge(everything)):
            return False
        runs, (starts, ends) = list(chain(*merge.levels)), merge.cuts[:2]
        parts = [runs[at].take(np.arange(starts[at], ends[at])) for at in np.flatnonzero(starts < ends)]
        merge.made.append(Run.stored(Events.concatenate(parts).sorted(), self._directory))
        del merge.cuts[0]
        self._merge = merge if len(merge.cuts) > 1 else None
        if self._merge is None:
            self._levels = [merge.made, *(level for level in self._levels if level not in merge.levels)]
            for run in runs:
                run.delete()
        return True

    def of_units(self, units: Ints) -> Events:
        """All events of these units, which are sorted and distinct."""
        return self._between(units << UNIT_SHIFT, units << UNIT_SHIFT | ID_MASK)

    def with_keys(self, keys: Ints) -> Events:
        return self._between(keys, keys)

    def parts_of(self, unit: int, size: int) -> Iterator[Events]:
        """One unit's events, about `size` at a time. Those that share an id share a part."""
        lowest, with_ids = unit << UNIT_SHIFT, 0
        for run in self._runs():
            start, stop, end = run.events.key.searchsorted([lowest, lowest + 1, lowest + ID_MASK + 1])
            with_ids += end - stop
            for first in range(start, stop, size):
                yield run.take(np.arange(first, min(first + size, stop)))
        edges = lowest + np.linspace(0, ID_MASK, 1 + math.ceil(with_ids / size), dtype=np.int64)
        for low, high in pairwise(edges):
            yield self._between(np.array([low + 1]), np.array([high]))

    def including(self, batch: Events) -> "EventIndex":
        """This index as it will be after `append`, for reading only."""
        later = copy(self)
        later._newest = [*self._newest, Run(batch)]
        return later

    def erase(self, units: Ints, until_ms: int) -> None:
        for run in self._merge.made if self._merge else []:
            run.delete()
        self._merge = None
        for runs in (*self._levels, self._newest):
            for index, run in enumerate(runs):
                starts, ends = run.events.key.searchsorted([units << UNIT_SHIFT, units + 1 << UNIT_SHIFT])
                if len(present := units[starts < ends]):
                    marked = replace(run, erased=(*run.erased, (present, until_ms)))
                    runs[index] = marked if run.path else Run(marked.kept())

    def purge(self) -> bool:
        """Rewrite one file without its erased events. False if none has any."""
        for runs in (*self._levels, self._newest):
            for index, run in enumerate(runs):
                if run.erased:
                    runs[index] = Run.stored(run.kept(), self._directory)
                    run.delete()
                    return True
        return False

    def _runs(self) -> Iterator[Run]:
        return (run for run in chain(*self._levels, self._newest) if len(run.events))

    def _between(self, lowest: Ints, highest: Ints) -> Events:
        parts = []
        for run in self._runs():
            keys = run.events.key
            if (first := highest.searchsorted(keys[0])) == (last := lowest.searchsorted(keys[-1], "right")):
                continue
            starts, ends = keys.searchsorted(lowest[first:last]), highest[first:last]
            if len(found := np.flatnonzero(keys[starts] <= ends)):
                lengths = keys.searchsorted(ends[found], "right") - starts[found]
                parts.append(run.take(ranges(starts[found], lengths)))
        events = Events.concatenate(parts)
        return events.sorted() if len(parts) > 1 else events

    def _peers(self, events: int) -> list[Run]:
        """The newest runs, if there are enough no larger than one of this size to merge with it."""
        peers: list[Run] = []
        for other in reversed(self._newest) if events < _FULL_RUN else ():
            if _tier(len(other.events)) > _tier(events):
                break
            peers.insert(0, other)
        return peers if len(peers) >= (_FAN_IN - 1 if _tier(events) else 1) else []

    def _plan_merge(self, everything: bool) -> _Merge | None:
        if any(run.erased for run in self._runs()):
            return None
        by_tier = defaultdict(list)
        for level in self._levels:
            by_tier[everything or _tier(sum(len(run.events) for run in level))].append(level)
        for levels in by_tier.values():
            if len(levels) >= (2 if everything else _FAN_IN):
                return _Merge(levels, list(merge_cuts(list(chain(*levels)), _FULL_RUN)))
        return None


def _tier(events: int) -> int:
    return int(math.log(max(events, _SMALL_RUN) / _SMALL_RUN, _FAN_IN))
