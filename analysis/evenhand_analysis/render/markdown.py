"""A report as Markdown, for a pull request or a wiki."""

import re
from collections.abc import Iterable, Sequence

from evenhand_analysis import formatting
from evenhand_analysis.render import labels
from evenhand_analysis.report.model import MetricResult, Report

_COLUMNS = ["Arm", "Value", "Change and interval", "Outcome", "Remarks"]


def render(report: Report) -> str:
    checks = [[c.title, c.status, f"{c.detail} {c.advice or ''}"] for c in report.health.values()]
    blocks = [
        f"# {_text(report.experiment)} ({_text(labels.subtitle(report))})",
        f"**{labels.decision(report)}.** {_text(report.verdict.reason)}",
        _bullets(f"{label}: {text}" for label, text in labels.flat_parts(report)),
        "## Health",
        _table([["Check", "Status", "Detail"], *checks]),
        "## Arms",
        _table(labels.arm_table(report)),
    ]
    if merged := report.interleaving:
        blocks += ["## Rankers", _table(labels.ranker_table(merged)), _text(merged.summary)]
    for title, results in labels.by_role(report):
        rows = [row for name, result in results.items() for row in _rows(name, result)]
        blocks += [f"## {title}", _table([["Metric", *_COLUMNS], *rows])]
    if breakdown := report.breakdown:
        rows = [
            [value, *row]
            for value, segment in breakdown.segments.items()
            for name, result in segment.metrics.items()
            for row in _rows(name, result)
        ]
        header = [breakdown.dimension, "Metric", *_COLUMNS]
        blocks += [f"## By {_text(breakdown.dimension)}", _text(breakdown.note), _table([header, *rows])]
    if history := labels.history(report):
        blocks += ["## Timeline (UTC)", _bullets(history)]
    blocks += ["## Method", _bullets(labels.footnotes(report))]
    return "\n\n".join(filter(None, blocks))


def _rows(name: str, result: MetricResult) -> Iterable[list[str]]:
    for arm, value in result.values.items():
        compared = ["", "", ""]
        if comparison := result.comparisons.get(arm):
            remarks = " ".join(labels.remarks(result, comparison))
            compared = [comparison.summary, labels.outcome(comparison), remarks]
        yield [name, arm, formatting.number(value), *compared]


def _text(text: str) -> str:
    """An underscore between letters or digits means nothing in Markdown, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", formatting.one_line(text))


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_text, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])
