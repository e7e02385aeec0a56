"""The units that an effect needs, and the effect that some units can find."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from evenhand.config.metrics import Metric
from evenhand.config.model import Experiment, Goal
from evenhand.durations import DAY_MS
from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.moments import Moments
from evenhand_analysis.report.model import Part
from evenhand_analysis.report.plan import Limit
from evenhand_analysis.stats.cuped import variance_left
from evenhand_analysis.stats.estimates import MIN_UNITS, Sample
from evenhand_analysis.stats.sequential import ALPHA, POWER, Boundary, critical_z, normal_quantile

MAX_MDE = 1000.0


@dataclass(frozen=True)
class Baseline:
    """A metric in the control: its value and its variance between units. A proportion needs no variance."""

    value: float
    variance: float | None = None
    gate: int = MIN_UNITS

    @classmethod
    def of_ratio(cls, value: float, y_sd: float, d_mean: float, d_sd: float, correlation: float) -> Self:
        variance = y_sd**2 - 2 * value * correlation * y_sd * d_sd + (value * d_sd) ** 2
        return cls(value, variance / d_mean**2)

    @classmethod
    def of_moments(cls, moments: Moments) -> Self:
        sample = Sample(moments)
        if sample.value <= 0 or not sample.variance:
            raise InvalidInput(
                "The metric has no positive, varying values to size from. Let more events come in."
            )
        return cls(sample.value, sample.unit_variance, sample.units_needed)

    @classmethod
    def adjusted(cls, moments: Moments) -> Self:
        """With the variance that regression adjustment leaves."""
        plain = cls.of_moments(moments)
        return cls(plain.value, plain.variance_at(0) * variance_left(Sample(moments)), plain.gate)

    def variance_at(self, lift: float) -> float:
        value = self.value * (1 + lift)
        return value * (1 - value) if self.variance is None else self.variance

    def log_variance_at(self, lift: float) -> float:
        scale = self.value * (1 + lift) if self.variance is None else self.value
        return self.variance_at(lift) / scale**2

    @property
    def units_needed(self) -> float:
        if self.variance is None:
            return max(self.gate, 25 * (1 - 2 * self.value) ** 2 / self.variance_at(0))
        return self.gate

    @property
    def max_lift(self) -> float:
        return min(MAX_MDE, 1 / self.value - 1) if self.variance is None else MAX_MDE


@dataclass(frozen=True)
class Design:
    weights: tuple[float, ...] = (1, 1)
    trigger_rate: float = 1.0
    guardrails: Mapping[str, tuple[Baseline, float]] = field(default_factory=dict)
    """Each one's baseline and tolerated lift: positive where a rise is the harm."""
    units_per_day: float | None = None
    """New units that enter the experiment."""
    min_days: float = 0.0
    alpha: float = ALPHA
    power: float = POWER
    goal: Goal = "improve"
    ramped: bool = False
    """A ramp ships only after its last step, so it gains nothing from passing earlier."""

    @property
    def shares(self) -> tuple[float, float]:
        """Of all exposed units, those analysed in the control and in the smallest treatment arm."""
        scale = self.trigger_rate / sum(self.weights)
        return self.weights[0] * scale, min(self.weights[1:]) * scale

    @property
    def alpha_each(self) -> float:
        return self.alpha / (len(self.weights) - 1)

    @property
    def power_each(self) -> float:
        """Shipping needs every guardrail to pass, and any primary to win, so they share the misses."""
        return 1 - (1 - self.power) / (len(self.guardrails) + (self.goal == "improve"))


class Size(Part):
    """Counts are of exposed units. `per_arm` is the largest arm's."""

    baseline: float
    mde: float
    fixed_horizon_mde: float
    fixed_horizon_per_arm: int
    fixed_horizon_total: int
    sequential_per_arm: int
    sequential_total: int
    sequential_by_arm: list[int]
    guardrail_totals: dict[str, int]
    limited_by: str
    days: float | None
    alpha: float
    power: float


def size_for_effect(baseline: Baseline, mde: float, design: Design) -> Size:
    if mde >= baseline.max_lift and baseline.variance is None:
        raise InvalidInput(
            f"A proportion of {baseline.value:g} cannot rise by {mde:.0%}. Give a smaller effect."
        )
    needs = {"primary": _primary_units(baseline, mde, design)} | _guardrail_units(design)
    limit = max(needs, key=needs.__getitem__)
    return _size(baseline, design, (mde, needs[limit]), (mde, _fixed_units(baseline, mde, design)), limit)


def size_for_no_harm(design: Design) -> Size:
    """For a harmless change to pass every guardrail. `mde` is the margin of the one that needs most."""
    if not design.guardrails:
        raise InvalidInput("Showing no harm takes a guardrail, with its baseline and its margin.")
    design = replace(design, goal="no_harm")
    needs = _guardrail_units(design)
    limit = max(needs, key=needs.__getitem__)
    baseline, tolerated = design.guardrails[limit]
    reach = critical_z(design.alpha_each) + normal_quantile(design.power_each)
    variance = sum(baseline.log_variance_at(0) / share for share in design.shares)
    fixed = variance * (reach / math.log1p(tolerated)) ** 2
    return _size(baseline, design, (abs(tolerated), needs[limit]), (abs(tolerated), fixed), limit)


