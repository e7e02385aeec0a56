"""The paired comparison of two arms' scores. Ties are kept, because they are evidence of no difference."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.offline.bootstrap import resampled_totals
from evenhand_analysis.offline.model import Agreement, Doubt, Judged, PairedFigures, PairedOutcome
from evenhand_analysis.offline.policy_sums import CentredMoments
from evenhand_analysis.offline.sign_flips import sign_flip_test, sign_test
from evenhand_analysis.offline.trusted import Predictions, correct
from evenhand_analysis.offline.unshrunk import Unshrunk
from evenhand_analysis.stats.estimates import Effect
from evenhand_analysis.stats.sequential import ALPHA, POWER, critical_z, normal_quantile

TIE = 1e-9
MIN_NON_TIES = 20
_OUTCOMES: dict[int, PairedOutcome] = {1: "better", -1: "worse", 0: "unclear"}


@dataclass(frozen=True)
class Pairs:
    """Each input's scores, higher being better, with NaN for an empty one. At least one input has both."""

    control: Floats
    treatment: Floats
    units: Ints | None = None
    """The unit of each input, where a unit can have several."""
    judging: "Judging | None" = None
    coverage: "Coverage | None" = None
    predictions: Predictions | None = None
    unshrunk: Unshrunk | None = None


@dataclass(frozen=True)
class Coverage:
    """How much of two runs is judged."""

    metric: str
    control: float
    treatment: float
    bounds: Floats | None
    """The lowest and the highest difference that the unjudged documents allow each input, as two rows."""


@dataclass(frozen=True)
class EmptyScores:
    counts: dict[str, int]
    imbalance_p_value: float
    """McNemar's exact test that the arms are equally likely to lack a score."""
    worst_case: Callable[[int], Pairs]
    """Fills in each lone empty score with the extreme least favourable to a direction, +1 or -1."""


@dataclass(frozen=True)
class Judging:
    """What the comparison needs to know about the judges, once their scores are pooled by input."""

    agreement: Agreement
    empty: EmptyScores
    weights: Floats
    """The calibration weight of each input."""
    differences: Floats
    """The plain mean over an input's judges, which makes it a win, a loss or a tie."""


def signs(differences: Floats) -> Ints:
    return (differences > TIE).astype(np.int64) - (differences < -TIE)


def count_outcomes(differences: Floats) -> tuple[int, int, int]:
    """Wins, losses and ties."""
    losses, ties, wins = np.bincount(signs(differences) + 1, minlength=3).tolist()
    return wins, losses, ties


def empty_scores(pairs: Pairs) -> EmptyScores:
    control, treatment = np.isnan(pairs.control), np.isnan(pairs.treatment)
    return EmptyScores(
        counts={"control": int(control.sum()), "treatment": int(treatment.sum())},
        imbalance_p_value=sign_test(int((control & ~treatment).sum()), int((treatment & ~control).sum())),
        worst_case=partial(_worst_case, pairs),
    )


def _worst_case(pairs: Pairs, direction: int) -> Pairs:
    scores = np.array([pairs.control, pairs.treatment])
    extremes = np.array([[np.nanmax(scores)], [np.nanmin(scores)]])[::direction]
    empty = np.isnan(scores)
    control, treatment = np.where(empty & ~empty.all(axis=0), extremes, scores)
    return replace(pairs, control=control, treatment=treatment, coverage=None)


