"""Drops redelivered records by high-water mark, so that every record counts exactly once.

A source numbers its records, and each partition gets them in that order. A retry, an adopted journal, a
replayed topic and overlapping archive files can all go back and repeat, but none can jump ahead. So a record
is new exactly when its seq is above every seq that the partition has had from its source.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa


class HighWaterMarks:
    """One partition's highest seq for each source."""

    def __init__(self, initial: Mapping[str, int] = {}) -> None:
        self.highest = dict(initial)

    def admit(self, table: pa.Table) -> pa.Table:
        """The records of `table` that are new, in their order."""
        if not table.num_rows:
            return table
        sources = table["source"].combine_chunks().dictionary_encode()
        codes, seqs = sources.indices.to_numpy(), table["seq"].to_numpy()
        groups = np.split(
            np.argsort(codes, kind="stable"),
            np.bincount(codes, minlength=len(sources.dictionary)).cumsum()[:-1],
        )
        new = np.empty(len(seqs), bool)
        for source, rows in zip(sources.dictionary.to_pylist(), groups, strict=True):
            highest = np.maximum.accumulate(np.concatenate(([self.highest.get(source, -1)], seqs[rows])))
            new[rows] = highest[1:] > highest[:-1]
            self.highest[source] = int(highest[-1])
        return table if new.all() else table.filter(new)
