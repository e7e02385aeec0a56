"""Whether an arm is within a guardrail's margin, beyond it, or so far beyond that it must halt."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from evenhand_analysis import formatting
from evenhand_analysis.report.model import GuardrailResult
from evenhand_analysis.stats.difference_test import Evidence, beyond
from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.quantiles import QuantilePair
from evenhand_analysis.stats.samples import AnyPair
from evenhand_analysis.stats.sequential import ALPHA, DEFAULT_SCALE, Boundary, mixture

HALT_ALPHA = 0.016
"""Two-sided, and shared among all arms and guardrails: under 1% of harmless experiments halt."""

Standing = Literal["pass", "pending", "fail"]
_SEVERITY = ("pass", "watching", "pending", "fail", "halt")


@dataclass(frozen=True)
class Limit:
    """A guardrail's margin, and its share of the error rates."""

    margin: float
    higher_is_better: bool
    halt_only: bool = False
    treatments: int = 1
    guardrails: float = 1
    """How many tests share the false halts of an arm."""

    @property
    def tolerated_lift(self) -> float:
        return -self.margin if self.higher_is_better else self.margin

    @property
    def log_margin(self) -> float:
        return abs(math.log1p(self.tolerated_lift)) if self.tolerated_lift > -1 else math.inf

    @property
    def boundary(self) -> Boundary:
        """Every guardrail must pass, so α is not divided among them."""
        return Boundary(ALPHA / self.treatments, self.log_margin if self.log_margin < math.inf else None)

    @property
    def halt_alpha(self) -> float:
        return HALT_ALPHA / (self.treatments * self.guardrails)

    def harm(self, relative: Effect) -> Effect:
        return Effect(-relative.estimate if self.higher_is_better else relative.estimate, relative.se)

    def exceeded(self, pair: AnyPair) -> Evidence:
        return beyond(pair, 1 + self.tolerated_lift, self.halt_alpha, above=not self.higher_is_better)


class SensitivityCheck(NamedTuple):
    """Another way to count a guardrail's metric. It need not pass, but harm in it stops a pass."""

    pair: AnyPair
    how: str
    may_halt: bool
    test: Callable[[float, float], Evidence] | None = None
    """Given the tolerated ratio and α, the evidence of harm, in place of the usual test."""


def relative_standing(relative: Effect, limit: Limit) -> Standing:
    harm, boundary = limit.harm(relative), limit.boundary
    low, high = harm.interval(boundary.multiplier(harm.se))
    if high < limit.log_margin:
        return "pass"
    plan_complete = (boundary.progress(harm.se) or 0) >= 1
    return "fail" if (harm.estimate if plan_complete else low) > limit.log_margin else "pending"


def _absolute_standing(pair: Pair, limit: Limit) -> Standing:
    """For a metric with no usable log ratio."""
    if not pair.gate_open or not (excess := pair.excess_harm(limit.margin, limit.higher_is_better)).se:
        return "pending"
    low, high = excess.interval(mixture(excess.se, DEFAULT_SCALE * pair.scale, limit.boundary.alpha))
    return "pass" if high < 0 else "fail" if low > 0 else "pending"


def _bounded_standing(pair: QuantilePair, limit: Limit) -> Standing:
    """For a quantile with no interval."""
    factor = max(1 + limit.tolerated_lift, 1e-9)
    for above in (True, False):
        if pair.surely_beyond(factor, limit.boundary.alpha, above=above):
            return "pass" if above == limit.higher_is_better else "fail"
    return "pending"


def judge(pair: AnyPair, relative: Effect | None, limit: Limit, how: str = "") -> GuardrailResult:
    """`relative` is the log ratio, if it can be judged. `how` ends the reason, to say who was counted."""
    margin = f"its margin of {formatting.percent(limit.margin)}{how}"
    if (evidence := limit.exceeded(pair)).decisive:
        return _halt(pair, evidence, limit, margin)
    if relative:
        standing = relative_standing(relative, limit)
    else:
        standing = (
            _absolute_standing(pair, limit) if isinstance(pair, Pair) else _bounded_standing(pair, limit)
        )
    if not limit.halt_only:
        where = {"pass": "within", "fail": "beyond", "pending": "not yet shown to be within"}[standing]
        return GuardrailResult(status=standing, reason=f"{where} {margin}")
    if evidence.suspect:
        return GuardrailResult(status="pending", reason=f"possibly beyond {margin}")
    if not (pair.control.has_value and pair.treatment.has_value):
        # A team may not send a quantile's events at all. A mean's units or exposures are only yet to come.
        status: Literal["pending", "watching"] = "pending" if isinstance(pair, Pair) else "watching"
        return GuardrailResult(status=status, reason="not judged, since an arm has no data for it")
    return GuardrailResult(status="watching", reason=f"not clearly beyond {margin}")


def judge_again(reading: SensitivityCheck, limit: Limit) -> GuardrailResult | None:
    """None unless this reading suggests harm. It gets a tenth of the guardrail's false halts."""
    limit = replace(limit, guardrails=10 * limit.guardrails)
    control, treatment = reading.pair.control.value, reading.pair.treatment.value
    excess = treatment - control - limit.tolerated_lift * abs(control)
    if not (excess < 0 if limit.higher_is_better else excess > 0):
        return None
    evidence = (
        reading.test(1 + limit.tolerated_lift, limit.halt_alpha)
        if reading.test
        else limit.exceeded(reading.pair)
    )
    margin = f"its margin of {formatting.percent(limit.margin)} {reading.how}"
    if evidence.decisive and reading.may_halt:
        return _halt(reading.pair, evidence, limit, margin)
    if evidence.decisive:
        return GuardrailResult(status="fail", reason=f"beyond {margin}")
    return GuardrailResult(status="pending", reason=f"possibly beyond {margin}") if evidence.suspect else None


def worst(results: list[GuardrailResult]) -> GuardrailResult:
    return max(results, key=lambda each: _SEVERITY.index(each.status))


def _halt(pair: AnyPair, evidence: Evidence, limit: Limit, margin: str) -> GuardrailResult:
    arms = {"control": pair.control, "treatment": pair.treatment}
    values = {name: arm.value for name, arm in arms.items() if arm.has_value}
    units = {f"{name}_units": arm.units for name, arm in arms.items()}
    control, treatment = (
        formatting.number(values[name]) if name in values else "off the scale" for name in arms
    )
    return GuardrailResult(
        status="halt",
        reason=f"{treatment} against {control} in the control, clearly beyond {margin}",
        statistics={
            **values,
            **units,
            "margin": limit.margin,
            "alpha": limit.halt_alpha,
            **evidence.statistics,
        },
    )
