"""A metric's values and comparisons across a population's arms, judged according to its role."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from evenhand.config.metrics import Metric
from evenhand.config.model import Experiment
from evenhand_analysis.aggregates.moments import D, Y
from evenhand_analysis.aggregates.unit_variables import warm_key
from evenhand_analysis.report import guardrails, sensitivity
from evenhand_analysis.report.comparisons import Compared, compare_means, compare_quantiles, with_overall
from evenhand_analysis.report.guardrails import Limit, SensitivityCheck
from evenhand_analysis.report.model import Change, Comparison, GuardrailResult, MetricResult, Role
from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.samples import AnyPair, Arms, Samples, mean_pairs, samples_of
from evenhand_analysis.stats.sequential import ALPHA, Boundary


@dataclass(frozen=True)
class Question:
    """What an experiment asks of a metric."""

    metric: Metric
    role: Role
    boundary: Boundary
    limit: Limit | None = None
    warmup_ms: int = 0
    """Of the guardrail."""
    cuped: bool = True


@dataclass(frozen=True)
class Populations:
    exposed: Arms
    triggered: Arms | None = None
    """Where the phase has a trigger that can be trusted."""
    early: Arms = field(default_factory=dict)
    warming_up: bool = False
    """Whether the data ends within the phase's warm-up."""


def primary_boundary(mde: float | None, treatments: int) -> Boundary:
    return Boundary(ALPHA / treatments, mde and math.log1p(mde))


def question(name: str, metric: Metric, experiment: Experiment, *, cuped: bool = True) -> Question:
    treatments = len(experiment.arms) - 1
    asked = Question(metric, "exploratory", Boundary(), cuped=cuped)
    if guardrail := experiment.guardrails.get(name):
        # With a trigger, each guardrail is tested on all exposed units and on the triggered ones.
        tests = len(experiment.guardrails) * (2 if experiment.trigger else 1)
        limit = Limit(guardrail.margin, metric.higher_is_better, guardrail.halt_only, treatments, tests)
        asked = Question(metric, "guardrail", limit.boundary, limit, experiment.warmup_ms, cuped)
    if name == experiment.primary:
        return replace(asked, role="primary", boundary=primary_boundary(experiment.mde, treatments))
    return asked


def metric_result(asked: Question, units: Populations) -> tuple[MetricResult, Samples]:
    """A guardrail describes all exposed units, after any warm-up. Others describe the triggered, if any."""
    metric, limit = asked.metric, asked.limit
    guards = asked.role == "guardrail"
    arms = units.exposed if guards else units.triggered or units.exposed
    samples = samples_of(arms, metric, warm_key(metric, asked.warmup_ms if guards else 0))
    compared = {arm: _compare(asked, pair) for arm, pair in samples.pairs.items()}
    comparisons = {arm: _with_sensitivity_checks(asked, each, samples, arm) for arm, each in compared.items()}
    if arms is not units.exposed and not metric.quantile:
        comparisons = _diluted(
            comparisons, samples, mean_pairs(units.exposed, metric.key), arms, units.exposed
        )
    if limit and units.warming_up:
        waiting = GuardrailResult(status="pending", reason="not judged until the warm-up is over")
        update = {"guardrail": waiting} | ({"reason": None} if guards else {})
        comparisons = {arm: each.model_copy(update=update) for arm, each in comparisons.items()}
    elif limit:
        relatives = {arm: each.relative for arm, each in compared.items()}
        judged = _guardrail(asked, limit, units, (samples, relatives) if guards else None)
        comparisons = {
            arm: each.model_copy(update={"guardrail": judged[arm]}) for arm, each in comparisons.items()
        }
    return _result(asked, next(iter(arms)), samples, comparisons), samples


def segment_result(asked: Question, arms: Arms) -> MetricResult:
    """For a breakdown, which has many of these and decides nothing."""
    samples = samples_of(arms, asked.metric)
    comparisons = {arm: _compare(asked, pair).comparison for arm, pair in samples.pairs.items()}
    return _result(asked, next(iter(arms)), samples, comparisons)


def _result(
    asked: Question, control: str, samples: Samples, comparisons: dict[str, Comparison]
) -> MetricResult:
    first, limit = next(iter(samples.pairs.values())), asked.limit
    by_arm = {control: first.control} | {arm: pair.treatment for arm, pair in samples.pairs.items()}
    adjusted = any(each.cuped for each in comparisons.values())
    return MetricResult(
        role=asked.role,
        better="higher" if asked.metric.higher_is_better else "lower",
        method=asked.boundary.description + (", with CUPED" if adjusted else ""),
        alpha=asked.boundary.alpha,
        margin=limit.margin if limit else None,
        tolerated_lift=limit.tolerated_lift if limit else None,
        values={name: each.value if each.has_value else None for name, each in by_arm.items()},
        units={name: each.units for name, each in by_arm.items()},
        capped_units=samples.capped_units,
        comparisons=comparisons,
    )


