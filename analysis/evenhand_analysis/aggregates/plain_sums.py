"""A metric's sums with no covariates, for the analyses that read a unit several times over."""

import numpy as np

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_analysis.aggregates.moments import sum_moments
from evenhand_analysis.aggregates.outliers import BANDS, MomentsBySize, unit_band
from evenhand_analysis.aggregates.unit_variables import Variables


def slots_of(metric: Metric, cells: Ints, variables: Variables) -> tuple[Ints, Ints, Ints]:
    """Each `cell * BANDS + band` that has units; the units in that order; and each one's place among them."""
    slots = cells.astype(np.int64) * BANDS + unit_band(*variables.uncapped, counts=not metric.sums_values)
    present, places = np.unique(slots, return_inverse=True)
    return present, np.argsort(places, kind="stable"), places


def sums_by_size(metric: Metric, cells: Ints, variables: Variables) -> dict[int, MomentsBySize]:
    slots, order, places = slots_of(metric, cells, variables)
    sums, (owners, bands) = (
        sum_moments(places[order], len(slots), *variables.take(order)),
        np.divmod(slots, BANDS),
    )
    return {
        cell: MomentsBySize(bands[owners == cell].astype(float), sums[owners == cell])
        for cell in set(owners.tolist())
    }
