"""A report as Markdown, for a pull request or a wiki."""

import re
from collections.abc import Iterable, Sequence

from evenhand_analysis import formatting
from evenhand_analysis.render import bandit_labels, labels
from evenhand_analysis.report.model import Day, MetricResult, Report

_COLUMNS = ["Arm", "Value", "Change and interval", "Outcome", "Remarks"]


def render(report: Report) -> str:
    checks = [[c.title, c.status, f"{c.detail} {c.advice or ''}"] for c in report.health.values()]
    blocks = [
        f"# {escaped(report.experiment)} ({escaped(labels.subtitle(report))})",
        f"**{labels.decision(report)}.** {escaped(report.verdict.reason)}",
        bullets(f"{label}: {text}" for label, text in labels.flat_parts(report)),
        f"## Ramp\n\n{escaped(report.ramp.summary)}" if report.ramp else "",
        "## Health",
        table([["Check", "Status", "Detail"], *checks]),
        "## Arms",
        table(labels.arm_table(report)),
    ]
    if merged := report.interleaving:
        blocks += ["## Rankers", table(labels.ranker_table(merged)), escaped(merged.summary)]
    if bandit := report.bandit:
        blocks += [f"## {escaped(bandit_labels.title(bandit))}", table(bandit_labels.standings_table(bandit))]
        blocks.append(escaped(bandit.gain.summary) if bandit.gain else "")
        blocks += ["## By context", table(bandit_labels.context_table(bandit))] if bandit.contexts else []
        blocks += (
            ["## Weights over time", table(bandit_labels.weights_table(bandit))] if bandit.weights else []
        )
    for title, results in labels.by_role(report):
        rows = [row for name, result in results.items() for row in _rows(report, name, result)]
        blocks += [f"## {title}", table([["Metric", *_COLUMNS], *rows])]
    if series := labels.days(report):
        blocks += [f"## {escaped(report.primary)} over time", escaped(" ".join(labels.courses(report)))]
        blocks += [_days(name, days) for name, days in series.items()]
    if breakdown := report.breakdown:
        rows = [
            [segment.label, *row]
            for segment in breakdown.segments.values()
            for name, result in segment.metrics.items()
            for row in _rows(report, name, result)
        ]
        header = [breakdown.dimension, "Metric", *_COLUMNS]
        blocks += [
            f"## By {escaped(breakdown.dimension)}",
            escaped(breakdown.summary),
            escaped(breakdown.note),
        ]
        blocks.append(table([header, *rows]))
    if history := labels.history(report):
        blocks += ["## Timeline (UTC)", bullets(history)]
    blocks += ["## Method", bullets(labels.footnotes(report))]
    return "\n\n".join(filter(None, blocks))


def _rows(report: Report, name: str, result: MetricResult) -> Iterable[list[str]]:
    for arm, value in result.values.items():
        compared = ["", "", ""]
        if comparison := result.comparisons.get(arm):
            premature = labels.is_premature(report, comparison)
            remarks = " ".join(labels.remarks(result, comparison, premature))
            compared = [
                "" if premature else comparison.summary,
                labels.outcome(comparison, premature),
                remarks,
            ]
        yield [name, arm, formatting.number(value), *compared]


def _days(name: str, days: dict[str, Day]) -> str:
    first = next(iter(days.values()))
    header = [name.replace("_", " ").capitalize(), "Units", *first.values]
    rows = [
        [value, f"{sum(day.units.values()):,}", *map(formatting.number, day.values.values())]
        + [each.summary for each in day.comparisons.values()]
        for value, day in days.items()
    ]
    return table([header + [f"Change in {arm}" for arm in first.comparisons], *rows])


def escaped(text: str) -> str:
    """An underscore between letters or digits means nothing in Markdown, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", formatting.one_line(text))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(item)}" for item in items)


def table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(escaped, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])
