"""Sensitivity analysis: a result must not rest on a cap, a denominator, history or leaving out outliers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from evenhand.config.metrics import Metric, Term
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import D, Y
from evenhand_analysis.report.comparisons import Compared, compare
from evenhand_analysis.report.model import Change, Comparison, Withheld
from evenhand_analysis.report.plan import MetricPlan
from evenhand_analysis.stats.difference_test import SUSPECT_Z, Evidence, beyond
from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.samples import AnyPair, Samples
from evenhand_analysis.stats.sequential import BALANCE_ALPHA, Boundary


class SensitivityCheck(NamedTuple):
    """Another way to count a guardrail's metric. It need not pass, but harm in it stops a pass."""

    pair: AnyPair
    how: str
    may_halt: bool
    test: Callable[[float, float], Evidence] | None = None
    """Given the tolerated ratio and α, the evidence of harm, in place of the usual test."""


def guardrail_checks(
    metric: Metric, samples: Samples, with_early: Samples | None, arm: str
) -> Iterator[SensitivityCheck]:
    if whole := samples.with_outliers.get(arm):
        test = partial(samples.beyond_with_outliers, arm, above=not metric.higher_is_better)
        yield SensitivityCheck(whole, "with its outliers", may_halt=True, test=test)
    if uncapped := samples.uncapped.get(arm):
        yield SensitivityCheck(uncapped, "without its cap", may_halt=False)
    if metric.is_ratio and isinstance(pair := uncapped or samples.pairs[arm], Pair):
        moved = denominator_moved(pair.per_unit(D), ratio_up=metric.higher_is_better)
        if moved.suspect:
            how = f"in {metric.terms[0].label} events per unit"
            yield SensitivityCheck(pair.per_unit(Y), how, may_halt=False)
    if with_early:
        yield SensitivityCheck(
            with_early.pairs[arm], "with the events just before first exposures", may_halt=True
        )


def with_checks(plan: MetricPlan, compared: Compared, samples: Samples, arm: str) -> Comparison:
    """Add the lift without the cap, a ratio's two sides, and any reason to withhold the primary's result."""
    comparison, metric, pair = compared.comparison, plan.metric, samples.pairs[arm]
    changes, numerator = {}, None
    if uncapped := samples.uncapped.get(arm):
        changes["uncapped"] = _change("uncapped", compare(plan, uncapped).comparison)
    if metric.is_ratio and isinstance(whole := uncapped or pair, Pair) and comparison.difference is not None:
        per_unit = replace(
            plan, metric=Metric.model_construct(sum=metric.terms[0].types, better=metric.better)
        )
        numerator, denominators = compare(per_unit, whole.per_unit(Y)).comparison, whole.per_unit(D)
        above, below = (_named(term) for term in metric.terms)
        changes["numerator"] = _change(above, numerator)
        changes["denominator"] = _change(below, compare(per_unit, denominators).comparison)
    comparison = comparison.model_copy(update=changes)
    if plan.role != "primary" or comparison.outcome not in ("better", "worse"):
        return comparison
    reasons = [
        by_denominator(comparison, numerator, denominators, metric) if numerator else None,
        by_cap(comparison, pair, uncapped, metric, plan.boundary) if uncapped else None,
        by_tail(comparison, pair, samples.tail),
        by_history(compared, metric),
        by_outliers(comparison, samples, arm, metric) if samples.with_outliers else None,
    ]
    withheld = max(filter(None, reasons), key=lambda reason: reason.decisive, default=None)
    return comparison.model_copy(update={"withheld": withheld})


def _named(term: Term) -> str:
    return {"sum": f"{term.label} value", "rank": term.argument}.get(term.aggregate, term.label)


def _change(name: str, comparison: Comparison) -> Change:
    return Change(name=name, **comparison.model_dump(include={"lift", "lift_interval", "summary"}))


def moved_up(comparison: Comparison, metric: Metric) -> bool:
    return (comparison.outcome == "better") == metric.higher_is_better


def denominator_moved(denominators: Pair, *, ratio_up: bool) -> Evidence:
    """Evidence that the denominator per unit has moved in the direction that raises, or lowers, the ratio."""
    return beyond(denominators, 1, BALANCE_ALPHA, above=not ratio_up)


