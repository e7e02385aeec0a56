"""CUPED: take out of an effect the part that the units' history before exposure predicts."""

import math

import numpy as np

from evenhand_analysis.aggregates.moments import HAS_HISTORY, ONE, PRE_Y, D, Y
from evenhand_analysis.stats.estimates import MIN_UNITS, ROUNDING, Effect, Pair

_HISTORY = slice(PRE_Y, HAS_HISTORY + 1)


def adjust(pair: Pair) -> tuple[Effect, Effect | None] | None:
    """The adjusted absolute and relative effects; None where there is too little history to use."""
    arms = (pair.control, pair.treatment)
    if min(arm.products[ONE, HAS_HISTORY] for arm in arms) < MIN_UNITS:
        return None
    spread = sum(arm.covariance[_HISTORY, _HISTORY] / arm.units for arm in arms)
    size = sum(np.diag(arm.products)[_HISTORY] / arm.units**2 for arm in arms)
    variances = np.diag(spread)
    varies = variances > np.maximum(ROUNDING * size, 1e-200)
    if not varies.any():
        return None
    # Standardised, so that a column's units cannot make it look redundant. Constant ones weigh nothing.
    weights = varies / np.sqrt(np.where(varies, variances, 1))
    standardise = np.outer(weights, weights)
    inverse = np.linalg.pinv(spread * standardise, rcond=1e-9, hermitian=True) * standardise
    imbalance = (pair.treatment.means - pair.control.means)[_HISTORY]
    covariances = [
        (arm.covariance[_HISTORY, Y] - arm.centred * arm.covariance[_HISTORY, D]) / arm.denominator
        for arm in arms
    ]

    def apply(effect: Effect, control_scale: float, treatment_scale: float) -> Effect:
        covariance = covariances[0] / control_scale + covariances[1] / treatment_scale
        theta = inverse @ covariance
        variance = effect.se**2 - float(theta @ covariance)
        # History that predicts the outcome exactly leaves no variance to build an interval from.
        if variance <= 1e-9 * effect.se**2:
            return effect
        return Effect(effect.estimate - float(theta @ imbalance), math.sqrt(variance))

    relative = pair.relative
    return apply(pair.absolute, 1, 1), relative and apply(relative, *(arm.value for arm in arms))


def imbalance(unadjusted: Effect, adjusted: Effect) -> Effect:
    """The size of the adjustment, which is what the history alone says of the arms. It should be zero."""
    se = math.sqrt(max(unadjusted.se**2 - adjusted.se**2, 0))
    return Effect(abs(unadjusted.estimate - adjusted.estimate), se)
