"""The tables of a bandit's report, which every rendering shares."""

from evenhand_analysis import formatting
from evenhand_analysis.report.bandit_results import NO_RETENTION
from evenhand_analysis.report.model import BanditArm, BanditResult

CAVEAT = NO_RETENTION
_MAX_ROWS = 12


def rate(arm: BanditArm) -> str:
    if arm.rate is None or not arm.interval:
        return "n/a"
    return formatting.with_interval(arm.rate, arm.interval, formatting.percent)


def standing(arm: BanditArm) -> str:
    return arm.standing.replace("_", " ")


def latest_weight(found: BanditResult, arm: str) -> str:
    weight = found.weights[-1].weights[arm] if found.weights else None
    return "n/a" if weight is None else "0%" if found.arms[arm].removed else formatting.percent(weight)


def title(found: BanditResult) -> str:
    return f"Share of requests with a {found.reward}"


def standings_table(found: BanditResult) -> list[list[str]]:
    rows = [[name, rate(arm), standing(arm), latest_weight(found, name)] for name, arm in found.arms.items()]
    return [["Arm", "Rate and interval", "Standing", "Weight"], *rows]


def context_table(found: BanditResult) -> list[list[str]]:
    """Each context's leader; empty if there are none."""
    rows = []
    for name, own in found.contexts.items():
        served = max(own.arms, key=lambda key: own.arms[key].decisions)
        share = formatting.percent(own.arms[served].decisions / own.decisions)
        lead = f"{own.leader}, {standing(own.arms[own.leader])}" if own.leader else "too early"
        rows.append([name, f"{served}, {share}", lead, rate(own.arms[own.leader]) if own.leader else ""])
    return [["Context", "Most drawn", "Leader", "Its rate"], *rows] if rows else []


def weights_table(found: BanditResult) -> list[list[str]]:
    """Evenly spaced periods, up to the latest."""
    step = -(-len(found.weights) // _MAX_ROWS) or 1
    rows = [
        [f"{each.time:%Y-%m-%d %H:%M:%S}", *map(formatting.percent, each.weights.values())]
        for each in found.weights[::-step][::-1]
    ]
    return [["From (UTC)", *found.arms], *rows]
