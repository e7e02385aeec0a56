"""How many days an experiment needs, from what spans of past traffic would have given it.

Days are not units over units a day. People return: they add no units, but each unit's value grows steadier.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand.errors import InvalidInput
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.sizing.sample_size import Baseline, Size
from evenhand_analysis.stats.cuped import variance_left
from evenhand_analysis.stats.estimates import MIN_UNITS, NO_UNITS, Sample
from evenhand_analysis.stats.quantiles import NO_OBSERVATIONS, QuantileSample

MAX_DAYS = 3650


@dataclass(frozen=True)
class Horizon:
    """What an experiment on all traffic would have gathered in this many days."""

    days: float
    units: int
    """Those for which the metric has a value."""
    unadjusted: Baseline
    """With any automatic cap."""
    left_by_adjustment: float = 1.0
    left_by_cap: float = 1.0
    """Shares of the variance."""

    @property
    def baseline(self) -> Baseline:
        return replace(self.unadjusted, variance=self.unadjusted.variance_at(0) * self.left_by_adjustment)

    def as_guardrail(self) -> "Horizon":
        """A guardrail has no automatic cap, and is not adjusted where that would have cut."""
        if self.left_by_cap == 1:
            return self
        variance = self.unadjusted.variance_at(0) / self.left_by_cap
        return Horizon(self.days, self.units, replace(self.unadjusted, variance=variance))

    @classmethod
    def of(cls, days: float, everyone: ArmSummary, metric: Metric) -> "Horizon":
        if not metric.quantile:
            moments = everyone.moments.get(metric.key, NO_UNITS)
            if moments.units < MIN_UNITS:
                closed = " whose window has closed" if metric.window else ""
                raise InvalidInput(f"It takes {MIN_UNITS} units{closed}, and there are {moments.units}.")
            raw = Baseline.of_moments(moments)
            whole = Baseline.of_moments(moments.uncapped()) if moments.cap else raw
            left_by_cap = raw.log_variance_at(0) / whole.log_variance_at(0)
            return cls(days, moments.units, raw, variance_left(Sample(moments)), left_by_cap)
        bands = everyone.quantiles.get(metric.key, {}).values()
        sample = QuantileSample(sum(bands, NO_OBSERVATIONS), metric.quantile)
        if (log_se := sample.log_se) is None:
            raise InvalidInput("Too few units have observations above the quantile.")
        return cls(days, sample.units, Baseline(sample.value, sample.units * (sample.value * log_se) ** 2))


class Forecast(Size):
    observed_days: float
    observed_units: int
    variance_removed: float
    """By regression adjustment and the automatic cap, for which the size takes credit."""
    basis: str


def forecast(horizons: Sequence[Horizon], size_for: Callable[[Baseline], Size], share: float) -> Forecast:
    """For an experiment on `share` of the traffic. `horizons` run from short to long."""
    days = _days_until(horizons, [size_for(each.baseline).sequential_total for each in horizons], share)
    longest = horizons[-1]
    observed = formatting.span(longest.days * DAY_MS)
    basis = f"From {longest.units:,} units in the archive's last {observed}."
    shares = [(each.left_by_adjustment, each.left_by_cap) for each in horizons]
    known = [each.days for each in horizons]
    adjustment, cap = (float(np.interp(days or MAX_DAYS, known, each)) for each in zip(*shares, strict=True))
    basis += _credit(adjustment, cap)
    if days is None:
        basis += " New units come too slowly to reach that many in ten years."
    elif days > longest.days:
        basis += " Beyond that it is a projection, in which new units keep slowing and the variance stays."
    if longest.days < 6.5:
        basis += " Less than a week shows little of how people return, so expect it to take longer."
    size = size_for(_baseline_at(horizons, days or MAX_DAYS))
    return Forecast(
        **dict(size) | {"days": days},
        observed_days=longest.days,
        observed_units=longest.units,
        variance_removed=1 - adjustment * cap,
        basis=basis,
    )


def days_on_ramp(days: float, shares: Sequence[float], step_days: float) -> float:
    """For a ramp through `shares` to end, and to gather what `days` at the last of them would."""
    shortfall = sum(step_days * (1 - share / shares[-1]) for share in shares)
    return max(step_days * len(shares), days + shortfall)


def _credit(left_by_adjustment: float, left_by_cap: float) -> str:
    shares = {"regression adjustment": left_by_adjustment, "the automatic cap": left_by_cap}
    if not (credited := [name for name, left in shares.items() if left < 0.995]):
        return " Its history and dimensions give regression adjustment nothing to remove."
    removed = 1 - left_by_adjustment * left_by_cap
    return f" It takes credit for {' and '.join(credited)}, at {removed:.0%} less variance."


def _baseline_at(horizons: Sequence[Horizon], days: float) -> Baseline:
    known = np.log(
        [[h.days, h.baseline.value, h.baseline.variance_at(0), h.baseline.gate] for h in horizons]
    ).T
    value, variance, gate = (math.exp(np.interp(math.log(days), known[0], each)) for each in known[1:])
    return Baseline(value, variance, round(gate))


def _days_until(horizons: Sequence[Horizon], needed: Sequence[int], share: float) -> float | None:
    """When `share` of the traffic has brought the units needed; None if not within MAX_DAYS.

    `needed` are the units that each horizon's variance calls for. Between horizons, both follow a power law.
    Beyond them the units go on slowing at the last pace seen, and the variance stays.
    """
    days, units = np.log([[each.days, each.units * share] for each in horizons]).T
    slopes = np.clip(np.diff(units) / np.diff(days), 0, 1) if len(days) > 1 else np.ones(1)
    grid = np.linspace(math.log(1e-6), math.log(MAX_DAYS), 20_000)
    reached = np.interp(grid, days, units)
    reached += slopes[-1] * np.maximum(grid - days[-1], 0) + np.minimum(grid - days[0], 0)
    enough = reached >= np.interp(grid, days, np.log(needed))
    return math.exp(grid[enough.argmax()]) if enough.any() else None
