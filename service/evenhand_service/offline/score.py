"""`evenhand offline score`: a run's ranking metrics against relevance judgements (qrels)."""

import re
from collections.abc import Callable, Collection, Sequence
from statistics import fmean

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis import formatting
from evenhand_analysis.offline import ranking_metrics
from evenhand_analysis.offline.model import ScoreReport
from evenhand_service.offline import Progress, silent, trec

DEFAULT_METRICS = ("ndcg@10", "precision@10", "recall@100", "mrr")
_TOPICS_NAMED = 5
_LEVELS = f"Give a grade above 0 and at most {trec.MAX_GRADE}."

_Metric = Callable[[Sequence[float], Collection[float]], float]
"""A topic's value, from the grades of its ranked documents and of all its judged documents."""


class Scorer:
    """Scores runs against one set of judgements."""

    def __init__(
        self, qrels: trec.File, metrics: Sequence[str], relevance_level: float, progress: Progress
    ) -> None:
        if not 0 < relevance_level <= trec.MAX_GRADE:
            raise InvalidInput(f"--relevance-level is {relevance_level:g}. {_LEVELS}")
        self._metrics = {name: _metric(name, relevance_level) for name in metrics}
        self._qrels, self._level, self._progress = qrels, relevance_level, progress
        self._grades = trec.read(qrels, trec.QRELS, progress)
        self.topics = sorted(self._grades)

    def score(self, run: trec.File, skip_missing: bool) -> ScoreReport:
        ranked = trec.read(run, trec.RUN, self._progress)
        missing = [topic for topic in self.topics if topic not in ranked]
        if len(missing) == len(self.topics):
            raise InvalidInput(
                f"{run} and {self._qrels} share no topic: one has {show(min(ranked))}, and the other"
                f" {show(self.topics[0])}. Give the judgements that were made for this run's topics."
            )
        self._progress("Scoring", None)
        per_topic = {
            topic: self._score_topic(self._grades[topic], ranked.get(topic, {}))
            for topic in self.topics
            if topic in ranked or not skip_missing
        }
        unjudged = sorted(ranked.keys() - self.topics)
        notes = []
        if max(max(grades.values()) for grades in self._grades.values()) < self._level:
            notes.append(f"No grade reaches --relevance-level {self._level:g}, so only nDCG can be above 0.")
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

    def _score_topic(self, grades: dict[str, float], scores: dict[str, float]) -> dict[str, float]:
        ranked = [grades.get(document, 0.0) for document in ranking_metrics.rank(scores)]
        return {name: metric(ranked, grades.values()) for name, metric in self._metrics.items()}


def score_run(
    qrels: trec.File,
    run: trec.File,
    metrics: Sequence[str] = DEFAULT_METRICS,
    *,
    relevance_level: float = 1,
    skip_missing: bool = False,
    progress: Progress = silent,
) -> ScoreReport:
    """Score a run as `trec_eval -c` does: a judged topic that the run lacks scores 0, unless `skip_missing`.

    `metrics` are `precision@K`, `recall@K`, and `ndcg`, `mrr` and `map` with or without `@K`. All but nDCG
    count a grade of at least `relevance_level` as relevant.
    """
    return Scorer(qrels, metrics, relevance_level, progress).score(run, skip_missing)


def _metric(name: str, level: float) -> _Metric:
    parts = re.fullmatch(r"([a-z]+)(?:@([1-9][0-9]{0,6}))?", name.lower())
    k = int(parts[2]) if parts and parts[2] else None
    match parts and parts[1]:
        case "precision" | "p" if k:
            return lambda ranked, _: ranking_metrics.precision(ranked, k, level)
        case "recall" | "r" if k:
            return lambda ranked, judged: ranking_metrics.recall(ranked, judged, k, level)
        case "mrr" | "rr":
            return lambda ranked, _: ranking_metrics.reciprocal_rank(ranked, k, level)
        case "map" | "ap":
            return lambda ranked, judged: ranking_metrics.average_precision(ranked, judged, k, level)
        case "ndcg":
            return lambda ranked, judged: ranking_metrics.ndcg(ranked, judged, k)
    raise InvalidInput(
        f"--metric is {show(name)}. Give precision@K, recall@K, or ndcg, mrr or map with or without @K."
    )


def _some(topics: Sequence[str]) -> str:
    more = [f"{len(topics) - _TOPICS_NAMED:,} more"] if topics[_TOPICS_NAMED:] else []
    return formatting.listed([*topics[:_TOPICS_NAMED], *more])
