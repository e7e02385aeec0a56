"""Aggregating a table's rows by unit, and numbering its arms and segments."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.model import MAX_ARMS
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_analysis.aggregates.summary import NO_VALUE
from evenhand_analysis.report.from_table import Units
from evenhand_service.tables.reader import Batch
from evenhand_service.tables.source import as_numpy

ROWS = "(rows)"
"""Stands for a column of ones."""
MAX_SEGMENTS = 250
_MERGE_ROWS = 1 << 21
_SLICE_UNITS = 1 << 16


class Labels:
    """Numbers the values of a column in the order that they appear."""

    def __init__(self, column: str | None, limit: int) -> None:
        self._column, self._limit = column, limit
        self.names = [] if column else [NO_VALUE]

    def codes(self, batch: Batch) -> Ints:
        if self._column is None:
            return np.zeros(batch.rows, np.uint16)
        labels = batch.labels[self._column]
        if labels.null_count:
            labels = labels.dictionary_decode().fill_null(NO_VALUE).dictionary_encode()
        indices = as_numpy(labels.indices).astype(np.intp)
        codes = np.zeros(len(labels.dictionary), np.uint16)
        for index in np.flatnonzero(np.bincount(indices)).tolist():
            if (name := labels.dictionary[index].as_py()) not in self.names:
                if len(self.names) == self._limit:
                    advice = f"That makes over {self._limit} different values: check that it is the column."
                    batch.reject(indices == index, self._column, advice)
                self.names.append(name)
            codes[index] = self.names.index(name)
        return codes[indices]


class CellNumbers:
    """Numbers each pair of an arm and a segment."""

    def __init__(self, arm: str, by: str | None) -> None:
        self.arms, self._segments = Labels(arm, MAX_ARMS), Labels(by, MAX_SEGMENTS)

    def of(self, batch: Batch) -> Ints:
        return self._segments.codes(batch) * MAX_ARMS + self.arms.codes(batch)

    def names(self) -> dict[int, tuple[str, str]]:
        return {
            place * MAX_ARMS + index: (arm, segment)
            for place, segment in enumerate(self._segments.names)
            for index, arm in enumerate(self.arms.names)
        }


def by_unit(
    batches: Iterable[Batch], cells: CellNumbers, unit: str, summed: Sequence[str], covariates: Sequence[str]
) -> Iterator[Units]:
    """Memory grows with units, not rows. A unit has the arm and segment of its first row."""
    # Each column's name ends in its aggregate function.
    tables, held, units = [], 0, 0
    for batch in batches:
        cell = cells.of(batch)
        columns = {"unit": batch.texts[unit], "cell_first": cell}
        columns |= dict.fromkeys(("arm_min", "arm_max"), cell % MAX_ARMS)
        for index, name in enumerate(summed):
            columns[f"{index}_sum"] = np.ones(batch.rows) if name == ROWS else batch.numbers[name]
        for index, name in enumerate(covariates):
            values = pa.array(batch.numbers[name], from_pandas=True)
            columns |= dict.fromkeys((f"{index}_min", f"{index}_max"), values)
        tables.append(pa.table(columns))
        held += batch.rows
        if held > _MERGE_ROWS + 4 * units:
            tables = [_merged(tables)]
            held = units = len(tables[0])
    for part in _merged(tables).to_batches(_SLICE_UNITS):
        totals = {name: part[f"{index}_sum"].to_numpy() for index, name in enumerate(summed)}
        earlier = {name: _constant(part, index, name) for index, name in enumerate(covariates)}
        mixed = part["arm_min"].to_numpy() != part["arm_max"].to_numpy()
        yield Units(part["cell_first"].to_numpy(), totals | earlier, mixed)


def _merged(tables: list[pa.Table]) -> pa.Table:
    names = tables[0].column_names
    merges = [(name, name.rpartition("_")[2]) for name in names[1:]]
    merged = pa.concat_tables(tables).group_by("unit", use_threads=False).aggregate(merges)
    return merged.select(["unit", *map("_".join, merges)]).rename_columns(names)


def _constant(part: pa.RecordBatch, index: int, name: str) -> np.ndarray:
    """Each unit's one value of a covariate. A sum would depend on the row count, which treatment affects."""
    low, high = part[f"{index}_min"], part[f"{index}_max"]
    if (row := pc.index(pc.equal(low, high), False).as_py()) >= 0:
        raise InvalidInput(
            f"The unit {show(part['unit'][row].as_py())} has both {low[row]} and {high[row]} for {name}. "
            "A covariate is from before the experiment, so give one value for all of a unit's rows."
        )
    return np.asarray(low.to_numpy(zero_copy_only=False))
