"""A run's relevance, from trec_eval's own code by way of ir-measures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import ir_measures

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis import formatting
from evenhand_analysis.offline.model import ScoreReport
from evenhand_service.offline import Progress, silent, trec

DEFAULT_METRICS = ("ndcg@10", "precision@10", "recall@100", "mrr")
_FAMILIES = {"ndcg": "nDCG", "precision": "P", "p": "P", "recall": "R", "r": "R"}
_FAMILIES |= {"mrr": "RR", "rr": "RR", "map": "AP", "ap": "AP"}
_TOPICS_NAMED = 5


@dataclass(frozen=True)
class _Metric:
    measure: Any
    floor: float = 0.0
    """trec_eval has no cut for the reciprocal rank: a value under 1/k becomes 0 instead."""


class Scorer:
    """Scores runs against one set of judgements."""

    def __init__(
        self, qrels: trec.File, metrics: Sequence[str], relevance_level: int, progress: Progress
    ) -> None:
        if not 1 <= relevance_level <= trec.MAX_GRADE:
            raise InvalidInput(f"--relevance-level is {relevance_level}. Give 1 to {trec.MAX_GRADE}.")
        self._metrics = {name: _metric(name, relevance_level) for name in metrics}
        self._qrels, self._progress = qrels, progress
        # A negative grade scores as 0 does, and the C code misbehaves on a topic that has only those.
        grades = {
            topic: {document: max(int(grade), 0) for document, grade in documents.items()}
            for topic, documents in trec.read(qrels, trec.QRELS, progress).items()
        }
        self.topics = sorted(grades)
        measures = list({metric.measure for metric in self._metrics.values()})
        self._evaluator = ir_measures.pytrec_eval.evaluator(measures, grades)

    def score(self, run: trec.File, skip_missing: bool) -> ScoreReport:
        ranked = trec.read(run, trec.RUN, self._progress)
        missing = [topic for topic in self.topics if topic not in ranked]
        if len(missing) == len(self.topics):
            raise InvalidInput(
                f"{run} and {self._qrels} share no topic: one has {show(min(ranked))}, and the other"
                f" {show(self.topics[0])}. Give the judgements that were made for this run's topics."
            )
        self._progress("Scoring", None)
        values = {(each.query_id, each.measure): each.value for each in self._evaluator.iter_calc(ranked)}
        per_topic = {
            topic: {
                name: value if (value := values[topic, metric.measure]) >= metric.floor else 0.0
                for name, metric in self._metrics.items()
            }
            for topic in self.topics
            if topic in ranked or not skip_missing
        }
        unjudged = sorted(ranked.keys() - self.topics)
        notes = []
        if missing:
            fate = "left out" if skip_missing else "scored 0 (--skip-missing leaves them out)"
            notes.append(f"Judged topics that {run} lacks are {fate}: {_some(missing)}.")
        if unjudged:
            notes.append(f"Topics of {run} that have no judgements are left out: {_some(unjudged)}.")
        return ScoreReport(
            run=str(run),
            scores={name: fmean(each[name] for each in per_topic.values()) for name in self._metrics},
            per_topic=per_topic,
            missing_topics=missing,
            unjudged_topics=unjudged,
            notes=notes,
        )


def score_run(
    qrels: trec.File,
    run: trec.File,
    metrics: Sequence[str] = DEFAULT_METRICS,
    *,
    relevance_level: int = 1,
    skip_missing: bool = False,
    progress: Progress = silent,
) -> ScoreReport:
    """Score a run as `trec_eval -c` does: a judged topic that the run lacks scores 0, unless `skip_missing`.

    `metrics` are `precision@K`, `recall@K`, and `ndcg`, `mrr` and `map` with or without `@K`. All but nDCG
    count a grade of at least `relevance_level` as relevant.
    """
    return Scorer(qrels, metrics, relevance_level, progress).score(run, skip_missing)


def _metric(name: str, relevance_level: int) -> _Metric:
    match = re.fullmatch(r"([a-z]+)(?:@([1-9][0-9]{0,6}))?", name.lower())
    family = _FAMILIES.get(match[1]) if match else None
    if not match or not family or (family in ("P", "R") and not match[2]):
        raise InvalidInput(
            f"--metric is {show(name)}. Give precision@K, recall@K, or ndcg, mrr or map with or without @K."
        )
    measure = getattr(ir_measures, family)
    measure = measure if family == "nDCG" else measure(rel=relevance_level)
    if not match[2]:
        return _Metric(measure)
    return _Metric(measure, 1 / int(match[2])) if family == "RR" else _Metric(measure @ int(match[2]))


def _some(topics: Sequence[str]) -> str:
    more = [f"{len(topics) - _TOPICS_NAMED:,} more"] if topics[_TOPICS_NAMED:] else []
    return formatting.listed([*topics[:_TOPICS_NAMED], *more])
