"""Balance checks: health checks on what should be equal between the arms, if they were measured alike.

A decisive difference fails the check. A suspect one, in the direction that flatters an arm, leaves the check
pending and delays that arm's ship until more data settles it.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from evenhand.config.metrics import Metric
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import ONE, PRE_Y, D, Y
from evenhand_analysis.aggregates.unit_variables import observation_rate
from evenhand_analysis.report import health_checks
from evenhand_analysis.report.model import Check, MetricResult, Status
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.stats.difference_test import SCALE, above_zero, beyond, too_many
from evenhand_analysis.stats.estimates import Effect, Pair
from evenhand_analysis.stats.samples import AnyPair, Arms, Samples, mean_pairs, samples_of

_NEARLY_SILENT = 10
RAISE_PHASE = "Fix it, then raise `phase`."


class Imbalance(NamedTuple):
    detail: str
    fails: bool
    delays: str | None = None
    """The arm that cannot ship meanwhile."""


def balance_check(
    title: str,
    found: list[Imbalance],
    advice: str,
    warnings: Iterable[str] = (),
    passed: str = "The arms agree.",
) -> Check:
    failed, suspect = (
        [each for each in found if each.fails],
        [each for each in found if each.delays is not None],
    )
    details = dict.fromkeys([*(each.detail for each in failed or suspect), *warnings])
    status: Status = "fail" if failed else "warn" if warnings else "pending" if suspect else "pass"
    delays = dict.fromkeys(each.delays for each in suspect if each.delays is not None)
    return health_checks.check(title, status, " ".join(details) or passed, advice, delays=delays)


def silent_arms(plan: AnalysisPlan, exposed: Arms) -> Check:
    """An arm that logs no events can make the best of results, whichever way the metric is better."""
    imbalances, warnings = [], []
    for name, metric in plan.decision_metrics.items():
        if metric.quantile:
            continue
        for arm, pair in mean_pairs(exposed, metric.key).items():
            totals = pair.per_unit(Y)
            # The treatment is flattered if the control lacks good events, or if it lacks bad ones itself.
            sides = [(plan.control, totals.control), (arm, totals.treatment)]
            (quiet_name, quiet), (other_name, other) = sides if metric.higher_is_better else sides[::-1]
            few, many = quiet.moments.affected_units, other.moments.affected_units
            # A fix may well remove nine errors in ten, but nothing multiplies buyers by ten.
            silent = (
                few * other.units * _NEARLY_SILENT < many * quiet.units
                if metric.higher_is_better
                else not few
            )
            if not (silent and many and quiet.units):
                continue
            found = too_many(many, few, other.units / (other.units + quiet.units), plan.balance_alpha)
            detail = (
                f"{quiet_name} has {metric.terms[0].label} events from {few:,} of {quiet.units:,} units, "
                f"and {other_name} from {many:,} of {other.units:,}."
            )
            if plan.must_win(name) or not plan.guardrails[name].halt_only:
                imbalances.append(Imbalance(detail, found.decisive, arm if found.suspect else None))
            elif found.decisive:
                warnings.append(detail)
    advice = f"Check that every arm's code sends the event, with the unit that was assigned. {RAISE_PHASE}"
    return balance_check("Events in every arm", imbalances, advice, warnings)


def observations(plan: AnalysisPlan, exposed: Arms) -> Check | None:
    """Requests that time out often log no latency, which hides the very tail that a quantile watches."""
    per_request, imbalances = per_request_quantiles(plan, exposed), []
    quantiles = [each for each in plan.decision_metrics.values() if each.quantile]
    if not (watched := [each for each in quantiles if each in per_request or not each.higher_is_better]):
        return None
    for metric in watched:
        p = metric.quantile or 0
        for arm, pair in mean_pairs(exposed, observation_rate(metric).key).items():
            control, treatment = pair.control.value, pair.treatment.value
            more, factor = treatment > control, 1.0
            if abs(treatment - control) <= control * min(p, 1 - p) / 10 or (
                more and metric not in per_request
            ):
                continue
            if control > 1.05 and pair.treatment.has_value:
                # Some come from requests outside this phase, and need not grow with its exposures.
                exposures = pair.per_unit(D)
                factor = (max if more else min)(1.0, exposures.control.value / exposures.treatment.value)
            found = beyond(pair, factor, plan.balance_alpha, above=more)
            detail = f"{metric.terms[0].label} events per exposure: {both_values(plan, arm, pair)}."
            imbalances.append(Imbalance(detail, found.decisive, arm if found.suspect else None))
    advice = (
        "One arm's requests are not all measured. Send a latency for a timeout or an error too, and "
        f"log one exposure for each request, with an id if it may be logged twice. {RAISE_PHASE}"
    )
    return balance_check("Observations per exposure", imbalances, advice)


def history(plan: AnalysisPlan, exposed: Arms, results: dict[str, MetricResult]) -> Check:
    """Besides CUPED's own test, this finds outcomes whose clock is so slow that they all count as history."""
    imbalances, warnings = [], []
    for name, result in results.items():
        metric, detail = plan.decision_metrics.get(name), f"It differs by arm for {name}."
        differs = any(each.history_differs for each in result.comparisons.values())
        if metric and not (differs or plan.history_is_treated or metric.quantile):
            pairs = mean_pairs(exposed, metric.key).values()
            differs = any(_earlier_totals_differ(pair, plan.balance_alpha) for pair in pairs)
        if differs and metric:
            imbalances.append(Imbalance(detail, fails=True))
        elif differs:
            warnings.append(detail)
    advice = (
        "Its lift is not adjusted. Either outcomes are stamped before their exposures, or the arms were "
        f"treated differently before the phase. Check the senders' clocks, or send `sent_at`. {RAISE_PHASE}"
    )
    return balance_check("History", imbalances, advice, warnings)


