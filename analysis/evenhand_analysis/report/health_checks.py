"""Health checks on data quality, such as lag, lost events and units in several arms."""

from collections.abc import Iterable

from evenhand.config.metrics import Metric
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.summary import OTHER, ArmSummary, Summary
from evenhand_analysis.report.model import Check, MetricResult, Status
from evenhand_analysis.stats.estimates import MIN_UNITS

MAX_AGE_MS = 30_000
MAX_LAG_SHARE = 0.1
MAX_MIXED_SHARE = 0.01
MAX_MISSING_SHARE = 0.001
MAX_UNMATCHED_SHARE = 0.1


def check(
    title: str,
    status: Status,
    detail: str,
    advice: str,
    observed: dict[str, float] | dict[str, int] | None = None,
    expected: dict[str, float] | None = None,
    delays: Iterable[str] = (),
) -> Check:
    return Check(
        title=title,
        status=status,
        detail=detail,
        advice=advice if status in ("warn", "fail") else None,
        observed=dict(observed or {}),
        expected=expected or {},
        delays=list(delays),
    )


def completeness_checks(
    completeness: Completeness, counted: int, now_ms: int, ended_ms: int | None
) -> dict[str, Check]:
    """The checks without which there is no verdict."""
    return {"partitions": partitions(completeness), "lag": lag(completeness, counted, now_ms, ended_ms)}


def partitions(completeness: Completeness) -> Check:
    present = completeness.partitions - len(completeness.missing_partitions)
    return check(
        "Partitions",
        "fail" if completeness.missing_partitions else "pass",
        f"{present} of {completeness.partitions} partitions have reported.",
        "A consumer is down, rebuilding or taking up a new config. See `evenhand status`.",
        {"partitions": present},
        {"partitions": completeness.partitions},
    )


def lag(completeness: Completeness, counted: int, now_ms: int, ended_ms: int | None) -> Check:
    """Lag is uneven across nodes, so clicks may be in while their exposures are not, or the reverse."""
    advice = "Check that consumers keep up and that every node reaches Kafka. See `evenhand status`."
    if completeness.as_of_ms is None:
        return check("Lag", "fail", "The events have not yet been read to their end.", advice)
    age_ms = max(0, now_ms - completeness.as_of_ms)
    settled = ended_ms is not None and completeness.as_of_ms > ended_ms + MAX_AGE_MS
    on_the_way = formatting.count(completeness.lag_events, "event")
    behind = age_ms > MAX_AGE_MS or completeness.lag_events > MAX_LAG_SHARE * counted > 0
    return check(
        "Lag",
        "pass" if not behind else "warn" if settled else "fail",
        f"The data is {formatting.span(age_ms)} old, with {on_the_way} on the way.",
        advice,
        {"age_s": age_ms / 1000, "events": completeness.lag_events},
        {"age_s": MAX_AGE_MS / 1000, "events": MAX_LAG_SHARE * counted},
    )


def final_results_pending(*, stand_in: bool) -> Check:
    detail = "The phase has ended, and its results are being computed from the archive."
    detail += " These are its last live figures." * stand_in
    advice = "If this lasts, see `evenhand status`, and read the log of the consumer that owns partition 0."
    return check("Final results", "fail", detail, advice, {"pending": 1})


def final_results_lost() -> Check:
    detail = "The archive holds neither this phase's results nor all its events."
    return check("Final results", "fail", detail, "Restore the archive's results folder from a backup.")


def refresh_lag(completeness: Completeness, started_ms: int, ended_ms: int | None) -> Check | None:
    """Quantiles and interleaving always trail the counts. This fails if they miss too much of the phase."""
    if completeness.as_of_ms is None or completeness.quantiles_as_of_ms is None:
        return None
    until_ms = min(completeness.as_of_ms, ended_ms or completeness.as_of_ms)
    older_ms = until_ms - completeness.quantiles_as_of_ms
    allowed_ms = max(MAX_AGE_MS, MAX_LAG_SHARE * (until_ms - started_ms))
    if older_ms <= allowed_ms:
        return None
    return check(
        "Lag",
        "fail",
        f"Quantile metrics and interleaving are {formatting.span(older_ms)} behind the counts.",
        "The consumers are overloaded. Add one, or wait. See `evenhand status`.",
        {"age_s": older_ms / 1000},
        {"age_s": allowed_ms / 1000},
    )


