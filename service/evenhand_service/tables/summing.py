"""Reading the rows of an experiment's table, checking them, and summing them by arm and segment."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand.protocol.messages import MAX_VALUE
from evenhand_analysis.report.table_sums import ROWS, Quotient, Sums, Units
from evenhand_service.tables.cells import CellNumbers, TooManySegments, largest_segments, source_names
from evenhand_service.tables.clusters import ClusterSearch
from evenhand_service.tables.reader import Batch, Table
from evenhand_service.tables.source import normalised_name
from evenhand_service.tables.total_rows import reject_named_total, without_total_rows
from evenhand_service.tables.units import by_unit

_SOURCE = "(file or sheet)"
"""The column of arms that a table is given if it has none."""


@dataclass(frozen=True)
class Layout:
    """What a table's columns hold. The fields are as for `analyze`."""

    metrics: Mapping[str, Quotient]
    covariate: Quotient | None
    arm: str | None
    unit: str | None
    by: str | None
    totals: str | None
    independent_rows: bool

    def __post_init__(self) -> None:
        if both := {*map(normalised_name, self.measured)} & {*map(normalised_name, self.earlier)}:
            raise InvalidInput(
                f"{both.pop()} is in a metric. A covariate must be from before the experiment."
            )
        for name, metric in self.metrics.items() if self.totals else ():
            if normalised_name(metric.denominator or self.totals or "") != normalised_name(self.totals or ""):
                raise InvalidInput(
                    f"{name} is not a share of {self.totals}, so totals do not give its variance. Give a row"
                    " for each unit."
                )

    @property
    def measured(self) -> list[str]:
        return _columns([*self.metrics.values(), Quotient(self.totals or ROWS)])

    @property
    def earlier(self) -> list[str]:
        return _columns(filter(None, [self.covariate]))


def summed(table: Table, layout: Layout) -> tuple[Sums, CellNumbers]:
    try:
        return _summed(table, layout, None)
    except TooManySegments:
        return _summed(table, layout, largest_segments(table, layout.by or "", layout.unit, layout.totals))


def _summed(table: Table, layout: Layout, segments: pa.Array | None) -> tuple[Sums, CellNumbers]:
    arm, unit, by, totals = layout.arm, layout.unit, layout.by, layout.totals
    sources = [] if arm else source_names(table)
    used = {*map(normalised_name, [arm or _SOURCE, *layout.measured])}
    unused = [name for name in table.columns if normalised_name(name) not in used]
    search = ClusterSearch(table, arm, [] if unit or totals or layout.independent_rows else unused)
    numbers = [*layout.measured, *layout.earlier]
    # A row of totals is named in its first cell, and elsewhere its arm is empty, which is refused anyway.
    first = [] if arm else table.columns[:1]
    read = table.batches(
        numbers=numbers,
        names=[unit] if unit else [],
        labels=[*filter(None, [arm, by])],
        unchecked=[*search.columns, *first],
        may_be_empty={*numbers, by or ""} - {arm, unit},
    )
    batches: Iterable[Batch] = (
        _checked(batch, layout) for batch in (_with_arms(read, sources) if sources else read)
    )
    sums, cells = Sums(layout.metrics, layout.covariate), CellNumbers(arm or _SOURCE, by, segments)
    if (
        totals or not arm
    ):  # Elsewhere a total has an empty arm, or one of its own that fails the sample ratio.
        batches = without_total_rows(batches, cells.arms, layout.measured, totals)
    if unit:
        for units in by_unit(batches, cells, unit, layout.metrics, layout.earlier):
            sums.add(units)
        return sums, cells
    for batch in batches:
        cell = cells.of(batch)
        search.add(batch, cell)
        sums.add_counts(cell, batch.numbers, totals) if totals else sums.add(Units(cell, batch.numbers))
    search.reject_clusters()
    return sums, cells


def _columns(quotients: Iterable[Quotient]) -> list[str]:
    names = (name for each in quotients for name in (each.numerator, each.denominator))
    return list(dict.fromkeys(name for name in names if name and name != ROWS))


def _with_arms(batches: Iterable[Batch], names: Sequence[str]) -> Iterator[Batch]:
    empty = dict.fromkeys(names)
    for batch in batches:
        sources = np.full(batch.rows, batch.source, np.int32)
        batch.labels[_SOURCE] = pa.DictionaryArray.from_arrays(sources, names)
        empty.pop(names[batch.source], None)
        yield batch
    if empty:
        raise InvalidInput(f"The arm {show(next(iter(empty)))} has a header but no rows.")


def _checked(batch: Batch, layout: Layout) -> Batch:
    denominators = {metric.denominator for metric in layout.metrics.values()}
    for name, values in batch.numbers.items():
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if max(-low, high) > MAX_VALUE:
            batch.reject(np.abs(values) > MAX_VALUE, name, f"Give a number within ±{MAX_VALUE:g}.")
        if name in denominators and low < 0:
            batch.reject(values < 0, name, "A denominator cannot be negative.")
        if layout.totals:
            advice = (
                f"With --totals, give a count of units, from 0 to {layout.totals}. An amount such as revenue"
                " needs a row for each unit, since its total does not give its variance."
            )
            batch.reject(
                (values < 0) | (values % 1 > 0) | (values > batch.numbers[layout.totals]), name, advice
            )
            # The check of missing values counts rows, and cannot see that one of them held many units.
            others = np.fmax.reduce(list(batch.numbers.values()))
            advice = (
                "With --totals, leaving the row out would lose all its units. Fill it in, with 0 for none."
            )
            batch.reject(np.isnan(values) & (others > 0), name, advice)
    for cells in [batch.labels[layout.arm]] if layout.arm else batch.unchecked.values():
        reject_named_total(batch, cells)
    return batch
