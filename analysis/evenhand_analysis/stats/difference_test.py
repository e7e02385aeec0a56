"""The one sequential test behind halts and balance checks: is an arm beyond a multiple of the control?

With enough units (`Pair.gate_open`) it is a normal mixture test. Before that, events are too rare for a
normal approximation, and it is a binomial test of which arm they fell in, which holds at any split.
"""

import math
from dataclasses import dataclass, field

from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.quantiles import QuantilePair
from evenhand_analysis.stats.sequential import dirichlet_evidence, mixture, normal_quantile
from evenhand_analysis.stats.student_t import p_value

SCALE = 0.25
"""The relative difference that the mixture is tuned to."""
SUSPECT_Z = normal_quantile(0.99)
_SMALL_SAMPLE = 3
_BINOMIAL_PRIOR = 2
"""Weak, since a rare event shows only large differences."""
_BINOMIAL_SHARE = 0.25
"""Its share of α. The binomial test is an early look at what the normal test sees later."""


@dataclass(frozen=True)
class Evidence:
    suspect: bool = False
    """Significant at 1% for a single look. It is enough to delay a ship, and may go away."""
    decisive: bool = False
    """Significant at α, however often one looks."""
    statistics: dict[str, float] = field(default_factory=dict)

    def __or__(self, other: "Evidence") -> "Evidence":
        """The stronger of the two."""
        return max(self, other, key=lambda each: (each.decisive, each.suspect))


def beyond(pair: Pair | QuantilePair, factor: float, alpha: float, *, above: bool) -> Evidence:
    """Evidence that the treatment is above, or below, `factor` times the control. `alpha` is two-sided."""
    if isinstance(pair, QuantilePair):
        return _of_quantiles(pair, factor, alpha, above)
    if not (pair.control.has_value and pair.treatment.has_value):
        return Evidence()
    excess = pair.excess_harm(factor - 1 if above else 1 - factor, not above)
    if excess.estimate <= 0:
        return Evidence()
    if pair.gate_open:
        # A small arm that is short of rare events by chance understates its own variance too.
        pooled = pair.pooled.unit_variance * (1 / pair.treatment.units + factor**2 / pair.control.units)
        se = excess.se if above else max(excess.se, math.sqrt(pooled))
        return above_zero(Effect(excess.estimate, se), SCALE * pair.scale, alpha)
    return _of_affected_units(pair, factor, alpha, above) | _of_skewed_residuals(pair, factor, alpha)


def beyond_in_small_sample(
    pair: Pair | QuantilePair, factor: float, alpha: float, *, above: bool
) -> Evidence:
    """For a few units of like size, which need Student's t distribution and not the normal."""
    control, treatment = pair.control, pair.treatment
    units = min(control.units, treatment.units)
    if units < _SMALL_SAMPLE or factor <= 0 or not (control.has_value and treatment.has_value):
        return Evidence()
    if isinstance(pair, Pair):
        excess, scale = pair.excess_harm(factor - 1 if above else 1 - factor, not above), pair.scale
    else:
        excess, scale = pair.excess_share(factor, above=above), 1.0
    if excess.estimate <= 0 or not excess.se:
        return Evidence()
    z = -normal_quantile(p_value(excess.z, units - 1) / 2)
    return above_zero(Effect(excess.estimate, excess.estimate / max(z, 1e-9)), SCALE * scale, alpha)


def above_zero(effect: Effect, scale: float, alpha: float) -> Evidence:
    if not effect.se:
        return Evidence()
    boundary = mixture(effect.se, scale, alpha)
    return Evidence(effect.z > SUSPECT_Z, effect.z > boundary, {"z": effect.z, "boundary": boundary})


def too_many(own: float, other: float, share: float, alpha: float) -> Evidence:
    """Evidence that more events fell in one arm than its expected `share` of them."""
    total = own + other
    if not 0 < share < 1 or own - 0.5 <= share * total:
        return Evidence()
    # The likelihood ratio statistic, with a continuity correction.
    cells = ((own - 0.5, share), (other + 0.5, 1 - share))
    deviance = 2 * sum(count * math.log(count / (total * chance)) for count, chance in cells)
    log_e = dirichlet_evidence([own, other], [share, 1 - share], _BINOMIAL_PRIOR)
    boundary = -math.log(_BINOMIAL_SHARE * alpha)
    decisive = log_e > boundary
    return Evidence(decisive or deviance > SUSPECT_Z**2, decisive, {"log_e": log_e, "boundary": boundary})


def _of_affected_units(pair: Pair, factor: float, alpha: float, above: bool) -> Evidence:
    """Counts the units with any event, such as buyers or those who met an error."""
    control, treatment = pair.control, pair.treatment
    if min(control.value, treatment.value) < 0 or factor <= 0:
        return Evidence()
    in_control, in_treatment = control.moments.affected_units, treatment.moments.affected_units
    if in_control and in_treatment and control.value and treatment.value:
        # Fewer buyers are no harm if each spends more, so what an affected unit counts for moves the null.
        control_size = control.value * control.units / in_control
        sizes = control_size / (treatment.value * treatment.units / in_treatment)
        factor *= max(sizes, 1) if above else min(sizes, 1)
    share = factor * treatment.units / (factor * treatment.units + control.units)
    counts = (in_treatment, in_control, share) if above else (in_control, in_treatment, 1 - share)
    found = too_many(*counts, alpha)
    affected = {"control_affected_units": in_control, "treatment_affected_units": in_treatment}
    return Evidence(found.suspect, found.decisive, found.statistics | affected)


def _of_skewed_residuals(pair: Pair, factor: float, alpha: float) -> Evidence:
    """For rare departures from the usual value, such as missing latencies or storms of errors.

    The residuals are taken as the number of equal events that has their variance and skew.
    """
    pooled, control, treatment = pair.pooled, pair.control, pair.treatment
    if abs(skew := pooled.skew) < 1 or factor <= 0 or (control.value < 0 and factor != 1):
        return Evidence()
    events, size = pooled.units / skew**2, skew * math.sqrt(pooled.unit_variance)
    weight = control.units + factor * treatment.units
    # How many more of those events the treatment has than the null allows it.
    surplus = (treatment.value - factor * control.value) * treatment.units * control.units / weight / size
    share = (factor * treatment.units if surplus > 0 else control.units) / weight
    own = min(events, share * events + abs(surplus))
    return too_many(own, events - own, share, alpha)


def _of_quantiles(pair: QuantilePair, factor: float, alpha: float, above: bool) -> Evidence:
    if factor <= 0:
        return Evidence()
    if not (relative := pair.relative):
        apart = pair.surely_beyond(factor, alpha, above=above)
        return Evidence(apart, apart)
    sign = 1 if above else -1
    found = above_zero(Effect(sign * (relative.estimate - math.log(factor)), relative.se), SCALE, alpha)

    # Rounded timings leave gaps that a quantile jumps by chance. The difference must survive moving each
    # arm's quantile towards the other's by its sampling error; on smooth data that asks no more.
    def survives(multiplier: float) -> bool:
        step = sign * multiplier / math.sqrt(2)
        control = pair.control.at(pair.control.p + step * pair.control.share_se)
        treatment = pair.treatment.at(pair.treatment.p - step * pair.treatment.share_se)
        return sign * (treatment - factor * control) > 0

    decisive = found.decisive and survives(found.statistics["boundary"])
    return Evidence(decisive or (found.suspect and survives(SUSPECT_Z)), decisive, found.statistics)
