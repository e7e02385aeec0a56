"""From a unit's event totals to a metric's variables, caps applied."""

from collections.abc import Sequence

import numpy as np

from evenhand.config import Metric
from evenhand_analysis.arrays import Flags, Floats


def unit_variables(
    metric: Metric, totals: Sequence[Floats], earlier_totals: Sequence[Floats], has_history: Flags
) -> tuple[list[Floats], Flags]:
    """The `variables` and `capped` of `sum_moments`.

    Both sequences hold an array for each of `metric.events`: sums of values for a `sum`, else counts.
    """
    y, d, capped = _measure(metric, totals)
    earlier_y, earlier_d, _ = _measure(metric, earlier_totals)
    if metric.kind != "ratio":
        earlier_d = np.zeros(len(y))
    return [y, d, earlier_y, earlier_d, has_history.astype(float)], capped


def _measure(metric: Metric, totals: Sequence[Floats]) -> tuple[Floats, Floats, Flags]:
    y = np.minimum(totals[0], 1.0) if metric.kind == "any" else totals[0]
    d = totals[1] if metric.kind == "ratio" else np.ones(len(y))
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
