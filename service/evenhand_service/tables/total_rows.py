"""Refusing a row that sums other rows, as a spreadsheet or a report puts above or below them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_service.tables.cells import Labels
from evenhand_service.tables.reader import Batch
from evenhand_service.tables.source import normalised_name

_NAMES = {"total", "totals", "grand_total"}
_MIN_TERMS = 10
"""One unit's small count may well equal the sum of fewer others."""
_ROUNDING = 1e-4


class _End(NamedTuple):
    value: float
    place: Callable[[], str]


@dataclass
class _Column:
    """One arm's values in one file. Its ends are the first and the last that are not empty."""

    first: _End | None = None
    last: _End | None = None
    total: float = 0.0
    nonzero: int = 0

    def add(self, batch: Batch, rows: Ints, values: Floats) -> None:
        if (empty := np.isnan(values)).any():
            rows, values = rows[~empty], values[~empty]
        if len(rows):
            self.first = self.first or _End(float(values[0]), partial(batch.place, int(rows[0])))
            self.last = _End(float(values[-1]), partial(batch.place, int(rows[-1])))
            self.total += float(values.sum())
            self.nonzero += int(np.count_nonzero(values))

    def is_sum(self, end: _End | None, terms: int) -> bool:
        if end is None or self.nonzero <= terms:
            return False
        return math.isclose(end.value, self.total - end.value, rel_tol=_ROUNDING)


def without_total_rows(
    batches: Iterable[Batch], arms: Labels, measured: Sequence[str], totals: str | None
) -> Iterator[Batch]:
    """Passes the batches on, and raises after the last if an arm's first or last row sums its others.

    The values show this whatever the row is called, and it often has no name.
    """
    groups: dict[tuple[int, int], dict[str, _Column]] = {}
    for batch in batches:
        codes = arms.codes(batch)
        for arm in np.flatnonzero(np.bincount(codes)).tolist():
            rows = np.flatnonzero(codes == arm)
            columns = groups.setdefault((batch.source, arm), {name: _Column() for name in measured})
            for name, column in columns.items():
                column.add(batch, rows, batch.numbers[name][rows])
        yield batch
    for columns in groups.values():
        for name in [totals] if totals else measured:
            for side in ("last", "first"):
                end = getattr(columns[name], side)
                # Rows of totals are few, so every count must agree, but two are enough to be summed.
                if columns[name].is_sum(end, 2 if totals else _MIN_TERMS) and (
                    not totals
                    or all(each.is_sum(getattr(each, side), 0) for each in columns.values() if each.total)
                ):
                    raise InvalidInput(
                        f"{end.place()}: {name} is the sum of the arm's other rows, which would count twice."
                        " Remove the row, or if it is not a total, move it in among the others."
                    )


def reject_named_total(batch: Batch, cells: pa.Array) -> None:
    last = cells[-1].as_py()
    name = last.decode(errors="replace") if isinstance(last, bytes) else str(last)
    if normalised_name(name) in _NAMES and batch.rows > 1 and cells.to_pylist().count(last) == 1:
        raise InvalidInput(f"{batch.place(batch.rows - 1)}: {show(name)} sums the rows above it. Remove it.")
