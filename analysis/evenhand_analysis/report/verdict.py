"""Ship, hold, keep running or inconclusive, with the reason. The first rule that matches wins."""

import math

from evenhand.versions.model import Phase
from evenhand_analysis import formatting
from evenhand_analysis.report.halting import harms
from evenhand_analysis.report.inconclusive import flat_result, unproven_guardrail
from evenhand_analysis.report.kinds import STRATEGIES
from evenhand_analysis.report.model import Check, Comparison, Flat, MetricResult, Point, Verdict
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.stats.estimates import MIN_UNITS


def overruling(phase: Phase, incomplete: list[Check]) -> Verdict | None:
    """The verdict that holds whatever the results say, if there is one."""
    if phase.halt:
        return Verdict(
            decision="hold", reason=f"Halted by {phase.halt.author}: {phase.halt.reason or 'no reason given'}"
        )
    if incomplete:
        details = " ".join(check.detail for check in incomplete)
        return Verdict(decision="keep_running", reason=f"No verdict until the data is whole. {details}")
    return None


def hold_for_health(health: dict[str, Check]) -> Verdict | None:
    if failed := [check for check in health.values() if check.status == "fail"]:
        details = " ".join(f"{check.title}: {check.detail}" for check in failed)
        return Verdict(decision="hold", reason=f"A health check failed. {details}")
    return None


def decide(
    plan: AnalysisPlan,
    results: dict[str, MetricResult],
    health: dict[str, Check],
    elapsed_ms: int,
    points: list[Point],
) -> Verdict:
    """`elapsed_ms` is how much of the phase the data covers, so lag cannot make a duration pass."""
    if halts := harms(results):
        return Verdict(decision="hold", reason=halts[0].reason)
    if held := hold_for_health(health):
        return held
    if plan.goal == "no_harm":
        return _no_harm(plan, results, health, elapsed_ms, points)

    primary = results[plan.primary]
    sign = 1 if primary.better == "higher" else -1
    ranked = sorted(primary.comparisons, key=lambda arm: _rank(primary.comparisons[arm], sign))
    winners = [arm for arm in ranked if primary.comparisons[arm].outcome == "better"]

    def claim(arm: str) -> str:
        comparison = primary.comparisons[arm]
        return f"{arm} is {comparison.outcome} on {plan.primary}: {comparison.summary}."

    def obstacles(arm: str) -> str:
        """What keeps a significant result from deciding yet."""
        withheld = primary.comparisons[arm].withheld
        return "; ".join(
            filter(None, [withheld.reason if withheld else "", _unsettled(results, health, arm)])
        )

    worse = [arm for arm in ranked if primary.comparisons[arm].outcome == "worse"]
    if losers := [arm for arm in worse if not primary.comparisons[arm].withheld]:
        return Verdict(decision="hold", reason=" ".join(map(claim, losers + winners)))
    if all(_guardrails(results, arm, "fail") for arm in winners or ranked):
        arm = (winners or ranked)[0]
        lead = f"{claim(arm)} But " if winners else f"In {arm}, "
        return Verdict(decision="hold", reason=f"{lead}{_guardrails(results, arm, 'fail')}.")

    winners = [arm for arm in winners if not _guardrails(results, arm, "fail")]
    ready = [arm for arm in winners if not obstacles(arm)]
    best = (ready or winners or ranked)[0]
    comparison = primary.comparisons[best]
    if winners or best in worse:
        state = claim(best) + ("" if ready else f" But {obstacles(best)}.")
    elif comparison.outcome == "unclear":
        state = f"This does not show an improvement in {plan.primary}: {best} is at {comparison.summary}."
    else:
        state = f"{plan.primary} cannot be judged. {comparison.reason}"
    flat = None if winners or best in worse else flat_result(plan, primary, best, elapsed_ms, points)

    if early := _too_early(plan, elapsed_ms, state, flat):
        return early
    if ready:
        sentences = [state, *_guardrail_sentences(results, best), *STRATEGIES[plan.kind].caveats]
        return Verdict(decision="ship", reason=" ".join(sentences), arm=best)
    if over := _out_of_time(plan, elapsed_ms, state, flat):
        return over
    progress = min(
        (each.progress or 0) * (each.outcome != "too_early") for each in primary.comparisons.values()
    )
    if progress >= 1 and not winners:
        return Verdict(decision="inconclusive", reason=f"The plan is complete. {state}", flat=flat)
    done = f" The plan is {math.floor(100 * progress)}% complete." if progress and not winners else ""
    return Verdict(decision="keep_running", reason=state + done)


