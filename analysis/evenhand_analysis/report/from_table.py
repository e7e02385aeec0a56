"""A report on a table: units that are given as columns of numbers, and have no clock, lag or partitions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_starts
from evenhand_analysis.aggregates.moments import AFFECTED, Moments, sum_moments
from evenhand_analysis.aggregates.summary import ArmSummary, Breakdown, Population, Summary
from evenhand_analysis.report.build import analysis_fields
from evenhand_analysis.report.kinds import STRATEGIES
from evenhand_analysis.report.model import Report, Timeline
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.verdict import decide

_FAR_FROM_ZERO = 1000
_ORIGIN_UNITS = 10_000
# The health checks that apply to a table, with advice that suits one.
_ADVICE = {
    "silent_arms": "Check that the column is filled in the same way for every arm.",
    "history": "Check that the covariate predates the experiment, and that the arms were drawn at random.",
    "denominator": "Judge the arms by the numerator's total for each unit.",
    "srm": "If the arms were meant to be unequal, give their weights. Otherwise one is losing or gaining "
    "units: look for a crash, timeout or filter that keeps rows out of the table in one arm only.",
    "mixed_units": "They count in the arm of their first row. Check that the unit is what was randomised.",
}


@dataclass(frozen=True)
class Quotient:
    """A column, or the sum of one over the sum of another."""

    numerator: str
    denominator: str | None = None


@dataclass(frozen=True)
class Units:
    """A batch of units, none of which appears in another batch."""

    cells: Ints
    """Each one's arm and segment, as an index into a list of both."""
    columns: Mapping[str, Floats]
    """A covariate is NaN for a unit with no history."""
    mixed: Flags | None = None


@dataclass
class Sums:
    """Moments by cell and metric name, gathered from one batch of units after another."""

    metrics: Mapping[str, Quotient]
    covariate: Quotient | None
    cells: dict[int, ArmSummary] = field(default_factory=dict)
    non_binary: set[str] = field(default_factory=set)
    _origins: dict[Quotient, float] = field(default_factory=dict)

    def add(self, units: Units) -> None:
        # On keys of 16 bits or fewer, numpy sorts by radix.
        keys = units.cells.astype(np.min_scalar_type(units.cells.max()))
        order = np.argsort(keys, kind="stable")
        groups = keys.take(order)
        starts = run_starts(groups)
        cells = groups[starts].tolist()
        columns = {name: each.take(order, mode="clip") for name, each in units.columns.items()}
        history, uncapped = self._history(columns), np.zeros(len(groups), bool)
        sums = {}
        for name, metric in self.metrics.items():
            variables = [*self._centred(metric, columns), *history]
            sums[name] = sum_moments(groups, cells[-1] + 1, variables, uncapped)[cells]
            # Centring moves zero, so the units with a value are counted from the column itself.
            sums[name][:, AFFECTED] = np.add.reduceat(columns[metric.numerator] != 0, starts, dtype=np.int64)
            if name not in self.non_binary and not _is_binary(metric, units.columns):
                self.non_binary.add(name)
        for row, cell in enumerate(cells):
            mixed = 0 if units.mixed is None else int((keys[units.mixed] == cell).sum())
            moments = {
                name: Moments(sums[name][row], self._origins[each]) for name, each in self.metrics.items()
            }
            found = ArmSummary(next(iter(moments.values())).units, mixed, moments=moments)
            self.cells[cell] = self.cells[cell] + found if cell in self.cells else found

    def metric(self, name: str, lower_is_better: bool) -> Metric:
        """It is not validated, since a column need not be spelled as a config's names are."""
        quotient = self.metrics[name]
        better: Literal["higher", "lower"] = "lower" if lower_is_better else "higher"
        if name not in self.non_binary:
            return Metric.model_construct(any=name, better=better)
        if quotient.denominator:
            return Metric.model_construct(ratio=(quotient.numerator, quotient.denominator), better=better)
        return Metric.model_construct(sum=name, better=better)

    def _centred(self, metric: Quotient, columns: dict[str, Floats]) -> tuple[Floats, Floats | float]:
        """Y − origin·D, and D. Far from zero, plain squares would round the variance away."""
        y = columns[metric.numerator]
        d = columns[metric.denominator] if metric.denominator else 1.0
        if metric not in self._origins:
            known = np.isfinite(y + d)
            some_y, some_d = (np.broadcast_to(each, y.shape)[known][:_ORIGIN_UNITS] for each in (y, d))
            ratio = float(some_y.sum() / some_d.sum()) if some_d.sum() else 0.0
            far = np.abs(some_y - ratio * some_d).sum() < np.abs(some_y).sum() / _FAR_FROM_ZERO
            self._origins[metric] = ratio if far else 0.0
        return y - self._origins[metric] * d if self._origins[metric] else y, d

    def _history(self, columns: dict[str, Floats]) -> list[Floats | float]:
        """The variables PRE_Y, PRE_D and HAS_COVARIATES."""
        if not self.covariate:
            return [0.0] * 3
        y, d = self._centred(self.covariate, columns)
        d = d if self.covariate.denominator else 0.0
        if (unknown := np.isnan(y + d)).any():
            return [np.where(unknown, 0, y), np.where(unknown, 0, d), 1.0 - unknown]
        return [y, d, 1.0]


def _is_binary(metric: Quotient, columns: Mapping[str, Floats]) -> bool:
    y, d = columns[metric.numerator], columns[metric.denominator] if metric.denominator else 1
    return bool((((y == 0) | (y == 1)) & (d == 1)).all())


def table_report(
    plan: AnalysisPlan, sums: Sums, cells: Mapping[int, tuple[str, str]], by: str | None, population: str
) -> Report:
    """`cells` gives the arm and segment that each index in `sums` stands for."""
    everyone, segments = Population(), Breakdown()
    for cell, own in sums.cells.items():
        arm, segment = cells[cell]
        moments = {plan.metrics[name].key: each for name, each in own.moments.items()}
        part = Population({arm: ArmSummary(own.units, own.mixed_units, moments=moments)})
        everyone += part
        segments.values[segment] = segments.values.get(segment, Population()) + part
    summary = Summary(everyone, breakdowns={by: segments} if by else {})
    analysis = STRATEGIES[plan.kind].analyze(plan, summary, alarms={}, elapsed_ms=0)
    health = {
        name: check.model_copy(update={"advice": check.advice and _ADVICE[name]})
        for name, check in (analysis.balance_checks | analysis.other_checks).items()
        if name in _ADVICE and (name in ("srm", "mixed_units") or check.status != "pass")
    }
    verdict = decide(plan, analysis.results, health, elapsed_ms=0, points=[])
    return Report(
        **analysis_fields(plan, summary, analysis, verdict, by, halted=False),
        **dict.fromkeys(("started", "ended", "as_of", "quantiles_as_of", "halt")),
        source="table",
        phase=1,
        layer="",
        status="stopped",
        description="",
        complete=True,
        freshness="",
        population=population,
        health=health,
        halts=[],
        timeline=Timeline(points=[], decisions=[], changes=[]),
    )
