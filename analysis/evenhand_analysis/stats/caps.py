"""The automatic cap of a sum: a high percentile of the units' sums from before the phase."""

import math
from collections.abc import Mapping

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.moments import AutomaticCap
from evenhand_analysis.aggregates.outliers import outlying, size_band

PERCENTILE = 0.999
MIN_UNITS_WITH_SUMS = 200
MAX_CAPPED_SHARE = 0.01


def automatic_cap(
    earlier: Mapping[int, Floats], units: int, elapsed_ms: int, sums: Floats
) -> AutomaticCap | None:
    """`earlier` has the sums of so many `units` over spans that end where the phase begins, by their length.

    The shortest span serves that is as long as the phase has run, and that has enough units with a sum. If
    its cap would cut over 1% of the phase's `sums`, history is too short or unlike the present, and the next
    is tried. A phase that outlasts every span gets a multiple of the longest one's cap.
    """
    sizes, longest_ms = np.abs(sums[sums != 0]), max(earlier)
    for span_ms, own in sorted(earlier.items()):
        if span_ms >= min(elapsed_ms, longest_ms) and np.count_nonzero(own) >= MIN_UNITS_WITH_SUMS:
            before, multiple = np.abs(own[own != 0]), max(1, math.ceil(elapsed_ms / span_ms))
            # A little higher, so that rounding error cannot put a sum that equals it above it.
            cap = float(np.float32(multiple * np.quantile(before, PERCENTILE) * (1 + 1e-6)))
            if np.count_nonzero(sizes > cap) <= MAX_CAPPED_SHARE * max(len(sizes), MIN_UNITS_WITH_SUMS):
                mean = np.minimum(sizes, cap).sum() / max(len(sums), 1)
                return AutomaticCap(cap, _tail(before, units, mean, cap))
    return None


def _tail(earlier: Floats, units: int, mean: float, cap: float) -> float:
    """History is scaled to the phase's capped `mean`, since the phase may be shorter, longer or busier."""
    kept = earlier[~outlying(size_band(earlier, counts=False), np.ones(len(earlier)), earlier**2)]
    cut = np.maximum(kept * (mean * units / np.minimum(kept, cap).sum()) - cap, 0)
    return float(np.float32(cut @ cut / units))
