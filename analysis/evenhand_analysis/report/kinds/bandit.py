"""The analysis of a bandit: each arm's reward and guardrails, weighted by the logged propensities."""

from evenhand.config.metrics import BUILT_IN
from evenhand.errors import NotFound
from evenhand.protocol.records import EXPOSURE
from evenhand_analysis.aggregates.decisions import BanditSums
from evenhand_analysis.aggregates.histogram import EMPTY, Histogram
from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import ArmSummary, EventTotals, Summary
from evenhand_analysis.report import bandit_checks, model
from evenhand_analysis.report.bandit_metrics import guardrail_result, reward_result
from evenhand_analysis.report.bandit_results import NO_RETENTION, bandit_result
from evenhand_analysis.report.kinds.ab_test import AbTest
from evenhand_analysis.report.kinds.strategy import Analysis
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.sources import ONE_SUMMARY, Sources

REWARD_RATE = "reward rate"
"""No metric's name has a space."""


class Bandit(AbTest):
    primary = REWARD_RATE
    caveats = (NO_RETENTION,)

    def analyze(
        self,
        plan: AnalysisPlan,
        summary: Summary,
        alarms: dict[str, model.Check],
        elapsed_ms: int,
        sources: Sources = ONE_SUMMARY,
    ) -> Analysis:
        sums = summary.bandit
        found = bandit_result(plan, sums)
        guardrails = {name: guardrail_result(plan, name, sums, elapsed_ms) for name in plan.guardrails}
        rewards = reward_result(plan, sums)
        return Analysis(
            population="Every request that drew an arm. A unit counts in each arm that it saw.",
            arms={
                name: _arm_summary(plan, name, arm, rewards.units[name], sums)
                for name, arm in found.arms.items()
            },
            shares=found.weights[-1].weights if found.weights else plan.shares,
            results={REWARD_RATE: rewards} | guardrails,
            balance_checks={"propensities": bandit_checks.propensities(plan, sums)},
            other_checks=bandit_checks.data_checks(plan, sums, sources),
            bandit=found,
        )

    def breakdown(self, plan: AnalysisPlan, summary: Summary, name: str, by: By) -> model.BreakdownResult:
        raise NotFound(
            f"{plan.name} is a bandit, which has no breakdown. Leave out `by`: its report shows each value "
            "of its `context`."
        )

    def needs_refresh(self, plan: AnalysisPlan) -> bool:
        return False


def _arm_summary(
    plan: AnalysisPlan, name: str, arm: model.BanditArm, units: int, sums: BanditSums
) -> ArmSummary:
    latency = EMPTY
    if (timed := sums.quantiles.get(BUILT_IN["latency_p95"].key, {}).get(name)) and timed.observations:
        weighted = timed.sums.observations
        latency = Histogram(weighted.first, weighted.counts * timed.observations / weighted.total)
    counts = {EXPOSURE: arm.decisions, plan.credited_event: arm.rewarded}
    return ArmSummary(units, 0, {kind: EventTotals(count, count) for kind, count in counts.items()}, latency)
