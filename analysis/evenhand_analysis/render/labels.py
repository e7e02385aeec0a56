"""The wording that the terminal, Markdown and the dashboard share."""

from collections.abc import Iterator
from typing import NamedTuple

from evenhand.config.model import Kind
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.segmenting import DATE, DAYS
from evenhand_analysis.report.model import (
    Comparison,
    Day,
    InterleavingResult,
    Lift,
    MetricResult,
    Report,
    Role,
    Tail,
)
from evenhand_analysis.stats.estimates import MIN_UNITS

ROLES: dict[Role, str] = {
    "primary": "Primary metric",
    "guardrail": "Guardrails",
    "exploratory": "Exploratory",
}


class KindLabels(NamedTuple):
    name: str = ""
    """An A/B test is the usual kind, and goes unnamed."""
    win: str = "ship"
    answer: str = "assignment"
    """What a request gets."""
    legend: str = "● lift, ─ its interval, ¦ a guardrail's margin."
    estimate_chart: str = "Running lift in {primary}"


KINDS: dict[Kind, KindLabels] = {
    "ab": KindLabels(),
    "bandit": KindLabels("bandit"),
    "interleaving": KindLabels(
        name="interleaving",
        win="A/B test next",
        answer="merged list",
        legend="● preference, ─ its interval.",
        estimate_chart="Preference over time",
    ),
}


def subtitle(report: Report) -> str:
    if report.source == "table":
        return f"by {report.unit_type}"
    place = "holdout" if report.layer is None else f"layer {report.layer}"
    kind = f"{name} in " if (name := KINDS[report.kind].name) else ""
    return f"phase {report.phase}, {kind}{place}, {report.status}"


def decision(report: Report) -> str:
    return _worded(report, report.verdict.decision).upper()


def _worded(report: Report, decided: str) -> str:
    return KINDS[report.kind].win if decided == "ship" else decided.replace("_", " ")


def progress(report: Report) -> float | None:
    """Of the plan, in the arm that is furthest from completing it."""
    comparisons = list(report.metrics[report.primary].comparisons.values())
    if report.goal == "no_harm":
        every = (each for result in report.metrics.values() for each in result.comparisons.values())
        comparisons = [each for each in every if each.guardrail and each.guardrail.status != "watching"]
    return min((each.progress for each in comparisons if each.progress is not None), default=None)


def flat_parts(report: Report) -> list[tuple[str, str]]:
    if not (flat := report.verdict.flat):
        return []
    parts = (flat.estimate, flat.sensitivity, flat.needed, flat.hypothesis)
    could = "Could show" if report.goal == "no_harm" else "Could detect"
    return list(zip(("Estimate", could, "Would need", "Hypothesis"), parts, strict=True))


def by_role(report: Report) -> Iterator[tuple[str, dict[str, MetricResult]]]:
    """A bandit's reward has a section of its own."""
    for role, title in ROLES.items():
        if report.bandit and role == "primary":
            continue
        if results := {name: result for name, result in report.metrics.items() if result.role == role}:
            yield title, results


def arm_table(report: Report) -> list[list[str]]:
    """A header, then a row an arm. Columns that would be empty are left out."""
    arms = report.arms.values()
    columns = {"Arm": list(report.arms), "Units": [f"{arm.units:,}" for arm in arms]}
    if any(arm.triggered_units is not None for arm in arms):
        columns["Triggered"] = [f"{arm.triggered_units:,}" for arm in arms]
    if report.source == "service":
        columns["Requests" if report.bandit else "Exposures"] = [f"{arm.exposures:,}" for arm in arms]
    if report.bandit:
        columns["Rewarded"] = [f"{arm.rewarded:,}" for arm in report.bandit.arms.values()]
    for name in ("p50", "p95", "p99") if any(arm.latency.count for arm in arms) else ():
        columns[f"{name} ms"] = [formatting.number(getattr(arm.latency, name)) for arm in arms]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def ranker_table(merged: InterleavingResult) -> list[list[str]]:
    columns = {
        "Credited clicks": list(merged.clicks.values()),
        "Units won": [merged.lost, merged.won],
        "Went first": list(merged.went_first.values()),
    }
    if any(merged.short_lists.values()):
        columns |= {
            "Short lists": list(merged.short_lists.values()),
            "Empty": list(merged.empty_lists.values()),
        }
    rows = zip(merged.clicks, *columns.values(), strict=True)
    return [["Ranker", *columns], *([name, *(f"{count:,}" for count in counts)] for name, *counts in rows)]