def _earlier_totals_differ(pair: Pair, alpha: float) -> bool:
    pooled, arms = pair.pooled, (pair.control, pair.treatment)
    total, squares = pooled.products[ONE, PRE_Y], pooled.products[PRE_Y, PRE_Y]
    # The normal approximation needs an effective 25 units with such history in each arm.
    if squares <= 0 or total**2 / squares * min(arm.units for arm in arms) < 25 * pooled.units:
        return False
    variance = max(pooled.covariance[PRE_Y, PRE_Y], 0) * sum(1 / arm.units for arm in arms)
    gap = Effect(abs(pair.treatment.means[PRE_Y] - pair.control.means[PRE_Y]), math.sqrt(variance))
    return above_zero(gap, SCALE * math.sqrt(squares / pooled.units), alpha).decisive


def untriggered_units(plan: AnalysisPlan, untriggered: Arms) -> Check:
    """Analysing only the triggered units assumes that the treatment leaves the others unaffected."""
    imbalances = []
    for name, metric in plan.decision_metrics.items():
        margin = 0 if plan.must_win(name) else plan.guardrails[name].margin
        for arm, pair in samples_of(untriggered, metric).pairs.items():
            up = pair.treatment.value > pair.control.value
            harm = up != metric.higher_is_better
            if harm or plan.must_win(name):
                found = beyond(pair, 1 + margin if up else 1 - margin, plan.balance_alpha, above=up)
                detail = f"{name} among units that never fired the trigger: {both_values(plan, arm, pair)}."
                imbalances.append(Imbalance(detail, found.decisive, arm if found.suspect and harm else None))
    advice = (
        "The arm changes something before the trigger, or without it. Fire the trigger wherever the arms "
        "begin to differ, or drop it, then raise `phase`."
    )
    return balance_check("Untriggered units", imbalances, advice)


def outliers(
    plan: AnalysisPlan, samples: dict[str, Samples], ids: Iterable[str], results: dict[str, MetricResult]
) -> Check:
    """Outliers are found without regard to arm, so an arm with far more than its share causes them."""
    imbalances, counts = [], dict[str, int]()
    for name, each in samples.items():
        for arm in each.with_outliers:
            in_control, in_arm = each.outliers(arm)
            counts[name] = counts.get(name, in_control) + in_arm
            if (
                name in plan.decision_metrics
                and (found := each.uneven_outliers(arm, plan.balance_alpha)).suspect
            ):
                where = f"{in_arm:,} are in {arm} and {in_control:,} in {plan.control}"
                imbalances.append(Imbalance(f"Of the outliers in {name}, {where}.", found.decisive, arm))
    if failure := health_checks.withheld(results, "outliers"):
        imbalances.append(Imbalance(failure, fails=True))
    counts = {name: count for name, count in counts.items() if count}
    named = [repr(formatting.one_line(unit)) for unit in ids]
    listed = [f"{formatting.count(count, 'unit')} in {name}" for name, count in counts.items()]
    among = f", among them {formatting.listed(named)}" if named else ""
    advice = (
        "They are far above all other units. List bots and shared ids in `exclude_units`. If one arm has "
        "most of them, look for a loop or a retry storm in that arm."
    )
    warnings = [f"Set aside: {formatting.listed(listed)}{among}."] if counts else []
    check = balance_check("Outliers", imbalances, advice, warnings, passed="None.")
    return check.model_copy(update={"observed": counts, "expected": dict.fromkeys(counts, 0)})


def per_request_quantiles(plan: AnalysisPlan, exposed: Arms) -> list[Metric]:
    """An arm may well change how many orders there are, but not how many latencies a request has."""
    quantiles = {each.key: each for each in plan.decision_metrics.values() if each.quantile}.values()
    half = event_count(exposed, "exposure") / 2
    return [each for each in quantiles if each.of == "latency" or event_count(exposed, each.events[0]) > half]


def event_count(arms: Arms, event: str) -> int:
    return sum(arm.count(event) for arm in arms.values())


def both_values(plan: AnalysisPlan, arm: str, pair: AnyPair) -> str:
    treatment, control = (formatting.number(each.value) for each in (pair.treatment, pair.control))
    return f"{treatment} in {arm} against {control} in {plan.control}"
