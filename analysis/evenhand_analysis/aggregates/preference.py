"""The sufficient statistics of an interleaving: its units' credited clicks, coins and list lengths."""

from dataclasses import dataclass, field

import numpy as np

from evenhand.config.metrics import DEFAULT_CAP
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.aggregates.moments import WIDTH, Moments, sum_moments

PREFERENCE_WIDTH = WIDTH + 11


@dataclass(frozen=True)
class Preference:
    sums: Floats = field(default_factory=lambda: np.zeros(PREFERENCE_WIDTH))
    """`Moments.sums`; the pairs of counts below, each with the control's first; and `short_squares`."""

    def __add__(self, other: "Preference") -> "Preference":
        return Preference(self.sums + other.sums)

    @property
    def moments(self) -> Moments:
        """Over the units with a credited click: Y is the treatment's less the control's, and D is both."""
        return Moments(self.sums[:WIDTH])

    @property
    def clicks(self) -> tuple[int, int]:
        """Credited to each ranker, uncapped."""
        return self._pair(0)

    @property
    def preferring(self) -> tuple[int, int]:
        """The units that clicked more of each ranker's items. The rest of `moments.units` are tied."""
        return self._pair(1)

    @property
    def coins(self) -> tuple[int, int]:
        """The requests in which each ranker went first."""
        return self._pair(2)

    @property
    def empty_lists(self) -> tuple[int, int]:
        """The pages for which each ranker gave nothing."""
        return self._pair(3)

    @property
    def short_lists(self) -> tuple[int, int]:
        """The pages for which each gave nothing, or fewer items than the other."""
        return self._pair(4)

    @property
    def short_squares(self) -> float:
        """The sum over units of the squared difference between the rankers' short lists."""
        return float(self.sums[-1])

    def _pair(self, index: int) -> tuple[int, int]:
        control, treatment = self.sums[WIDTH + 2 * index :][:2].tolist()
        return round(control), round(treatment)


def sum_preferences(groups: Ints, group_count: int, clicks: Floats, pages: Floats) -> Floats:
    """A row of `Preference.sums` for each of the sorted groups.

    Both have a row a unit. `clicks` has a column an arm, and `pages` has such a pair for each of coins,
    empty lists and short lists. A unit weighs as at most DEFAULT_CAP clicks.
    """
    control, treatment = clicks.T
    clicked = np.flatnonzero(control + treatment)
    both = (control + treatment)[clicked]
    weight, zeros = np.minimum(1.0, DEFAULT_CAP / both), np.zeros(len(clicked))
    variables = [(treatment - control)[clicked] * weight, both * weight, zeros, zeros, zeros]
    short_squares = (pages[:, 5] - pages[:, 4]) ** 2
    counts = (control, treatment, control > treatment, treatment > control, *pages.T, short_squares)
    moments = sum_moments(groups[clicked], group_count, variables, weight < 1)
    return np.column_stack([moments, *(np.bincount(groups, count, group_count) for count in counts)])
