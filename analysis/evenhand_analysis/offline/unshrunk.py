"""The check that a verdict from click labels does not come from their shrinkage or their curve's error.

Shrinkage hides what a ranker knows about the items that were seldom examined, so it favours the rankers that
were logged. Unshrunk grades are unbiased wherever an item was shown, but a metric that divides or thresholds
them is not. So the check sums them, with weights that depend on the position alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.offline.prediction_powered import trusted_mean
from evenhand_analysis.offline.ranking_metrics import Judgements, Metric, Ranking, discount
from evenhand_analysis.report.model import Interval


class ClickGrade(float):
    """A grade that carries its own error, so that the error goes wherever the grade is copied."""

    __slots__ = ("correction", "curve_error")
    correction: float
    """Added to the grade, this undoes its shrinkage and its cap."""
    curve_error: float
    """How much the unshrunk grade rises if the bias curve is one standard error steeper."""

    @classmethod
    def of(cls, grade: float, correction: float, curve_error: float) -> "ClickGrade":
        made = cls(grade)
        made.correction, made.curve_error = correction, curve_error
        return made


@dataclass(frozen=True)
class Unshrunk:
    """By topic, treatment minus control, as shares of the mean sum of an ideal ranking."""

    differences: Floats
    curve_errors: Floats

    @classmethod
    def of(cls, metric: Metric, judgements: Judgements, arms: Sequence[tuple[Ranking, Floats]]) -> "Unshrunk":
        """Each arm has a row of correction and curve error for each row of its ranking."""

        def total(ranking: Ranking, gains: Floats) -> Floats:
            return ranking.totals(gains * _weights(metric, ranking.positions))

        control, treatment = (
            np.array([total(arm, arm.grades.clip(0) + errors[:, 0]), total(arm, errors[:, 1])])
            for arm, errors in arms
        )
        ideal = total(judgements.ideal, judgements.ideal.grades.clip(0)).mean()
        return cls(*(treatment - control) / (ideal or 1))

    def interval(self, kept: Flags) -> Interval | None:
        """95%, over these topics."""
        if kept.sum() < 2:
            return None
        mean = trusted_mean(self.differences[kept])
        # The curve's error is the same for every topic, so more topics do not reduce it. It comes from
        # the same clicks as the grades, and the sum of two standard errors allows for any correlation.
        return replace(mean, se=mean.se + abs(float(self.curve_errors[kept].mean()))).interval


def _weights(metric: Metric, positions: Ints) -> Floats:
    counted = (positions <= (metric.k or np.inf)).astype(np.float64)
    if metric.kind == "ndcg":
        return counted * discount(positions)
    return counted / positions if metric.kind in ("mrr", "map") else counted
