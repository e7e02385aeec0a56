"""The position bias that a log identifies, by intervention harvesting (Agarwal et al. 2019)."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.offline.click_counts import ClickCounts, numbered, one_of_each, sums
from evenhand_analysis.offline.harvesting import Equations, Solution, Z

Variation = Literal["between_rankers", "checked", "confounded"]
"""Whether rankers kept each pair in place, moved it harmlessly, or moved it untrustworthily."""

MAX_POSITIONS = 100
MAX_MARGIN = 1.5
"""A position is identified if its 95% interval is within this factor of the estimate."""

_OWN_MARGIN = 1.2
"""A position that is known less well than this is interpolated, if it lies between required knots."""
_KNOT_RATIO = 2.5
"""Each required knot is about this many times as deep as the last, at most: 1, 2, 5 and 10 of ten."""
_STEADY = 0.98
"""Rankers are steady if two impressions of a pair by one of them have the same position this often."""
_ALWAYS = 0.9
_TILT_Z, _NEGLIGIBLE_TILT = 2.5, 0.03


class Curve(NamedTuple):
    positions: Ints
    examination: Floats
    """Relative to the first of the positions."""
    margin: Floats
    """The factor by which the 95% interval reaches either way."""
    interpolated: Flags
    error: Floats
    """How far the logarithm of each falls if the curve is one standard error steeper."""


class Harvest(NamedTuple):
    curve: Curve | None
    """As deep as the log identifies it. None if that is not even two positions."""
    variation: Variation


def harvest(counts: ClickCounts) -> Harvest:
    """Compares rankers. It adds a ranker's own changes of position only if that comparison bears them out."""
    counts = counts[np.argsort(numbered(counts.pair, counts.block, counts.ranker), kind="stable")]
    starts = run_starts(counts.pair, counts.block, counts.ranker)
    lengths = run_lengths(starts, len(counts.pair))
    shown = np.add.reduceat(counts.impressions, starts)
    repeated = shown > 1
    alike = np.add.reduceat(counts.impressions * (counts.impressions - 1), starts) / np.maximum(
        shown * (shown - 1), 1
    )
    if not repeated.any() or alike[repeated].mean() >= _STEADY:
        return Harvest(_curve(counts), "between_rankers")
    # One impression cannot tell where a ranker usually puts a pair.
    pooled, between = harvest_all(counts), counts[np.repeat(repeated, lengths)]
    if pooled and _is_borne_out(pooled, between):
        return Harvest(pooled, "checked")
    # A pair that often falls off the page is shown only to the users who like it most.
    lists = counts[starts]
    index = numbered(lists.query, lists.block, lists.ranker)
    searches = np.zeros(index.max() + 1)
    np.maximum.at(searches, index, shown)
    reliable = (shown >= _ALWAYS * searches[index]) | (shown >= 10) & (alike >= _ALWAYS)
    return Harvest(_curve(counts[np.repeat(repeated & reliable, lengths)]), "confounded")


def harvest_all(counts: ClickCounts) -> Curve | None:
    """From every change of a pair's position within a block, whatever caused it."""
    index = numbered(counts.pair, counts.block, counts.position)
    cells = counts[one_of_each(index)]
    impressions, clicks = sums(index, counts.impressions), sums(index, counts.clicks)
    return _curve(replace(cells, ranker=cells.position, impressions=impressions, clicks=clicks))


def _is_borne_out(curve: Curve, counts: ClickCounts) -> bool:
    """Whether comparing rankers measures the curve's steepness well, and finds it no different."""
    counts = _interventions(counts[np.isin(counts.position, curve.positions)])
    tilt, se = Equations(counts, curve.positions).tilt(1 / curve.examination)
    return Z * se <= np.log(MAX_MARGIN) and abs(tilt) <= max(_TILT_Z * se, _NEGLIGIBLE_TILT)


def _curve(counts: ClickCounts) -> Curve | None:
    positions = np.unique(counts.position)[:MAX_POSITIONS]
    while len(positions) > 1:
        counts = _interventions(counts[np.isin(counts.position, positions)])
        equations = Equations(counts, positions)
        if not (linked := equations.linked()).all():
            positions = positions[linked]
            continue
        coarse = equations.solve(_required_knots(len(positions)))
        margins = coarse.margins(coarse.anchor)
        if margins.max() <= MAX_MARGIN:
            fine = _refined(equations, coarse)
            return Curve(
                positions, fine.weights[0] / fine.weights, fine.margins(0), ~fine.knots, _steeper(fine)
            )
        positions = positions[: -max(int((margins > MAX_MARGIN).sum()) // 3, 1)]
    return None


def _steeper(solution: Solution) -> Floats:
    """The error of each weight that goes with one standard error in their slope, on logarithmic axes."""
    depth = np.log(np.arange(1, len(solution.weights) + 1))
    depth -= depth.mean()
    along = solution.covariance @ depth
    errors: Floats = (along - along[0]) / np.sqrt(np.maximum(depth @ along, np.finfo(float).tiny))
    return errors


def _required_knots(size: int) -> Flags:
    count = int(np.ceil(np.log(size) / np.log(_KNOT_RATIO))) + 1
    return np.isin(np.arange(1, size + 1), np.geomspace(1, size, count).round())


def _refined(equations: Equations, coarse: Solution) -> Solution:
    """With a knot at each further position that the log pins down by itself."""
    knots = np.ones_like(coarse.knots)
    while len(optional := np.flatnonzero(knots & ~coarse.knots)):
        fine = equations.solve(knots, coarse.weights)
        margins = fine.margins(fine.anchor)
        vague = int((margins[optional] > _OWN_MARGIN).sum())
        if not vague and margins.max() <= MAX_MARGIN:
            return fine
        # The vaguest knots blur the others, so only half of them go at a time.
        knots[optional[np.argsort(margins[optional], kind="stable")[-max(vague // 2, 1) :]]] = False
    return coarse


def _interventions(counts: ClickCounts) -> ClickCounts:
    """The pairs that had a click, two rankers and two positions within a block. No other has any weight."""
    starts = run_starts(counts.pair, counts.block)
    useful = np.add.reduceat(counts.clicks, starts) > 0
    for column in (counts.ranker, counts.position):
        useful &= np.minimum.reduceat(column, starts) < np.maximum.reduceat(column, starts)
    return counts[np.repeat(useful, run_lengths(starts, len(counts.pair)))]