def by_denominator(
    ratio: Comparison, numerator: Comparison, denominators: Pair, metric: Metric
) -> Withheld | None:
    """Where the denominator has moved, the numerator per unit must show the same result by itself."""
    if numerator.outcome == ratio.outcome or not (ratio.numerator and ratio.denominator):
        return None
    evidence = denominator_moved(denominators, ratio_up=moved_up(ratio, metric))
    opposite = numerator.outcome in ("better", "worse")
    if not (evidence.suspect or opposite):
        return None
    parts = " and ".join(f"{each.name} is at {each.summary}" for each in (ratio.numerator, ratio.denominator))
    reason = f"it may have moved by its denominator: per unit, {parts}"
    return Withheld(cause="denominator", reason=reason, decisive=evidence.decisive or opposite)


def by_cap(
    comparison: Comparison, capped: AnyPair, uncapped: AnyPair, metric: Metric, boundary: Boundary
) -> Withheld | None:
    """Without its cap the metric must be significant too, or point the same way and differ only by chance."""
    if not comparison.uncapped or comparison.difference is None:
        return None
    sign = 1 if moved_up(comparison, metric) else -1
    reason = f"without its cap it is at {comparison.uncapped.summary}, and the two must agree"
    before, after = capped.relative, uncapped.relative
    if before and after and comparison.lift is not None and comparison.se:
        adjusted = Effect(math.log1p(comparison.lift), before.se)
    elif isinstance(capped, Pair) and isinstance(uncapped, Pair):
        before, after = capped.absolute, uncapped.absolute
        adjusted = Effect(comparison.difference, before.se)
        boundary = Boundary(boundary.alpha, scale=capped.scale)
    else:
        agree = sign * (uncapped.treatment.value - uncapped.control.value) > 0
        return None if agree else Withheld(cause="cap", reason=reason, decisive=False)
    # What the cap leaves out. As in Hausman's test, its variance is the difference of the two variances.
    rest = Effect(sign * (after.estimate - before.estimate), math.sqrt(max(after.se**2 - before.se**2, 0)))
    left = 1 - comparison.cuped.variance_removed if comparison.cuped else 1
    estimate = sign * adjusted.estimate + rest.estimate
    se = math.hypot(adjusted.se * math.sqrt(left), rest.se)
    multiplier = boundary.multiplier(se)
    # Nobody chose an automatic cap, so nothing in the interval of what it leaves out may reverse the result.
    margin = 0 if metric.limit else multiplier * rest.se
    if estimate > multiplier * se or (estimate > margin and rest.estimate >= -SUSPECT_Z * rest.se):
        return None
    return Withheld(cause="cap", reason=reason, decisive=estimate < -multiplier * se)


def by_tail(comparison: Comparison, pair: AnyPair, tail: float) -> Withheld | None:
    """A few large units may be missing from an arm by chance, so history says how much they could matter."""
    if not (
        tail and comparison.difference and comparison.se and (interval := comparison.difference_interval)
    ):
        return None
    multiplier = (interval[1] - interval[0]) / 2 / comparison.se
    if abs(comparison.difference) > multiplier * math.sqrt(
        tail / pair.control.units + tail / pair.treatment.units
    ):
        return None
    reason = "history has a few units so far above the automatic cap that they could still reverse it"
    return Withheld(cause="cap", reason=reason, decisive=False)


def by_history(compared: Compared, metric: Metric) -> Withheld | None:
    """CUPED cannot correct for unlike arms, since history is a noisy measure of them, or was treated."""
    if not compared.history_gap or (compared.history_gap > 0) != moved_up(compared.comparison, metric):
        return None
    reason = "the arms differed in the same way before their first exposures"
    return Withheld(cause="history", reason=reason, decisive=compared.comparison.history_differs)


def by_outliers(comparison: Comparison, samples: Samples, arm: str, metric: Metric) -> Withheld | None:
    """Setting outliers aside must not hide an opposite effect on them that outweighs the rest."""
    whole, up = samples.with_outliers[arm], moved_up(comparison, metric)
    differences = [whole.treatment.value - whole.control.value]
    kept, alone = samples.pairs[arm], samples.outliers_alone[arm]
    if isinstance(kept, Pair) and isinstance(alone, Pair) and alone.control.units and alone.treatment.units:
        # As if each arm had its share of them: their number is far noisier than their values.
        differences.append(sum(each.pooled.denominator * each.absolute.estimate for each in (kept, alone)))
    if all((difference > 0) == up for difference in differences):
        return None
    if not (evidence := samples.beyond_with_outliers(arm, 1, BALANCE_ALPHA, above=not up)).suspect:
        return None
    treatment, control = (formatting.number(each.value) for each in (whole.treatment, whole.control))
    reason = f"its outliers point the other way. With them it is {treatment} against {control} in the control"
    return Withheld(cause="outliers", reason=reason, decisive=evidence.decisive)
