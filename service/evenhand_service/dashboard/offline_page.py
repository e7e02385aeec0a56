"""An offline report's page: its sections, and the intervals to draw in each."""

from dataclasses import dataclass

from evenhand_analysis import formatting
from evenhand_analysis.offline.intervals import change
from evenhand_analysis.offline.model import PairedReport, PairedResult, PolicyReport, PolicyResult
from evenhand_analysis.offline.policy_report import ESTIMATORS
from evenhand_analysis.offline.sections import OfflineReport, sections_of
from evenhand_analysis.report.model import Interval
from evenhand_service.dashboard import chart_geometry


@dataclass(frozen=True)
class Estimate:
    name: str
    difference: float
    interval: Interval
    outcome: str = ""

    @property
    def summary(self) -> str:
        return change(self.difference, self.interval)


@dataclass(frozen=True)
class Estimates:
    title: str
    rows: list[Estimate]

    @property
    def scale(self) -> chart_geometry.Scale:
        return chart_geometry.around_zero(
            [end for row in self.rows for end in row.interval], formatting.number
        )


def offline_page(report: OfflineReport) -> dict[str, object]:
    """The template's context. `estimates` is keyed by section index. A paired report's 0 is its summary."""
    title, estimates = "Offline scores", {}
    if isinstance(report, PolicyReport):
        title, estimates = "Off-policy evaluation", dict(enumerate(map(_of_policy, report.policies.values())))
    elif isinstance(report, PairedReport):
        title, estimates = "Paired comparison", dict(enumerate(map(_of_pairs, report.metrics.values()), 1))
    return {"title": title, "report": report, "sections": sections_of(report), "estimates": estimates}


def _of_policy(result: PolicyResult) -> Estimates:
    rows = [
        Estimate(ESTIMATORS[key], each.difference, each.difference_interval)
        for key, each in result.estimates.items()
        if each.difference is not None and each.difference_interval
    ]
    return Estimates("Difference from the logging policy", rows)


def _of_pairs(result: PairedResult) -> Estimates:
    found = (("Paired", result.interval, result.outcome), ("Unpaired", result.unpaired_interval, ""))
    rows = [Estimate(name, result.difference, ends, outcome) for name, ends, outcome in found if ends]
    return Estimates("Treatment minus control", rows)
