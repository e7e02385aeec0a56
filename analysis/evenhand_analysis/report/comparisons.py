"""Compares one treatment arm with the control on one metric: the estimate, its interval and the outcome."""

import math
from typing import Any, NamedTuple

from evenhand.config.metrics import Metric
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.histogram import OVERFLOW, upper_bound
from evenhand_analysis.report.model import Comparison, Cuped, Figures, FixedHorizon, Outcome, Overall, Tail
from evenhand_analysis.report.plan import MetricPlan
from evenhand_analysis.stats import cuped
from evenhand_analysis.stats.difference_test import above_zero
from evenhand_analysis.stats.estimates import Effect, Pair, Sample, diluted, to_lift
from evenhand_analysis.stats.quantiles import MIN_UNITS_ABOVE, QuantilePair
from evenhand_analysis.stats.sequential import ALPHA, BALANCE_ALPHA, DEFAULT_SCALE, UNEVEN_Z, Boundary
from evenhand_analysis.stats.student_t import critical_t, p_value

_USELESS_LOG_SE = 0.5
"""Even with enough units, a wider log ratio means that an arm is indistinguishable from zero."""


class Compared(NamedTuple):
    comparison: Comparison
    relative: Effect | None = None
    """The log ratio, if the outcome was decided on it."""
    history_gap: float = 0.0
    """Where the arms' history differs too much to use it: the part of the effect that it alone predicts."""


def compare(plan: MetricPlan, pair: Pair | QuantilePair) -> Compared:
    if isinstance(pair, Pair):
        return compare_means(pair, plan.metric, plan.boundary, use_history=plan.cuped)
    return compare_quantiles(pair, plan.metric, plan.boundary)


def compare_means(pair: Pair, metric: Metric, boundary: Boundary, *, use_history: bool = True) -> Compared:
    if not (pair.control.has_value and pair.treatment.has_value):
        empty = min(pair.control.units, pair.treatment.units) == 0
        waiting = "whose window has closed" if metric.window else "yet"
        return _no_estimate(
            f"An arm has no units {waiting}." if empty else _no_events(metric.terms[-1].label)
        )
    absolute, relative = pair.absolute, pair.relative
    plain: dict[str, Any] = {"difference": absolute.estimate, "lift": relative and to_lift(relative.estimate)}
    if min(pair.control.units, pair.treatment.units) < 2:
        return _no_estimate("An arm has only one unit, so its variance is unknown.", **plain)
    if not absolute.se:
        return _no_estimate("All of an arm's units have the same value, so there is no variance.", **plain)

    gate_open = pair.gate_open
    if relative and gate_open and relative.se > _USELESS_LOG_SE:
        relative = None
    if not relative:
        boundary = Boundary(boundary.alpha, scale=DEFAULT_SCALE * pair.scale)
    reason = None if relative else "An arm is not clearly above zero, so only the difference is given."
    if not gate_open:
        reason = f"Each arm needs {pair.pooled.units_needed:,} units before this can be judged."

    def finish(figures: dict[str, Any], relative: Effect | None, reason: str | None) -> Compared:
        comparison = _comparison(figures, relative, metric, boundary, gate_open=gate_open, reason=reason)
        return Compared(comparison, relative if gate_open else None)

    figures = _figures(absolute, relative, boundary, pair.freedom)
    if metric.is_share:
        z, effect = pair.two_proportions()
        figures["fixed_horizon"] = FixedHorizon(
            z=z, p_value=p_value(z), interval=effect.interval(critical_t(ALPHA))
        )
    if not (use_history and (adjusted := cuped.adjust(pair))):
        return finish(figures, relative, reason)

    before, after = relative or absolute, (relative and adjusted[1]) or adjusted[0]
    removed = Cuped(variance_removed=1 - (after.se / before.se) ** 2, unadjusted=Figures(**figures))
    narrower = _figures(adjusted[0], relative and after, boundary, pair.freedom) | {"cuped": removed}
    gap = cuped.imbalance(before, after)
    if not (gate_open and gap.se and gap.z > UNEVEN_Z):
        return finish(narrower, relative and after, reason)
    differs = above_zero(gap, boundary.scale, BALANCE_ALPHA).decisive
    reason = reason or "The arms' history differs, so the lift is not adjusted."
    unadjusted = finish(figures | {"history_differs": differs}, relative, reason)
    return unadjusted._replace(history_gap=before.estimate - after.estimate)


def headline(plan: MetricPlan, comparison: Comparison, raw: Pair | QuantilePair | None) -> Comparison:
    """Says how the figures differ from the arms' values. `raw` is the pair without an automatic cap."""
    words = ["adjusted"] * bool(comparison.cuped) + ["capped"] * bool(raw)
    if not words or comparison.difference is None:
        return comparison
    update: dict[str, Any] = {"summary": f"{comparison.summary}, {' and '.join(words)}", "adjustments": words}
    if raw and comparison.cuped and comparison.se and (plain := compare(plan, raw).comparison).se:
        figures = Figures(**plain.model_dump(include=set(Figures.model_fields)))
        update["cuped"] = Cuped(variance_removed=1 - (comparison.se / plain.se) ** 2, unadjusted=figures)
    return comparison.model_copy(update=update)