def loss_checks(summary: Summary, completeness: Completeness, counted: int) -> dict[str, Check]:
    """The checks on events that were never counted."""
    checks = {"unmatched_events": _unmatched_events(summary)}

    def add(name: str, title: str, missing: int, detail: str, advice: str) -> None:
        status: Status = (
            "pass" if not missing else "fail" if missing > MAX_MISSING_SHARE * counted else "warn"
        )
        detail = detail if missing else "None."
        checks[name] = check(title, status, detail, advice, {"events": missing}, {"events": 0})

    detail = f"{formatting.count(completeness.lost_events, 'acknowledged event')} can never be counted."
    advice = "They expired or were damaged. Check Kafka's retention, then raise `phase`."
    add("lost_events", "Lost events", completeness.lost_events, detail, advice)

    detail = f"{formatting.count(completeness.unlogged_exposures, 'assignment')} went unlogged."
    advice = "A journal was full. Check its quota and disk, and that it can drain, then raise `phase`."
    add("unlogged_exposures", "Unlogged exposures", completeness.unlogged_exposures, detail, advice)

    detail = (
        f"Callers dropped {formatting.count(completeness.dropped_events, 'event')} before delivering them."
    )
    advice = "Their logs say why, such as a full queue or a refused event. Fix that, then raise `phase`."
    add("dropped_events", "Dropped events", completeness.dropped_events, detail, advice)

    detail = f"{formatting.count(completeness.set_aside, 'message')} in the log could not be counted."
    advice = (
        "They are in the archive's set-aside folder. Check that only Evenhand writes to the topic, and "
        "that any copy of it keeps each message's partition, then raise `phase`."
    )
    add("set_aside", "Messages set aside", completeness.set_aside, detail, advice)
    return checks


def mixed_units(arms: dict[str, ArmSummary]) -> Check:
    mixed, units = sum(arm.mixed_units for arm in arms.values()), sum(arm.units for arm in arms.values())
    tolerated = formatting.percent(MAX_MIXED_SHARE)
    return check(
        "Units in several arms",
        "pass" if not mixed else "fail" if mixed > MAX_MIXED_SHARE * units else "warn",
        f"{mixed:,} of {formatting.count(units, 'unit')}; up to {tolerated} is tolerated.",
        "They count in their first arm. Check that exposure events carry the arm that was served, "
        "and that no cache shares answers between units.",
        {"units": mixed, "share": mixed / max(units, 1)},
        {"units": 0},
    )


def capped_units(results: dict[str, MetricResult]) -> Check:
    failure = withheld(results, "cap")
    # An automatic cap is meant to cut a few units.
    shown = (pair for pair in results.items() if failure or not pair[1].automatic_cap)
    capped = {name: result.capped_units for name, result in shown if result.capped_units}
    detail = [f"{formatting.count(units, 'unit')} in {name}" for name, units in capped.items()]
    many = any(units > MAX_MIXED_SHARE * sum(results[name].units.values()) for name, units in capped.items())
    remedy = (
        "So many change what the metric means: unless you chose that, raise its `cap`."
        if many
        else "Look for bots, or for one id that many users share."
    )
    return check(
        "Capped units",
        "fail" if failure else "warn" if capped else "pass",
        f"{formatting.listed(detail)}. {failure}".strip() if capped else "None.",
        f"Each weighs only as much as the cap. {remedy}",
        capped,
        dict.fromkeys(capped, 0),
    )


def denominator(results: dict[str, MetricResult]) -> Check:
    failure = withheld(results, "denominator")
    return check(
        "Denominator",
        "fail" if failure else "pass",
        failure or "No result rests on a ratio's denominator.",
        "If users do more or less in one arm, judge it by a per-unit metric. If one arm only logs more "
        "exposures, give each request's exposures one id (`exposureId` in OpenFeature), then raise `phase`.",
    )


def withheld(results: dict[str, MetricResult], cause: str) -> str:
    return " ".join(
        f"{name} in {arm} is at {comparison.summary}, but {found.reason}."
        for name, result in results.items()
        for arm, comparison in result.comparisons.items()
        if (found := comparison.withheld) and found.cause == cause and found.decisive
    )


def silent_metrics(metrics: dict[str, Metric], arms: dict[str, ArmSummary]) -> Check:
    seen = {event for arm in arms.values() for event, total in arm.events.items() if total.count}
    # An event type may hide among those that the summary had no room to list.
    unseen = {name: set(metric.events) - seen for name, metric in metrics.items() if OTHER not in seen}
    silent = [f"{name} ({formatting.listed(sorted(events))})" for name, events in unseen.items() if events]
    enough = sum(arm.units for arm in arms.values()) >= MIN_UNITS
    return check(
        "Metrics with no events",
        "pass" if not silent else "warn" if enough else "pending",
        f"No events for {formatting.listed(silent)}." if silent else "None.",
        "Check the event type's spelling, and that events carry the unit that was assigned.",
        {"metrics": len(silent)},
        {"metrics": 0},
    )


def _unmatched_events(summary: Summary) -> Check:
    unmatched = summary.unmatched_events
    share = unmatched / max(summary.events, 1)
    return check(
        "Unmatched events",
        "warn" if share > MAX_UNMATCHED_SHARE else "pass" if summary.events else "pending",
        f"{unmatched:,} of {formatting.count(summary.events, 'event')} are from unassigned units.",
        "They count for no arm. Check that assignments and events use the same id and unit type.",
        {"events": unmatched, "share": share},
        {"events": 0},
    )