def _compare(asked: Question, pair: AnyPair) -> Compared:
    if isinstance(pair, Pair):
        return compare_means(pair, asked.metric, asked.boundary, use_history=asked.cuped)
    return compare_quantiles(pair, asked.metric, asked.boundary)


def _change(name: str, comparison: Comparison) -> Change:
    return Change(name=name, **comparison.model_dump(include={"lift", "lift_interval", "summary"}))


def _with_sensitivity_checks(asked: Question, compared: Compared, samples: Samples, arm: str) -> Comparison:
    """Adds the lift without the cap, a ratio's two sides, and any reason to withhold the primary's result."""
    comparison, metric, pair = compared.comparison, asked.metric, samples.pairs[arm]
    uncapped, numerator = samples.uncapped.get(arm), None
    if uncapped:
        change = _change("uncapped", _compare(asked, uncapped).comparison)
        comparison = comparison.model_copy(update={"uncapped": change})
    if metric.ratio and isinstance(whole := uncapped or pair, Pair) and comparison.difference is not None:
        sides = [whole.per_unit(Y), whole.per_unit(D)]
        counted = replace(asked, metric=Metric.model_construct(sum=metric.ratio[0], better=metric.better))
        numerator, denominator = (_compare(counted, side).comparison for side in sides)
        changes = {
            "numerator": _change(metric.ratio[0], numerator),
            "denominator": _change(metric.ratio[1], denominator),
        }
        comparison = comparison.model_copy(update=changes)
    if asked.role != "primary" or comparison.outcome not in ("better", "worse"):
        return comparison
    doubts = [
        sensitivity.by_denominator(comparison, numerator, sides[1], metric) if numerator else None,
        sensitivity.by_cap(comparison, pair, uncapped, metric, asked.boundary) if uncapped else None,
        sensitivity.by_history(compared, metric),
        sensitivity.by_outliers(comparison, samples, arm, metric) if samples.with_outliers else None,
    ]
    withheld = max(filter(None, doubts), key=lambda doubt: doubt.decisive, default=None)
    return comparison.model_copy(update={"withheld": withheld})


def _diluted(
    comparisons: dict[str, Comparison], samples: Samples, everyone: dict[str, Pair], arms: Arms, exposed: Arms
) -> dict[str, Comparison]:
    if not (units := sum(arm.units for arm in exposed.values())):
        return comparisons
    rate = min(1, sum(arm.units for arm in arms.values()) / units)
    return {
        arm: with_overall(comparisons[arm], pair, everyone[arm].control, rate, units)
        for arm, pair in samples.pairs.items()
        if isinstance(pair, Pair)
    }


_Known = tuple[Samples, dict[str, Effect | None]]


def _guardrail(
    asked: Question, limit: Limit, units: Populations, known: _Known | None
) -> dict[str, GuardrailResult]:
    """The worst of its readings. It must pass on all exposed units, and on the triggered ones too."""
    metric, key = asked.metric, warm_key(asked.metric, asked.warmup_ms)

    def read(arms: Arms) -> _Known:
        samples = samples_of(arms, metric, key)
        return samples, {arm: _compare(asked, pair).relative for arm, pair in samples.pairs.items()}

    populations = {"": known or read(units.exposed)}
    if units.triggered:
        populations[" among the triggered units"] = read(units.triggered)
    with_early = {}
    if any(key in arm.moments or arm.quantiles.get(key) for arm in units.early.values()):
        both = {name: arm + units.early[name] for name, arm in units.exposed.items()}
        with_early = dict(samples_of(both, metric, key).pairs)

    judged = {}
    for arm in populations[""][0].pairs:
        results = [
            guardrails.judge(samples.pairs[arm], relatives[arm], limit, how)
            for how, (samples, relatives) in populations.items()
        ]
        readings = list(_sensitivity_checks(metric, populations[""][0], arm))
        if with_early:
            readings.append(
                SensitivityCheck(with_early[arm], "with the events just before first exposures", True)
            )
        results += filter(None, (guardrails.judge_again(reading, limit) for reading in readings))
        judged[arm] = guardrails.worst(results)
    return judged


def _sensitivity_checks(metric: Metric, samples: Samples, arm: str) -> Iterator[SensitivityCheck]:
    whole, uncapped = samples.with_outliers.get(arm), samples.uncapped.get(arm)
    if whole:
        test = partial(samples.beyond_with_outliers, arm, above=not metric.higher_is_better)
        yield SensitivityCheck(whole, "with its outliers", may_halt=True, test=test)
    if uncapped:
        yield SensitivityCheck(uncapped, "without its cap", may_halt=False)
    if metric.ratio and isinstance(pair := uncapped or samples.pairs[arm], Pair):
        moved = sensitivity.denominator_moved(pair.per_unit(D), ratio_up=metric.higher_is_better)
        if moved.suspect:
            yield SensitivityCheck(pair.per_unit(Y), f"in {metric.ratio[0]} events per unit", may_halt=False)
