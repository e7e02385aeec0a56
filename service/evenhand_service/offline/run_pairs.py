"""Two runs' scores by topic, with what their comparison needs to know about the labels."""

import numpy as np
import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.offline.paired import Coverage, Pairs
from evenhand_analysis.offline.ranking_metrics import Metric
from evenhand_analysis.offline.trusted import Predictions, label_agreement
from evenhand_analysis.offline.unjudged import Unjudged, difference_bounds
from evenhand_analysis.offline.unshrunk import Unshrunk
from evenhand_service.offline.entries import Entries
from evenhand_service.offline.score import Scorer
from evenhand_service.tables.source import as_numpy

COPIED = "labels copied from"
"""`offline judge` says this of a file that holds existing labels beside the model's."""


class RunPairs:
    """The control's and the treatment's run under one set of judgements."""

    def __init__(self, scorer: Scorer, runs: list[Entries], skip_missing: bool, complete: bool) -> None:
        """`complete` declares that a document with no grade is irrelevant."""
        self.scorer, self._complete = scorer, complete
        self.arms = [scorer.score(run, skip_missing) for run in runs]

    def scores(self, metric: Metric) -> Floats:
        return np.array([self.scorer.values(arm, metric) for arm in self.arms])

    def pairs(self, metric: Metric, model: "RunPairs | None" = None) -> Pairs:
        judgements, (control, treatment) = self.scorer.judgements, self.arms
        if metric.kind == "judged":
            raise InvalidInput(f"{metric} is reported beside each metric, and has no verdict. Give another.")
        if metric.kind != "ndcg" and (top := judgements.grades.max()) < metric.level:
            raise InvalidInput(
                f"The top grade in {self.scorer.qrels.name} is {top:g}, so {metric} is 0 for any run. Give a"
                f" --relevance-level that some grades reach, in place of {metric.level:g}."
            )
        rankings, bounds = (control.ranking, treatment.ranking), None
        shares = [float(metric.judged.of(each, judgements)[each.lengths > 0].mean()) for each in rankings]
        if not self._complete:
            bounds = difference_bounds(metric, judgements, rankings, self._unjudged(metric.k))
        scores = self.scores(metric)
        return Pairs(
            scores[0],
            scores[1],
            coverage=Coverage(str(metric.judged), shares[0], shares[1], bounds),
            predictions=self._predictions(model, metric) if model else None,
            unshrunk=self._unshrunk(metric),
        )

    def _unshrunk(self, metric: Metric) -> Unshrunk | None:
        if not self.scorer.qrels.errors.any():
            return None
        arms = [(arm.ranking, self.scorer.errors(arm)) for arm in self.arms]
        return Unshrunk.of(metric, self.scorer.judgements, arms)

    def _unjudged(self, k: int | None) -> Unjudged:
        topics, names, places = [], [], []
        for arm in self.arms:
            rows, positions = arm.run.ranked(~arm.judged, k)
            numbers = self.scorer.numbers(arm.run.topic_names)[arm.run.topics[rows]]
            topics.append(numbers[numbers >= 0])
            names.append(arm.run.names(rows[numbers >= 0]))
            places.append(positions[numbers >= 0])
        documents = pa.concat_arrays(names).dictionary_encode()
        count = max(len(documents.dictionary), 1)
        pairs = np.concatenate(topics) * count + as_numpy(documents.indices)
        distinct, index = np.unique(pairs, return_inverse=True)
        both = np.full((2, len(distinct)), np.inf)
        both[np.repeat([0, 1], list(map(len, places))), index] = np.concatenate(places)
        return Unjudged(distinct // count, both)

    def _predictions(self, model: "RunPairs", metric: Metric) -> Predictions:
        trusted, labelled = self.scorer, model.scorer
        if labelled.labels and COPIED in labelled.labels.detail:
            raise InvalidInput(
                f"{labelled.qrels.name} holds copied labels beside the model's, and they would hide the"
                " model's error from --trusted. Judge again without --qrels."
            )
        numbers, scores = trusted.numbers(labelled.topics), model.scores(metric)
        if not (shared := numbers >= 0).any():
            raise InvalidInput(
                f"{trusted.qrels.name} and {labelled.qrels.name} share no topic. Have the model label the"
                " trusted topics too, since its error on them is what corrects the rest."
            )
        predicted = np.full((2, len(trusted.topics)), np.nan)
        predicted[:, numbers[shared]] = scores[:, shared]
        grades = np.where(shared[labelled.judgements.topics] & self._complete, 0, np.nan)
        np.put(grades, *trusted.grades(labelled.qrels))
        both = ~np.isnan(grades)
        return Predictions(
            trusted=predicted,
            others=scores[:, ~shared & ~np.isnan(scores).any(axis=0)],
            judgements=len(trusted.qrels.values),
            agreement=label_agreement(labelled.qrels.values[both], grades[both], metric.level),
        )
