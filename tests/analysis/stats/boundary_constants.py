"""Derives the planned boundary's constants: `python -m tests.analysis.boundary_constants`.

With I the share of the planned precision, the score Z·√I is asymptotically a Brownian motion in I. Its
density among the paths that have not yet crossed is carried forward by numerical integration (Armitage,
McPherson and Rowe's recursion). A Brownian bridge gives the chance of crossing between two steps, so the
result is for continuous monitoring. Only the boundary's shape is taken from the product.
"""

import numpy as np
from scipy import optimize, stats

from evenhand_analysis.stats.sequential import _EARLY_CROSSINGS, _HEIGHTS, ALPHA, POWER, Boundary

STEP = 0.05
"""In ln I."""
UNTIL_PLAN_ENDS = np.exp(np.arange(-120, 1) * STEP)
UNLIMITED = np.exp(np.arange(-120, 121) * STEP)
"""From I = 1/400 to 400. Outside that the boundary is over 5.6 standard errors high."""
NODES, WEIGHTS = np.polynomial.legendre.leggauss(200)


def shape(progress):
    """The product's multiplier at each I, over that at I = 1."""
    boundary = Boundary(effect=1)
    final_se = 1 / boundary.detectable(1)
    return np.array([boundary.multiplier(final_se / i**0.5) for i in progress]) / boundary.multiplier(
        final_se
    )


def crossing_probability(progress, multipliers, drift=0.0):
    """The chance that |Z| ever reaches the multiplier. `drift` is the mean of Z at I = 1."""
    bounds = multipliers * np.sqrt(progress)
    score = bounds[0] * NODES
    mass = bounds[0] * WEIGHTS * stats.norm.pdf(score, drift * progress[0], progress[0] ** 0.5)
    for step, before, bound in zip(np.diff(progress), bounds[:-1], bounds[1:], strict=True):
        start, score = score, bound * NODES
        end = score[:, None]
        density = np.exp(-((end - start - drift * step) ** 2) / (2 * step)) / np.sqrt(2 * np.pi * step)
        for side in (1, -1):
            density *= -np.expm1(-2 * (before - side * start) * (bound - side * end) / step)
        mass = bound * WEIGHTS * (density @ mass)
    return 1 - mass.sum()


def false_positives(height):
    return crossing_probability(UNLIMITED, height * shape(UNLIMITED))


def power(height, early_crossings):
    """By the plan's end, where the plan is sized with these constants."""
    drift = height + stats.norm.ppf(POWER) - early_crossings
    return crossing_probability(UNTIL_PLAN_ENDS, height * shape(UNTIL_PLAN_ENDS), drift)


def derive_height(alpha):
    return optimize.brentq(lambda height: np.log(false_positives(height) / alpha), 2, 4, xtol=1e-4)


def derive_early_crossings(height):
    return optimize.brentq(lambda saved: power(height, saved) - POWER, 0, 1, xtol=1e-4)


def main():
    print("alpha  height  derived  false positives  early crossings  derived  power")
    for alpha, height in _HEIGHTS.items():
        print(
            f"{alpha:<5}  {height:6.2f}  {derive_height(alpha):7.4f}  {false_positives(height):15.5f}  "
            f"{_EARLY_CROSSINGS:15.2f}  {derive_early_crossings(height):7.4f}  "
            f"{power(height, _EARLY_CROSSINGS):.3f}{'  (the default)' if alpha == ALPHA else ''}"
        )


if __name__ == "__main__":
    main()
