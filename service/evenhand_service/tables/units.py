"""Aggregating a table's rows by unit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.model import MAX_ARMS
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.report.table_sums import ROWS, Quotient, Totals, Units
from evenhand_service.tables.cells import CellNumbers
from evenhand_service.tables.reader import Batch
from evenhand_service.tables.source import MISSING

_MERGE_ROWS = 1 << 21
_SLICE_UNITS = 1 << 16


def by_unit(
    batches: Iterable[Batch],
    cells: CellNumbers,
    unit: str,
    metrics: Mapping[str, Quotient],
    covariates: Sequence[str],
) -> Iterator[Units]:
    """Memory grows with units, not rows. A unit has the arm and segment of its first row."""
    # Each column's name ends in its aggregate function.
    tables, held, units = [], 0, 0
    for batch in batches:
        cell = cells.of(batch)
        columns = {"unit": batch.ids[unit], "cell_first": cell, "rows_sum": np.ones(batch.rows)}
        columns |= dict.fromkeys(("arm_min", "arm_max"), cell % MAX_ARMS)
        for index, metric in enumerate(metrics.values()):
            columns |= {f"{role}{index}_sum": each for role, each in _terms(batch, metric).items()}
        for index, name in enumerate(covariates):
            values = pa.array(batch.numbers[name], from_pandas=True)
            columns |= dict.fromkeys((f"{index}_min", f"{index}_max"), values)
        tables.append(pa.table(columns))
        held += batch.rows
        if held > _MERGE_ROWS + 4 * units:
            tables = [_merged(tables)]
            held = units = len(tables[0])
    for part in _merged(tables).to_batches(_SLICE_UNITS):
        totals = {name: _totals(part, index, metric) for index, (name, metric) in enumerate(metrics.items())}
        earlier = {name: _constant(part, index, name) for index, name in enumerate(covariates)}
        mixed = part["arm_min"].to_numpy() != part["arm_max"].to_numpy()
        _reject_missing(part["unit"].filter(mixed), unit)
        yield Units(
            part["cell_first"].to_numpy(), {ROWS: part["rows_sum"].to_numpy()} | earlier, mixed, totals
        )


def _reject_missing(mixed: pa.Array, unit: str) -> None:
    """A unit may really be called NA or None, but then it keeps to one arm."""
    if found := mixed.filter(pc.is_in(mixed, pa.array(MISSING))).to_pylist():
        raise InvalidInput(
            f"{unit} is {show(found[0])} in several arms, so it stands for a missing value and not for one"
            " unit. Fill it in, or remove those rows."
        )


def _terms(batch: Batch, metric: Quotient) -> dict[str, Floats]:
    """A row that lacks either term adds to neither."""
    names = {"y": metric.numerator, "d": metric.denominator}
    terms = {role: batch.numbers[name] for role, name in names.items() if name and name != ROWS}
    if (lacking := np.isnan(sum(terms.values()))).any():
        return {role: np.where(lacking, 0, each) for role, each in terms.items()} | {"lacking": 1.0 * lacking}
    return terms


def _totals(part: pa.RecordBatch, index: int, metric: Quotient) -> Totals:
    def summed(role: str) -> Floats:
        name = f"{role}{index}_sum"
        return part[name].fill_null(0).to_numpy() if name in part.column_names else np.zeros(len(part))

    left_out = summed("lacking")
    kept = part["rows_sum"].to_numpy() - left_out
    denominator = kept if metric.denominator == ROWS else summed("d") if metric.denominator else 1.0
    return Totals(np.where(kept > 0, summed("y"), np.nan), denominator, left_out)


def _merged(tables: list[pa.Table]) -> pa.Table:
    rows = pa.concat_tables(tables, promote_options="default")
    merges = [(name, name.rpartition("_")[2]) for name in rows.column_names[1:]]
    merged = rows.group_by("unit", use_threads=False).aggregate(merges)
    return merged.select(["unit", *map("_".join, merges)]).rename_columns(rows.column_names)


def _constant(part: pa.RecordBatch, index: int, name: str) -> np.ndarray:
    """Each unit's one value of a covariate. A sum would depend on the row count, which treatment affects."""
    low, high = part[f"{index}_min"], part[f"{index}_max"]
    if (row := pc.index(pc.equal(low, high), False).as_py()) >= 0:
        raise InvalidInput(
            f"The unit {show(part['unit'][row].as_py())} has both {low[row]} and {high[row]} for {name}. "
            "A covariate is from before the experiment, so give one value for all of a unit's rows."
        )
    return np.asarray(low.to_numpy(zero_copy_only=False))