def _no_harm(
    plan: AnalysisPlan,
    results: dict[str, MetricResult],
    health: dict[str, Check],
    elapsed_ms: int,
    points: list[Point],
) -> Verdict:
    """The first listed arm whose guardrails have all passed ships."""
    _, *arms = plan.shares
    if not (standing := [arm for arm in arms if not _guardrails(results, arm, "fail")]):
        return Verdict(decision="hold", reason=f"In {arms[0]}, {_guardrails(results, arms[0], 'fail')}.")
    ready = [arm for arm in standing if not _unsettled(results, health, arm)]
    best = (ready or standing)[0]
    if ready:
        state = f"{best} does no harm beyond the margins: {_guardrails(results, best, 'pass')}."
    else:
        state = f"This does not show that {best} is harmless: {_unsettled(results, health, best)}."
    flat = unproven_guardrail(plan, results, best, elapsed_ms, points)
    if early := _too_early(plan, elapsed_ms, state, flat):
        return early
    if ready:
        watched = _guardrail_sentences(results, best)[1:]
        others = [f"The same holds for {formatting.listed(ready[1:])}."] if ready[1:] else []
        return Verdict(decision="ship", reason=" ".join([state, *others, *watched]), arm=best)
    return _out_of_time(plan, elapsed_ms, state, flat) or Verdict(decision="keep_running", reason=state)


def _too_early(plan: AnalysisPlan, elapsed_ms: int, state: str, flat: Flat | None) -> Verdict | None:
    if elapsed_ms >= plan.min_duration_ms:
        return None
    when = f"{formatting.span(elapsed_ms)} into a minimum of {formatting.span(plan.min_duration_ms)}"
    if not plan.running:
        return Verdict(decision="inconclusive", reason=f"Stopped {when}. {state}", flat=flat)
    return Verdict(decision="keep_running", reason=f"Too early: {when}. {state}")


def _out_of_time(plan: AnalysisPlan, elapsed_ms: int, state: str, flat: Flat | None) -> Verdict | None:
    if not plan.running:
        return Verdict(decision="inconclusive", reason=state, flat=flat)
    if plan.max_duration_ms is not None and elapsed_ms >= plan.max_duration_ms:
        return Verdict(decision="inconclusive", reason=f"The maximum duration has passed. {state}", flat=flat)
    return None


def _unsettled(results: dict[str, MetricResult], health: dict[str, Check], arm: str) -> str:
    """A clause on the guardrails and checks that keep the arm from shipping yet; empty if none does."""
    delays = [
        f"the check of {c.title.lower()} is not yet settled: {c.detail.rstrip('.')}"
        for c in health.values()
        if arm in c.delays
    ]
    return "; ".join(filter(None, [_guardrails(results, arm, "pending"), *delays]))


def _guardrail_sentences(results: dict[str, MetricResult], arm: str) -> list[str]:
    """Only a guardrail that has been shown within its margin is said to hold."""
    found = {name: each for name, result in results.items() if (each := result.comparisons[arm].guardrail)}
    held = [name for name, each in found.items() if each.status == "pass"]
    if len(held) == len(found):
        return ["Every guardrail holds."] if found else []
    holding = [f"{formatting.listed(held)} {'holds' if len(held) == 1 else 'hold'}."] if held else []
    others = (name for name in found if name not in held)
    return holding + [f"{name} can only halt, and is {found[name].reason}." for name in others]


def _rank(comparison: Comparison, sign: int) -> float:
    return math.inf if comparison.difference is None else -sign * comparison.difference


def _quoted(result: MetricResult, comparison: Comparison) -> str:
    """The lift of a few units would be taken for a finding."""
    unjudged = comparison.guardrail and comparison.guardrail.status == "pending"
    few = comparison.lift is not None and min(result.units.values()) < MIN_UNITS
    early = comparison.outcome == "too_early" or (comparison.outcome == "no_estimate" and few)
    return "too early to judge" if unjudged and early else comparison.summary


def _guardrails(results: dict[str, MetricResult], arm: str, status: str) -> str:
    """A clause on the arm's guardrails that have this status; empty if none has."""
    found = [
        f"{name} is {comparison.guardrail.reason}: {_quoted(result, comparison)}"
        for name, result in results.items()
        if (comparison := result.comparisons[arm]).guardrail and comparison.guardrail.status == status
    ]
    return "; ".join(found)
