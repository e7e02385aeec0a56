"""The regression that predicts each unit's outcome from its covariates, for `cuped` to adjust by.

It is cross-fitted: a unit's prediction comes from the units of the other folds, so the model cannot fit the
unit's own noise. History enters by ridge regression, and each dimension as a random effect.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.stats.estimates import MIN_UNITS

FOLDS = 5
MIN_FITTED_UNITS = 2 * MIN_UNITS
_MIN_NONZERO = 20
"""A covariate that fewer units have is left out."""
_WINSORIZED = 0.999
_PENALTIES = np.logspace(-5, 2, 22)
"""For each unit, on standardised features."""
_SWEEPS = 2
_USEFUL_Z = 3.0
_UNBALANCED_Z = 4.0


class Covariates(NamedTuple):
    """Each has a row for each unit."""

    keys: Ints
    """Hashes, which choose the folds."""
    history: Floats
    """A column for each total from before the phase."""
    exposed_ms: Ints
    dimensions: dict[str, Ints]
    """By name, a hash of the value at first exposure. Zero stands for none."""

    @property
    def folds(self) -> Ints:
        return (self.keys >> 8) % FOLDS

    def values_of(self, dimension: str) -> Ints:
        found = self.dimensions.get(dimension)
        return np.zeros(len(self.keys), np.int64) if found is None else found


@dataclass(frozen=True)
class _Basis:
    """How history becomes features. A late arrival has less time for the same rate, hence the products."""

    columns: Ints
    limits: Floats
    first_ms: int
    span_ms: float
    """From the first arrival to the last. It is infinite if arrival is left out."""

    @classmethod
    def of(cls, covariates: Covariates, arms: Ints) -> "_Basis":
        history, times = covariates.history, covariates.exposed_ms
        columns = np.flatnonzero(np.count_nonzero(history, axis=0) >= _MIN_NONZERO)
        limits = np.array([_limit(history[:, each]) for each in columns])
        tenths = np.searchsorted(np.quantile(times, np.arange(1, 10) / 10), times)
        usable = len(columns) and np.ptp(times) and _is_balanced(tenths, arms)
        return cls(columns, limits, int(times.min()), float(np.ptp(times)) if usable else math.inf)

    def features(self, covariates: Covariates) -> Floats:
        """A row for each feature."""
        totals = np.clip(covariates.history.T[self.columns] / self.limits[:, np.newaxis], -1, 1)
        arrival = np.clip((covariates.exposed_ms - self.first_ms) / self.span_ms, 0, 1)
        roots = np.copysign(np.sqrt(np.abs(totals)), totals)
        return np.vstack([totals, roots, totals * arrival, totals.any(axis=0), arrival])


class _Effects(NamedTuple):
    values: Ints
    """Sorted."""
    by_fold: Floats

    def at(self, values: Ints, folds: Ints) -> Floats:
        places = np.searchsorted(self.values[:-1], values)
        return np.where(self.values[places] == values, self.by_fold[folds, places], 0.0)


@dataclass(frozen=True)
class Model:
    basis: _Basis
    slopes: Floats
    intercepts: Floats
    """By fold. They centre the predictions, so that zero serves for a unit that has none."""
    effects: dict[str, _Effects]

    def predict(self, covariates: Covariates) -> Floats:
        folds = covariates.folds
        by_fold = self.slopes @ self.basis.features(covariates)
        found: Floats = by_fold[folds, np.arange(len(folds))] + self.intercepts[folds]
        for name, effects in self.effects.items():
            found += effects.at(covariates.values_of(name), folds)
        return found


def linearised(y: Floats, d: Floats) -> Floats:
    """Y − R·D, whose variance is that of the ratio R. The largest units are left out of R."""
    sizes = np.abs(y) + np.abs(d)
    usual = sizes <= (_limit(sizes) if sizes.any() else 0)
    return y - d * (y[usual].sum() / below if (below := d[usual].sum()) > 0 else 0.0)


def fit(covariates: Covariates, outcomes: Floats, arms: Ints) -> Model | None:
    """None unless the predictions are clearly of use. They are in the outcomes' standard deviations.

    The arms serve only to leave out a dimension, or the time of arrival, that plainly depends on the arm.
    Adjusting for that would take away part of the effect.
    """
    if len(outcomes) < MIN_FITTED_UNITS or not np.ptp(outcomes):
        return None
    # About the median, since one bot moves the mean, and since most units may have no events at all.
    outcomes = outcomes - np.median(outcomes)
    outcomes = np.clip(outcomes / _limit(outcomes), -1, 1)
    outcomes = (outcomes - outcomes.mean()) / outcomes.std()
    basis, folds = _Basis.of(covariates, arms), covariates.folds
    features = basis.features(covariates)
    means, spreads = features.mean(axis=1), features.std(axis=1)
    scales = (spreads > 1e-9) / np.maximum(spreads, 1e-9)
    features = (features - means[:, np.newaxis]) * scales[:, np.newaxis]
    table = np.vstack([np.ones(len(outcomes)), features, outcomes])
    products = np.array([(part := table[:, folds == fold]) @ part.T for fold in range(FOLDS)])
    slopes = np.array([ridge(products.sum(axis=0) - own) for own in products])

    coded = {
        name: np.unique(each, return_inverse=True) for name, each in sorted(covariates.dimensions.items())
    }
    coded = {name: each for name, each in coded.items() if len(each[0]) > 1 and _is_balanced(each[1], arms)}
    effects = {name: _Effects(values, np.zeros((FOLDS, len(values)))) for name, (values, _) in coded.items()}
    for fold in range(FOLDS if coded else 0):
        others = folds != fold
        residuals = (outcomes - slopes[fold] @ features)[others]
        _backfit(residuals, [(coded[name][1][others], each.by_fold[fold]) for name, each in effects.items()])

    used = {name: each for name, each in effects.items() if each.by_fold.any()}
    model = Model(basis, slopes * scales, -(slopes * scales) @ means, used)
    agreement = model.predict(covariates) * outcomes
    return model if agreement.sum() > _USEFUL_Z * math.sqrt(agreement @ agreement) else None


def ridge(products: Floats, penalties: Floats = _PENALTIES) -> Floats:
    """The slopes, at the penalty that generalised cross-validation prefers.

    `products` are the sums over units of the products of 1, the features and the outcome.
    """
    units = products[0, 0]
    centred = products[1:, 1:] - np.outer(products[0, 1:], products[0, 1:]) / max(units, 1)
    sizes, axes = np.linalg.eigh(centred[:-1, :-1])
    sizes, along = np.maximum(sizes, 0), axes.T @ centred[:-1, -1]
    inverse = 1 / (sizes + max(units, 1) * penalties[:, np.newaxis])
    squares = centred[-1, -1] - (along**2 * inverse * (2 - sizes * inverse)).sum(axis=1)
    freedom = np.maximum(units - 1 - (sizes * inverse).sum(axis=1), 1e-9)
    slopes: Floats = axes @ (along * inverse[np.argmin(squares / freedom**2)])
    return slopes


def random_effects(codes: Ints, values: Floats, levels: int) -> Floats:
    """Each level's mean less the overall one, shrunk by the variance components of a one-way ANOVA."""
    counts, values = np.bincount(codes, minlength=levels), values - values.mean()
    sums, units, present = np.bincount(codes, values, levels), len(codes), np.count_nonzero(counts)
    if present < 2 or units - present < _MIN_NONZERO:
        return np.zeros(levels)
    between = float(sums @ (sums / np.maximum(counts, 1)))
    noise = max(float(values @ values) - between, 0.0) / (units - present)
    signal = (between - (present - 1) * noise) / (units - counts @ counts / units)
    return sums / np.maximum(counts + noise / signal, 1) if signal > 0 else np.zeros(levels)


