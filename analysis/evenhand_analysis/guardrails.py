"""Whether an arm is within a guardrail's margin, beyond it, or so far beyond that it must halt."""

import math
from dataclasses import dataclass
from typing import Literal

from evenhand_analysis import words
from evenhand_analysis.estimates import Effect, Pair
from evenhand_analysis.model import GuardrailResult
from evenhand_analysis.quantiles import QuantilePair
from evenhand_analysis.sequential import ALPHA, DEFAULT_SCALE, Boundary, mixture

HALT_ALPHA = 0.02
"""Two-sided, and shared among all arms and guardrails: about 1% of harmless experiments halt."""
HALT_SCALE = 0.25

Standing = Literal["pass", "pending", "fail"]


@dataclass(frozen=True)
class Limit:
    """A guardrail's margin, and its share of the error rates."""

    margin: float
    higher_is_better: bool
    halt_only: bool = False
    treatments: int = 1
    guardrails: int = 1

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


def relative_standing(relative: Effect, limit: Limit) -> Standing:
    harm, boundary = limit.harm(relative), limit.boundary
    low, high = harm.interval(boundary.multiplier(harm.se))
    if high < limit.log_margin:
        return "pass"
    plan_complete = (boundary.progress(harm.se) or 0) >= 1
    return "fail" if (harm.estimate if plan_complete else low) > limit.log_margin else "pending"


def absolute_standing(pair: Pair, limit: Limit) -> Standing:
    """For a metric with no usable log ratio."""
    if not pair.gate_open or not (excess := pair.excess_harm(limit.margin, limit.higher_is_better)).se:
        return "pending"
    low, high = excess.interval(mixture(excess.se, DEFAULT_SCALE * pair.scale, limit.boundary.alpha))
    return "pass" if high < 0 else "fail" if low > 0 else "pending"


def bounded_standing(pair: QuantilePair, limit: Limit, alpha: float) -> Standing:
    """For a quantile with no interval. Each arm's bounds take half of α."""
    control_low, control_high = pair.control.sure_bounds(alpha / 2)
    low, high = pair.treatment.sure_bounds(alpha / 2)
    allowed = max(1 + limit.tolerated_lift, 1e-9)
    above, below = low > allowed * control_high, high < allowed * control_low
    if not (above or below):
        return "pending"
    return "pass" if above == limit.higher_is_better else "fail"


def mean_halt(pair: Pair, limit: Limit) -> dict[str, float] | None:
    """The statistics of clear harm, if there is any."""
    if not pair.gate_open or not (excess := pair.excess_harm(limit.margin, limit.higher_is_better)).se:
        return None
    multiplier = mixture(excess.se, HALT_SCALE * pair.scale, limit.halt_alpha)
    return _evidence(pair, limit, z=excess.z, boundary=multiplier) if excess.z > multiplier else None


def quantile_halt(pair: QuantilePair, limit: Limit) -> dict[str, float] | None:
    if not (relative := pair.relative):
        return _evidence(pair, limit) if bounded_standing(pair, limit, limit.halt_alpha) == "fail" else None
    harm = limit.harm(relative)
    z, multiplier = (
        (harm.estimate - limit.log_margin) / harm.se,
        mixture(harm.se, HALT_SCALE, limit.halt_alpha),
    )
    if z <= multiplier:
        return None
    # Rounded timings leave gaps that a quantile jumps by chance. The harm must survive moving each
    # arm's quantile towards the other's by its sampling error; on smooth data that asks no more.
    step = (-1 if limit.higher_is_better else 1) * multiplier / math.sqrt(2)
    control = pair.control.at(pair.control.p + step * pair.control.share_se)
    treatment = pair.treatment.at(pair.treatment.p - step * pair.treatment.share_se)
    beyond = step * (treatment - (1 + limit.tolerated_lift) * control) > 0
    return _evidence(pair, limit, z=z, boundary=multiplier) if beyond else None


def _evidence(pair: Pair | QuantilePair, limit: Limit, **test: float) -> dict[str, float]:
    arms = {"control": pair.control, "treatment": pair.treatment}
    values = {name: arm.value for name, arm in arms.items() if arm.has_value}
    units = {f"{name}_units": arm.units for name, arm in arms.items()}
    return {**values, **units, "margin": limit.margin, "alpha": limit.halt_alpha, **test}


def describe(standing: Standing, evidence: dict[str, float] | None, limit: Limit) -> GuardrailResult:
    margin = f"its margin of {words.percent(limit.margin)}"
    if evidence:
        treatment, control = (
            words.number(evidence[arm]) if arm in evidence else "off the scale"
            for arm in ("treatment", "control")
        )
        reason = f"{treatment} against {control} in the control, clearly beyond {margin}"
        return GuardrailResult(status="halt", reason=reason, statistics=evidence)
    if limit.halt_only:
        return GuardrailResult(status="watching", reason=f"no clear harm beyond {margin}")
    where = {"pass": "within", "fail": "beyond", "pending": "not yet shown to be within"}[standing]
    return GuardrailResult(status=standing, reason=f"{where} {margin}")
