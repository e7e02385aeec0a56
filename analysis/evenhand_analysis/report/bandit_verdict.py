"""A bandit's verdict. It ships only an arm that is clearly ahead of every other one."""

from evenhand_analysis import formatting
from evenhand_analysis.report.halting import harms
from evenhand_analysis.report.kinds import STRATEGIES
from evenhand_analysis.report.model import BanditResult, Check, MetricResult, Verdict
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.report.verdict import hold_for_health


def decide_bandit(
    plan: AnalysisPlan,
    found: BanditResult,
    results: dict[str, MetricResult],
    health: dict[str, Check],
    elapsed_ms: int,
) -> Verdict:
    if held := hold_for_health(health):
        return held
    if plan.running and (harmful := harms(results)):
        return Verdict(decision="keep_running", reason=f"{harmful[0].reason} The arm is being removed.")
    rivals = [name for name, arm in found.arms.items() if arm.standing != "removed"]
    if len(rivals) == 1:
        return Verdict(decision="hold", reason=f"Every arm but {rivals[0]} has been removed.")

    best = next((name for name in rivals if found.arms[name].standing == "best"), None)
    if best is None:
        state, ready = _no_winner(found, rivals), False
    else:
        state = f"{best} is ahead of every other arm, with {_rate(found, best)}."
        if beyond := _guardrails(results, best, ("fail", "halt")):
            return Verdict(decision="hold", reason=f"{state} But {beyond}.")
        obstacles = "; ".join(
            filter(None, [_guardrails(results, best, ("pending",)), _contexts(found, best)])
        )
        state, ready = f"{state} But {obstacles}." if obstacles else state, not obstacles

    if elapsed_ms < plan.min_duration_ms:
        when = f"{formatting.span(elapsed_ms)} into a minimum of {formatting.span(plan.min_duration_ms)}"
        if not plan.running:
            return Verdict(decision="inconclusive", reason=f"Stopped {when}. {state}")
        return Verdict(decision="keep_running", reason=f"Too early: {when}. {state}")
    if ready:
        return Verdict(decision="ship", reason=" ".join([state, *STRATEGIES[plan.kind].caveats]), arm=best)
    if not plan.running:
        return Verdict(decision="inconclusive", reason=state)
    if plan.max_duration_ms is not None and elapsed_ms >= plan.max_duration_ms:
        return Verdict(decision="inconclusive", reason=f"The maximum duration has passed. {state}")
    return Verdict(decision="keep_running", reason=state)


def _rate(found: BanditResult, name: str) -> str:
    arm = found.arms[name]
    assert arm.rate is not None and arm.interval
    rate = formatting.with_interval(arm.rate, arm.interval, formatting.percent)
    return f"a {found.reward} on {rate} of requests"


def _no_winner(found: BanditResult, rivals: list[str]) -> str:
    if not (leader := found.leader):
        return "There are too few units or rewards to compare the arms."
    close = [name for name in rivals if name != leader and found.beaten_by.get(name) != leader]
    others = formatting.listed(close) if len(close) <= 5 else formatting.count(len(close), "other arm")
    lead = f"{leader} leads, with {_rate(found, leader)}"
    return f"No arm is shown to be the best. {lead}, but is not clear of {others}."


def _guardrails(results: dict[str, MetricResult], arm: str, statuses: tuple[str, ...]) -> str:
    judged = ((name, result.judged.get(arm)) for name, result in results.items())
    return "; ".join(f"{name} is {each.reason}" for name, each in judged if each and each.status in statuses)


def _contexts(found: BanditResult, best: str) -> str:
    """Shipping one arm would give up what the bandit earns by telling contexts apart."""
    better = [
        f"{own.beaten_by[best]} for {name}" for name, own in found.contexts.items() if best in own.beaten_by
    ]
    return (
        f"it is behind {formatting.listed(better[:3])}, so the bandit can earn more than it" if better else ""
    )
