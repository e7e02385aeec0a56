"""The health check on the history process, where an A/B test's report depends on it."""

from evenhand_analysis import formatting
from evenhand_analysis.report.health_checks import check
from evenhand_analysis.report.model import Check, MetricResult
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.sources import Sources, is_old
from evenhand_analysis.report.trends import AWAITING_TREND

HISTORY_PROCESS = "history_process"


def history_checks(
    plan: AnalysisPlan, primary: MetricResult, sources: Sources, elapsed_ms: int
) -> dict[str, Check]:
    """Empty while all is well. Old figures still halt, but they cannot show that an arm is safe now."""
    until_ms = plan.started_ms + elapsed_ms
    age_ms = until_ms - (sources.judged_until_ms or until_ms)
    old = is_old(age_ms, elapsed_ms)
    awaited = any(
        each.withheld and each.withheld.reason == AWAITING_TREND for each in primary.comparisons.values()
    )
    sentences = []
    if old:
        sentences.append(f"The deciding metrics from the archive are {formatting.span(age_ms)} old.")
    if sources.history_fails:
        sentences.append("A query on the archive failed, and is being tried again.")
    elif not sources.history_is_up and (sources.history_decides or awaited):
        sentences.append("The history process is not answering.")
    if not sentences:
        return {}
    advice = (
        "A guardrail that is computed from the archive cannot see new harm meanwhile, and a ship may wait. "
        "If this lasts, read the log of the consumer that owns partition 0."
    )
    delays = list(primary.comparisons) if old else []
    return {HISTORY_PROCESS: check("History process", "warn", " ".join(sentences), advice, delays=delays)}
