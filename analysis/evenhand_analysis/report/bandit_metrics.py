"""A bandit's reward and guardrails as metrics: each arm's weighted value, against the control's."""

from dataclasses import replace

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.decisions import REWARD, BanditSums, WeightedQuantile
from evenhand_analysis.aggregates.unit_variables import warm_key
from evenhand_analysis.report.halting import halt_alpha, harms
from evenhand_analysis.report.model import Breach, Comparison, GuardrailResult, Harm, MetricResult, Outcome
from evenhand_analysis.report.plan import AnalysisPlan, Limit
from evenhand_analysis.stats.estimates import MIN_UNITS
from evenhand_analysis.stats.sequential import ALPHA, DEFAULT_SCALE
from evenhand_analysis.stats.weighted import MeanPair, Means, QuantilePair, Quantiles

_WINDOWS_SHARE = 0.1
"""All the recent windows of a phase together add this much to its false removal rate."""
_WEIGHTED = "weighted by the inverse propensities and clustered by unit, with a mixture sequential interval"


def pair_alpha(plan: AnalysisPlan) -> float:
    """The data chooses the leader, so α is shared among all pairs of arms."""
    return ALPHA / (len(plan.shares) * plan.treatments / 2)


def reward_means(plan: AnalysisPlan, sums: BanditSums) -> Means | None:
    found = sums.measures.get(REWARD)
    return Means(found, plan.mde or DEFAULT_SCALE) if found and found.totals.size else None


def reward_result(plan: AnalysisPlan, sums: BanditSums) -> MetricResult:
    means, alpha = reward_means(plan, sums), pair_alpha(plan)
    values, units = _values(plan, means)
    return MetricResult(
        role="primary",
        better="higher",
        method=f"the share of requests with a {plan.credited_event}, {_WEIGHTED}. The arms' intervals hold "
        f"together at {formatting.percent(1 - ALPHA)}, and so do the comparisons of all their pairs",
        alpha=alpha,
        values=values,
        units=units,
        capped_units=sums.capped_units,
        comparisons={
            arm: _compare(plan, arm, _pair(plan, means, arm), values, alpha, higher_is_better=True)
            for arm in list(plan.shares)[1:]
        },
    )


def recent_harms(plan: AnalysisPlan, sums: BanditSums, elapsed_ms: int, window: int) -> list[Harm]:
    """From the sums of a phase's nth window alone. The shares 1 / n(n + 1) add up to 1, however many come."""
    share = _WINDOWS_SHARE / (window * (window + 1))
    return harms({name: guardrail_result(plan, name, sums, elapsed_ms, share) for name in plan.guardrails})


def guardrail_result(
    plan: AnalysisPlan, name: str, sums: BanditSums, elapsed_ms: int, share: float = 1
) -> MetricResult:
    """It spends `share` of the guardrail's false removal rate."""
    metric, limit = plan.metrics[name], plan.for_metric(name).limit
    assert limit and plan.bandit
    limit = replace(limit, guardrails=limit.guardrails / share)
    key, found = warm_key(metric, plan.warmup_ms), None
    estimates: Means | Quantiles | None = None
    if metric.quantile and key in sums.quantiles:
        arms = [sums.quantiles[key].get(arm) or WeightedQuantile() for arm in sorted(plan.shares)]
        estimates = Quantiles(arms, metric.quantile)
    elif (found := sums.measures.get(key)) and found.totals.size:
        estimates = Means(found)
    waiting = None
    if key not in sums.measures and key not in sums.quantiles:
        waiting = "still being computed"
    elif elapsed_ms < plan.warmup_ms:
        waiting = "not judged until the warm-up is over"
    (values, units), alpha, comparisons = _values(plan, estimates), limit.boundary.alpha, {}
    for arm in list(plan.shares)[1:]:
        pair = _pair(plan, estimates, arm)
        comparisons[arm] = _compare(plan, arm, pair, values, alpha, metric.higher_is_better)
        if arm not in plan.bandit.removed_ms:
            judged = (
                GuardrailResult(status="pending", reason=waiting)
                if waiting
                else _judge(pair, limit, values[plan.control], values[arm])
            )
            comparisons[arm] = comparisons[arm].model_copy(update={"guardrail": judged})
    return MetricResult(
        role="guardrail",
        better="higher" if metric.higher_is_better else "lower",
        method=f"of the events credited to each request, {_WEIGHTED}",
        alpha=alpha,
        margin=limit.margin,
        tolerated_lift=limit.tolerated_lift,
        values=values,
        units=units,
        capped_units=0,
        comparisons=comparisons,
        breach=_breach(plan, estimates, limit) if estimates and not waiting else None,
    )


