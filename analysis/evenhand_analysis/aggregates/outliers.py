"""Outliers: units so far above the rest that they would swamp a metric, such as bots and shared ids.

Sums are kept by band of unit size, so that any number of outliers can be set aside. The rule reads the
arms' sums added together, and so cannot favour an arm.
"""

import math
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeVar

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.aggregates.moments import AFFECTED, CAPPED_SLOTS, ONE, OVER_CAP, SLOTS, WIDTH, D, Y

_Bands = TypeVar("_Bands", int, Ints)
_BAND_BITS = 6
BANDS = 1 << 2 * _BAND_BITS
"""A band's number holds the band of Y and the band of D."""
_EDGE = 1 - math.pi * 1e-8
"""Moves the bands' edges off round numbers, where rounding error could put a sum on either side."""
MIN_FENCE, MAX_FENCE = 32, 100
NAMING_FENCE = 8
"""A summary names candidates by this lower fence, since it may hold only some of the units."""
NEARLY_EMPTY = 0.001
"""As a share of the smaller units."""
MIN_SHARE = 0.1
"""Outliers that hold less than this share of the sum of squares do no harm, and stay in."""


def size_band(sizes: Floats | Ints, *, counts: bool) -> Ints:
    """Each band is four times as wide as the last. The first holds counts below 16, or sums near zero."""
    first = 16.0 if counts else 4.0**-10
    exponents = np.frexp(np.maximum(np.abs(sizes) * (1 / first / _EDGE), 0.5))[1]
    bands: Ints = np.minimum(exponents + 1 >> 1, (1 << _BAND_BITS) - 1)
    return bands


def unit_band(y: Floats, d: Floats, *, counts: bool) -> Ints:
    if counts and max(y.max(initial=0), d.max(initial=0)) < 16:
        return np.zeros(len(y), dtype=np.int32)
    return size_band(y, counts=counts) << _BAND_BITS | size_band(d, counts=True)


def y_band(band: _Bands) -> _Bands:
    """The part of a `unit_band` that is the size of Y."""
    return band >> _BAND_BITS


def outlying(bands: Ints, units: Floats, squares: Floats, fence: float | None = None) -> Flags:
    """Which rows hold outliers. A row has some units of one band, and the sum of their squared sizes.

    The smaller half of the units are never outliers. The outliers begin at the first further band that
    stands apart: its root mean square is over `fence` times that of the smaller units, and either the band
    before it or all from it on are nearly empty. So a heavy tail with no gap stays in. By default the
    fence grows with the number of units, as their natural maximum does.
    """
    count, total = np.bincount(bands, units).tolist(), np.bincount(bands, squares).tolist()
    everyone = sum(count)
    for band, below in enumerate(accumulate(count[:-1]), 1):
        if count[band] <= 0.5 or below <= 0.5 or 2 * below < everyone:
            continue
        limit = fence or min(max(math.sqrt(below) / 3, MIN_FENCE), MAX_FENCE)
        apart = min(count[band - 1], everyone - below) <= NEARLY_EMPTY * below
        if (apart or fence) and total[band] / count[band] > limit**2 * sum(total[:band]) / below:
            matters = fence or sum(total[band:]) > MIN_SHARE * sum(total)
            return bands >= (band if matters else len(count))
    return np.zeros(len(bands), dtype=bool)


@dataclass(frozen=True)
class MomentsBySize:
    """An arm's `Moments.sums` for one metric, split by band. A band may have several rows."""

    bands: Floats = field(default_factory=lambda: np.zeros(0))
    sums: Floats = field(default_factory=lambda: np.zeros((0, WIDTH)))
    examples: dict[str, int] = field(default_factory=dict)
    """The ids of a few of the largest units, each with its band."""

    def __post_init__(self) -> None:
        # An array with no rows loses its width in JSON.
        object.__setattr__(self, "sums", self.sums.reshape(-1, WIDTH))

    def __add__(self, other: "MomentsBySize") -> "MomentsBySize":
        return MomentsBySize(
            np.concatenate([self.bands, other.bands]),
            np.concatenate([self.sums, other.sums]),
            self.examples | other.examples,
        )

    def outlying_bands(self, *, uncapped: bool = False, fence: float | None = None) -> list[int]:
        """The bands of units that are outliers by Y or by D. Call it on the sum of all arms."""
        bands = self.bands.astype(np.int64)
        if not bands.any():
            return []
        sums = self.sums.copy()
        if uncapped:
            sums[:, CAPPED_SLOTS] += sums[:, OVER_CAP]
        by_y, by_d = np.divmod(bands, 1 << _BAND_BITS)
        found = outlying(by_y, sums[:, AFFECTED], sums[:, SLOTS[Y, Y]], fence)
        # A denominator may be zero for most units, as clicks are. Those that have one count at least 1.
        found |= outlying(by_d, np.minimum(sums[:, 0], sums[:, SLOTS[ONE, D]]), sums[:, SLOTS[D, D]], fence)
        return sorted(set(bands[found].tolist()))

    def without(self, bands: list[int]) -> Floats:
        """The other bands are summed, since subtracting a huge unit would leave only rounding error."""
        kept: Floats = self.sums[~np.isin(self.bands, bands)].sum(axis=0)
        return kept
