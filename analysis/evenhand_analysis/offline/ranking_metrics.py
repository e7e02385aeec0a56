"""Precision, recall, reciprocal rank, average precision and nDCG of one ranking, as trec_eval defines them.

Each metric takes `ranked`, the grades of the ranked documents from first to last, with 0 for an unjudged one.
`judged` holds all of the topic's grades, in any order. Only the first `k` documents count, or all of them if
`k` is None. A document is relevant if its grade is at least `level`, which is positive.
"""

import math
from collections.abc import Collection, Mapping, Sequence


def rank(scores: Mapping[str, float]) -> list[str]:
    """The documents by falling score. A tie goes to the later name, as in trec_eval."""
    return [document for _, document in sorted(zip(scores.values(), scores, strict=True), reverse=True)]


def precision(ranked: Sequence[float], k: int, level: float = 1) -> float:
    return _count_relevant(ranked[:k], level) / k


def recall(ranked: Sequence[float], judged: Collection[float], k: int | None, level: float = 1) -> float:
    return _count_relevant(ranked[:k], level) / max(_count_relevant(judged, level), 1)


def reciprocal_rank(ranked: Sequence[float], k: int | None, level: float = 1) -> float:
    return next((1 / position for position, grade in enumerate(ranked[:k], 1) if grade >= level), 0.0)


def average_precision(
    ranked: Sequence[float], judged: Collection[float], k: int | None, level: float = 1
) -> float:
    positions = [position for position, grade in enumerate(ranked[:k], 1) if grade >= level]
    total = sum(found / position for found, position in enumerate(positions, 1))
    return total / max(_count_relevant(judged, level), 1)


def ndcg(ranked: Sequence[float], judged: Collection[float], k: int | None) -> float:
    """The gain is the grade, and a negative grade counts as 0."""
    ideal = _dcg(sorted(judged, reverse=True)[:k])
    return _dcg(ranked[:k]) / ideal if ideal else 0.0


def _dcg(grades: Sequence[float]) -> float:
    return sum(grade / math.log2(position + 1) for position, grade in enumerate(grades, 1) if grade > 0)


def _count_relevant(grades: Collection[float], level: float) -> int:
    return sum(grade >= level for grade in grades)
