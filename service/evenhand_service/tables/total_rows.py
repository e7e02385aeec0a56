"""Refusing a row that sums other rows, as a spreadsheet or a report puts above or below them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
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
_FOOTER_ROWS = 5
"""A mean or a count may follow the sum."""
_ROUNDING = 1e-4


class _End(NamedTuple):
    value: float
    place: Callable[[], str]


@dataclass
class _Column:
    """One arm's values in one file. Its ends are the first and the last few that are not empty."""

    first: _End | None = None
    last: list[_End] = field(default_factory=list)
    total: float = 0.0
    nonzero: int = 0

    def add(self, batch: Batch, rows: Ints, values: Floats) -> None:
        if (empty := np.isnan(values)).any():
            rows, values = rows[~empty], values[~empty]
        if len(rows):
            self.first = self.first or _End(float(values[0]), partial(batch.place, int(rows[0])))
            tail = zip(values[-_FOOTER_ROWS:].tolist(), rows[-_FOOTER_ROWS:].tolist(), strict=True)
            self.last += [_End(value, partial(batch.place, row)) for value, row in tail]
            del self.last[:-_FOOTER_ROWS]
            self.total += float(values.sum())
            self.nonzero += int(np.count_nonzero(values))

    def sums(self, terms: int, footer_rows: int) -> dict[int, _End]:
        """The ends that are the sum of at least `terms` other values, by their index as in a list."""
        aside = {-rows: self.last[-rows:] for rows in range(1, min(footer_rows, len(self.last)) + 1)}
        aside |= {0: [self.first]} if self.first else {}
        return {
            index: ends[0]
            for index, ends in aside.items()
            if ends[0].value
            and self.nonzero - len(ends) >= terms
            and math.isclose(ends[0].value, self.total - sum(end.value for end in ends), rel_tol=_ROUNDING)
        }


def without_total_rows(
    batches: Iterable[Batch], arms: Labels, measured: Sequence[str], totals: str | None
) -> Iterator[Batch]:
    """Passes the batches on, and raises after the last if an arm's first row or footer sums its others.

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
            found = columns[name].sums(2, 1) if totals else columns[name].sums(_MIN_TERMS, _FOOTER_ROWS)
            for index, end in found.items():
                # Rows of totals are few, so two are enough to be summed, but every count must agree.
                if not totals or all(index in each.sums(0, 1) for each in columns.values() if each.total):
                    raise InvalidInput(
                        f"{end.place()}: {name} is the sum of the arm's other rows, which would count twice."
                        " Remove the row, or if it is not a total, move it in among the others."
                    )


def reject_named_total(batch: Batch, cells: pa.Array) -> None:
    last = cells[-1].as_py()
    name = last.decode(errors="replace") if isinstance(last, bytes) else str(last)
    if normalised_name(name) in _NAMES and batch.rows > 1 and cells.to_pylist().count(last) == 1:
        raise InvalidInput(f"{batch.place(batch.rows - 1)}: {show(name)} sums the rows above it. Remove it.")
