"""A click log reduced to counts, which the estimates of position bias and of relevance both read."""

from dataclasses import dataclass

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints


@dataclass(frozen=True)
class ClickCounts:
    """A row for each distinct pair, block, ranker and position. All but positions are numbered from 0."""

    query: Ints
    pair: Ints
    """A query and an item."""
    block: Ints
    """Traffic that was split between its rankers at random, such as one day of one experiment."""
    ranker: Ints
    position: Ints
    impressions: Floats
    clicks: Floats

    def __getitem__(self, rows: Flags | Ints) -> "ClickCounts":
        return ClickCounts(**{name: column[rows] for name, column in vars(self).items()})

    def searches(self) -> Floats:
        """By query: its impressions at the position that it filled most often."""
        slot = numbered(self.query, self.position)
        most = np.zeros(self.query.max() + 1)
        np.maximum.at(most, self.query, np.bincount(slot, self.impressions)[slot])
        return most


def sums(group: Ints, values: Floats) -> Floats:
    return np.bincount(group, values).astype(np.float64, copy=False)


def numbered(first: Ints, *others: Ints) -> Ints:
    """Numbers the distinct rows of these columns from 0, in sorted order. No value may be negative."""
    key: Ints = first.astype(np.int64)
    for column in others:
        size = int(column.max(initial=0)) + 1
        if int(key.max(initial=0)) * size >= 2**62:
            key = numbered(key)
        key = key * size + column
    if (size := int(key.max(initial=0)) + 1) > 8 * len(key):
        return np.unique(key, return_inverse=True)[1]
    # Most keys are dense enough to number without a sort.
    used = np.zeros(size, dtype=bool)
    used[key] = True
    numbers: Ints = (np.cumsum(used) - 1)[key]
    return numbers


def one_of_each(numbers: Ints) -> Ints:
    """A row for each of the numbers that `numbered` gave."""
    rows = np.empty(numbers.max(initial=-1) + 1, dtype=np.int64)
    rows[numbers] = np.arange(len(numbers))
    return rows
