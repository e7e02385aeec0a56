"""A comparison on trusted labels, narrowed by a model's labels of more topics, and how well the two agree."""

from dataclasses import dataclass

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats
from evenhand_analysis.offline.model import Correction, LabelAgreement
from evenhand_analysis.offline.prediction_powered import Mean, powered_mean, rank_sum_p_value, trusted_mean

MIN_TRUSTED = 10
MIN_DIFFERING = 3
"""With fewer topics than these, simulation shows Student's interval to be too narrow."""
_NOT_RANDOM = 0.001


@dataclass(frozen=True)
class Predictions:
    """The scores under the model's labels. Each array has a row for the control and one for the treatment."""

    trusted: Floats
    """On the topics that have trusted labels, in their order, with NaN where the model has none."""
    others: Floats
    judgements: int
    """The number of trusted labels."""
    agreement: LabelAgreement


@dataclass(frozen=True)
class Corrected:
    control: float
    treatment: float
    difference: Mean | None
    """None with too few trusted topics for an interval."""
    correction: Correction


def correct(scores: Floats, kept: Flags, predictions: Predictions, differing: int) -> Corrected:
    """`scores` are the arms' under the trusted labels, of which the `kept` topics count."""
    scores, others = scores[:, kept], predictions.others
    predicted = np.hstack([predictions.trusted[:, kept], others])
    n, total = scores.shape[1], predicted.shape[1]
    # The model's mean stands in where it has no labels. Any other value would shift the estimate.
    labelled = ~np.isnan(predicted).any(axis=0)
    predicted[:, ~labelled] = predicted[:, labelled].mean(axis=1, keepdims=True) if labelled.any() else 0
    model, chosen = predicted[1] - predicted[0], np.arange(total) < n
    trusted = np.append(scores[1] - scores[0], np.full(total - n, np.nan))
    alone = powered = None
    means, worth = scores.mean(axis=1), float(n)
    if n >= MIN_TRUSTED and differing >= MIN_DIFFERING:
        alone, powered = trusted_mean(trusted), powered_mean(trusted, model)
        if powered.weight:
            means += powered.weight * (others.mean(axis=1) - predicted[:, :n].mean(axis=1))
            worth = min(n * (alone.margin / powered.margin) ** 2, total)
    correction = Correction(
        topics=total,
        trusted_topics=n,
        trusted_judgements=predictions.judgements,
        model_difference=model.mean(),
        trusted_difference=trusted[:n].mean(),
        trusted_interval=alone.interval if alone else None,
        weight=powered.weight if powered else 0,
        effective_topics=worth,
        saved_judgements=round((worth - n) * predictions.judgements / len(kept)),
        correlation=_correlation(trusted[:n], model[:n]),
        agreement=predictions.agreement,
        representative=rank_sum_p_value(model[labelled].round(9), chosen[labelled]) >= _NOT_RANDOM,
    )
    return Corrected(float(means[0]), float(means[1]), powered, correction)


def label_agreement(model: Floats, trusted: Floats, level: float) -> LabelAgreement:
    """From the two grades of each document that has both."""
    if not len(model):
        return LabelAgreement(documents=0, share=None, kappa=None, correlation=None)
    ours, theirs = model >= level, trusted >= level
    if not ours.any():
        return LabelAgreement(
            documents=len(model), share=None, kappa=None, correlation=_correlation(model, trusted)
        )
    share = float((ours == theirs).mean())
    chance = float(ours.mean() * theirs.mean() + (~ours).mean() * (~theirs).mean())
    return LabelAgreement(
        documents=len(model),
        share=share,
        kappa=(share - chance) / (1 - chance) if chance < 1 else None,
        correlation=_correlation(model, trusted),
    )


def _correlation(a: Floats, b: Floats) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if min(a.std(), b.std()) > 1e-9 else None
