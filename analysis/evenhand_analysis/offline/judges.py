"""Several judges of the same inputs: their mean scores, and how far they agree."""

from collections.abc import Sequence

import numpy as np

from evenhand_analysis import words
from evenhand_analysis.arrays import Floats, Ints
from evenhand_analysis.offline.model import Agreement, JudgeResult
from evenhand_analysis.offline.paired import Pairs, signs, tally

_WEAK_ALPHA = 2 / 3


def pool_judges(rows: Pairs, inputs: Ints, judges: Ints, names: Sequence[str]) -> Pairs:
    """`rows` has a pair for each input and judge. The result has one an input, so judges add no sample."""
    _, first, inputs = np.unique(inputs, return_index=True, return_inverse=True)
    differences = rows.treatment - rows.control
    both = ~np.isnan(differences)
    counts = np.bincount(inputs, both)

    def pooled(scores: Floats) -> Floats:
        # A judge who scored one arm alone would tilt the pair, so counts only if nobody scored both.
        used = np.where(counts[inputs] > 0, both, ~np.isnan(scores))
        with np.errstate(invalid="ignore"):
            return np.bincount(inputs, np.where(used, scores, 0)) / np.bincount(inputs, used)

    control, treatment = pooled(rows.control), pooled(rows.treatment)
    split = (counts == 0) & ~np.isnan(control + treatment)
    control[split] = treatment[split] = np.nan
    agreement = _agreement(differences[both], inputs[both], judges[both], names)
    return Pairs(control, treatment, None if rows.units is None else rows.units[first], agreement)


def _agreement(differences: Floats, inputs: Ints, judges: Ints, names: Sequence[str]) -> Agreement:
    order = np.argsort(judges, kind="stable")
    present, starts = np.unique(judges[order], return_index=True)
    results = {}
    for judge, own in zip(present, np.split(differences[order], starts[1:]), strict=True):
        wins, losses, ties = tally(own)
        results[names[judge]] = JudgeResult(difference=own.mean(), wins=wins, losses=losses, ties=ties)

    votes = np.bincount(3 * inputs + signs(differences) + 1, minlength=3 * (inputs.max() + 1)).reshape(-1, 3)
    votes = votes[votes.sum(axis=1) > 1]
    if not len(votes):
        summary = "No input has two judges, so their agreement is unknown."
        return Agreement(inputs=0, share=None, alpha=None, summary=summary, judges=results)
    total, overall = votes.sum(), votes.sum(axis=0)
    share = float(((votes * (votes - 1)).sum(axis=1) / (votes.sum(axis=1) - 1)).sum() / total)
    chance = float((overall * (overall - 1)).sum() / (total * (total - 1)))
    alpha = (share - chance) / (1 - chance) if chance < 1 else None
    summary = f"Two judges agree on win, loss or tie {share:.0%} of the time"
    summary += f", over {words.count(len(votes), 'input')}."
    if alpha is not None:
        weak = ", which is weak: the result may depend on who judges" if alpha < _WEAK_ALPHA else ""
        summary += f" Krippendorff's alpha is {alpha:.2f}{weak}."
    return Agreement(inputs=len(votes), share=share, alpha=alpha, summary=summary, judges=results)
