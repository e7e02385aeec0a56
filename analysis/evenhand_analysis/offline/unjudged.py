"""How far documents that have no grade could move the difference between two runs.

Scoring counts them as irrelevant, which favours the run that the labels were made for.
"""

from dataclasses import dataclass

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.offline.ranking_metrics import Judgements, Metric, Ranking


@dataclass(frozen=True)
class Unjudged:
    """Each unjudged document that counts for a metric in either arm, once for its topic."""

    topics: Ints
    positions: Floats
    """A row for the control and one for the treatment, with infinity where it does not count."""


def difference_bounds(
    metric: Metric, judgements: Judgements, arms: tuple[Ranking, Ranking], unjudged: Unjudged
) -> Floats:
    """The lowest and the highest difference of each topic, treatment minus control, as two rows.

    For each arm in turn, the top grade goes to the unjudged documents that it ranks above the other arm. As
    that can lift the other arm too, it is tried with ever fewer of them, and the extreme is kept.
    """
    top = max(judgements.grades.max(), metric.level)
    topics, positions = unjudged.topics, unjudged.positions

    def difference(chosen: Flags) -> Floats:
        filled = Judgements(
            judgements.topic_count,
            np.append(judgements.topics, topics[chosen]),
            np.append(judgements.grades, np.full(chosen.sum(), top)),
        )
        control, treatment = (
            metric.of(_with(arm, topics[chosen], places[chosen], top), filled)
            for arm, places in zip(arms, positions, strict=True)
        )
        return treatment - control

    differences = [difference(np.zeros(len(topics), dtype=bool))]
    for ours, theirs in (positions, positions[::-1]):
        above, alone = ours < theirs, np.isinf(theirs)
        choices = [above, alone, _first(topics, np.where(above, 1 / theirs - 1 / ours, 0))]
        differences += [difference(chosen) for chosen in choices if chosen.any()]
    return np.array([np.min(differences, axis=0), np.max(differences, axis=0)])


def _first(topics: Ints, keys: Floats) -> Flags:
    """The rows with their topic's lowest key, if that is negative."""
    lowest = np.zeros(topics.max(initial=0) + 1)
    np.minimum.at(lowest, topics, keys)
    return np.asarray((keys < 0) & (keys == lowest[topics]))


def _with(ranking: Ranking, topics: Ints, places: Floats, grade: float) -> Ranking:
    ranked = np.isfinite(places)
    topics = np.append(ranking.topics, topics[ranked])
    positions = np.append(ranking.positions, places[ranked].astype(np.int64))
    grades = np.append(ranking.grades, np.full(ranked.sum(), grade))
    order = np.argsort(topics * (positions.max(initial=0) + 1) + positions)
    return Ranking(ranking.lengths, topics[order], positions[order], grades[order])
