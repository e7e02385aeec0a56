"""Balance checks on events that count for no arm: those before a first exposure or without the unit type."""

from collections.abc import Iterator

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.moments import D, Y
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.aggregates.unit_variables import observation_rate
from evenhand_analysis.report import balance_checks
from evenhand_analysis.report.balance_checks import Imbalance, balance_check, both_values, event_count
from evenhand_analysis.report.model import Check, MetricResult
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.stats.difference_test import beyond
from evenhand_analysis.stats.estimates import MIN_UNITS
from evenhand_analysis.stats.samples import Arms, mean_pairs

MIN_UNCOUNTED_GAP = 0.002
"""As a share of the counted events. A smaller gap between the arms cannot bias a result."""
MAX_UNCOUNTED_SHARE = 0.1


def early_events(plan: AnalysisPlan, exposed: Arms, early: Arms) -> Check:
    """A slow clock stamps a unit's first outcomes before its first exposure, where they do not count."""
    what = "stamped in the hour before a first exposure"
    imbalances, warnings = list(_uneven(plan, exposed, early, exposed, what)), []
    per_request = {each.events[0] for each in balance_checks.per_request_quantiles(plan, exposed)}
    for event in _outcome_events(plan):
        share = _unexplained_share(exposed, early, event)
        detail = f"{formatting.percent(share)} of {event} events are {what}."
        if share > 0.5 and event in per_request:
            imbalances.append(Imbalance(detail, fails=True))
        elif share > MAX_UNCOUNTED_SHARE:
            warnings.append(detail)
    advice = (
        "They do not count. If a clock is slow, send `sent_at` with each batch, or the assign's `id` as each "
        f"event's `request`. Give an exposure the time at which it was served. {balance_checks.RAISE_PHASE}"
    )
    return balance_check("Early events", imbalances, advice, warnings)


def _unexplained_share(exposed: Arms, early: Arms, event: str) -> float:
    """The share of an event type that is early, beyond what the requests in that hour explain."""
    early_requests = event_count(early, "exposure")
    counted, before = event_count(exposed, event), event_count(early, event)
    # The requests in that hour may have had twice the usual number of events each.
    unexplained = before - 2 * (early_requests / max(event_count(exposed, "exposure"), 1)) * counted
    if unexplained < MIN_UNITS or not (counted or before > 2 * early_requests):
        return 0.0
    return unexplained / (counted + unexplained)


def missing_unit_type(plan: AnalysisPlan, exposed: Arms, summary: Summary, primary: MetricResult) -> Check:
    """Events without the unit type can be traced to an arm only through another unit of the same request."""
    linked, unit_type = plan.arms_in(summary.linked), plan.unit_type
    imbalances, warnings = list(_uneven(plan, exposed, linked, linked, f"that name no {unit_type}")), []
    traced = 2 * sum(arm.units for arm in linked.values()) >= sum(arm.units for arm in exposed.values())
    counted = sum(arm.count(event) for arm in exposed.values() for event in arm.events if event != "exposure")
    for event in _outcome_events(plan):
        # The phase may have a small share of the traffic, and these counts are of all of it.
        named = max(summary.events * event_count(exposed, event) / max(counted, 1), 1)
        lacking = summary.lacking.get(event, 0)
        if lacking > max(MIN_UNITS, MAX_UNCOUNTED_SHARE * (named + lacking)):
            warnings.append(f"{lacking:,} {event} events name no {unit_type}.")
        # Units that have their own assigns, and are never named beside this type, are another audience.
        untraced = lacking if summary.shared_events else summary.lacking_unassigned.get(event, 0)
        if traced or untraced <= MIN_UNCOUNTED_GAP * named:
            continue
        detail = f"{untraced:,} {event} events name no {unit_type}, and no assign links them to an arm."
        if plan.must_win(plan.primary) and event in plan.metrics[plan.primary].events:
            imbalances += _worst_case(untraced / named, primary, f"{detail} They could undo the win.")
        elif untraced > max(MIN_UNITS, MAX_UNCOUNTED_SHARE * (named + untraced)):
            imbalances.append(Imbalance(detail, fails=True))
    advice = (
        f"They count for no arm. Send the {unit_type} in every event's `units`, and name all of a "
        "request's units when you assign, so that the arms can be compared on those that lack it."
    )
    return balance_check("Events without the unit type", imbalances, advice, warnings)


def _worst_case(share: float, primary: MetricResult, detail: str) -> Iterator[Imbalance]:
    """A win must survive all of these uncounted events belonging to the arm where they would undo it."""
    control, units = next(iter(primary.units)), sum(primary.units.values())
    for arm, found in primary.comparisons.items():
        if found.outcome == "better" and found.lift is not None and found.lift_interval:
            bias = share * units / primary.units[control if primary.better == "higher" else arm]
            if min(map(abs, found.lift_interval)) < bias:
                yield Imbalance(detail, fails=abs(found.lift) < bias, delays=arm)


def _uneven(plan: AnalysisPlan, exposed: Arms, uncounted: Arms, per: Arms, what: str) -> Iterator[Imbalance]:
    """Uncounted events bias a result unless the arms have as many per unit of `per`, or an equal share."""
    for metric in plan.decision_metrics.values():
        summed = observation_rate(metric) if metric.quantile else metric
        if not any(summed.key in arm.moments for arm in uncounted.values()):
            continue
        counted_pairs, lost_pairs = mean_pairs(exposed, summed.key), mean_pairs(uncounted, summed.key)
        for variable, event in zip((Y, D), (term.label for term in summed.terms), strict=False):
            for arm in counted_pairs if event != "exposure" else ():
                kept = counted_pairs[arm].per_unit(variable)
                lost = lost_pairs[arm].per_unit(variable, (per[plan.control].units, per[arm].units))
                gap = lost.absolute.estimate
                if abs(gap) <= MIN_UNCOUNTED_GAP * abs(kept.control.value):
                    continue
                control = kept.control.value + lost.control.value
                treatment = kept.treatment.value + lost.treatment.value
                # An arm with more events in all may lose more in proportion.
                ratio = treatment / control if min(control, treatment) > 0 else 1
                found = beyond(
                    lost, max(ratio, 1) if gap > 0 else min(ratio, 1), plan.balance_alpha, above=gap > 0
                )
                raises_metric = (gap < 0) == (variable == Y)
                flatters = metric.quantile or raises_metric == metric.higher_is_better
                detail = f"{event} events {what}, per unit: {both_values(plan, arm, lost)}."
                yield Imbalance(detail, found.decisive, arm if found.suspect and flatters else None)


def _outcome_events(plan: AnalysisPlan) -> list[str]:
    events = (event for metric in plan.decision_metrics.values() for event in metric.events)
    return [event for event in dict.fromkeys(events) if event != "exposure"]
