"""Pooling the scores of several relevance judges, and their agreement (Krippendorff's alpha)."""

from collections.abc import Sequence

import numpy as np

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.offline.model import Agreement, JudgeResult
from evenhand_analysis.offline.paired import EmptyScores, Judging, Pairs, count_outcomes, empty_scores, signs

_WEAK_ALPHA = 2 / 3
_MAX_ITERATIONS = 500


def pool_judges(rows: Pairs, inputs: Ints, judges: Ints, names: Sequence[str]) -> Pairs:
    """Averages each input's judges into one pair, so that more judges do not inflate the sample size.

    Only rows with both scores count, because a lone score would bias its pair by the judge's severity.
    """
    _, first, inputs = np.unique(inputs, return_index=True, return_inverse=True)
    differences = rows.treatment - rows.control
    both = ~np.isnan(differences)
    counts = np.bincount(inputs, both)
    input_weights, row_weights = _weights(inputs, judges, both)

    def pooled(values: Floats, weights: Floats) -> Floats:
        return np.where(counts > 0, np.bincount(inputs[both], weights * values[both], len(counts)), np.nan)

    results, p_values = {}, []
    order = np.argsort(judges, kind="stable")
    present, starts = np.unique(judges[order], return_index=True)
    for judge, judged in zip(present, np.split(order, starts[1:]), strict=True):
        scored = differences[judged][both[judged]]
        empty = empty_scores(Pairs(rows.control[judged], rows.treatment[judged]))
        wins, losses, ties = count_outcomes(scored)
        results[names[judge]] = JudgeResult(
            difference=scored.mean() if len(scored) else None,
            wins=wins,
            losses=losses,
            ties=ties,
            dropped=empty.counts,
        )
        p_values.append(empty.imbalance_p_value)

    overall = empty_scores(rows)
    judging = Judging(
        agreement=_agreement(differences[both], inputs[both], results),
        empty=EmptyScores(
            overall.counts,
            min(overall.imbalance_p_value, len(p_values) * min(p_values)),
            lambda direction: pool_judges(overall.worst_case(direction), inputs, judges, names),
        ),
        weights=input_weights,
        differences=pooled(differences, 1 / counts[inputs[both]]),
    )
    control, treatment = (pooled(scores, row_weights) for scores in (rows.control, rows.treatment))
    return Pairs(control, treatment, None if rows.units is None else rows.units[first], judging)


def _weights(inputs: Ints, judges: Ints, both: Flags) -> tuple[Floats, Floats]:
    """Calibration weights: each judge gets the share of the mean that it would have with no empty score.

    Otherwise the judges who scored most would dominate. The input weights, returned first, make up for inputs
    that nobody scored. The row weights cover the rows with `both` scores and add up to 1 in each input. They
    make up for a judge's empty scores on inputs that others scored.
    """

    def shares(rows: Flags) -> Floats:
        return np.asarray(rows / np.maximum(np.bincount(inputs, rows), 1)[inputs])

    scored = shares(both)
    kept = (np.bincount(inputs, both) > 0)[inputs]
    asked = shares((np.bincount(judges, both) > 0)[judges])
    scale = np.bincount(judges, asked) / np.maximum(np.bincount(judges, asked * kept), 1e-100)
    input_weights = np.asarray(np.bincount(inputs, asked * kept * scale[judges]), dtype=float)
    wanted = np.bincount(judges, asked * input_weights[inputs])

    inputs, judges, weights = inputs[both], judges[both], scored[both]
    size, panel = input_weights[inputs], np.bincount(inputs)[inputs]
    capacity = np.bincount(judges, size)[judges]
    # Alternating projections: meet each judge's share, then restore each input's total.
    for _ in range(_MAX_ITERATIONS):
        step = (wanted - np.bincount(judges, weights * size, len(wanted)))[judges] / capacity
        step -= np.bincount(inputs, step)[inputs] / panel
        if np.abs(step).max() < 1e-12:
            break
        weights += step
    return input_weights, weights


def _agreement(differences: Floats, inputs: Ints, results: dict[str, JudgeResult]) -> Agreement:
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
    summary += f", over {formatting.count(len(votes), 'input')}."
    if alpha is not None:
        weak = ", which is weak: the result may depend on who judges" if alpha < _WEAK_ALPHA else ""
        summary += f" Krippendorff's alpha is {alpha:.2f}{weak}."
    return Agreement(inputs=len(votes), share=share, alpha=alpha, summary=summary, judges=results)