def size_for_units(baseline: Baseline, units: int, design: Design) -> Size:
    sequential = _smallest_effect(lambda mde: _primary_units(baseline, mde, design), baseline, units)
    fixed = _smallest_effect(lambda mde: _fixed_units(baseline, mde, design), baseline, units)
    needs = {"primary": units} | _guardrail_units(design)
    return _size(baseline, design, (sequential, units), (fixed, units), max(needs, key=needs.__getitem__))


def days_needed(
    experiment: Experiment,
    moments: Moments,
    units_per_day: float,
    guardrails: Mapping[str, tuple[Metric, Moments]] | None = None,
    trigger_rate: float = 1.0,
) -> Size:
    """Size an experiment for its goal, from past moments. `units_per_day` enter the experiment."""
    if (experiment.mde is None and experiment.goal == "improve") or units_per_day <= 0:
        raise InvalidInput("Sizing in days needs an `mde` and some traffic.")
    limits = {
        name: (Baseline.adjusted(past), Limit(guardrail.margin, metric.higher_is_better).tolerated_lift)
        for name, (metric, past) in (guardrails or {}).items()
        if not (guardrail := experiment.guardrails[name]).halt_only
    }
    weights = tuple(arm.weight for arm in experiment.arms)
    design = Design(weights, trigger_rate, limits, units_per_day, experiment.min_duration_ms / DAY_MS)
    design = replace(design, ramped=experiment.ramp is not None)
    if experiment.mde is None:
        return size_for_no_harm(design)
    return size_for_effect(Baseline.adjusted(moments), experiment.mde, design)


def _fixed_units(baseline: Baseline, mde: float, design: Design) -> float:
    control, treatment = design.shares
    pooled = baseline.variance_at(mde * treatment / (control + treatment))
    null = math.sqrt(pooled * (1 / control + 1 / treatment))
    actual = math.sqrt(baseline.variance_at(0) / control + baseline.variance_at(mde) / treatment)
    reach = critical_z(design.alpha_each) * null + normal_quantile(design.power_each) * actual
    return (reach / (baseline.value * mde)) ** 2


def _sequential_units(baseline: Baseline, lift: float, effect: float, design: Design) -> float:
    """For `effect` on the log scale to cross its planned boundary, with the treatment at `lift`."""
    control, treatment = design.shares
    se = Boundary(design.alpha_each, effect).se_for(effect, design.power_each, at_the_end=design.ramped)
    variance = baseline.log_variance_at(0) / control + baseline.log_variance_at(lift) / treatment
    return max(variance / se**2, baseline.units_needed / min(control, treatment))


def _primary_units(baseline: Baseline, mde: float, design: Design) -> float:
    return _sequential_units(baseline, mde, math.log1p(mde), design)


def _guardrail_units(design: Design) -> dict[str, float]:
    units = {}
    for name, (baseline, tolerated) in design.guardrails.items():
        if not tolerated or tolerated <= -1:
            raise InvalidInput(
                f"{name} cannot be sized for a margin of {tolerated:g}. Give it another margin."
            )
        units[name] = _sequential_units(baseline, 0, abs(math.log1p(tolerated)), design)
    return units


def _smallest_effect(units_for: Callable[[float], float], baseline: Baseline, units: int) -> float:
    low, high = 1e-12, baseline.max_lift * (1 - 1e-9)
    if (least := units_for(high)) > units:
        raise InvalidInput(
            f"{units:,} units are too few to judge any effect. Give at least {math.ceil(least):,}."
        )
    for _ in range(50):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if units_for(middle) > units else (low, middle)
    return high


def _size(
    baseline: Baseline,
    design: Design,
    sequential: tuple[float, float],
    fixed: tuple[float, float],
    limit: str,
) -> Size:
    """`sequential` and `fixed` are each an effect and the total units for it."""
    by_arm, fixed_by_arm = (
        [math.ceil(total * weight / sum(design.weights)) for weight in design.weights]
        for _, total in (sequential, fixed)
    )
    return Size(
        baseline=baseline.value,
        mde=sequential[0],
        fixed_horizon_mde=fixed[0],
        fixed_horizon_per_arm=max(fixed_by_arm),
        fixed_horizon_total=sum(fixed_by_arm),
        sequential_per_arm=max(by_arm),
        sequential_total=sum(by_arm),
        sequential_by_arm=by_arm,
        guardrail_totals={name: math.ceil(units) for name, units in _guardrail_units(design).items()},
        limited_by=limit,
        days=max(design.min_days, sum(by_arm) / design.units_per_day) if design.units_per_day else None,
        alpha=design.alpha_each,
        power=design.power_each,
    )
