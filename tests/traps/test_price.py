"""What all the checks together cost an experiment that has nothing wrong with it."""

import math

import numpy as np
import pytest

from evenhand_analysis.report import comparisons
from tests.traps.site import DAYS, GUARDRAILS, Site

MDE = 0.05


def plain(rng, lift, **options):
    """Returning users with a history, a few errors, and the starter config's guardrails."""
    site = Site(rng, **{"users": 20_000} | options)
    site.log("exposure", earlier := site.earlier_visits())
    site.log("click", site.clicked(earlier), 3000)
    site.fail(site.serve(site.visits(), lift), 0.005, 0.005)
    return site


def uneven(rng, lift):
    return plain(rng, lift, users=40_000, weights=(9, 1))


def busy(rng, lift):
    """Work for every check: a trigger, slow clocks, lost latencies, a second unit and bots."""
    guardrails = GUARDRAILS | {"revenue": {"margin": 0.1, "halt_only": True}}
    site = Site(rng, 40_000, experiment={"trigger": "reranked", "guardrails": guardrails}, unit_type="device")
    site.activity[:3] = 1000
    requests, fires = site.visits(), rng.random(site.users) < 0.6
    site.expose(requests)
    site.log("exposure", requests, unit_type="user", linked_arms=site.arms(requests))
    site.log("reranked", requests[fires[requests.user]], 5)
    site.time(requests[site.chance(requests, 0.9)])
    site.fail(requests, 0.005, 0.005)
    clicks = site.clicked(requests, lift * fires[requests.user])
    lacking = site.chance(clicks, 0.05)
    site.log("click", clicks[lacking], 3000, "user")
    site.log("click", clicks[~lacking], 3000 - 5000 * (rng.random(site.users) < 0.1)[clicks[~lacking].user])
    bought = requests[site.chance(requests, 0.02)]
    site.log("purchase", bought, 60_000, value=rng.lognormal(3, 1, len(bought)))
    return site


def ships_unchecked(site, look):
    """By the intervals alone, with CUPED whatever the history looks like."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparisons, "UNEVEN_Z", math.inf)
        metrics = site.report(*look).metrics
    latency = metrics["latency_p95"].comparisons["treatment"].lift_interval
    return metrics["ctr"].comparisons["treatment"].outcome == "better" and latency and latency[1] < 0.1


@pytest.mark.calibrate
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("traffic", "runs"), [(plain, 400), (uneven, 200), (busy, 200)])
def test_the_checks_withhold_few_true_wins(rng, show, traffic, runs):
    could, withheld, delayed = 0, 0, 0
    for _ in range(runs):
        site = traffic(rng, MDE)
        unchecked = False
        for look in site.summaries(range(7, DAYS + 1)):
            if shipped := site.report(*look).verdict.decision == "ship":
                break
            unchecked = unchecked or bool(ships_unchecked(site, look))
        could += shipped or unchecked
        withheld += unchecked and not shipped
        delayed += unchecked and shipped
    show(f"{traffic.__name__}: of {could} ships in {runs} runs, {withheld} are withheld and {delayed} late")
    assert could > runs / 2
    assert withheld <= 0.02 * could


@pytest.mark.calibrate
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("traffic", "runs"), [(plain, 400), (busy, 200)])
def test_alike_arms_rarely_win_halt_or_fail_health(rng, show, traffic, runs):
    wins = halts = alarms = 0
    for _ in range(runs):
        site = traffic(rng, 0)
        # With no margin, any difference at all is harm.
        site.experiment["guardrails"] = {name: {"margin": 0, "halt_only": True} for name in GUARDRAILS}
        reports = list(site.reports())
        wins += any(report.verdict.decision == "ship" for report in reports)
        halts += bool(reports[-1].halts)
        alarms += any(check.status == "fail" for report in reports for check in report.health.values())
    show(f"{traffic.__name__}, A/A: of {runs} runs, {wins} ship, {halts} halt and {alarms} ever fail health")
    assert wins <= 0.05 * runs
    assert halts <= 0.01 * runs
    assert alarms <= 0.01 * runs


@pytest.mark.parametrize("traffic", [plain, uneven, busy])
def test_a_clear_win_ships_through_every_check(traffic):
    report = traffic(np.random.default_rng(1), 3 * MDE).last_report()
    assert report.verdict.decision == "ship", report.verdict.reason