def _breach(plan: AnalysisPlan, estimates: Means | Quantiles, limit: Limit) -> Breach | None:
    """A control that is itself a candidate is judged against the others. It must be beyond the margin of
    most of them, so that one unusually good arm does not remove it."""
    assert plan.bandit
    if plan.control_is_default:
        return None
    others = [arm for arm in list(plan.shares)[1:] if arm not in plan.bandit.removed_ms]
    # Over half of the tests err together at most twice as often as one does.
    limit, own = replace(limit, guardrails=2 * limit.guardrails), plan.places[plan.control]
    found = [
        _judge(estimates.pair(place, own), limit, estimates.value(place), estimates.value(own), arm)
        for arm in others
        if estimates.value(place := plan.places[arm]) is not None and estimates.value(own) is not None
    ]
    halts, fails = ([each for each in found if each.status == status] for status in ("halt", "fail"))
    for beyond in (halts, fails + halts):
        if 2 * len(beyond) > len(others):
            return Breach(arm=plan.control, guardrail=beyond[0])
    return None


def _values(
    plan: AnalysisPlan, estimates: Means | Quantiles | None
) -> tuple[dict[str, float | None], dict[str, int]]:
    if estimates is None:
        return dict.fromkeys(plan.shares), dict.fromkeys(plan.shares, 0)
    places = plan.places
    return (
        {arm: estimates.value(place) for arm, place in places.items()},
        {arm: estimates.units(place) for arm, place in places.items()},
    )


def _pair(
    plan: AnalysisPlan, estimates: Means | Quantiles | None, arm: str
) -> MeanPair | QuantilePair | None:
    pair = estimates.pair(plan.places[plan.control], plan.places[arm]) if estimates else None
    return pair if pair and pair.has_value else None


def _compare(
    plan: AnalysisPlan,
    arm: str,
    pair: MeanPair | QuantilePair | None,
    values: dict[str, float | None],
    alpha: float,
    higher_is_better: bool,
) -> Comparison:
    assert plan.bandit
    if arm in plan.bandit.removed_ms:
        reason = "It was removed. Its value is of the time before then, and so is not compared."
        return Comparison(outcome="no_estimate", summary="removed", reason=reason)
    if pair is None:
        return Comparison(outcome="no_estimate", summary="no estimate", reason="An arm has no data for it.")
    control, value = values[plan.control], values[arm]
    side = pair.side(1, alpha) * (1 if higher_is_better else -1)
    outcomes: dict[int, Outcome] = {1: "better", -1: "worse", 0: "unclear" if pair.gate_open else "too_early"}
    difference = None if control is None or value is None else value - control
    lift = difference / control if difference is not None and control and control > 0 else None
    lifts, se, differences = pair.lift_interval(alpha), None, None
    if isinstance(pair, MeanPair) and (se := pair.excess().se):
        differences = pair.difference_interval(alpha)
    summary = "no interval"
    if lift is not None and lifts and lifts[0] < lifts[1]:
        summary = formatting.with_interval(lift, lifts)
    elif difference is not None and differences:
        summary = formatting.with_interval(difference, differences, "{:+.3g}".format)
    return Comparison(
        difference=difference,
        se=se,
        difference_interval=differences,
        lift=lift,
        lift_interval=lifts if lift is not None and lifts and lifts[0] < lifts[1] else None,
        outcome=outcomes[side],
        summary=summary,
        reason=None if pair.gate_open else f"It takes {MIN_UNITS} units in both arms to judge this.",
    )


def _judge(
    pair: MeanPair | QuantilePair | None,
    limit: Limit,
    control: float | None,
    value: float | None,
    reference: str = "the control",
) -> GuardrailResult:
    margin = f"its margin of {formatting.percent(limit.margin)}"

    if pair is None:
        reason = "not judged, since an arm has no data for it"
        return GuardrailResult(status="watching" if limit.halt_only else "pending", reason=reason)
    factor, harmful = 1 + limit.tolerated_lift, -1 if limit.higher_is_better else 1
    if pair.side(factor, halt_alpha(limit)) == harmful:
        values = {"control": control, "treatment": value}
        shown = {
            name: "off the scale" if each is None else formatting.number(each)
            for name, each in values.items()
        }
        return GuardrailResult(
            status="halt",
            reason=f"{shown['treatment']} against {shown['control']} in {reference}, clearly beyond {margin}",
            statistics={name: each for name, each in values.items() if each is not None}
            | {"margin": limit.margin, "alpha": halt_alpha(limit)},
        )
    side = pair.side(factor, limit.boundary.alpha)
    if side == harmful:
        if limit.halt_only:
            return GuardrailResult(status="pending", reason=f"possibly beyond {margin}")
        return GuardrailResult(status="fail", reason=f"beyond {margin}")
    if limit.halt_only:
        return GuardrailResult(status="watching", reason=f"not clearly beyond {margin}")
    if side:
        return GuardrailResult(status="pass", reason=f"within {margin}")
    return GuardrailResult(status="pending", reason=f"not yet shown to be within {margin}")
