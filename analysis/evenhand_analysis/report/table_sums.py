"""The sums of a table, whose units are given as columns of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.moments import AFFECTED, Moments, sum_moments
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.report.left_out_rows import RowCounts

ROWS = "(rows)"
"""The column of each unit's number of rows."""
_FAR_FROM_ZERO = 1000
_ORIGIN_UNITS = 10_000

Values = Floats | float


@dataclass(frozen=True)
class Quotient:
    """A column, or the sum of one over the sum of another."""

    numerator: str
    denominator: str | None = None


class Totals(NamedTuple):
    """A metric's values for each unit. A unit with NaN for either term is left out of it."""

    numerator: Floats
    denominator: Values
    left_out: Floats | None = None
    """How many of its rows had no value, where it may have several."""


@dataclass(frozen=True)
class Units:
    """A batch of units, none of which appears in another batch."""

    cells: Ints
    """Each one's arm and segment, as an index into a list of both."""
    columns: Mapping[str, Floats]
    """A covariate is NaN for a unit with no history."""
    mixed: Flags | None = None
    totals: Mapping[str, Totals] = field(default_factory=dict)
    """By metric, in place of its columns."""


@dataclass
class Sums:
    """Moments by cell and metric name, gathered from one batch of units after another."""

    metrics: Mapping[str, Quotient]
    covariate: Quotient | None
    cells: dict[int, ArmSummary] = field(default_factory=dict)
    row_counts: dict[tuple[str, int], RowCounts] = field(default_factory=dict)
    """By metric name and cell."""
    non_binary: set[str] = field(default_factory=set)
    _origins: dict[Quotient, float] = field(default_factory=dict)

    def add(self, units: Units) -> None:
        # On keys of 16 bits or fewer, numpy sorts by radix.
        keys = units.cells.astype(np.min_scalar_type(units.cells.max()))
        order = np.argsort(keys, kind="stable")
        groups = keys.take(order)
        starts = run_starts(groups)
        columns = {name: each.take(order, mode="clip") for name, each in units.columns.items()}
        history, sums = self._history(columns), {}
        for name, metric in self.metrics.items():
            if name in units.totals:
                y, d, left_out = units.totals[name]
                totals = Totals(y[order], _at(d, order), None if left_out is None else left_out[order])
            else:
                totals = _totals(metric, columns)
            lacking = _lacking(totals.numerator, totals.denominator)
            rows_left_out = lacking if totals.left_out is None else totals.left_out
            self._count_rows(name, groups, starts, columns.get(ROWS), rows_left_out)
            sums[name] = self._sum(name, groups, totals, history, lacking)
        for cell, count in zip(
            groups[starts].tolist(), run_lengths(starts, len(groups)).tolist(), strict=True
        ):
            mixed = 0 if units.mixed is None else int((keys[units.mixed] == cell).sum())
            moments = {
                name: Moments(sums[name][cell].copy(), self._origins.get(metric, 0.0))
                for name, metric in self.metrics.items()
            }
            self._keep(cell, ArmSummary(count, mixed, moments=moments))

    def add_counts(self, cells: Ints, columns: Mapping[str, Floats], units: str) -> None:
        """Rows that each count some `units`, and for each metric how many of them converted."""
        order = np.argsort(cells, kind="stable")
        groups, counts = cells[order], columns[units][order]
        starts = run_starts(groups)
        failure_and_success = sum_moments(
            np.arange(2), 2, [np.arange(2.0), 1.0, 0.0, 0.0, 0.0], np.zeros(2, bool)
        )
        sums = {}
        for name, metric in self.metrics.items():
            converted = columns[metric.numerator][order]
            self._count_rows(name, groups, starts, None, _lacking(converted, counts))
            outcomes = np.column_stack([counts - converted, converted])
            outcomes[np.isnan(outcomes).any(axis=1)] = 0
            sums[name] = np.add.reduceat(outcomes, starts) @ failure_and_success
        for row, count in enumerate(np.add.reduceat(np.nan_to_num(counts), starts).tolist()):
            moments = {name: Moments(each[row]) for name, each in sums.items()}
            self._keep(int(groups[starts[row]]), ArmSummary(round(count), moments=moments))

    def metric(self, name: str, lower_is_better: bool) -> Metric:
        """It is not validated, since a column need not be spelled as a config's names are."""
        quotient = self.metrics[name]
        better: Literal["higher", "lower"] = "lower" if lower_is_better else "higher"
        if name not in self.non_binary:
            return Metric.model_construct(any=name, better=better)
        if quotient.denominator:
            return Metric.model_construct(ratio=(quotient.numerator, quotient.denominator), better=better)
        return Metric.model_construct(sum=name, better=better)

    def _keep(self, cell: int, found: ArmSummary) -> None:
        self.cells[cell] = self.cells[cell] + found if cell in self.cells else found

    def _sum(
        self, name: str, groups: Ints, totals: Totals, history: list[Values], lacking: Flags | None
    ) -> Floats:
        y, d, count = totals.numerator, totals.denominator, int(groups[-1]) + 1
        if lacking is not None:
            known = np.flatnonzero(~lacking)
            groups, y, d, history = groups[known], y[known], _at(d, known), [_at(x, known) for x in history]
        if not len(groups):
            return sum_moments(groups, count, [], np.zeros(0, bool))
        if name not in self.non_binary and not (((y == 0) | (y == 1)) & (d == 1)).all():
            self.non_binary.add(name)
        variables = [self._centred(self.metrics[name], y, d), d, *history]
        sums, starts = sum_moments(groups, count, variables, np.zeros(len(groups), bool)), run_starts(groups)
        # Centring moves zero, so the units with a value are counted from the column itself.
        sums[groups[starts], AFFECTED] = np.add.reduceat(y != 0, starts, dtype=np.int64)
        return sums

    def _count_rows(
        self, name: str, groups: Ints, starts: Ints, rows: Floats | None, left_out: Floats | Flags | None
    ) -> None:
        sums = np.zeros((5, len(starts)))
        if rows is not None and left_out is not None:
            sums[:] = np.add.reduceat([rows, rows**2, left_out, left_out**2, rows * left_out], starts, axis=1)
        else:
            sums[:2] = run_lengths(starts, len(groups))
            if left_out is not None:
                sums[2:] = np.add.reduceat(left_out, starts, dtype=float)
        for cell, own in zip(groups[starts].tolist(), sums.T.tolist(), strict=True):
            self.row_counts[name, cell] = self.row_counts.get((name, cell), RowCounts()) + RowCounts(*own)

    def _centred(self, metric: Quotient, y: Floats, d: Values) -> Floats:
        """Y − origin·D. Far from zero, plain squares would round the variance away."""
        if metric not in self._origins:
            known = np.isfinite(y + d)
            some_y, some_d = (np.broadcast_to(each, y.shape)[known][:_ORIGIN_UNITS] for each in (y, d))
            ratio = float(some_y.sum() / some_d.sum()) if some_d.sum() else 0.0
            far = np.abs(some_y - ratio * some_d).sum() < np.abs(some_y).sum() / _FAR_FROM_ZERO
            self._origins[metric] = ratio if far else 0.0
        return y - self._origins[metric] * d if self._origins[metric] else y

    def _history(self, columns: Mapping[str, Floats]) -> list[Values]:
        """The variables PRE_Y, PRE_D and HAS_COVARIATES."""
        if not self.covariate:
            return [0.0] * 3
        y, d, _ = _totals(self.covariate, columns)
        y, d = self._centred(self.covariate, y, d), d if self.covariate.denominator else 0.0
        if (unknown := _lacking(y, d)) is not None:
            return [np.where(unknown, 0, y), np.where(unknown, 0, d), np.where(unknown, 0.0, 1.0)]
        return [y, d, 1.0]


def _totals(metric: Quotient, columns: Mapping[str, Floats]) -> Totals:
    return Totals(columns[metric.numerator], columns[metric.denominator] if metric.denominator else 1.0)


def _lacking(y: Floats, d: Values) -> Flags | None:
    """None if every unit has both."""
    return np.isnan(y + d) if np.isnan(y.min() + np.min(d)) else None


def _at(values: Values, rows: Ints) -> Values:
    return values[rows] if isinstance(values, np.ndarray) else values
