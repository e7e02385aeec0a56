"""How far documents that have no grade could move the difference between two runs.

Scoring counts them as irrelevant, which favours the run that the labels were made for. No grades from 0 to
the top one take a topic's difference beyond these bounds. Those of precision, recall and reciprocal rank can
be reached, and those of nDCG and average precision may be a little wider.
"""

from dataclasses import dataclass

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.offline.ranking_metrics import Judgements, Metric, Ranking, discount, numbered

_CONVERGED = 1e-13


@dataclass(frozen=True)
class Unjudged:
    """Each unjudged document that counts for a metric in either arm, once for its topic."""

    topics: Ints
    """In rising order."""
    positions: Floats
    """A row for the control and one for the treatment, with infinity where it does not count."""


def difference_bounds(
    metric: Metric, judgements: Judgements, arms: tuple[Ranking, Ranking], unjudged: Unjudged
) -> Floats:
    """The lowest and the highest difference of each topic, treatment minus control, as two rows."""
    control, treatment = (
        _Arm(metric.of(arm, judgements), metric.hits(arm), positions)
        for arm, positions in zip(arms, unjudged.positions, strict=True)
    )
    behind, ahead = (
        _greatest_lead(metric, judgements, unjudged.topics, *pair)
        for pair in ((control, treatment), (treatment, control))
    )
    return np.array([-behind, ahead])


@dataclass(frozen=True)
class _Arm:
    scores: Floats
    hits: Ranking
    positions: Floats
    """Of the unjudged documents."""


def _greatest_lead(metric: Metric, judgements: Judgements, topics: Ints, ours: _Arm, theirs: _Arm) -> Floats:
    lead = ours.scores - theirs.scores
    if not len(topics):
        return lead
    if metric.kind == "ndcg":
        gains = discount(ours.positions) - discount(theirs.positions)
        return _ndcg_lead(metric, judgements, topics, _best_sums(topics, gains), lead)
    if metric.kind == "mrr":
        # A second relevant document could only help the other arm.
        our, their = (np.maximum(arm.scores[topics], 1 / arm.positions) for arm in (ours, theirs))
        return _raised(lead, topics, our - their)
    if metric.kind == "map":
        sums = _precision_sums(topics, ours, theirs)
    else:
        sums = _best_sums(topics, np.isfinite(ours.positions) * 1.0 - np.isfinite(theirs.positions))
    if metric.kind == "precision" and metric.k:
        return _raised(lead, topics, lead[topics] + sums / metric.k)
    relevant = judgements.relevant(metric.level)[topics]
    leads = (lead[topics] * relevant + sums) / (relevant + numbered(topics))
    return _raised(lead, topics, np.minimum(leads, 1))


def _ndcg_lead(metric: Metric, judgements: Judgements, topics: Ints, sums: Floats, lead: Floats) -> Floats:
    """Maximises the lead in DCG over the ideal DCG, by Dinkelbach's method for ratios.

    Both are sums over the steps between a topic's grades. At each step, they depend only on how many of the
    unjudged documents are graded above it, so that count is chosen for each step by itself.
    """
    size, ideal = judgements.topic_count, judgements.ideal.top(metric.k)
    # Each topic's steps descend from the top grade, with `above` judged documents above each.
    owners, above = np.append(np.arange(size), ideal.topics), np.append(np.zeros(size, int), ideal.positions)
    grades = np.append(np.full(size, max(judgements.grades.max(), metric.level)), ideal.grades).clip(0)
    order = np.lexsort((above, owners))
    owners, above, grades = owners[order], above[order], grades[order]
    heights = grades - np.append(np.where(owners[1:] == owners[:-1], grades[1:], 0), 0)
    owners, above, heights = (each[heights > 0] for each in (owners, above, heights))

    counts, steps = numbered(topics), numbered(owners)
    places = np.arange(1, above.max() + counts.max() + 1)
    ideals = np.append(0, np.cumsum(discount(places) * (places <= (metric.k or np.inf))))
    known = np.bincount(owners, heights * ideals[above], size)
    best = lead
    while True:
        gain, whole = lead * known, known.copy()
        for step in range(1, steps.max() + 1):
            at, height, start = steps == step, np.zeros(size), np.zeros(size, int)
            height[owners[at]], start[owners[at]] = heights[at], above[at]
            costs = ideals[start[topics] + counts] - ideals[start[topics]]
            worth = sums - best[topics] * costs
            rows = np.flatnonzero((worth > 0) & (worth == _raised(np.zeros(size), topics, worth)[topics]))
            rows = rows[numbered(topics[rows]) == 1] if len(rows) else rows
            gain[topics[rows]] += height[topics[rows]] * sums[rows]
            whole[topics[rows]] += height[topics[rows]] * costs[rows]
        previous, best = best, np.maximum(best, gain / np.where(whole > 0, whole, 1))
        if (best - previous).max() < _CONVERGED:
            return best


def _precision_sums(topics: Ints, ours: _Arm, theirs: _Arm) -> Floats:
    """At least what 1, 2, 3 and so on more relevant documents add to a lead in the sum of precisions.

    That sum has 1 / position for each relevant document, and 1 / the later position for each pair of them.
    Pairs of unjudged documents are bounded in two ways, and the lower bound is kept.
    """
    order = np.lexsort((ours.positions, topics))
    alone = (_added_precision(topics, ours) - _added_precision(topics, theirs))[order]
    our, their = ours.positions[order], theirs.positions[order]
    earlier, shared = numbered(topics) - 1, np.isfinite(their)
    earlier_shared = _running_sums(topics, shared * 1.0) - shared
    offsets = topics * (their[shared].max(initial=0) + 1)
    latest = np.maximum.accumulate(offsets + np.where(shared, their, 0)) - offsets
    cancelled = earlier_shared * np.minimum(1 / our, 1 / np.maximum(latest, their))
    return np.minimum(
        _best_sums(topics, alone + earlier / our - cancelled),
        _best_sums(topics, alone) + _running_sums(topics, earlier / our),
    )


def _added_precision(topics: Ints, arm: _Arm) -> Floats:
    """What each unjudged document would add to the arm's sum of precisions, if it alone were relevant."""
    hits, width = arm.hits, int(arm.hits.lengths.max()) + 2
    keys = hits.topics * width + hits.positions
    order = np.argsort(keys)
    first, at, end = (
        np.searchsorted(keys[order], topics * width + place)
        for place in (0, np.minimum(arm.positions, width - 1), width)
    )
    sums = np.append(0, np.cumsum(1 / hits.positions[order]))
    return np.asarray((at - first + 1) / arm.positions + sums[end] - sums[at])


def _best_sums(topics: Ints, gains: Floats) -> Floats:
    """The sums of each topic's greatest 1, 2, 3 and so on."""
    return _running_sums(topics, gains[np.lexsort((-gains, topics))])


def _running_sums(topics: Ints, values: Floats) -> Floats:
    sums = np.append(0, np.cumsum(values))
    return np.asarray(sums[1:] - sums[np.arange(1, len(sums)) - numbered(topics)])


def _raised(floors: Floats, topics: Ints, values: Floats) -> Floats:
    """The greatest of each topic's floor and its values."""
    greatest = floors.copy()
    np.maximum.at(greatest, topics, values)
    return greatest