def compare_quantiles(pair: QuantilePair, metric: Metric, boundary: Boundary) -> Compared:
    control, treatment = pair.control, pair.treatment
    if not (control.units and treatment.units):
        return _no_estimate(_no_events(metric.terms[0].label))
    timeouts = _tail(pair, OVERFLOW - 1)
    extras: dict[str, Any] = {"timeouts": timeouts if timeouts.control or timeouts.treatment else None}
    if relative := pair.relative:
        se = math.hypot(*(arm.value * (arm.log_se or 0) for arm in (control, treatment)))
        figures = _figures(Effect(treatment.value - control.value, se), relative, boundary) | extras
        return Compared(
            _comparison(figures, relative, metric, boundary, gate_open=True, reason=None), relative
        )
    if control.has_value and treatment.has_value:
        extras["difference"] = treatment.value - control.value
        extras["lift"] = treatment.value / control.value - 1 if control.value else None
    reason = (
        f"An interval needs {MIN_UNITS_ABOVE} units in each arm with observations above the quantile, and a "
        "quantile from 0.01 to 600,000. The share above the control's quantile is compared instead."
    )
    higher, lower = (pair.surely_beyond(1, boundary.alpha, above=above) for above in (True, False))
    outcome = _outcome(higher, lower, metric)
    tail = _tail(pair, min(control.bucket, OVERFLOW - 1))
    return _no_estimate(
        reason, outcome="no_estimate" if outcome == "unclear" else outcome, tail=tail, **extras
    )


def compare_estimates(
    control: Effect, treatment: Effect, metric: Metric, boundary: Boundary, too_early: str | None
) -> Comparison:
    """For independent estimates that are not means over units."""
    absolute = Effect(treatment.estimate - control.estimate, math.hypot(control.se, treatment.se))
    if not absolute.se:
        return _no_estimate("Neither arm's figure has any variance.", difference=absolute.estimate).comparison
    relative = None
    if min(control.estimate, treatment.estimate) > 0:
        log_se = math.hypot(control.se / control.estimate, treatment.se / treatment.estimate)
        relative = Effect(math.log(treatment.estimate / control.estimate), log_se)
    if not relative or relative.se > _USELESS_LOG_SE:
        scale = DEFAULT_SCALE * max(control.estimate, treatment.estimate, absolute.se)
        relative, boundary = None, Boundary(boundary.alpha, scale=scale)
    figures = _figures(absolute, relative, boundary)
    return _comparison(figures, relative, metric, boundary, gate_open=not too_early, reason=too_early)


def with_overall(
    comparison: Comparison, triggered: Pair, control: Sample, rate: float, exposed_units: int
) -> Comparison:
    """Add the effect on all exposed units. It keeps the triggered comparison's multiplier."""
    if comparison.se is None or not (effect := diluted(triggered, control, rate, exposed_units)):
        return comparison
    low, high = comparison.difference_interval or (0, 0)
    interval = effect.interval((high - low) / (2 * comparison.se))
    base = control.value if control.value > 1e-60 else None
    overall = Overall(
        difference=effect.estimate,
        se=effect.se,
        difference_interval=interval,
        lift=base and effect.estimate / base,
        lift_interval=(interval[0] / base, interval[1] / base) if base else None,
    )
    return comparison.model_copy(update={"overall": overall})


def _no_events(event: str) -> str:
    return f"An arm has no {event} events."


def _no_estimate(reason: str, outcome: Outcome = "no_estimate", **known: Any) -> Compared:
    summary = (
        "no estimate" if known.get("lift") is None else f"{formatting.lift(known['lift'])} (no interval)"
    )
    return Compared(Comparison(outcome=outcome, summary=summary, reason=reason, **known))


def one_look(effect: Effect, freedom: float = math.inf) -> FixedHorizon:
    interval = effect.interval(critical_t(ALPHA, freedom))
    return FixedHorizon(z=effect.z, p_value=p_value(effect.z, freedom), interval=interval)


def _figures(
    absolute: Effect, relative: Effect | None, boundary: Boundary, freedom: float = math.inf
) -> dict[str, Any]:
    multiplier = boundary.multiplier((relative or absolute).se)
    return {
        "difference": absolute.estimate,
        "se": absolute.se,
        "difference_interval": absolute.interval(multiplier),
        "lift": relative and to_lift(relative.estimate),
        "lift_interval": relative and tuple(map(to_lift, relative.interval(multiplier))),
        "fixed_horizon": one_look(absolute, freedom),
    }


def _outcome(higher: bool, lower: bool, metric: Metric) -> Outcome:
    if not (higher or lower):
        return "unclear"
    return "better" if higher == metric.higher_is_better else "worse"


def _comparison(
    figures: dict[str, Any],
    relative: Effect | None,
    metric: Metric,
    boundary: Boundary,
    *,
    gate_open: bool,
    reason: str | None,
) -> Comparison:
    interval = figures["lift_interval"] or figures["difference_interval"]
    if relative:
        summary = formatting.with_interval(figures["lift"], interval)
    else:
        summary = formatting.with_interval(figures["difference"], interval, "{:+.3g}".format)
    return Comparison(
        outcome=_outcome(interval[0] > 0, interval[1] < 0, metric) if gate_open else "too_early",
        summary=summary,
        reason=reason,
        progress=relative and boundary.progress(relative.se),
        detectable_lift=relative and to_lift(boundary.detectable(relative.se)),
        **figures,
    )


def _tail(pair: QuantilePair, bucket: int) -> Tail:
    control, treatment, effect = pair.shares_above(bucket)
    test = one_look(effect) if effect.se else None
    return Tail(threshold=upper_bound(bucket), control=control, treatment=treatment, fixed_horizon=test)
