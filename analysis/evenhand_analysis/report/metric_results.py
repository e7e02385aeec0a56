"""A metric's result: its value in each arm, its comparisons with the control, and its guardrail."""

from typing import NamedTuple

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.unit_variables import warm_key
from evenhand_analysis.report import guardrails, sensitivity
from evenhand_analysis.report.comparisons import Compared, compare, headline, with_overall
from evenhand_analysis.report.model import Comparison, GuardrailResult, MetricResult
from evenhand_analysis.report.plan import Limit, MetricPlan
from evenhand_analysis.stats.estimates import Pair
from evenhand_analysis.stats.samples import Arms, Samples, mean_pairs, samples_of


class Populations(NamedTuple):
    exposed: Arms
    triggered: Arms | None
    """None unless the experiment has a trigger that can be trusted."""
    early: Arms
    warmup_ms: int
    """Guardrails leave out the events of this first part of the phase."""
    warming_up: bool
    """Whether the data ends within the warm-up."""


def metric_result(plan: MetricPlan, units: Populations) -> tuple[MetricResult, Samples]:
    """A guardrail describes all exposed units, after any warm-up. Others describe the triggered, if any."""
    metric, is_guardrail = plan.metric, plan.role == "guardrail"
    arms = units.exposed if is_guardrail else units.triggered or units.exposed
    samples = samples_of(arms, metric, warm_key(metric, units.warmup_ms if is_guardrail else 0))
    samples = samples.raw if is_guardrail else samples
    compared = _compare_arms(plan, samples)
    comparisons = {arm: sensitivity.with_checks(plan, each, samples, arm) for arm, each in compared.items()}
    if arms is not units.exposed and not metric.quantile:
        comparisons = _diluted(comparisons, samples, metric.key, arms, units.exposed)
    if plan.limit and units.warming_up:
        waiting = GuardrailResult(status="pending", reason="not judged until the warm-up is over")
        update = {"guardrail": waiting} | ({"reason": None} if is_guardrail else {})
        comparisons = {arm: each.model_copy(update=update) for arm, each in comparisons.items()}
    elif plan.limit:
        # A primary metric that is also a guardrail is guarded on other sums than those that it shows.
        guarded = (
            samples
            if is_guardrail
            else samples_of(units.exposed, metric, warm_key(metric, units.warmup_ms)).raw
        )
        compared = compared if is_guardrail else _compare_arms(plan, guarded)
        for arm, result in _guardrail_results(plan, plan.limit, units, guarded, compared).items():
            comparisons[arm] = comparisons[arm].model_copy(update={"guardrail": result})
    return _result_of(plan, next(iter(arms)), samples, comparisons), samples


def pending_result(plan: MetricPlan, arms: Arms) -> MetricResult:
    """A metric that is still being computed has no figures, and as a guardrail it does not hold."""
    _, *treatments = arms
    reason = None if plan.role == "guardrail" else "It is still being computed."
    comparison = Comparison(outcome="no_estimate", summary="no estimate yet", reason=reason)
    result = _result(
        plan, dict.fromkeys(arms), dict.fromkeys(arms, 0), 0, dict.fromkeys(treatments, comparison)
    )
    return with_pending_guardrail(result) if plan.limit else result


def with_pending_guardrail(result: MetricResult) -> MetricResult:
    update = {"guardrail": GuardrailResult(status="pending", reason="still being computed")}
    comparisons = {arm: each.model_copy(update=update) for arm, each in result.comparisons.items()}
    return result.model_copy(update={"comparisons": comparisons})


def segment_result(plan: MetricPlan, arms: Arms) -> MetricResult:
    """A breakdown decides nothing, so its segments have no sensitivity checks or guardrails."""
    samples = samples_of(arms, plan.metric)
    comparisons = {arm: each.comparison for arm, each in _compare_arms(plan, samples).items()}
    return _result_of(plan, next(iter(arms)), samples, comparisons)


def _compare_arms(plan: MetricPlan, samples: Samples) -> dict[str, Compared]:
    return {arm: compare(plan, pair) for arm, pair in samples.pairs.items()}


def _result_of(
    plan: MetricPlan, control: str, samples: Samples, comparisons: dict[str, Comparison]
) -> MetricResult:
    raw = samples.raw.pairs
    by_arm = {control: next(iter(raw.values())).control} | {arm: pair.treatment for arm, pair in raw.items()}
    values = {name: each.value if each.has_value else None for name, each in by_arm.items()}
    units = {name: each.units for name, each in by_arm.items()}
    cap = samples.automatic_cap
    shown = {arm: headline(plan, each, raw[arm] if cap else None) for arm, each in comparisons.items()}
    return _result(plan, values, units, samples.capped_units, shown, cap)


def _result(
    plan: MetricPlan,
    values: dict[str, float | None],
    units: dict[str, int],
    capped_units: int,
    comparisons: dict[str, Comparison],
    cap: float | None = None,
) -> MetricResult:
    method = plan.boundary.description
    method += ", with CUPED regression adjustment" if any(each.cuped for each in comparisons.values()) else ""
    return MetricResult(
        role=plan.role,
        better="higher" if plan.metric.higher_is_better else "lower",
        method=method + (f", and each unit capped at {formatting.number(cap)}" if cap else ""),
        alpha=plan.boundary.alpha,
        margin=plan.limit.margin if plan.limit else None,
        tolerated_lift=plan.limit.tolerated_lift if plan.limit else None,
        values=values,
        units=units,
        capped_units=capped_units,
        automatic_cap=cap,
        comparisons=comparisons,
    )


def _diluted(
    comparisons: dict[str, Comparison], samples: Samples, key: str, triggered: Arms, exposed: Arms
) -> dict[str, Comparison]:
    """Add to each comparison of triggered units its effect over all exposed units."""
    if not (units := sum(arm.units for arm in exposed.values())):
        return comparisons
    trigger_rate = min(1, sum(arm.units for arm in triggered.values()) / units)
    everyone = mean_pairs(exposed, key)
    return {
        arm: with_overall(comparisons[arm], pair, everyone[arm].control, trigger_rate, units)
        for arm, pair in samples.pairs.items()
        if isinstance(pair, Pair)
    }


def _guardrail_results(
    plan: MetricPlan, limit: Limit, units: Populations, exposed: Samples, compared: dict[str, Compared]
) -> dict[str, GuardrailResult]:
    """Each arm's worst result on all exposed units, on the triggered ones and in the sensitivity checks."""
    metric, key = plan.metric, warm_key(plan.metric, units.warmup_ms)
    triggered = samples_of(units.triggered, metric, key).raw if units.triggered else None
    with_early = None
    if any(key in arm.moments or arm.quantiles.get(key) for arm in units.early.values()):
        with_early = samples_of(
            {name: arm + units.early[name] for name, arm in units.exposed.items()}, metric, key
        )

    worst = {}
    for arm, pair in exposed.pairs.items():
        results = [guardrails.evaluate(pair, compared[arm].relative, limit)]
        if triggered:
            relative = compare(plan, triggered.pairs[arm]).relative
            results.append(
                guardrails.evaluate(triggered.pairs[arm], relative, limit, " among the triggered units")
            )
        checks = sensitivity.guardrail_checks(metric, exposed, with_early, arm)
        results += filter(None, (guardrails.evaluate_sensitivity(check, limit) for check in checks))
        worst[arm] = guardrails.worst(results)
    return worst
