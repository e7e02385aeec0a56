"""The report of off-policy evaluation: IPS, SNIPS and doubly robust estimates, and reliability checks."""

from collections.abc import Mapping, Sequence

from evenhand_analysis import formatting
from evenhand_analysis.offline.intervals import change, level
from evenhand_analysis.offline.model import Estimator, PolicyEstimate, PolicyReport, PolicyResult
from evenhand_analysis.offline.policy_intervals import Influence, score_interval
from evenhand_analysis.offline.policy_sums import DEFAULT_CLIP, LOGGING, ROWS, PolicySums, Ratio, slots
from evenhand_analysis.report.model import Check, Interval
from evenhand_analysis.stats.estimates import MIN_UNITS, Effect

MIN_ESS = 500
ESTIMATORS: dict[Estimator, str] = {
    "ips": "IPS",
    "clipped": "Clipped IPS",
    "snips": "SNIPS",
    "dr": "Doubly robust",
}
_WEIGHT_ROUNDING = 1e-6
"""Propensities stored as 32-bit floats move the mean weight by less than this."""
_UNLOGGED_WARNING = 0.01


def policy_report(
    sums: PolicySums,
    names: Sequence[str],
    *,
    clip: float = DEFAULT_CLIP,
    modelled: bool = False,
    unlogged: Mapping[str, float] | None = None,
    notes: Sequence[str] = (),
) -> PolicyReport:
    """`modelled` says that the rows had a reward model's predictions."""
    policies = {
        name: _result(sums, index, name, modelled, (unlogged or {}).get(name))
        for index, name in enumerate(names)
    }
    method = (
        "Intervals are 95%, and allow for rewards that the heaviest rows could have had. "
        f"Clipped IPS caps weights at {clip:g}, which biases it, so its interval takes in that of IPS."
    )
    several = ["Intervals are not corrected for picking the best policy."] if len(names) > 1 else []
    return PolicyReport(
        **dict(policies[names[0]]),
        rows=sums.rows,
        units=sums.moments.units,
        clip=clip,
        logging=_estimate(sums, LOGGING, _row_influence(sums), Influence(0, 0)),
        policies=policies,
        notes=[method, *several, *notes],
    )


def _result(sums: PolicySums, policy: int, name: str, modelled: bool, unlogged: float | None) -> PolicyResult:
    weight, weighted, clipped, robust = slots(policy)
    ratios: dict[Estimator, Ratio] = {
        "ips": (weighted, ROWS),
        "clipped": (clipped, ROWS),
        "snips": (weighted, weight),
    }
    if modelled:
        ratios["dr"] = (robust, ROWS)
    influences = _influences(sums, policy)
    estimates = {key: _estimate(sums, ratio, *influences) for key, ratio in ratios.items()}
    estimates["clipped"] = _allowing_for_bias(estimates["clipped"], estimates["ips"])
    estimator: Estimator = "dr" if modelled else "snips"

    mean_weight = sums.moments.ratio((weight, ROWS))
    squares, largest = float(sums.weights.squares[policy]), float(sums.weights.largest[policy])
    ess = (mean_weight.estimate * sums.rows) ** 2 / squares if squares else 0.0
    clipped_share = float(sums.weights.clipped[policy]) / sums.rows
    checks = {
        "ess": _ess_check(ess, sums.rows, largest, clipped_share),
        "support": _support_check(mean_weight),
        "evidence": _evidence_check(sums.moments.units, estimates["snips"]),
    }
    if unlogged is not None:
        checks["unlogged"] = _unlogged_check(unlogged)
    failed = [check for check in checks.values() if check.status == "fail"]
    return PolicyResult(
        policy=name,
        summary=_unreliable_summary(failed)
        if failed
        else _summary(estimates[estimator], ESTIMATORS[estimator]),
        reliable=not failed,
        estimator=estimator,
        estimates=estimates,
        ess=ess,
        mean_weight=mean_weight.estimate,
        max_weight=largest,
        clipped_share=clipped_share,
        unlogged_probability=unlogged,
        checks=checks,
    )


def _row_influence(sums: PolicySums, reward: float | None = None) -> Influence:
    """The influence of a row of weight 1 whose expected reward is `reward`, by default the log's mean."""
    if reward is None:
        reward = sums.moments.ratio(LOGGING).estimate
    return Influence(reward - sums.lowest_reward, sums.highest_reward - reward) * (1 / sums.rows)


