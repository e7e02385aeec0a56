"""What is gathered for a metric, and how a unit's event totals become its variables."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints


class Variables(NamedTuple):
    """The arguments of `sum_moments`, each with a value a unit."""

    columns: list[Floats]
    capped: Flags
    uncapped: list[Floats]

    def take(self, rows: Ints) -> "Variables":
        columns = [each[rows] for each in self.columns]
        capped = self.capped[rows]
        return Variables(
            columns, capped, [each[rows] for each in self.uncapped] if capped.any() else columns[:2]
        )


def warm_key(metric: Metric, warmup_ms: int) -> str:
    """The key of a metric's sums without the events of a phase's warm-up."""
    return f"{metric.key}:after {warmup_ms}" if warmup_ms else metric.key


@lru_cache(maxsize=1024)
def observation_rate(quantile: Metric) -> Metric:
    """A quantile metric's observations per exposure. The arms should agree on it."""
    return Metric.model_construct(ratio=(quantile.events[0], EXPOSURE), window=quantile.window)


def unit_variables(
    metric: Metric, totals: Sequence[Floats], earlier_totals: Sequence[Floats], has_history: Flags
) -> Variables:
    """Both sequences hold an array for each of `metric.events`: sums of values for a `sum`, else counts."""
    uncapped = _uncapped(metric, totals)
    y, d, capped = _capped(metric, *uncapped)
    earlier_y, earlier_d, _ = _capped(metric, *_uncapped(metric, earlier_totals))
    if metric.kind != "ratio":
        earlier_d = np.zeros(len(y))
    return Variables([y, d, earlier_y, earlier_d, has_history.astype(float)], capped, uncapped)


def early_variables(metric: Metric, totals: Sequence[Floats]) -> Variables:
    """For events just before a first exposure. A mean has D = 0, so adding these to an arm adds no units."""
    zeros = np.zeros(len(totals[0]))
    uncapped = _uncapped(metric, totals)
    y, d, capped = _capped(metric, *uncapped)
    if metric.kind != "ratio":
        d = uncapped[1] = zeros
    return Variables([y, d, zeros, zeros, zeros], capped, uncapped)


def _uncapped(metric: Metric, totals: Sequence[Floats]) -> list[Floats]:
    y = np.minimum(totals[0], 1.0) if metric.kind == "any" else totals[0]
    return [y, totals[1] if metric.kind == "ratio" else np.ones(len(y))]


def _capped(metric: Metric, y: Floats, d: Floats) -> tuple[Floats, Floats, Flags]:
    limit = np.inf if metric.limit is None else metric.limit
    # The larger of the two, since a bot can send clicks without exposures as easily as the reverse.
    size = np.maximum(y, d) if metric.kind == "ratio" else np.abs(y)
    capped = size > limit
    if not capped.any():
        return y, d, capped
    if metric.kind != "ratio":
        return np.clip(y, -limit, limit), d, capped
    weight = limit / np.maximum(size, limit)
    return y * weight, d * weight, capped
