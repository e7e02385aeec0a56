"""Sensitivity analysis: a result must not rest on a cap, a denominator, history or leaving out outliers."""

import math

from evenhand.config.metrics import Metric
from evenhand_analysis import formatting
from evenhand_analysis.report.comparisons import Compared
from evenhand_analysis.report.model import Comparison, Withheld
from evenhand_analysis.stats.difference_test import SUSPECT_Z, Evidence, beyond
from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.samples import AnyPair, Samples
from evenhand_analysis.stats.sequential import BALANCE_ALPHA, Boundary


def moved_up(comparison: Comparison, metric: Metric) -> bool:
    return (comparison.outcome == "better") == metric.higher_is_better


def denominator_moved(denominators: Pair, *, ratio_up: bool) -> Evidence:
    """That the denominator per unit has moved in the way that sends a ratio up, or down."""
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
        adjusted, boundary = (
            Effect(comparison.difference, before.se),
            Boundary(boundary.alpha, scale=capped.scale),
        )
    else:
        agree = sign * (uncapped.treatment.value - uncapped.control.value) > 0
        return None if agree else Withheld(cause="cap", reason=reason, decisive=False)
    # What the cap leaves out. As in Hausman's test, its variance is the difference of the two variances.
    rest = Effect(sign * (after.estimate - before.estimate), math.sqrt(max(after.se**2 - before.se**2, 0)))
    left = 1 - comparison.cuped.variance_removed if comparison.cuped else 1
    estimate, se = (
        sign * adjusted.estimate + rest.estimate,
        math.hypot(adjusted.se * math.sqrt(left), rest.se),
    )
    if estimate > boundary.multiplier(se) * se or (estimate > 0 and rest.estimate >= -SUSPECT_Z * rest.se):
        return None
    return Withheld(cause="cap", reason=reason, decisive=estimate < -boundary.multiplier(se) * se)


def by_history(compared: Compared, metric: Metric) -> Withheld | None:
    """Adjusting cannot mend it: history is a noisy measure of the difference, or was itself treated."""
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
