"""Precision, recall, reciprocal rank, average precision and nDCG, as trec_eval defines them.

Each gives a value for every topic at once. Topics are numbered from 0, and positions from 1.
"""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts

_ALIASES = {"p": "precision", "r": "recall", "rr": "mrr", "ap": "map"}


@dataclass(frozen=True)
class Ranking:
    """Where a run puts its judged documents, with each topic's rows together and in order."""

    lengths: Ints
    """How many documents each topic ranks, judged or not."""
    topics: Ints
    positions: Ints
    grades: Floats

    def where(self, rows: Flags) -> "Ranking":
        return Ranking(self.lengths, self.topics[rows], self.positions[rows], self.grades[rows])

    def top(self, k: int | None) -> "Ranking":
        return self.where(self.positions <= k) if k else self

    def totals(self, values: Floats | None = None) -> Floats:
        """Each topic's sum of these values, or its number of rows."""
        return np.bincount(self.topics, values, len(self.lengths)).astype(np.float64)


@dataclass(frozen=True)
class Judgements:
    """Every grade and its topic, in any order."""

    topic_count: int
    topics: Ints
    grades: Floats

    def relevant(self, level: float) -> Ints:
        return np.bincount(self.topics[self.grades >= level], minlength=self.topic_count)

    @cached_property
    def ideal(self) -> Ranking:
        order = np.lexsort((-self.grades, self.topics))
        topics = self.topics[order]
        lengths = np.bincount(topics, minlength=self.topic_count)
        return Ranking(lengths, topics, numbered(topics), self.grades[order])


@dataclass(frozen=True)
class Metric:
    """Only the first `k` documents count. One is relevant if its grade is at least `level`, above 0."""

    kind: str
    k: int | None = None
    level: float = 1

    @classmethod
    def named(cls, name: str, level: float = 1) -> "Metric":
        if parts := re.fullmatch(r"([a-z]+)(?:@([1-9][0-9]{0,6}))?", name.lower()):
            kind, k = _ALIASES.get(parts[1], parts[1]), int(parts[2]) if parts[2] else None
            if kind in ("ndcg", "mrr", "map", "judged") or (k and kind in ("precision", "recall")):
                return cls(kind, k, level)
        raise InvalidInput(
            f"--metric is {show(name)}. Give precision@K, recall@K, or ndcg, mrr, map or judged with or"
            " without @K."
        )

    @property
    def judged(self) -> "Metric":
        """The share of the documents that count for this metric which have a grade."""
        return Metric("judged", self.k)

    def __str__(self) -> str:
        return f"{self.kind}@{self.k}" if self.k else self.kind

    def hits(self, ranking: Ranking) -> Ranking:
        """The relevant documents that count."""
        return ranking.where(ranking.grades >= self.level).top(self.k)

    def of(self, ranking: Ranking, judgements: Judgements) -> Floats:
        top = ranking.top(self.k)
        if self.kind == "judged":
            return _share(top.totals(), np.minimum(top.lengths, self.k) if self.k else top.lengths)
        if self.kind == "ndcg":
            return _share(_dcg(top), _dcg(judgements.ideal.top(self.k)))
        hits = self.hits(top)
        match self.kind:
            case "precision" if self.k:
                return hits.totals() / self.k
            case "recall":
                return _share(hits.totals(), judgements.relevant(self.level))
            case "mrr":
                return hits.totals((numbered(hits.topics) == 1) / hits.positions)
        return _share(hits.totals(numbered(hits.topics) / hits.positions), judgements.relevant(self.level))


def numbered(topics: Ints) -> Ints:
    """1, 2, 3 and so on within each topic, whose rows are together."""
    starts = run_starts(topics)
    return np.arange(1, len(topics) + 1) - np.repeat(starts, run_lengths(starts, len(topics)))


def discount(positions: Floats | Ints) -> Floats:
    return np.asarray(1 / np.log2(positions + 1))


def _dcg(ranking: Ranking) -> Floats:
    """The gain is the grade, and a negative grade counts as 0."""
    return ranking.totals(np.maximum(ranking.grades, 0) * discount(ranking.positions))


def _share(part: Floats, whole: Floats | Ints) -> Floats:
    return part / np.where(whole > 0, whole, 1)
