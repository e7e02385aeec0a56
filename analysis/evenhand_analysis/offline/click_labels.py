"""Graded labels from click counts, with a report of how they were made."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_starts
from evenhand_analysis.formatting import count, percent
from evenhand_analysis.offline.click_counts import ClickCounts, numbered, one_of_each
from evenhand_analysis.offline.click_grades import grade
from evenhand_analysis.offline.position_bias import Curve, Variation, harvest, harvest_all
from evenhand_analysis.report.model import Interval, Part

Method = Variation | Literal["all_changes", "given"]

MIN_SEARCHES = 10
_LEAST_TRAFFIC = 0.005
"""A ranker with a smaller share of a block need not have served a query."""
_LEAST_COVERED = 0.5
"""The share of the impressions that must be at positions whose bias is known."""

METHODS: dict[Method, str] = {
    "between_rankers": "position bias harvested from the differences between rankers",
    "checked": "position bias harvested from every change of position, and checked between rankers",
    "confounded": "position bias harvested only from the differences between rankers",
    "all_changes": "position bias harvested from every change of position",
    "given": "position bias as given",
}
_CAVEATS: dict[Method, str] = {
    "confounded": (
        "The rankers also move items by themselves, and the log does not show that to be harmless, so those "
        "moves were not used. If rankers are personalised, a grade reflects the users who saw the item."
    ),
    "all_changes": (
        "This assumes that positions changed for no reason that also changes clicks. If they followed the "
        "user or the season, the curve is too steep. A log that names its rankers can be checked."
    ),
}


class Unidentified(InvalidInput):
    """The log cannot tell position bias from relevance."""


class PositionBias(Part):
    position: int
    examination: float
    """Relative to the first position listed."""
    interval: Interval | None
    """95%. Null at the first position, and for a curve that was given."""
    interpolated: bool


class ClickReport(Part):
    summary: str
    method: Method
    bias: list[PositionBias]
    queries: int
    labels: int
    impressions: int
    clicks: int
    """These four count what was labelled."""
    top_rate: float
    """The click rate at the first position that earns the top grade."""
    thin_labels: int
    """Those that rest more on the prior than on their own clicks."""
    left_out: dict[str, int]
    """Impressions, or for `unmatched_clicks` clicks, by reason."""
    notes: list[str]


class Labelled(NamedTuple):
    pairs: Ints
    grades: Floats
    errors: Floats
    report: ClickReport


def label(
    counts: ClickCounts,
    *,
    randomised: bool = False,
    bias: Sequence[float] | None = None,
    min_searches: int = MIN_SEARCHES,
) -> Labelled:
    """`randomised` trusts every change of position. `bias` is a known curve, from the top position."""
    if not counts.clicks.any():
        raise InvalidInput("No impression in the log was clicked, so it says nothing about relevance.")
    method, curve = _curve(counts, randomised, bias)
    known = np.isin(counts.position, curve.positions)
    rare, one_sided = _unfit_queries(counts, min_searches)
    left_out = {"unknown_position": _total(counts.impressions[~known])}
    counts = counts[known]
    left_out |= {
        "rare_query": _total(counts.impressions[rare[counts.query]]),
        "one_ranker": _total(counts.impressions[one_sided[counts.query]]),
    }
    counts = counts[~(rare | one_sided)[counts.query]]
    if not counts.clicks.any():
        raise InvalidInput(
            f"No query with a click has been searched {count(min_searches, 'time')}"
            f"{' and served by each ranker' if one_sided.any() else ''}. "
            "Give a longer log, or lower --min-searches: 0 labels every query."
        )

    places = np.searchsorted(curve.positions, counts.position)
    pairs, grades, errors, own, top_rate = grade(counts, curve.examination[places], curve.error[places])

    queries = len(np.unique(counts.query))
    impressions, clicks, thin = _total(counts.impressions), _total(counts.clicks), _total(own < 0.5)
    notes = [_CAVEATS[method]] if method in _CAVEATS else []
    if shown := left_out["unknown_position"]:
        notes.append(f"Left out {count(shown, 'impression')} at positions whose bias is not known.")
    if rare.any():
        notes.append(f"Left out {_queries(_total(rare))} with fewer than {min_searches:,} searches.")
    if one_sided.any():
        notes.append(f"Left out {_queries(_total(one_sided))} that one of the rankers never served.")
    if thin:
        notes.append(
            f"{percent(thin / len(pairs))} of the labels rest more on the prior than on their own clicks."
        )
    report = ClickReport(
        summary=f"{count(len(pairs), 'label')} for {_queries(queries)}, from "
        f"{count(clicks, 'click')} on {count(impressions, 'impression')}, with {METHODS[method]}.",
        method=method,
        bias=[
            PositionBias(
                position=position,
                examination=value,
                interval=None if margin == 1 else (value / margin, value * margin),
                interpolated=interpolated,
            )
            for position, value, margin, interpolated in zip(
                *(each.tolist() for each in curve[:4]), strict=True
            )
        ],
        queries=queries,
        labels=len(pairs),
        impressions=impressions,
        clicks=clicks,
        top_rate=top_rate,
        thin_labels=thin,
        left_out=left_out,
        notes=[*notes, "An item with no label is unjudged, not irrelevant."],
    )
    return Labelled(pairs, grades, errors, report)


def _curve(counts: ClickCounts, randomised: bool, bias: Sequence[float] | None) -> tuple[Method, Curve]:
    first = int(counts.position.min())
    if bias is None and first == counts.position.max():
        bias = [1]
    if bias is not None:
        values = np.array(bias, dtype=float)
        positions = first + np.arange(len(values))
        return "given", Curve(
            positions,
            values / values[0],
            np.ones_like(values),
            np.zeros_like(values, bool),
            np.zeros_like(values),
        )
    method: Method
    curve, method = (harvest_all(counts), "all_changes") if randomised else harvest(counts)
    covered = counts.impressions[np.isin(counts.position, curve.positions)].sum() if curve else 0
    if curve and covered >= _LEAST_COVERED * counts.impressions.sum():
        return method, curve
    raise Unidentified(
        f"The log cannot identify position bias: {_obstacle(counts, curve, method)} Log more of an A/B test "
        "or an interleaving of two rankers, or give a known curve with --bias."
    )


def _obstacle(counts: ClickCounts, curve: Curve | None, method: Method) -> str:
    if not _varies(counts.position, counts.pair):
        return "no item was shown at two positions for the same query."
    if method != "all_changes" and not _varies(counts.ranker, counts.block):
        return "no two rankers served the same traffic on the same day." + _declaration(counts)
    if not _varies(counts.position, counts.pair, counts.block):
        return "items changed position only from one day or experiment to another." + _declaration(counts)
    if method == "confounded":
        return (
            "items mostly move within a ranker's own lists, perhaps with the user or the time, and the "
            "rankers differ too little to check that." + _declaration(counts)
        )
    if curve:
        return (
            f"it links only {count(len(curve.positions), 'position')}, from {curve.positions[0]} to "
            f"{curve.positions[-1]}. Too few clicked items moved to or from the others."
        )
    return "too few clicked items were shown at different positions for the same query."


def _declaration(counts: ClickCounts) -> str:
    """The option that might help."""
    if not _varies(counts.position, counts.pair, counts.block):
        return " If interest in the items was steady, --pool-days compares across days."
    return " If items were moved at random, say so with --randomised."


def _varies(values: Ints, *within: Ints) -> bool:
    return bool(numbered(*within, values).max() > numbered(*within).max())


def _unfit_queries(counts: ClickCounts, min_searches: int) -> tuple[Flags, Flags]:
    """By query: those with too few searches, and of the rest those that one ranker of a test never served.

    The labels of the second kind would cover the other ranker's results alone. Neither depends on clicks.
    """
    searches = counts.searches()
    rare = (searches > 0) & (searches < min_searches)
    one_sided = (searches > 0) & ~rare
    tests = _tests(counts)
    if not (tests and min_searches):
        return rare, np.zeros_like(rare)
    rows = one_of_each(numbered(counts.query, counts.ranker))
    query, ranker = counts.query[rows], counts.ranker[rows]
    for rankers in tests:
        one_sided &= np.bincount(query[np.isin(ranker, rankers)], minlength=len(rare)) < len(rankers)
    return rare, one_sided


def _tests(counts: ClickCounts) -> set[tuple[int, ...]]:
    """The sets of two or more rankers that shared a block."""
    arm = numbered(counts.block, counts.ranker)
    rows = one_of_each(arm)
    share = (
        np.bincount(arm, counts.impressions)
        / np.bincount(counts.block, counts.impressions)[counts.block[rows]]
    )
    rows = rows[share >= _LEAST_TRAFFIC]
    blocks = np.split(counts.ranker[rows], run_starts(counts.block[rows])[1:])
    return {tuple(rankers.tolist()) for rankers in blocks if len(rankers) > 1}


def _total(values: Floats | Flags) -> int:
    return int(values.sum())


def _queries(amount: int) -> str:
    return f"{amount:,} {'query' if amount == 1 else 'queries'}"
