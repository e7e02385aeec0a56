"""A report on a table: units that are given as columns of numbers, and have no clock, lag or partitions."""

from collections.abc import Mapping

from evenhand_analysis.aggregates.summary import ArmSummary, Breakdown, Population, Summary
from evenhand_analysis.report.build import analysis_fields
from evenhand_analysis.report.kinds import STRATEGIES
from evenhand_analysis.report.left_out_rows import RowCounts, left_out_rows
from evenhand_analysis.report.model import Report, Timeline
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.table_sums import Sums
from evenhand_analysis.report.verdict import decide

# The health checks that apply to a table, with advice that suits one.
_ADVICE = {
    "silent_arms": "Check that the column is filled in the same way for every arm.",
    "history": "Check that the covariate predates the experiment, and that the arms were drawn at random.",
    "denominator": "Judge the arms by the numerator's total for each unit.",
    "srm": "If the arms were meant to be unequal, give their weights. Otherwise one is losing or gaining "
    "units: look for a crash, timeout or filter that keeps rows out of the table in one arm only.",
    "mixed_units": "They count in the arm of their first row. Check that the unit is what was randomised.",
}


def table_report(
    plan: AnalysisPlan, sums: Sums, cells: Mapping[int, tuple[str, str]], by: str | None, population: str
) -> Report:
    """`cells` gives the arm and segment that each index in `sums` stands for."""
    everyone, segments = Population(), Breakdown()
    for cell, own in sums.cells.items():
        arm, segment = cells[cell]
        moments = {plan.metrics[name].key: each for name, each in own.moments.items()}
        part = Population({arm: ArmSummary(own.units, own.mixed_units, moments=moments)})
        everyone += part
        segments.values[segment] = segments.values.get(segment, Population()) + part
    summary = Summary(everyone, breakdowns={by: segments} if by else {})
    analysis = STRATEGIES[plan.kind].analyze(plan, summary, alarms={}, elapsed_ms=0)
    health = {
        name: check.model_copy(update={"advice": check.advice and _ADVICE[name]})
        for name, check in (analysis.balance_checks | analysis.other_checks).items()
        if name in _ADVICE and (name in ("srm", "mixed_units") or check.status != "pass")
    }
    counts = {name: dict.fromkeys(plan.shares, RowCounts()) for name in plan.metrics}
    for (name, cell), rows in sums.row_counts.items():
        counts[name][cells[cell][0]] += rows
    if missing := left_out_rows(plan, counts):
        health["missing_values"] = missing
    verdict = decide(plan, analysis.results, health, elapsed_ms=0, points=[])
    return Report(
        **analysis_fields(plan, summary, analysis, verdict, by, halted=False),
        **dict.fromkeys(("started", "ended", "as_of", "quantiles_as_of", "halt")),
        source="table",
        phase=1,
        layer="",
        status="stopped",
        description="",
        complete=True,
        freshness="",
        population=population,
        health=health,
        halts=[],
        timeline=Timeline(points=[], decisions=[], changes=[]),
    )