def compare_pairs(
    pairs: Pairs,
    min_effect: float | None = None,
    seed: int = 0,
    advance: Callable[[int], None] = lambda _: None,
) -> PairedFigures:
    kept, judging = ~np.isnan(pairs.control + pairs.treatment), pairs.judging
    control, treatment = pairs.control[kept], pairs.treatment[kept]
    differences = treatment - control
    totals = np.array([np.ones(len(control)), control, treatment, differences])
    if judging:
        totals *= judging.weights[kept] / judging.weights[kept].mean()
    if pairs.units is not None:
        units = np.unique(pairs.units[kept], return_inverse=True)[1]
        totals = np.array([np.bincount(units, row) for row in totals])
    _, control_mean, treatment_mean, difference = (totals.sum(axis=1) / len(control)).tolist()

    wins, losses, ties = count_outcomes(judging.differences[kept] if judging else differences)
    units_won, units_lost, _ = count_outcomes(totals[3])
    p_value = sign_flip_test(totals[3][np.abs(totals[3]) > TIE], seed)
    figures: dict[str, Any] = {}
    corrected, decidable = None, True
    if pairs.predictions:
        corrected = correct(
            np.array([pairs.control, pairs.treatment]), kept, pairs.predictions, wins + losses
        )
        control_mean, treatment_mean, decidable = corrected.control, corrected.treatment, False
        if mean := corrected.difference:
            difference, p_value, decidable = mean.estimate, mean.p_value, True
            sizing = _sizing(float(differences.std(ddof=1)), difference, min_effect)
            figures = {"interval": mean.interval, **sizing}
    elif units_won + units_lost >= MIN_NON_TIES:
        figures = _intervals(totals, min_effect, seed, advance)
    if figures and figures["interval"][0] <= TIE and figures["interval"][1] >= -TIE:
        decidable = False
    direction = int(np.sign(difference)) if decidable and p_value < ALPHA else 0

    empty = judging.empty if judging else empty_scores(pairs)
    uneven, judged = empty.imbalance_p_value < ALPHA, _judged(pairs, difference)
    unshrunk = pairs.unshrunk.interval(kept) if pairs.unshrunk else None
    doubt: Doubt | None = None
    if direction:
        if corrected and not corrected.correction.representative:
            doubt = "trusted_topics"
        elif uneven and compare_pairs(empty.worst_case(direction), seed=seed).outcome != _OUTCOMES[direction]:
            doubt = "empty_scores"
        elif pairs.unshrunk and min(direction * end for end in unshrunk or [0]) <= TIE:
            doubt = "click_labels"
        elif judged and not _survives_unjudged(pairs, judged, direction, seed):
            doubt = "unjudged"
    return PairedFigures(
        outcome=_OUTCOMES[0 if doubt else direction],
        pairs=len(control),
        units=totals.shape[1],
        control=control_mean,
        treatment=treatment_mean,
        difference=difference,
        wins=wins,
        losses=losses,
        ties=ties,
        tie_rate=ties / len(control),
        p_value=p_value,
        sign_p_value=sign_test(units_won, units_lost),
        dropped=empty.counts,
        dropped_unevenly=uneven,
        withheld=bool(doubt),
        withheld_for=doubt,
        judged=judged,
        unshrunk_interval=unshrunk,
        trusted=corrected.correction if corrected else None,
        **figures,
    )


def _survives_unjudged(pairs: Pairs, judged: Judged, direction: int, seed: int) -> bool:
    """Whether the verdict is the same with every input at its least favourable bound.

    The sign of that mean is not enough, as between equal arms it is a matter of chance.
    """
    if not pairs.coverage or pairs.coverage.bounds is None or not judged.difference_range:
        return True
    if min(direction * end for end in judged.difference_range) <= TIE:
        return False
    shifts = np.nan_to_num(pairs.coverage.bounds[int(direction < 0)] - (pairs.treatment - pairs.control))
    if np.abs(shifts).max() <= TIE:
        return True
    unshrunk = pairs.unshrunk and replace(pairs.unshrunk, differences=pairs.unshrunk.differences + shifts)
    worst = replace(pairs, treatment=pairs.treatment + shifts, coverage=None, unshrunk=unshrunk)
    return compare_pairs(worst, seed=seed).outcome == _OUTCOMES[direction]


def _judged(pairs: Pairs, difference: float) -> Judged | None:
    if not (coverage := pairs.coverage):
        return None
    ends = None
    if coverage.bounds is not None:
        low, high = difference + np.nanmean(coverage.bounds - (pairs.treatment - pairs.control), axis=1)
        ends = low, high
    return Judged(
        metric=coverage.metric, control=coverage.control, treatment=coverage.treatment, difference_range=ends
    )


def _intervals(
    totals: Floats, min_effect: float | None, seed: int, advance: Callable[[int], None]
) -> dict[str, Any]:
    """`totals` are each unit's inputs, control scores, treatment scores and differences."""
    sizes, differences = totals[0], totals[3]
    resampled = resampled_totals(differences + 1j * sizes, seed, advance)
    means = resampled.real / resampled.imag
    moments = CentredMoments.of(totals)
    control, treatment, paired = (moments.ratio((row, 0)) for row in (1, 2, 3))
    unpaired = Effect(paired.estimate, math.hypot(control.se, treatment.se))
    # Where units repeat, this is the standard deviation of independent pairs with the same precision.
    sd = paired.se * math.sqrt(sizes.sum())
    return {
        "interval": tuple(np.quantile(means, [ALPHA / 2, 1 - ALPHA / 2]).tolist()),
        "unpaired_interval": unpaired.interval(critical_z(ALPHA)),
        "pairing_gain": (unpaired.se / paired.se) ** 2 if sd > TIE else None,
        **_sizing(sd, paired.estimate, min_effect),
    }


def _sizing(sd: float, difference: float, min_effect: float | None) -> dict[str, Any]:
    effect = min_effect or abs(difference)
    z_sum = critical_z(ALPHA) + normal_quantile(POWER)
    sizable = sd > TIE and effect >= TIE
    return {
        "sd": sd,
        "needed_pairs": math.ceil((z_sum * sd / effect) ** 2) if sizable else None,
        "needed_for": effect if sizable else None,
        "illustrative": sizable and min_effect is None,
    }
