"""An offline report as sections of plain text and tables, for any renderer to draw."""

from dataclasses import dataclass, field

from evenhand_analysis import formatting
from evenhand_analysis.offline.intervals import change, level
from evenhand_analysis.offline.model import (
    PairedReport,
    PairedResult,
    PolicyReport,
    PolicyResult,
    ScoreReport,
)
from evenhand_analysis.offline.policy_report import ESTIMATORS
from evenhand_analysis.report.model import Check

OfflineReport = PolicyReport | ScoreReport | PairedReport


@dataclass(frozen=True)
class Section:
    """A renderer draws the fields in this order. Any of them may be empty."""

    title: str
    verdict: str = ""
    summary: str = ""
    parts: list[tuple[str, str]] = field(default_factory=list)
    """Labelled sentences."""
    checks: list[Check] = field(default_factory=list)
    tables: list[list[list[str]]] = field(default_factory=list)
    """Each has a header, then rows whose first cell is their name."""
    remarks: list[str] = field(default_factory=list)


def sections_of(report: OfflineReport, per_topic: bool = False) -> list[Section]:
    """A renderer puts the report's `notes` below these sections."""
    if isinstance(report, PolicyReport):
        return [_policy(result, report) for result in report.policies.values()]
    if isinstance(report, ScoreReport):
        return [_scores(report, per_topic)]
    sections = [Section("", summary=report.summary)]
    sections += [_metric(name, result) for name, result in report.metrics.items()]
    return sections + ([Section("Firing", summary=report.firing.summary)] if report.firing else [])


def _policy(result: PolicyResult, report: PolicyReport) -> Section:
    table = [["Estimator", "Reward a row", "Difference from logging"]]
    table.append(["Logging", level(report.logging.value, report.logging.interval), ""])
    for key, each in result.estimates.items():
        name = ESTIMATORS[key] + (" *" if key == result.estimator else "")
        table.append(
            [name, level(each.value, each.interval), change(each.difference, each.difference_interval)]
        )
    return Section(
        f"{result.policy} ({formatting.count(report.rows, 'row')}, {formatting.count(report.units, 'unit')})",
        "reliable" if result.reliable else "unreliable",
        result.summary,
        checks=list(result.checks.values()),
        tables=[table],
        remarks=["* The default estimator."],
    )


def _scores(report: ScoreReport, per_topic: bool) -> Section:
    if per_topic:
        table = [["Topic", *report.scores]]
        for topic, scores in [*report.per_topic.items(), ("all", report.scores)]:
            table.append([topic, *(f"{scores[metric]:.4f}" for metric in report.scores)])
    else:
        table = [["Metric", "Mean"], *([metric, f"{value:.4f}"] for metric, value in report.scores.items())]
    return Section(f"{report.run} ({formatting.count(len(report.per_topic), 'topic')})", tables=[table])


def _metric(name: str, result: PairedResult) -> Section:
    arms = [["Arm", "Mean", "Dropped"]]
    for arm, mean in (("control", result.control), ("treatment", result.treatment)):
        arms.append([arm, formatting.number(mean), f"{result.dropped[arm]:,}"])
    if judged := result.judged:
        for row, cell in zip(
            arms, (judged.metric, *map(formatting.percent, (judged.control, judged.treatment))), strict=True
        ):
            row.append(cell)
    tables, remarks = [arms], result.remarks
    if agreement := result.agreement:
        judges = [
            [
                judge,
                change(each.difference, None),
                *(f"{count:,}" for count in (each.wins, each.losses, each.ties, sum(each.dropped.values()))),
            ]
            for judge, each in agreement.judges.items()
        ]
        tables.append([["Judge", "Difference", "Wins", "Losses", "Ties", "Dropped"], *judges])
        remarks = [*remarks, agreement.summary]
    if not (null := result.null):
        return Section(name, result.outcome, result.summary, tables=tables, remarks=remarks)
    labels = ("Estimate", "Ties", "Would need", "Mechanism")
    parts = list(zip(labels, (null.estimate, null.ties, null.needed, null.mechanism), strict=True))
    return Section(name, parts=parts, tables=tables, remarks=remarks)
