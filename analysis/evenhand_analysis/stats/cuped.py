"""CUPED: take out of an effect the part that the units' covariates predict. `regression` supplies them."""

import math

import numpy as np

from evenhand_analysis.aggregates.moments import HAS_COVARIATES, ONE, PRE_Y, D, Y
from evenhand_analysis.stats.estimates import MIN_UNITS, ROUNDING, Effect, Pair, Sample

_COVARIATES = slice(PRE_Y, HAS_COVARIATES + 1)


def adjust(pair: Pair) -> tuple[Effect, Effect | None] | None:
    """The adjusted absolute and relative effects; None where there are too few units with covariates."""
    arms = (pair.control, pair.treatment)
    if min(arm.products[ONE, HAS_COVARIATES] for arm in arms) < MIN_UNITS:
        return None
    spread = sum(arm.covariance[_COVARIATES, _COVARIATES] / arm.units for arm in arms)
    size = sum(np.diag(arm.products)[_COVARIATES] / arm.units**2 for arm in arms)
    variances = np.diag(spread)
    varies = variances > np.maximum(ROUNDING * size, 1e-200)
    if not varies.any():
        return None
    # Standardised, so that a column's units cannot make it look redundant. Constant ones weigh nothing.
    weights = varies / np.sqrt(np.where(varies, variances, 1))
    standardise = np.outer(weights, weights)
    inverse = np.linalg.pinv(spread * standardise, rcond=1e-9, hermitian=True) * standardise
    imbalance = (pair.treatment.means - pair.control.means)[_COVARIATES]
    covariances = [
        (arm.covariance[_COVARIATES, Y] - arm.centred * arm.covariance[_COVARIATES, D]) / arm.denominator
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


def variance_left(sample: Sample) -> float:
    """The share of a sample's variance that an adjustment would leave, once it is split into two arms."""
    pair = Pair(sample, sample)
    enough = sample.products[ONE, HAS_COVARIATES] >= 2 * MIN_UNITS and sample.variance
    return (adjusted[0].se / pair.absolute.se) ** 2 if enough and (adjusted := adjust(pair)) else 1.0


def imbalance(unadjusted: Effect, adjusted: Effect) -> Effect:
    """The size of the adjustment, which is what the history alone says of the arms. It should be zero."""
    se = math.sqrt(max(unadjusted.se**2 - adjusted.se**2, 0))
    return Effect(abs(unadjusted.estimate - adjusted.estimate), se)
