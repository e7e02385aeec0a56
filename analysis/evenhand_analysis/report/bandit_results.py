"""A bandit's own section of the report: its arms' standings, its gain, and its weights over time."""

import numpy as np

from evenhand_analysis import formatting
from evenhand_analysis.aggregates.decisions import EVEN, REWARD, SERVED, BanditSums, Draws
from evenhand_analysis.report.bandit_metrics import pair_alpha, reward_means
from evenhand_analysis.report.model import (
    BanditArm,
    BanditContext,
    BanditResult,
    Gain,
    Standing,
    WeightsPoint,
)
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.stats.estimates import MIN_UNITS
from evenhand_analysis.stats.sequential import ALPHA, DEFAULT_SCALE
from evenhand_analysis.stats.weighted import Means

NO_RETENTION = (
    "Each request draws its own arm, so a user sees several, and a bandit cannot measure retention or any "
    "other lasting effect. That takes an A/B test."
)


def bandit_result(plan: AnalysisPlan, sums: BanditSums) -> BanditResult:
    assert plan.bandit
    means, contexts = reward_means(plan, sums), {}
    for name, own in sums.contexts.items():
        found = Means(own.sums, plan.mde or DEFAULT_SCALE)
        arms, beats = _arms(plan, found, own.draws, len(sums.contexts))
        decisions = sum(arm.decisions for arm in arms.values())
        contexts[name] = BanditContext(decisions=decisions, arms=arms, beaten_by=beats)
    arms, beats = _arms(plan, means, sums.draws, 1)
    return BanditResult(
        reward=plan.credited_event,
        units=sums.units,
        decisions=sum(arm.decisions for arm in arms.values()),
        arms=arms,
        beaten_by=beats,
        gain=_gain(plan, means, float(sums.measures[REWARD].weights[SERVED, 0])) if means else None,
        weights=[_weights(plan, int(start), sums.periods[start]) for start in sorted(sums.periods, key=int)],
        contexts=dict(sorted(contexts.items(), key=lambda pair: (-pair[1].decisions, pair[0]))),
    )


def _arms(
    plan: AnalysisPlan, means: Means | None, draws: Draws, families: int
) -> tuple[dict[str, BanditArm], dict[str, str]]:
    """With `_beaten_by`. So many `families` of comparisons share α."""
    assert plan.bandit
    places, removed = plan.places, plan.bandit.removed_ms
    rivals = [arm for arm in places if arm not in removed]
    beaten_by = _beaten_by(plan, means, rivals, pair_alpha(plan) / families) if means else {}
    arms = {}
    for arm, place in places.items():
        rate, interval = means.value(place) if means else None, None
        if means and rate is not None and means.units(place) >= MIN_UNITS:
            low, high = means.interval(place, ALPHA / len(places) / families)
            interval = (max(low, 0.0), min(high, 1.0)) if low < high else None
        standing: Standing = "behind" if arm in beaten_by else "contending" if interval else "too_early"
        if len(rivals) > 1 and all(beaten_by.get(other) == arm for other in rivals if other != arm):
            standing = "best"
        arms[arm] = BanditArm(
            standing="removed" if arm in removed else standing,
            decisions=round(draws.decisions[place]) if means else 0,
            rewarded=round(draws.rewarded[place]) if means else 0,
            rate=rate,
            interval=interval,
            removed=formatting.instant(removed[arm]) if arm in removed else None,
        )
    return arms, beaten_by


def _beaten_by(plan: AnalysisPlan, means: Means, rivals: list[str], alpha: float) -> dict[str, str]:
    """For each arm that is clearly behind another, the highest such other."""
    places, found = plan.places, {}
    ranked, possible = sorted(rivals, key=lambda arm: -means.values[places[arm]]), means.may_exceed(alpha)
    for arm in ranked:
        for other in ranked:
            if (
                possible[places[other], places[arm]]
                and means.pair(places[arm], places[other]).side(1, alpha) > 0
            ):
                found[arm] = other
                break
    return found


def _gain(plan: AnalysisPlan, means: Means, decisions: float) -> Gain | None:
    pair = means.pair(EVEN, SERVED)
    if not pair.gate_open or not (excess := pair.excess()).se:
        return None
    rewards = excess.estimate * decisions
    low, high = (end * decisions for end in pair.difference_interval(ALPHA))
    even, served = (float(means.values[policy]) for policy in (EVEN, SERVED))
    counted = formatting.with_interval(rewards, (low, high), lambda each: f"{round(each):+,}")
    return Gain(
        rate=served,
        even_rate=even,
        rewards=rewards,
        interval=(low, high),
        summary=f"Gain over an even split: {counted} requests with a {plan.credited_event}, at "
        f"{formatting.percent(served)} against {formatting.percent(even)}.",
    )


def _weights(plan: AnalysisPlan, start_ms: int, draws: Draws) -> WeightsPoint:
    """An arm's weight is the harmonic mean of its logged propensities. Those not drawn share the rest."""
    assert plan.bandit
    weights = draws.decisions / np.maximum(draws.inverses, 1)
    undrawn = [
        place
        for arm, place in plan.places.items()
        if not weights[place] and plan.bandit.removed_ms.get(arm, start_ms + 1) > start_ms
    ]
    weights[undrawn] = max(1 - weights.sum(), 0) / max(len(undrawn), 1)
    return WeightsPoint(
        time=formatting.instant(start_ms),
        decisions=round(draws.decisions.sum()),
        weights={arm: float(weights[place] / weights.sum()) for arm, place in plan.places.items()},
    )
