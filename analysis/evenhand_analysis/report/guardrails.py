"""Guardrails: the non-inferiority test of whether an arm is within a metric's margin."""

from dataclasses import replace
from typing import Literal

from evenhand_analysis import formatting
from evenhand_analysis.report.halting import evidence_of_harm, halt_alpha, halt_result
from evenhand_analysis.report.model import GuardrailResult
from evenhand_analysis.report.plan import Limit
from evenhand_analysis.report.sensitivity import SensitivityCheck
from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.quantiles import QuantilePair
from evenhand_analysis.stats.samples import AnyPair
from evenhand_analysis.stats.sequential import DEFAULT_SCALE, mixture

MarginStatus = Literal["pass", "pending", "fail"]
_FAR_BEYOND_Z = 4
_SEVERITY = ("pass", "watching", "pending", "fail", "halt")


def relative_status(relative: Effect, limit: Limit) -> MarginStatus:
    harm = Effect(-relative.estimate if limit.higher_is_better else relative.estimate, relative.se)
    low, high = harm.interval(limit.boundary.multiplier(harm.se))
    if high < limit.log_margin:
        return "pass"
    plan_complete = (limit.boundary.progress(harm.se) or 0) >= 1
    return "fail" if (harm.estimate if plan_complete else low) > limit.log_margin else "pending"


def _absolute_status(pair: Pair, limit: Limit) -> MarginStatus:
    """For a metric with no usable log ratio."""
    if not pair.gate_open or not (excess := pair.excess_harm(limit.margin, limit.higher_is_better)).se:
        return "pending"
    low, high = excess.interval(mixture(excess.se, DEFAULT_SCALE * pair.scale, limit.boundary.alpha))
    return "pass" if high < 0 else "fail" if low > 0 else "pending"


def _quantile_status(pair: QuantilePair, limit: Limit) -> MarginStatus:
    """For a quantile with no interval."""
    factor = max(1 + limit.tolerated_lift, 1e-9)
    for above in (True, False):
        if pair.surely_beyond(factor, limit.boundary.alpha, above=above):
            return "pass" if above == limit.higher_is_better else "fail"
    return "pending"


def evaluate(pair: AnyPair, relative: Effect | None, limit: Limit, among: str = "") -> GuardrailResult:
    """`relative` is the log ratio, if it is usable. `among` ends the reason, to say who was counted."""
    margin = f"its margin of {formatting.percent(limit.margin)}{among}"
    if (evidence := evidence_of_harm(pair, limit)).decisive:
        return halt_result(pair, evidence, limit, margin)
    if not limit.halt_only:
        if relative:
            status = relative_status(relative, limit)
        else:
            status = (
                _absolute_status(pair, limit) if isinstance(pair, Pair) else _quantile_status(pair, limit)
            )
        where = {"pass": "within", "fail": "beyond", "pending": "not yet shown to be within"}[status]
        return GuardrailResult(status=status, reason=f"{where} {margin}", suspect=evidence.suspect)
    if evidence.suspect or _far_beyond(pair, limit):
        return _possibly_beyond(margin)
    if not (pair.control.has_value and pair.treatment.has_value):
        # A team may never send a quantile's events, whereas a mean's units or exposures will come.
        reason = "not judged, since an arm has no data for it"
        return GuardrailResult(status="pending" if isinstance(pair, Pair) else "watching", reason=reason)
    return GuardrailResult(status="watching", reason=f"not clearly beyond {margin}")


def evaluate_sensitivity(check: SensitivityCheck, limit: Limit) -> GuardrailResult | None:
    """None unless the check suggests harm. It gets a tenth of the guardrail's false halt rate."""
    pair, limit = check.pair, replace(limit, guardrails=10 * limit.guardrails)
    excess = pair.treatment.value - pair.control.value - limit.tolerated_lift * abs(pair.control.value)
    if not (excess < 0 if limit.higher_is_better else excess > 0):
        return None
    factor = 1 + limit.tolerated_lift
    evidence = check.test(factor, halt_alpha(limit)) if check.test else evidence_of_harm(pair, limit)
    margin = f"its margin of {formatting.percent(limit.margin)} {check.how}"
    if evidence.decisive and check.may_halt:
        return halt_result(pair, evidence, limit, margin)
    if evidence.decisive:
        return GuardrailResult(status="fail", reason=f"beyond {margin}")
    return _possibly_beyond(margin) if evidence.suspect else None


def _possibly_beyond(margin: str) -> GuardrailResult:
    return GuardrailResult(status="pending", reason=f"possibly beyond {margin}", suspect=True)


def worst(results: list[GuardrailResult]) -> GuardrailResult:
    return max(results, key=lambda each: (_SEVERITY.index(each.status), each.suspect))


def _far_beyond(pair: AnyPair, limit: Limit) -> bool:
    """With too few events for any test, an estimate this far beyond the margin still delays a ship."""
    if not (isinstance(pair, Pair) and pair.control.has_value and pair.treatment.has_value):
        return False
    excess = pair.excess_harm(limit.margin, limit.higher_is_better)
    return excess.estimate > _FAR_BEYOND_Z * excess.se
