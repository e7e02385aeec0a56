"""The estimating equations of intervention harvesting (Agarwal et al. 2019, arXiv 1812.05161).

In the position-based model, P(click) = examination(position) * attractiveness(query, item). So a click that
is weighted by 1 / examination has the same mean for a pair whichever ranker showed it. That gives one linear
equation in the weights for each position, with the ranker as the instrument: how much more often a pair's
ranker puts it at that position than the other rankers do. A ranker's own changes of position are no
instrument, because they may follow what it has learnt about the item or the user.

Where each ranker keeps a pair at one position, the solution is the maximum likelihood estimate of a Poisson
model with an effect for each pair and each position. It weighs pairs by their evidence, so uneven splits and
popular queries need no correction.
"""

from collections.abc import Iterator
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.offline.click_counts import ClickCounts

Z = NormalDist().inv_cdf(0.975)
_CHUNK_CELLS = 1 << 18
_ROUNDS = 20


class Solution(NamedTuple):
    weights: Floats
    """1 / examination, by position."""
    covariance: Floats
    """Of their logarithms. A weight with no positive solution has an infinite variance."""
    knots: Flags
    anchor: int
    """The most clicked knot, whose weight is 1."""

    def margins(self, base: int) -> Floats:
        """For each weight over the one at `base`, the factor by which its 95% interval reaches either way."""
        variances = self.covariance.diagonal() + self.covariance[base, base] - 2 * self.covariance[base]
        factors: Floats = np.exp(Z * np.sqrt(variances.clip(0, 1e4)))
        return factors


class _Terms(NamedTuple):
    """Some pairs' terms. A row is one ranker's record of one pair in one block, and a column a position."""

    starts: Ints
    """The first row of each pair in each block."""
    clicks: Floats
    elsewhere: Floats
    """Where the other rankers put the pair."""
    instrument: Floats
    own: Floats
    """What each impression added to the instrument at its own position. It is taken out again, since that
    position may depend on the user who then clicks."""


class Equations:
    """For counts at these positions alone, sorted by pair, block and ranker."""

    def __init__(self, counts: ClickCounts, positions: Ints) -> None:
        self._counts, self._positions, self._size = counts, positions, len(positions)
        self._column = np.searchsorted(positions, counts.position)
        self._clicks = np.bincount(self._column, counts.clicks, self._size)
        rows = run_starts(counts.pair, counts.block, counts.ranker)
        self._row = np.repeat(np.arange(len(rows)), run_lengths(rows, len(counts.pair)))
        self._pairs = run_starts(counts.pair, counts.block)

    def linked(self) -> Flags:
        """The most clicked set of positions in which clicked pairs lead from each to every other."""
        reach = np.eye(self._size, dtype=bool)
        for terms in self._terms(np.ones(self._size)):
            reach |= terms.elsewhere.T @ terms.clicks > 1e-12
        for _ in range(self._size.bit_length()):
            reach = reach @ reach
        mutual = reach & reach.T
        linked: Flags = mutual[np.argmax((mutual @ self._clicks) * (mutual.sum(axis=1) > 1))]
        return linked

    def solve(self, knots: Flags, start: Floats | None = None) -> Solution:
        """With weights that are linear in the position between the knots, which include both ends."""
        anchor = int(np.argmax((self._clicks + 1) * knots))
        places = self._positions[knots]
        lines = np.column_stack([np.interp(self._positions, places, each) for each in np.eye(len(places))])
        is_anchor = np.flatnonzero(knots) == anchor
        fixed, free = lines[:, is_anchor].ravel(), lines[:, ~is_anchor]
        weights = np.ones(self._size) if start is None else start
        for _ in range(_ROUNDS):
            matrix = self._matrix(weights)
            reduced = free.T @ matrix @ free
            inverse = free @ np.linalg.pinv(reduced) @ free.T
            before, weights = weights, fixed - inverse @ matrix @ fixed
            if (unsolved := (weights <= 0) | (np.linalg.matrix_rank(reduced) < len(reduced))).any():
                unsolved[anchor] = False
                return Solution(weights, np.diag(np.where(unsolved, np.inf, 0)), knots.copy(), anchor)
            if np.allclose(weights, before, rtol=1e-4, atol=0):
                break
        inverse /= weights[:, None]
        covariances = [inverse @ each @ inverse.T for each in self._variances(weights)]
        return Solution(weights, max(covariances, key=lambda each: float(each.trace())), knots.copy(), anchor)

    def tilt(self, weights: Floats) -> tuple[float, float]:
        """The log of the factor by which the equations would steepen a curve, and its standard error."""
        depth = np.log(np.arange(1, self._size + 1)) / np.log(self._size)
        equation = depth @ self._matrix(weights)
        if (slope := equation @ (weights * depth)) <= 0:
            return 0, np.inf
        variance = max(float(depth @ each @ depth) for each in self._variances(weights))
        return -(equation @ weights) / slope, variance**0.5 / slope

    def _matrix(self, weights: Floats) -> Floats:
        """Its product with the true weights has a mean of zero. Those given here only set its precision."""
        matrix = np.zeros((self._size, self._size))
        for terms in self._terms(1 / weights):
            matrix += terms.instrument.T @ terms.clicks - np.diag(terms.own @ terms.clicks)
        return matrix

    def _variances(self, weights: Floats) -> tuple[Floats, Floats]:
        """The equations' variance between pairs, and as Poisson clicks have it, for when pairs are few."""
        observed, poisson = np.zeros((2, self._size, self._size))
        for terms in self._terms(1 / weights):
            weighted = terms.clicks * weights
            scores = terms.instrument * weighted.sum(axis=1)[:, None] - terms.own[:, None] * weighted
            scores = np.add.reduceat(scores, terms.starts)
            observed += scores.T @ scores
            poisson += (terms.instrument.T * (weighted @ weights)) @ terms.instrument
        return observed, poisson

    def _terms(self, examination: Floats) -> Iterator[_Terms]:
        counts, step = self._counts, max(_CHUNK_CELLS // self._size // 2, 1)
        for index, (start, stop) in enumerate(pairwise([*self._pairs[::step], len(counts.pair)])):
            row = self._row[start:stop] - self._row[start]
            starts = row[self._pairs[index * step : (index + 1) * step] - start]
            lengths = run_lengths(starts, row[-1] + 1)
            places, clicks = np.zeros((2, row[-1] + 1, self._size))
            cells = row, self._column[start:stop]
            places[cells], clicks[cells] = counts.impressions[start:stop], counts.clicks[start:stop]
            shown, examined = places.sum(axis=1), places @ examination
            places /= shown[:, None]
            share = examined / np.repeat(np.add.reduceat(examined, starts), lengths)
            part = places * share[:, None]
            elsewhere = np.repeat(np.add.reduceat(part, starts), lengths, axis=0) - part
            precision = examined / shown
            own = np.divide(precision * (1 - share), shown - 1, out=np.zeros_like(shown), where=shown > 1)
            instrument = places * (precision * (1 - share) + own)[:, None] - elsewhere * precision[:, None]
            yield _Terms(starts, clicks, elsewhere, instrument, own)
