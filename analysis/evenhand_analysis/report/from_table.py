"""A report on units that are given as columns of numbers, and so have no clock, lag or partitions."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Literal

import numpy as np

from evenhand.config.metrics import Guardrail, Metric
from evenhand.config.model import Arm, Experiment
from evenhand.versions.model import Phase
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.moments import (
    AFFECTED,
    HAS_HISTORY,
    ONE,
    PRE_D,
    PRE_Y,
    SLOTS,
    WIDTH,
    D,
    Moments,
    Y,
)
from evenhand_analysis.aggregates.summary import ArmSummary, Breakdown, Population, Summary
from evenhand_analysis.report.build import build_report
from evenhand_analysis.report.model import Report

_FAR_FROM_ZERO = 1000
_ORIGIN_UNITS = 10_000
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
    """Some units, none of which appears again."""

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
    beyond_binary: set[str] = field(default_factory=set)
    _origins: dict[Quotient, float] = field(default_factory=dict)

    def add(self, units: Units) -> None:
        # On keys of 16 bits or fewer, numpy sorts by radix.
        keys = units.cells.astype(np.min_scalar_type(units.cells.max()))
        order = np.argsort(keys, kind="stable")
        starts = run_starts(keys.take(order))
        columns: dict[Hashable, Floats] = {
            name: each.take(order, mode="clip") for name, each in units.columns.items()
        }
        history = self._history(columns)
        # Metrics share columns, and most of their variables are 1, so few of their sums are distinct.
        totals: dict[tuple[Hashable, ...], Floats] = {(): run_lengths(starts, len(order)).astype(float)}
        sums, multiply = {}, partial(np.multiply, out=np.empty(len(order)))
        for name, metric in self.metrics.items():
            variables = {ONE: None, Y: self._centred(metric, columns), D: metric.denominator, **history}
            sums[name] = np.zeros((len(starts), WIDTH))
            sums[name][:, AFFECTED] = np.add.reduceat(columns[metric.numerator] != 0, starts, dtype=np.int64)
            for term, slot in SLOTS.items():
                if variables.keys() >= set(term):
                    factors = tuple(sorted(filter(None, map(variables.get, term)), key=repr))
                    if factors not in totals:
                        product = reduce(multiply, (columns[factor] for factor in factors))
                        totals[factors] = np.add.reduceat(product, starts)
                    sums[name][:, slot] = totals[factors]
            if name not in self.beyond_binary and not _is_binary(metric, units.columns):
                self.beyond_binary.add(name)
        for row, cell in enumerate(keys[order[starts]].tolist()):
            mixed = 0 if units.mixed is None else int((keys[units.mixed] == cell).sum())
            moments = {
                name: Moments(sums[name][row], self._origins[each]) for name, each in self.metrics.items()
            }
            found = ArmSummary(int(totals[()][row]), mixed, moments=moments)
            self.cells[cell] = self.cells[cell] + found if cell in self.cells else found

    def _centred(self, metric: Quotient, columns: dict[Hashable, Floats]) -> Hashable:
        """The column of Y − origin·D. Far from zero, plain squares would round the variance away."""
        y, d = columns[metric.numerator], columns[metric.denominator] if metric.denominator else np.float64(1)
        if metric not in self._origins:
            known = np.isfinite(y + d)
            some_y, some_d = (np.broadcast_to(each, y.shape)[known][:_ORIGIN_UNITS] for each in (y, d))
            ratio = float(some_y.sum() / some_d.sum()) if some_d.sum() else 0.0
            far = np.abs(some_y - ratio * some_d).sum() < np.abs(some_y).sum() / _FAR_FROM_ZERO
            self._origins[metric] = ratio if far else 0.0
        if not self._origins[metric]:
            return metric.numerator
        columns[metric] = y - self._origins[metric] * d
        return metric

    def _history(self, columns: dict[Hashable, Floats]) -> dict[int, Hashable]:
        """The column of each variable from before: None for one that is all ones, no entry for zeros."""
        if not self.covariate:
            return {}
        named = {PRE_Y: self._centred(self.covariate, columns), PRE_D: self.covariate.denominator}
        history: dict[int, Hashable] = {variable: name for variable, name in named.items() if name}
        unknown = np.isnan(reduce(np.add, (columns[name] for name in history.values())))
        if not unknown.any():
            return history | {HAS_HISTORY: None}
        for name in history.values():
            columns[name][unknown] = 0
        columns[HAS_HISTORY] = 1.0 - unknown
        return history | {HAS_HISTORY: HAS_HISTORY}


def _is_binary(metric: Quotient, columns: Mapping[str, Floats]) -> bool:
    y, d = columns[metric.numerator], columns[metric.denominator] if metric.denominator else 1
    return bool((((y == 0) | (y == 1)) & (d == 1)).all())


@dataclass(frozen=True)
class TableQuestion:
    """What is asked of a table. The first metric is the primary, and the first arm the control."""

    name: str
    unit_type: str
    weights: Mapping[str, float]
    lower_is_better: frozenset[str]
    margins: Mapping[str, float]
    mde: float | None
    hypothesis: str
    by: str | None
    population: str


def table_report(asked: TableQuestion, sums: Sums, cells: Mapping[int, tuple[str, str]]) -> Report:
    """`cells` gives the arm and segment that each index in `sums` stands for."""
    metrics = {name: _metric(name, sums, name in asked.lower_is_better) for name in sums.metrics}
    everyone, segments = Population(), Breakdown()
    for cell, own in sums.cells.items():
        arm, segment = cells[cell]
        moments = {metrics[name].key: each for name, each in own.moments.items()}
        population = Population({arm: ArmSummary(own.units, own.mixed_units, moments=moments)})
        everyone += population
        segments.values[segment] = segments.values.get(segment, Population()) + population
    summary = Summary(everyone, breakdowns={asked.by: segments} if asked.by else {})
    shares = {arm: weight / sum(asked.weights.values()) for arm, weight in asked.weights.items()}
    report = build_report(
        _phase(asked, next(iter(metrics))),
        metrics,
        summary,
        Completeness(0),
        now_ms=0,
        by=asked.by,
        shares=shares,
    )
    health = {
        name: check.model_copy(update={"advice": check.advice and _ADVICE[name]})
        for name, check in report.health.items()
        if name in _ADVICE and (name in ("srm", "mixed_units") or check.status != "pass")
    }
    timeless = dict.fromkeys(("started", "ended", "as_of"))
    words = {"source": "table", "population": asked.population, "freshness": ""}
    return report.model_copy(update={"health": health, "halts": [], **timeless, **words})


def _metric(name: str, sums: Sums, lower_is_better: bool) -> Metric:
    """Built unchecked, here and below, since columns and arms need not be spelled as a config's names are."""
    quotient = sums.metrics[name]
    better: Literal["higher", "lower"] = "lower" if lower_is_better else "higher"
    if name not in sums.beyond_binary:
        return Metric.model_construct(any=name, better=better)
    if quotient.denominator:
        return Metric.model_construct(ratio=(quotient.numerator, quotient.denominator), better=better)
    return Metric.model_construct(sum=name, better=better)


def _phase(asked: TableQuestion, primary: str) -> Phase:
    """One that is over, so that the verdict is never to keep running."""
    definition = Experiment.model_construct(
        traffic=1,
        arms=tuple(Arm.model_construct(name=arm) for arm in asked.weights),
        primary=primary,
        mde=asked.mde,
        hypothesis=asked.hypothesis,
        min_duration="0s",
        guardrails={name: Guardrail(margin=margin) for name, margin in asked.margins.items()},
    )
    return Phase.model_construct(
        experiment=asked.name,
        phase=1,
        layer="",
        unit_type=asked.unit_type,
        definition=definition,
        started_ms=0,
        ended_ms=0,
        status="stopped",
    )