def is_premature(report: Report, comparison: Comparison) -> bool:
    """A running count of a few units has an estimate, but one that only misleads. A table's is asked for."""
    if report.source != "service":
        return False
    fails = comparison.guardrail is not None and comparison.guardrail.status == "fail"
    if comparison.outcome == "no_estimate" and comparison.lift is not None and not fails:
        return min(arm.units for arm in report.arms.values()) < MIN_UNITS
    return comparison.outcome == "too_early"


def days(report: Report) -> dict[str, dict[str, Day]]:
    """The primary metric's series that have more than one day, by the name of their breakdown."""
    trend = report.trend
    series = {DATE: trend.by_date, DAYS: trend.by_days_since_exposure} if trend else {}
    return {name: each for name, each in series.items() if len(each) > 1}


def courses(report: Report) -> list[str]:
    return [each.summary for each in report.trend.courses.values()] if report.trend else []


def outcome(comparison: Comparison | Lift, premature: bool = False) -> str:
    if premature:
        return "too early"
    return "" if comparison.outcome == "no_estimate" else comparison.outcome.replace("_", " ")


def remarks(result: MetricResult, comparison: Comparison, premature: bool = False) -> Iterator[str]:
    if found := comparison.guardrail:
        yield f"{found.status.upper()}: {found.reason}."
    if comparison.reason:
        yield comparison.reason
    if premature:
        return
    if comparison.withheld:
        yield f"This decides nothing: {comparison.withheld.reason}."
    if sides := [each for each in (comparison.numerator, comparison.denominator) if each]:
        yield f"Per unit: {'; '.join(f'{each.name} {each.summary}' for each in sides)}."
    if comparison.uncapped:
        yield f"Without the cap: {comparison.uncapped.summary}."
    yield from (_tail(tail) for tail in (comparison.tail, comparison.timeouts) if tail)
    if (overall := comparison.overall) and overall.lift is not None and overall.lift_interval:
        yield f"Over all exposed units: {formatting.with_interval(overall.lift, overall.lift_interval)}."
    if result.role != "primary":
        return
    if cuped := comparison.cuped:
        lift, difference = cuped.unadjusted.lift, cuped.unadjusted.difference
        before = formatting.number(difference) if lift is None else formatting.lift(lift)
        yield f"Adjustment removed {cuped.variance_removed:.0%} of the variance; unadjusted, {before}."
    if comparison.progress is not None:
        yield f"Precision is at {comparison.progress:.0%} of the plan."
    if test := comparison.fixed_horizon:
        yield f"Fixed horizon, valid for one look only: p = {test.p_value:.2g}."


def _tail(tail: Tail) -> str:
    shares = f"{formatting.percent(tail.treatment)} against {formatting.percent(tail.control)} in the control"
    test = f" (p = {tail.fixed_horizon.p_value:.2g}, one look only)" if tail.fixed_horizon else ""
    return f"Above {formatting.number(tail.threshold)}: {shares}{test}."


def history(report: Report) -> list[str]:
    """Config changes and changes of verdict, oldest first."""
    timeline = report.timeline
    entries = [(c.time, f"version {c.version} by {c.author}: {c.summary}") for c in timeline.changes]
    entries += [(d.time, f"verdict: {_worded(report, d.decision)}") for d in timeline.decisions]
    return [f"{time:%Y-%m-%d %H:%M:%S} {text}" for time, text in sorted(entries, key=lambda entry: entry[0])]


def footnotes(report: Report) -> list[str]:
    method = report.metrics[report.primary].method
    notes = [report.population, f"{report.primary}: {method}.", *report.notes, report.freshness]
    if report.trend and days(report):
        notes.append(
            f"Lifts by day are in event time, unadjusted, and as of {formatting.clock(report.trend.as_of)}."
        )
    return [note for note in notes if note]