def _backfit(residuals: Floats, dimensions: list[tuple[Ints, Floats]]) -> None:
    """Fills in each dimension's effects, given each unit's level."""
    for codes, effects in dimensions * _SWEEPS:
        residuals = residuals + effects[codes]
        effects[:] = random_effects(codes, residuals, len(effects))
        residuals -= effects[codes]


def _limit(values: Floats) -> float:
    """Values are winsorized at this size, so that a few bots cannot steer the fit."""
    return float(np.quantile(np.abs(values[values != 0]), _WINSORIZED, method="lower"))


def _is_balanced(codes: Ints, arms: Ints) -> bool:
    """Pearson's test of independence, with Wilson and Hilferty's approximation of its distribution."""
    width = int(arms.max()) + 1
    table = np.bincount(codes * width + arms, minlength=(int(codes.max()) + 1) * width).reshape(-1, width)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(codes)
    cells: Flags = expected > 0
    if not (freedom := (cells.any(axis=1).sum() - 1) * (cells.any(axis=0).sum() - 1)):
        return True
    statistic, variance = ((table - expected)[cells] ** 2 / expected[cells]).sum(), 2 / (9 * freedom)
    return bool(np.cbrt(statistic / freedom) < 1 - variance + _UNBALANCED_Z * math.sqrt(variance))
