"""Score intervals for off-policy estimates, which keep their coverage when rewards are rare.

The delta method takes its variance from the rewards that were seen. If a few rows carry much of the weight
and rewards are rare, most logs have no reward on those rows, so the estimate and its variance are too low
together. A score interval, as Wilson's is for a proportion, uses the variance that the estimate would have if
the truth were at the bound. It assumes the worst case, in which the gap lies in the most influential rows.
"""

import math
from dataclasses import dataclass

from evenhand_analysis.report.model import Interval
from evenhand_analysis.stats.estimates import Effect
from evenhand_analysis.stats.sequential import ALPHA, critical_z

_NEGLIGIBLE = 0.1
"""The normal approximation is adequate up to this influence, in standard errors: one event in a hundred."""


@dataclass(frozen=True)
class Influence:
    """How far one row can move an estimate down and up, if its reward is the lowest or highest in the log."""

    down: float
    up: float

    def __mul__(self, weight: float) -> "Influence":
        down, up = (self.down, self.up) if weight >= 0 else (self.up, self.down)
        return Influence(abs(weight) * down, abs(weight) * up)

    def __or__(self, other: "Influence") -> "Influence":
        return Influence(max(self.down, other.down), max(self.up, other.up))


def score_interval(effect: Effect, influence: Influence) -> Interval:
    """Each bound solves gap² = z²·(se² + influence·gap). With little influence it is the delta method's."""
    z = critical_z(ALPHA)

    def gap(step: float) -> float:
        shift = z * z * max(step - _NEGLIGIBLE * effect.se, 0) / 2
        return shift + math.hypot(z * effect.se, shift)

    return effect.estimate - gap(influence.down), effect.estimate + gap(influence.up)
