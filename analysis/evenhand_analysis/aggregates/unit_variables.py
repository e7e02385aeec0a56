"""What is gathered for a metric, and how a unit's event totals become its variables."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints

Cap = float | Floats | None
"""The automatic cap of a sum that has none of its own: one for all units, or one for each."""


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
    return quantile.model_copy(
        update={"ratio": (quantile.of, EXPOSURE), "quantile": None, "of": None, "cap": None, "better": None}
    )


def unranked_events(ranking: Metric) -> Metric:
    """It stands for the count of a ranking metric's events that lack a request or a position."""
    return ranking.model_copy(update={"rank": None, "cap": None, "distinct": "(unranked)"})


def unit_variables(
    metric: Metric, totals: Sequence[Floats], covariates: Sequence[Floats] = (), cap: Cap = None
) -> Variables:
    """`totals` has an array for each of `metric.terms`, and `covariates` the last three variables, if any."""
    uncapped = _uncapped(metric, totals)
    y, d, capped = _capped(metric, uncapped[0], uncapped[1], cap)
    return Variables([y, d, *(covariates or [np.zeros(len(y))] * 3)], capped, uncapped)


def earlier_numerator(metric: Metric, total: Floats, cap: Cap) -> Floats:
    """Y as it would be for a total of recent events. A count stays a whole number."""
    y = unit_variables(metric, [total, np.ones(len(total))], cap=cap).columns[0]
    return y if metric.sums_values else np.round(y)


def early_variables(metric: Metric, totals: Sequence[Floats]) -> Variables:
    """For events just before a first exposure. A mean has D = 0, so adding these to an arm adds no units."""
    zeros = np.zeros(len(totals[0]))
    uncapped = _uncapped(metric, totals)
    y, d, capped = _capped(metric, *uncapped)
    if not metric.is_ratio:
        d = uncapped[1] = zeros
    return Variables([y, d, zeros, zeros, zeros], capped, uncapped)


def _uncapped(metric: Metric, totals: Sequence[Floats]) -> list[Floats]:
    y = np.minimum(totals[0], 1.0) if metric.is_share else totals[0]
    return [y, totals[1] if metric.is_ratio else np.ones(len(y))]


def _capped(metric: Metric, y: Floats, d: Floats, cap: Cap = None) -> tuple[Floats, Floats, Flags]:
    if (limit := metric.limit or cap) is None:
        return y, d, np.zeros(len(y), dtype=bool)
    size = _size(metric, y, d)
    capped = size > limit
    if not capped.any():
        return y, d, capped
    if not metric.is_ratio:
        return np.clip(y, -limit, limit), d, capped
    weight = limit / np.maximum(size, limit)
    return y * weight, d * weight, capped


def _size(metric: Metric, y: Floats, d: Floats) -> Floats:
    """What the cap limits. In a ratio of a sum and a count, that is the count."""
    if not metric.is_ratio:
        return np.abs(y)
    y_sums, d_sums = (term.aggregate == "sum" for term in metric.terms)
    if y_sums != d_sums:
        return d if y_sums else y
    # The larger of the two, since a bot can send clicks without exposures as easily as the reverse.
    return np.maximum(np.abs(y), np.abs(d)) if y_sums else np.maximum(y, d)
