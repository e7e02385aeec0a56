"""`evenhand offline score`: a run's ranking metrics against relevance judgements (qrels)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.offline.model import ScoreReport
from evenhand_analysis.offline.ranking_metrics import Judgements, Metric, Ranking
from evenhand_service.offline import Progress, silent, trec
from evenhand_service.offline.entries import MAX_GRADE, QRELS, RUN, Entries
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.source import as_numpy

DEFAULT_METRICS = ("ndcg@10", "precision@10", "recall@100", "mrr")
_TOPICS_NAMED = 5
_FILTER_BITS = 22


@dataclass(frozen=True)
class Scored:
    """A run beside one set of judgements, whose topics it numbers as they do."""

    run: Entries
    ranking: Ranking
    counted: Flags
    """The topics that the means include."""
    judged: Flags
    """For each row of the run."""
    missing_topics: list[str]
    unjudged_topics: list[str]


class Scorer:
    """Scores runs against one set of judgements."""

    def __init__(self, qrels: trec.Data, level: float, options: ReadOptions, progress: Progress) -> None:
        if not 0 < level <= MAX_GRADE:
            raise InvalidInput(
                f"--relevance-level is {level:g}. Give a grade above 0 and at most {MAX_GRADE}."
            )
        self.qrels, self.labels = trec.read_entries(qrels, QRELS, options, progress)
        self.topics, self._level = sorted(self.qrels.topic_names), level
        self._numbers = {topic: number for number, topic in enumerate(self.topics)}
        topics = self.numbers(self.qrels.topic_names)[self.qrels.topics]
        self.judgements = Judgements(len(self.topics), topics, self.qrels.values)
        # Few of a long run's rows are judged, and this table of hashes rules most out before any lookup.
        self._may_be_judged = np.zeros(1 << _FILTER_BITS, dtype=bool)
        self._may_be_judged[self.qrels.hashes >> (64 - _FILTER_BITS)] = True
        documents = self.qrels.documents.dictionary_encode()
        self._documents = documents.dictionary
        pairs = topics * len(self._documents) + as_numpy(documents.indices)
        order = np.argsort(pairs)
        self._pairs, self._rows = pairs[order], order

    def numbers(self, topics: Sequence[str]) -> Ints:
        """-1 for a topic that has no judgements."""
        return np.array([self._numbers.get(topic, -1) for topic in topics], dtype=np.int64)

    def grades(self, entries: Entries) -> tuple[Ints, Floats]:
        """The rows whose topic and document are judged, in rising order, and their grades."""
        rows, labels = self._matches(entries)
        return rows, self.qrels.values[labels]

    def errors(self, scored: Scored) -> Floats:
        """Those of the click labels, for each row of the ranking."""
        rows, labels = self._matches(scored.run)
        return self.qrels.errors[labels[np.searchsorted(rows, scored.run.ranked(scored.judged)[0])]]

    def _matches(self, entries: Entries) -> tuple[Ints, Ints]:
        """The rows that are judged, and the rows of the judgements that grade them."""
        rows = np.flatnonzero(self._may_be_judged[entries.hashes >> (64 - _FILTER_BITS)])
        documents = pc.index_in(entries.names(rows), self._documents)
        rows = rows[as_numpy(pc.indices_nonzero(documents.is_valid()))]
        pairs = self.numbers(entries.topic_names)[entries.topics[rows]] * len(self._documents)
        pairs += as_numpy(documents.drop_null())
        at = np.minimum(np.searchsorted(self._pairs, pairs), len(self._pairs) - 1)
        found = self._pairs[at] == pairs
        return rows[found], self._rows[at[found]]

    def score(self, run: Entries, skip_missing: bool) -> Scored:
        numbers = self.numbers(run.topic_names)
        if numbers.max() < 0:
            raise InvalidInput(
                f"{run.name} and {self.qrels.name} share no topic: one has {show(min(run.topic_names))}, and"
                f" the other {show(self.topics[0])}. Give the judgements for this run's topics."
            )
        found, grades = self.grades(run)
        judged = np.zeros(len(run.values), dtype=bool)
        judged[found] = True
        rows, positions = run.ranked(judged)
        lengths = np.zeros(len(self.topics), dtype=np.int64)
        lengths[numbers[numbers >= 0]] = run.lengths[numbers >= 0]
        return Scored(
            run,
            Ranking(lengths, numbers[run.topics[rows]], positions, grades[np.searchsorted(found, rows)]),
            lengths > 0 if skip_missing else lengths >= 0,
            judged,
            missing_topics=[self.topics[number] for number in np.flatnonzero(lengths == 0)],
            unjudged_topics=sorted(set(run.topic_names) - self._numbers.keys()),
        )

    def values(self, scored: Scored, metric: Metric) -> Floats:
        """By topic, with NaN for one that does not count."""
        return np.where(scored.counted, metric.of(scored.ranking, self.judgements), np.nan)

    def notes(self, *runs: Scored) -> list[str]:
        notes = [self.labels.summary(self.qrels.name)] if self.labels else []
        if self.judgements.grades.max() < self._level:
            notes.append(f"No grade reaches --relevance-level {self._level:g}, so only nDCG can be above 0.")
        for scored in runs:
            name = scored.run.name
            if missing := scored.missing_topics:
                fate = "scored 0 (--skip-missing leaves them out)" if scored.counted.all() else "left out"
                notes.append(f"Judged topics that {name} lacks are {fate}: {_some(missing)}.")
            if unjudged := scored.unjudged_topics:
                notes.append(f"Topics of {name} that have no judgements are left out: {_some(unjudged)}.")
            if not scored.judged.any():
                ours, theirs = (show(each.documents[0].as_py()) for each in (scored.run, self.qrels))
                notes.append(
                    f"No document of {name} is judged for its topic. Check that the ids are written alike:"
                    f" it has {ours}, and {self.qrels.name} has {theirs}."
                )
        return list(dict.fromkeys(notes))


def score_run(
    qrels: trec.Data,
    run: trec.Data,
    metrics: Sequence[str] = DEFAULT_METRICS,
    *,
    relevance_level: float = 1,
    skip_missing: bool = False,
    progress: Progress = silent,
    **options: Unpack[ReadOptions],
) -> ScoreReport:
    """Score a run as `trec_eval -c` does: a judged topic that the run lacks scores 0, unless `skip_missing`.

    `metrics` are `precision@K`, `recall@K`, and `ndcg`, `mrr`, `map` and `judged` with or without `@K`. All
    but nDCG and `judged` count a grade of at least `relevance_level` as relevant.
    """
    named = {name: Metric.named(name, relevance_level) for name in metrics}
    scorer = Scorer(qrels, relevance_level, options, progress)
    entries, _ = trec.read_entries(run, RUN, options, progress)
    progress("Scoring", None)
    scored = scorer.score(entries, skip_missing)
    values = {name: scorer.values(scored, metric)[scored.counted] for name, metric in named.items()}
    topics = [scorer.topics[number] for number in np.flatnonzero(scored.counted)]
    rows = zip(topics, *(each.tolist() for each in values.values()), strict=True)
    return ScoreReport(
        run=entries.name,
        scores={name: each.mean() for name, each in values.items()},
        per_topic={topic: dict(zip(values, row, strict=True)) for topic, *row in rows},
        missing_topics=scored.missing_topics,
        unjudged_topics=scored.unjudged_topics,
        labels=scorer.labels,
        notes=scorer.notes(scored),
    )


def _some(topics: Sequence[str]) -> str:
    more = [f"{len(topics) - _TOPICS_NAMED:,} more"] if topics[_TOPICS_NAMED:] else []
    return formatting.listed([*topics[:_TOPICS_NAMED], *more])
