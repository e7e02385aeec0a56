"""Two arms' scores on the same inputs. Ties are kept: they are evidence of no difference."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenhand_analysis.arrays import Floats, Ints
from evenhand_analysis.estimates import Effect
from evenhand_analysis.offline.bootstrap import resampled_totals
from evenhand_analysis.offline.model import Agreement, PairedFigures, PairedOutcome
from evenhand_analysis.offline.policy_sums import Spread
from evenhand_analysis.sequential import ALPHA, POWER, critical_z, normal_quantile

TIE = 1e-9
MIN_NON_TIES = 20


@dataclass(frozen=True)
class Pairs:
    """A score an input, higher being better, or NaN where an arm has none. At least one input has both."""

    control: Floats
    treatment: Floats
    units: Ints | None = None
    """Whose input each is, where that repeats."""
    agreement: Agreement | None = None


def signs(differences: Floats) -> Ints:
    return (differences > TIE).astype(np.int64) - (differences < -TIE)


def tally(differences: Floats) -> tuple[int, int, int]:
    """Wins, losses and ties."""
    losses, ties, wins = np.bincount(signs(differences) + 1, minlength=3).tolist()
    return wins, losses, ties


def sign_test(wins: int, losses: int) -> float:
    """The exact two-sided binomial p-value."""
    n, k = wins + losses, min(wins, losses)
    log_last = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) - n * math.log(2)
    steps = np.arange(k)
    tail = math.exp(log_last) * (1 + float(np.cumprod((k - steps) / (n - k + 1 + steps)).sum()))
    return min(1.0, max(2 * tail, sys.float_info.min))


def needed_pairs(sd: float, effect: float) -> int:
    return math.ceil(((critical_z(ALPHA) + normal_quantile(POWER)) * sd / effect) ** 2)


def compare_pairs(
    pairs: Pairs,
    min_effect: float | None = None,
    seed: int = 0,
    advance: Callable[[int], None] = lambda _: None,
) -> PairedFigures:
    lacking = {"control": np.isnan(pairs.control), "treatment": np.isnan(pairs.treatment)}
    kept = ~(lacking["control"] | lacking["treatment"])
    control, treatment = pairs.control[kept], pairs.treatment[kept]
    differences = treatment - control
    totals = np.array([np.ones(len(control)), control, treatment, differences])
    if pairs.units is not None:
        units = np.unique(pairs.units[kept], return_inverse=True)[1]
        totals = np.array([np.bincount(units, row) for row in totals])

    wins, losses, ties = tally(differences)
    units_won, units_lost, _ = tally(totals[3])
    p_value = sign_test(units_won, units_lost)
    figures: dict[str, Any] = {}
    if units_won + units_lost < MIN_NON_TIES:
        direction = 0 if p_value >= ALPHA else units_won - units_lost
    else:
        figures = _intervals(totals, min_effect, seed, advance)
        low, high = figures["interval"]
        direction = (low > TIE) - (high < -TIE)
    outcome: PairedOutcome = "better" if direction > 0 else "worse" if direction else "unclear"
    return PairedFigures(
        outcome=outcome,
        pairs=len(control),
        units=totals.shape[1],
        control=float(control.mean()),
        treatment=float(treatment.mean()),
        difference=float(differences.mean()),
        wins=wins,
        losses=losses,
        ties=ties,
        tie_rate=ties / len(control),
        sign_p_value=p_value,
        dropped={arm: int(missing.sum()) for arm, missing in lacking.items()},
        **figures,
    )


def _intervals(
    totals: Floats, min_effect: float | None, seed: int, advance: Callable[[int], None]
) -> dict[str, Any]:
    """`totals` are each unit's inputs, control scores, treatment scores and differences."""
    sizes, differences = totals[0], totals[3]
    if (sizes == sizes[0]).all():
        means = resampled_totals(differences, seed, advance) / sizes.sum()
    else:
        both = resampled_totals(differences + 1j * sizes, seed, advance)
        means = both.real / both.imag
    spread = Spread.of(totals)
    control, treatment, paired = (spread.ratio((row, 0)) for row in (1, 2, 3))
    unpaired = Effect(paired.estimate, math.hypot(control.se, treatment.se))
    # Where units repeat, this is the deviation of independent pairs that would be as precise.
    sd = paired.se * math.sqrt(sizes.sum())
    effect = min_effect or abs(paired.estimate)
    sizable = sd > TIE and effect >= TIE
    return {
        "interval": tuple(np.quantile(means, [ALPHA / 2, 1 - ALPHA / 2]).tolist()),
        "unpaired_interval": unpaired.interval(critical_z(ALPHA)),
        "sd": sd,
        "pairing_gain": (unpaired.se / paired.se) ** 2 if sd > TIE else None,
        "needed_pairs": needed_pairs(sd, effect) if sizable else None,
        "needed_for": effect if sizable else None,
        "illustrative": sizable and min_effect is None,
    }
