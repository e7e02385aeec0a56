"""How much of a catalogue each arm's units reach, and how evenly, among the same number of units."""

from dataclasses import dataclass, field

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints

MAX_UNITS = 500_000
"""Of each arm, at most this many units are compared."""


@dataclass(frozen=True)
class Reach:
    """One arm's. Each variance is the jackknife's, over units."""

    items: float = 0.0
    """The distinct items that any of its units has."""
    items_variance: float = 0.0
    evenness: float = 0.0
    """One less the Gini coefficient of the items' numbers of units, over the whole catalogue."""
    evenness_variance: float = 0.0
    active_units: int = 0
    """Those with any item."""


@dataclass(frozen=True)
class Catalogue:
    units: int = 0
    """In each arm."""
    items: int = 0
    """The distinct items of all arms together."""
    arms: dict[str, Reach] = field(default_factory=dict)


def catalogue_of(units: int, pairs: dict[str, tuple[Ints, Ints]]) -> Catalogue:
    """`pairs` has, by arm, the unit and the item of each distinct pair among its `units` units."""
    size = len(np.unique(np.concatenate([items for _, items in pairs.values()])))
    return Catalogue(units, size, {arm: _reach(units, size, *own) for arm, own in pairs.items()})


def _reach(units: int, size: int, unit_keys: Ints, item_keys: Ints) -> Reach:
    if not len(item_keys):
        return Reach()
    _, unit = np.unique(unit_keys, return_inverse=True)
    _, item, counts = np.unique(item_keys, return_inverse=True, return_counts=True)

    def variance(loss_by_item: Floats) -> float:
        """Leaving a unit out takes the loss of each of its items."""
        losses = np.bincount(unit, loss_by_item[item], units)
        return float(units * losses.var())

    # The Gini coefficient is 1 − Σᵢⱼ min(cᵢ, cⱼ) / (size · Σc), and items that the arm lacks add nothing.
    ordered, total = np.sort(counts), float(counts.sum())
    overlap = float(ordered @ (2 * np.arange(len(ordered), 0, -1) - 1.0))
    at_least = len(ordered) - np.searchsorted(ordered, counts)
    evenness_loss = (2 * at_least - 1 - overlap / total) / (size * total)
    return Reach(
        items=len(counts),
        items_variance=variance((counts == 1).astype(float)),
        evenness=overlap / (size * total),
        evenness_variance=variance(evenness_loss),
        active_units=int(unit.max()) + 1,
    )
