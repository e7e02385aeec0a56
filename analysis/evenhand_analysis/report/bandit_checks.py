"""A bandit's health checks. The usual ones do not fit, as its arms are uneven and share units."""

import math

from evenhand.config.metrics import DEFAULT_CAP
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.decisions import REWARD, SERVED, BanditSums
from evenhand_analysis.aggregates.unit_variables import warm_key
from evenhand_analysis.report.health_checks import MAX_MIXED_SHARE, MAX_UNMATCHED_SHARE, check
from evenhand_analysis.report.model import Check, Status
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.sources import Sources
from evenhand_analysis.stats.estimates import MIN_UNITS
from evenhand_analysis.stats.sequential import DEFAULT_SCALE
from evenhand_analysis.stats.weighted import multiplier


def propensities(plan: AnalysisPlan, sums: BanditSums) -> Check:
    """If the propensities are right, each arm's inverse propensities add up to all the decisions."""
    assert plan.bandit
    ratios, off, found = {}, [], sums.measures.get(REWARD)
    if found and found.weights.size:
        decisions, squares = found.weights[SERVED]
        even_se = math.sqrt(plan.treatments / decisions)
        for arm, place in plan.places.items():
            if arm in plan.bandit.removed_ms:
                continue
            total, own_squares = found.weights[place]
            # Draws that failed to come add nothing to the squares, and each may have weighed 1 / floor.
            variance = max(own_squares - squares, 0) + max(decisions - total, 0) / plan.bandit.floor
            ratios[arm], se = float(total / decisions), max(math.sqrt(variance) / decisions, even_se)
            if abs(ratios[arm] - 1) > se * multiplier(se, even_se, DEFAULT_SCALE, plan.balance_alpha):
                off.append(f"{arm} has {formatting.percent(ratios[arm])}")
    detail = "Each arm was drawn as often as its propensities say." if ratios else "Nothing has been drawn."
    return check(
        "Propensities",
        "fail" if off else "pass" if ratios else "pending",
        f"Of the requests that its propensities imply, {formatting.listed(off)}." if off else detail,
        "The weighted rates are biased. Check that every decision is logged whichever arm it drew, and that "
        "no caller asks again until it gets an arm. Fix it, then raise `phase`.",
        ratios,
        dict.fromkeys(ratios, 1.0),
    )


def data_checks(plan: AnalysisPlan, sums: BanditSums, sources: Sources) -> dict[str, Check]:
    checks = {
        "credited_rewards": _credited_rewards(plan, sums),
        "missing_propensities": _missing_propensities(sums),
        "capped_units": check(
            "Capped units",
            "warn" if sums.capped_units else "pass",
            f"{formatting.count(sums.capped_units, 'unit')} made over {DEFAULT_CAP:,.0f} requests."
            if sums.capped_units
            else "None.",
            "Here each weighs only as much as that many, but all its requests move the weights. Look for "
            "bots, or for one id that many users share, and add them to `exclude_units`.",
            {"units": sums.capped_units},
            {"units": 0},
        ),
        "silent_metrics": _silent_guardrails(plan, sums),
    }
    if plan.running and sources.judged_until_ms and not sources.history_is_up:
        detail = "The history process is not answering, so the weights stand still and no arm is removed."
        advice = "See `evenhand status`, and read the log of the consumer that owns partition 0."
        checks["history"] = check("History", "warn", detail, advice)
    return checks


def results_pending() -> Check:
    advice = "If this lasts, see `evenhand status`, and read the log of the consumer that owns partition 0."
    return check(
        "Results", "fail", "The results are being computed from the archive.", advice, {"pending": 1}
    )


def _credited_rewards(plan: AnalysisPlan, sums: BanditSums) -> Check:
    rewarded, unmatched = round(sums.draws.rewarded.sum()), sums.unmatched_rewards
    status: Status = "pass" if rewarded else "warn" if sums.units >= MIN_UNITS else "pending"
    return check(
        "Credited rewards",
        "warn" if unmatched > MAX_UNMATCHED_SHARE * sums.rewards else status,
        f"{formatting.count(rewarded, 'request')} earned a {plan.credited_event}. Of its units' "
        f"{formatting.count(sums.rewards, f'{plan.credited_event} event')}, {unmatched:,} match no request.",
        f"A {plan.credited_event} needs the unit that was assigned, and the assignment's `id` as its "
        "`request`. To credit another event type, set the experiment's `reward`.",
        {"rewarded": rewarded, "events": sums.rewards, "unmatched": unmatched},
        {"unmatched": 0},
    )


def _missing_propensities(sums: BanditSums) -> Check:
    missing, exposures = sums.unweighted, sums.unweighted + round(sums.draws.decisions.sum())
    return check(
        "Exposures with no propensity",
        "pass" if not missing else "fail" if missing > MAX_MIXED_SHARE * exposures else "warn",
        f"{missing:,} of {formatting.count(exposures, 'exposure')}; up to "
        f"{formatting.percent(MAX_MIXED_SHARE)} is tolerated.",
        "They are left out. Let the assignment log its own exposure, or upgrade the client that sends them.",
        {"exposures": missing},
        {"exposures": 0},
    )


def _silent_guardrails(plan: AnalysisPlan, sums: BanditSums) -> Check:
    """Such a guardrail removes no arm. The usual cause is events that lack a `request`."""
    silent = []
    for name in plan.guardrails:
        key = warm_key(plan.metrics[name], plan.warmup_ms)
        if key in sums.quantiles:
            silent += [name] * (not any(each.observations for each in sums.quantiles[key].values()))
        elif found := sums.measures.get(key):
            silent += [name] * (not (found.totals.size and found.totals[SERVED].all()))
    return check(
        "Metrics with no events",
        "pass" if not silent else "warn" if sums.units >= MIN_UNITS else "pending",
        f"No event has been credited for {formatting.listed(silent)}." if silent else "None.",
        "A bandit's guardrail counts only the events whose `request` is an assignment's `id`.",
        {"metrics": len(silent)},
        {"metrics": 0},
    )
