"""How an arm's effect in its units' later days compares with that in their first days."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand_analysis.aggregates.moments import ONE, PRE_D, PRE_Y, D, Y
from evenhand_analysis.aggregates.summary import Periods
from evenhand_analysis.stats.estimates import Effect, Pair, Sample


@dataclass(frozen=True)
class TwoPeriods:
    control: Periods
    treatment: Periods
    per_unit: bool = False
    """A ratio's numerator is taken per unit, and its denominator is ignored."""

    @cached_property
    def earlier(self) -> Pair:
        pair = Pair(Sample(self.control.earlier), Sample(self.treatment.earlier))
        return pair.per_unit(Y) if self.per_unit else pair

    @cached_property
    def later(self) -> Pair:
        pair = Pair(Sample(self.control.later), Sample(self.treatment.later))
        return pair.per_unit(Y) if self.per_unit else pair

    @cached_property
    def change(self) -> Effect | None:
        """The later log ratio less the earlier, by the delta method, with the periods' covariance."""
        earlier, later = self.earlier.relative, self.later.relative
        if not (earlier and later and self.earlier.gate_open and self.later.gate_open):
            return None
        below, earlier_below = (ONE, ONE) if self.per_unit else (D, PRE_D)
        variance = 0.0
        for moments in (self.control.later, self.treatment.later):
            weights, products = np.zeros(6), moments.products
            for variable, sign in ((Y, 1), (below, -1), (PRE_Y, -1), (earlier_below, 1)):
                weights[variable] += sign / products[ONE, variable]
            variance += float(weights @ products @ weights) * moments.units / (moments.units - 1)
        return Effect(later.estimate - earlier.estimate, math.sqrt(variance)) if variance > 1e-18 else None

    def later_share(self, *, ratio: bool) -> float:
        """How much of the metric lies in the later period: by a ratio's denominator, else by its size."""
        pooled = [self.control.earlier + self.treatment.earlier, self.control.later + self.treatment.later]
        earlier, later = (abs(float(each.products[ONE, D if ratio else Y])) for each in pooled)
        return later / (earlier + later) if later else 0.0
