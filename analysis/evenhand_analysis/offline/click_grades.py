"""Grades from clicks: each pair's clicks per examination, shrunk by empirical Bayes."""

from typing import NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.offline.click_counts import ClickCounts, numbered, one_of_each, sums

TOP_GRADE = 3
_TOP_QUANTILE = 0.99
"""The top grade is not the highest rate, since one extreme pair would then push all others towards 0."""
_LEAST_SPREAD = 0.1
_QUERY_CLICKS, _KIND_CLICKS = 1, 4
"""Added to a group's clicks and to those expected of it, so that a small group's factor stays near 1."""
_ROUNDS = 10


class Grades(NamedTuple):
    pairs: Ints
    """Ascending."""
    grades: Floats
    errors: Floats
    """A row for each grade: its correction and its curve error, as a `ClickGrade` has them."""
    own: Floats
    """The share of each grade that rests on the pair's own clicks."""
    top_rate: float


def grade(counts: ClickCounts, examination: Floats, curve_error: Floats) -> Grades:
    """In proportion to each pair's clicks per examination. Some row must have a click."""
    pair = numbered(counts.pair)
    rows = one_of_each(pair)
    clicks, examinations = sums(pair, counts.clicks), sums(pair, counts.impressions * examination)
    groupings = (numbered(counts.query[rows]), _QUERY_CLICKS), (_kinds(counts, pair, rows), _KIND_CLICKS)
    rates, own = _posterior(clicks, examinations, groupings)
    top = float(np.quantile(rates, _TOP_QUANTILE, method="higher"))
    grades = np.round(TOP_GRADE * np.minimum(rates / top, 1), 4)
    unshrunk = TOP_GRADE * clicks / examinations / top
    steeper = unshrunk * sums(pair, counts.impressions * examination * curve_error) / examinations
    errors = np.column_stack([unshrunk - grades, steeper]).round(4)
    return Grades(counts.pair[rows], grades, errors, own, top)


def _kinds(counts: ClickCounts, pair: Ints, rows: Ints) -> Ints:
    """Groups pairs by the rankers that showed them, and by how often, to a factor of two.

    What one ranker shows alone is worse than what all show. With one prior for both, a ranker with little
    traffic would have its own results flattered. Only the seldom shown are also grouped by depth, since the
    rest would then be graded by the logging ranker's opinion of them.
    """
    rankers = np.zeros(len(rows), dtype=np.int64)
    np.bitwise_or.at(rankers, pair, 1 << counts.ranker % 30)
    shown = np.bincount(pair, counts.impressions)
    share = np.minimum(shown / counts.searches()[counts.query[rows]], 1)
    rarity = np.where(share == 1, 0, 1 + np.round(-np.log2(share)).clip(0, 6)).astype(np.int64)
    rank = 1 + np.bincount(pair, counts.impressions * (counts.position - counts.position.min())) / shown
    depth = np.where(rarity > 2, np.round(np.log2(1 + rank)), 0).astype(np.int64)
    return numbered(rankers, rarity, depth)


def _posterior(
    clicks: Floats, examinations: Floats, groupings: tuple[tuple[Ints, int], ...]
) -> tuple[Floats, Floats]:
    """Clicks are Poisson, and rates are gamma about a product of one factor for each grouping."""
    prior, spread = np.full(len(clicks), clicks.sum() / examinations.sum()), 1.0
    factors = [np.ones(len(clicks)) for _ in groupings]
    for _ in range(_ROUNDS):
        for index, (group, added) in enumerate(groupings):
            damping = 1 / (1 + spread * prior * examinations)
            prior *= (clicks @ damping) / (prior * examinations @ damping)
            prior /= factors[index]
            found, expected = (
                np.bincount(group, each * damping) + added for each in (clicks, prior * examinations)
            )
            factors[index] = (found / expected)[group]
            prior *= factors[index]
        expected = prior * examinations
        weights = (1 + spread * expected) ** -2
        excess = ((clicks - expected) ** 2 - clicks) @ weights
        spread = max(float(excess / (expected**2 @ weights)), _LEAST_SPREAD)
    own = 1 - 1 / (1 + spread * prior * examinations)
    return own * clicks / examinations + (1 - own) * prior, own