def _influences(sums: PolicySums, policy: int) -> tuple[Influence, Influence]:
    """The influence on a policy's value, and on its difference from logging, where weights are 1 less."""
    weights = sums.weights
    squares, largest = float(weights.squares[policy]), float(weights.largest[policy])
    heavy = _row_influence(sums, float(weights.squares_by_reward[policy]) / squares if squares else None)
    light = _row_influence(sums) * (float(weights.smallest[policy]) - 1)
    return heavy * largest, heavy * (largest - 1) | light


def _estimate(
    sums: PolicySums, ratio: Ratio, on_value: Influence, on_difference: Influence
) -> PolicyEstimate:
    moments = sums.moments
    if moments.means[ratio[1]] < 1e-100:
        return PolicyEstimate()
    value, difference = moments.ratio(ratio), moments.ratio(ratio, minus=LOGGING)
    if moments.units < 2:
        return PolicyEstimate(value=value.estimate, difference=difference.estimate)
    return PolicyEstimate(
        value=value.estimate,
        se=value.se,
        interval=score_interval(value, on_value),
        difference=difference.estimate,
        difference_interval=score_interval(difference, on_difference),
    )


def _allowing_for_bias(clipped: PolicyEstimate, ips: PolicyEstimate) -> PolicyEstimate:
    """Widens the clipped intervals to include those of IPS, which has no clipping bias."""

    def spanning(one: Interval | None, other: Interval | None) -> Interval | None:
        return (min(one[0], other[0]), max(one[1], other[1])) if one and other else None

    return clipped.model_copy(
        update={
            "interval": spanning(clipped.interval, ips.interval),
            "difference_interval": spanning(clipped.difference_interval, ips.difference_interval),
        }
    )


def _unreliable_summary(failed: Sequence[Check]) -> str:
    titles = formatting.listed(check.title for check in failed)
    return f"Do not act on this estimate. It is unreliable, because it fails the check of {titles}."


def _summary(estimate: PolicyEstimate, method: str) -> str:
    low, high = estimate.difference_interval or (0, 0)
    if low <= 0 <= high:
        verdict = "This does not show an improvement on the logging policy"
    else:
        verdict = f"This policy earns {'more' if low > 0 else 'less'} than the logging policy"
    return (
        f"{verdict}: the difference is {change(estimate.difference, estimate.difference_interval)} a row. "
        f"{method} puts its reward at {level(estimate.value, estimate.interval)}."
    )


def _ess_check(ess: float, rows: int, largest: float, clipped_share: float) -> Check:
    enough = ess >= MIN_ESS
    return Check(
        title="effective sample",
        status="pass" if enough else "fail",
        detail=f"The effective sample is {int(ess + 1e-6):,} of {formatting.count(rows, 'row')}, "
        f"and {MIN_ESS} are needed. The largest weight is {formatting.number(largest)}, "
        f"and {formatting.percent(clipped_share)} of rows are clipped.",
        advice=None if enough else "Log more, explore more, or evaluate a policy nearer to the logging one.",
        observed={"ess": ess},
        expected={"ess": MIN_ESS},
    )


def _support_check(mean: Effect) -> Check:
    supported = abs(mean.estimate - 1) <= 3 * mean.se + _WEIGHT_ROUNDING
    cause = "The policy takes actions that the log lacks, or the" if mean.estimate < 1 else "The"
    return Check(
        title="support",
        status="pass" if supported else "fail",
        detail=f"The mean weight is {mean.estimate:.6g}, {'within' if supported else 'more than'} three "
        f"standard errors ({mean.se:.2g} each) {'of' if supported else 'from'} 1.",
        advice=None if supported else f"{cause} propensities are wrong. More rows will not cure that.",
        observed={"mean_weight": mean.estimate, "se": mean.se},
        expected={"mean_weight": 1},
    )


def _evidence_check(units: int, snips: PolicyEstimate) -> Check:
    if units < MIN_UNITS:
        detail = f"An interval needs {MIN_UNITS} units, and the log has {units}."
    elif not snips.value and not snips.se:
        detail = "No row that this policy could have chosen has a reward."
    else:
        return Check(title="evidence", status="pass", detail=f"The log has {units:,} units, and rewards.")
    return Check(title="evidence", status="fail", detail=detail, advice="Log more.")


def _unlogged_check(probability: float) -> Check:
    rare = probability < _UNLOGGED_WARNING
    return Check(
        title="unlogged actions",
        status="pass" if rare else "warn",
        detail=f"The policy puts {formatting.percent(round(probability, 6))} of its probability on actions "
        "that were never logged in their context.",
        advice=None if rare else "That is harmless only if the logging policy could have chosen them.",
        observed={"probability": probability},
    )
