"""A metric's values and comparisons across a population's arms, judged according to its role."""

import math
from dataclasses import dataclass

from evenhand.config import Experiment, Metric
from evenhand_analysis import guardrails
from evenhand_analysis.bots import without_dominant_observations, without_dominant_totals
from evenhand_analysis.comparisons import compare_means, compare_quantiles, with_overall
from evenhand_analysis.estimates import NO_UNITS, Pair, Sample
from evenhand_analysis.guardrails import Limit, Standing
from evenhand_analysis.model import Comparison, MetricResult, Role
from evenhand_analysis.quantiles import NO_OBSERVATIONS, QuantilePair, QuantileSample
from evenhand_analysis.sequential import ALPHA, Boundary
from evenhand_analysis.summary import ArmSummary

Arms = dict[str, ArmSummary]
"""Every arm of a phase, the control first."""


@dataclass(frozen=True)
class Question:
    """What an experiment asks of a metric."""

    metric: Metric
    role: Role
    boundary: Boundary
    limit: Limit | None = None


def primary_boundary(mde: float | None, treatments: int) -> Boundary:
    return Boundary(ALPHA / treatments, mde and math.log1p(mde))


def question(name: str, metric: Metric, experiment: Experiment) -> Question:
    treatments = len(experiment.arms) - 1
    limit = None
    if guardrail := experiment.guardrails.get(name):
        count = len(experiment.guardrails)
        limit = Limit(guardrail.margin, metric.higher_is_better, guardrail.halt_only, treatments, count)
    if name == experiment.primary:
        return Question(metric, "primary", primary_boundary(experiment.mde, treatments), limit)
    if limit:
        return Question(metric, "guardrail", limit.boundary, limit)
    return Question(metric, "exploratory", Boundary())


def metric_result(asked: Question, arms: Arms, exposed: Arms | None = None) -> MetricResult:
    """`exposed` is given where `arms` are the triggered units among them."""
    metric, boundary, limit = asked.metric, asked.boundary, asked.limit
    control, *treatments = arms
    samples: dict[str, Sample] | dict[str, QuantileSample]
    if metric.quantile:
        sums = {name: arm.quantiles.get(metric.key, NO_OBSERVATIONS) for name, arm in arms.items()}
        samples = quantiles = {name: QuantileSample(each, metric.quantile) for name, each in sums.items()}
        capped = sum(each.capped_units for each in sums.values())
        comparisons = {
            name: _of_quantiles(
                asked, QuantilePair(quantiles[control], quantiles[name]), arms[control], arms[name]
            )
            for name in treatments
        }
    else:
        samples = means = {name: _sample(arm, metric) for name, arm in arms.items()}
        capped = sum(each.moments.capped_units for each in means.values())
        comparisons = {}
        for name in treatments:
            pair = Pair(means[control], means[name])
            comparisons[name] = _of_means(asked, pair, arms[control], arms[name])
            if exposed and (units := sum(arm.units for arm in exposed.values())):
                rate = min(1, sum(arm.units for arm in arms.values()) / units)
                baseline = _sample(exposed[control], metric)
                comparisons[name] = with_overall(comparisons[name], pair, baseline, rate, units)
    method = boundary.description
    return MetricResult(
        role=asked.role,
        better="higher" if metric.higher_is_better else "lower",
        method=method + (", with CUPED" if any(each.cuped for each in comparisons.values()) else ""),
        alpha=boundary.alpha,
        margin=limit.margin if limit else None,
        tolerated_lift=limit.tolerated_lift if limit else None,
        values={name: each.value if each.has_value else None for name, each in samples.items()},
        units={name: each.units for name, each in samples.items()},
        capped_units=capped,
        comparisons=comparisons,
    )


def _sample(arm: ArmSummary, metric: Metric) -> Sample:
    return Sample(arm.moments.get(metric.key, NO_UNITS))


def _of_means(asked: Question, pair: Pair, control: ArmSummary, treatment: ArmSummary) -> Comparison:
    comparison, relative = compare_means(pair, asked.metric, asked.boundary)
    if not (limit := asked.limit):
        return comparison
    standing = (
        guardrails.relative_standing(relative, limit)
        if relative
        else guardrails.absolute_standing(pair, limit)
    )
    key = asked.metric.key
    trimmed = without_dominant_totals(pair, control.heaviest.get(key), treatment.heaviest.get(key))
    return _guarded(comparison, standing, guardrails.mean_halt(trimmed, limit), limit)


def _of_quantiles(
    asked: Question, pair: QuantilePair, control: ArmSummary, treatment: ArmSummary
) -> Comparison:
    comparison, relative = compare_quantiles(pair, asked.metric, asked.boundary)
    if not (limit := asked.limit):
        return comparison
    if relative:
        standing = guardrails.relative_standing(relative, limit)
    else:
        standing = guardrails.bounded_standing(pair, limit, limit.boundary.alpha)
    trimmed = QuantilePair(
        without_dominant_observations(pair.control, control.heaviest.get(asked.metric.key)),
        without_dominant_observations(pair.treatment, treatment.heaviest.get(asked.metric.key)),
    )
    return _guarded(comparison, standing, guardrails.quantile_halt(trimmed, limit), limit)


def _guarded(
    comparison: Comparison, standing: Standing, evidence: dict[str, float] | None, limit: Limit
) -> Comparison:
    return comparison.model_copy(update={"guardrail": guardrails.describe(standing, evidence, limit)})
