"""A bandit's verdicts, guardrails and health checks."""

import numpy as np
import pytest

from evenhand.versions.model import RemovedArm
from evenhand_analysis.aggregates.decisions import BanditSums, Rows, decision_sums
from evenhand_analysis.render import markdown, terminal
from tests.analysis.bandits import Week, bandit_phase, report_of, watch
from tests.analysis.builders import START_MS, phase_of

EVEN = [1 / 3] * 3


def sums_of(rates, weights=EVEN, *, requests=12_000, logged=None, units=None, seed=0):
    """`rates` is each arm's, or has those for each context. `logged` replaces the true weights in the log."""
    rng, by_context = np.random.default_rng(seed), rates if isinstance(rates, dict) else {"": rates}
    arms, contexts = rng.choice(len(weights), requests, p=weights), rng.integers(0, len(by_context), requests)
    rewards = rng.random(requests) < np.array(list(by_context.values()))[contexts, arms]
    units = np.arange(requests) // 3 if units is None else units
    rows = Rows(units, arms, np.array(logged or weights)[arms], len(weights))
    named = {name: contexts == index for index, name in enumerate(by_context) if name}
    periods = START_MS + 60_000 * (np.arange(requests) * 3 // requests)
    return decision_sums(rows, np.full(requests, len(weights)), rewards.astype(float), periods, named)


def removing(*arms):
    return {"removed_arms": {arm: RemovedArm(time_ms=START_MS + 1, version=2) for arm in arms}}


def standings(report):
    return [arm.standing for arm in report.bandit.arms.values()]


def last_report(week, weights):
    *_, report = week.reports(weights)
    return report


def test_only_an_arm_that_is_ahead_of_all_others_ships():
    report = report_of(bandit_phase(3), sums_of([0.1, 0.3, 0.2]))
    assert (report.verdict.decision, report.verdict.arm) == ("ship", "arm1")
    assert standings(report) == ["behind", "best", "behind"]
    assert "cannot measure retention" in report.verdict.reason
    tied = report_of(bandit_phase(3), sums_of([0.1, 0.3, 0.3]))
    assert (tied.verdict.decision, standings(tied)) == (
        "keep_running",
        ["behind", "contending", "contending"],
    )
    assert report_of(bandit_phase(3), sums_of([0.3, 0.1, 0.2])).verdict.arm == "arm0"


@pytest.mark.parametrize(
    ("rates", "phase", "decision", "words"),
    [
        ([0.1, 0.3, 0.2], bandit_phase(3, min_duration="14d"), "keep_running", "Too early"),
        ([0.2] * 3, bandit_phase(3, max_duration="7d"), "inconclusive", "maximum duration"),
        ([0.2] * 3, bandit_phase(3, {"status": "stopped"}), "inconclusive", "No arm is shown"),
        ([0.0] * 3, bandit_phase(3), "keep_running", "too few units or rewards"),
        ([0.1, 0.3, 0.2], bandit_phase(3, removing("arm1", "arm2")), "hold", "Every arm but arm0"),
        ([0.1, 0.3, 0.2], bandit_phase(3, guardrails={"errors": 1}), "keep_running", "still being computed"),
        (
            {"DE": [0.1, 0.6, 0.1], "US": [0.1, 0.1, 0.3]},
            bandit_phase(3),
            "keep_running",
            "behind arm2 for US",
        ),
    ],
)
def test_what_keeps_a_bandit_from_shipping(rates, phase, decision, words):
    report = report_of(phase, sums_of(rates))
    assert report.verdict.decision == decision and words in report.verdict.reason
    assert all("Weights over time" in each.render(report) for each in (terminal, markdown))


def test_a_removed_arm_is_compared_with_none_and_the_next_becomes_the_control():
    report = report_of(bandit_phase(3, removing("arm0")), sums_of([0.5, 0.1, 0.2]))
    assert (report.control, report.verdict.arm) == ("arm1", "arm2")
    assert report.bandit.arms["arm0"].standing == "removed"
    assert report.metrics[report.primary].comparisons["arm0"].difference is None


def test_the_gain_and_the_weights_follow_from_the_log():
    found = report_of(bandit_phase(3), sums_of([0.1, 0.3, 0.2], weights := [0.1, 0.8, 0.1])).bandit
    assert 0 < found.gain.interval[0] < 12_000 * (0.27 - 0.2) < found.gain.interval[1]
    assert [list(each.weights.values()) for each in found.weights] == [pytest.approx(weights)] * 3


def test_an_arm_that_is_favoured_in_busy_hours_does_not_win():
    week = Week(0, [0.1, 0.1], requests=30_000, updates=8)
    busy = [week.swing[week.periods == period][0] > 1 for period in range(8)]
    report = last_report(week, lambda period: [1, 9] if busy[period] else [9, 1])
    assert week.has_naive_winner() and standings(report) == ["contending"] * 2


@pytest.mark.parametrize(
    ("harm", "removed"),
    [({}, []), ({"errors": [1, 1, 5]}, ["errors"]), ({"slowdown": [1, 1, 1.6]}, ["latency_p95"])],
)
def test_guardrails_name_a_harmful_arm_and_not_one_that_served_the_busy_hours(harm, removed):
    week = Week(
        1, [0.1] * 3, requests=60_000, updates=6, guardrails={"errors": 0.1, "latency_p95": 0.1}, **harm
    )
    busy = [week.swing[week.periods == period][0] > 1 for period in range(6)]
    report = last_report(week, lambda period: [1, 7, 2] if busy[period] else [7, 1, 2])
    assert [(each.metric, each.arm) for each in report.halts] == [(name, "arm2") for name in removed]


@pytest.mark.parametrize(
    ("slowdown", "params", "removed"),
    [
        ([2, 1, 1], [{"model": "new"}, {"model": "b"}, {}], ["arm0"]),
        ([2, 1, 1], [{}, {}, {}], ["arm0"]),
        ([2, 1, 1], [{"model": "old"}, {"model": "b"}, {"model": "c"}], []),
        ([2, 1, 1], [{}, {"model": "b"}, {"model": "c"}], []),
        ([2, 2, 1], [{}, {}, {}], []),
    ],
)
def test_a_control_is_removed_if_it_is_a_change_and_worse_than_most_arms(slowdown, params, removed):
    week = Week(1, [0.3, 0.1, 0.1], updates=1, guardrails={"latency_p95": 0.1}, slowdown=slowdown)
    last_report(week, lambda _: EVEN)
    arms = [{"name": f"arm{n}", "params": own} for n, own in enumerate(params)]
    phase = phase_of(arms, kind="bandit", min_duration="0s", guardrails={"latency_p95": 0.1})
    report = report_of(phase, week.sums(), defaults={"model": "old"})
    assert [each.arm for each in report.halts] == removed
    assert report.verdict.decision == ("keep_running" if removed else "ship")


def test_wrong_propensities_fail_their_check():
    report = report_of(bandit_phase(3), sums_of([0.1, 0.3, 0.2], [0.45, 0.45, 0.1], logged=[0.4, 0.4, 0.2]))
    assert report.verdict.decision == "hold" and "Propensities" in report.verdict.reason
    assert report.health["propensities"].observed["arm2"] == pytest.approx(0.5, abs=0.05)


def test_an_arm_at_its_floor_may_go_undrawn_for_a_while():
    sums = sums_of([0.2] * 2, [0.5, 0.5], requests=300) + sums_of(
        [0.2] * 2, [1, 0], requests=600, logged=[0.995, 0.005]
    )
    assert report_of(bandit_phase(2, floor=0.005), sums).health["propensities"].status == "pass"


def test_a_bot_weighs_as_the_cap():
    bot = sums_of([1, 0, 0], units=np.zeros(12_000, int), seed=1)
    report = report_of(bandit_phase(3), sums_of([0.1, 0.3, 0.2]) + bot)
    assert report.health["capped_units"].status == "warn"
    assert report.bandit.arms["arm0"].rate == pytest.approx((1200 + 1000) / 13_000, abs=0.015)


@pytest.mark.parametrize(
    ("faults", "name", "status"),
    [
        ({"rewards": 100, "unmatched_rewards": 11}, "credited_rewards", "warn"),
        ({"unweighted": 5}, "missing_propensities", "warn"),
        ({"unweighted": 500}, "missing_propensities", "fail"),
    ],
)
def test_records_that_cannot_be_used_show_in_health(faults, name, status):
    health = report_of(bandit_phase(3), sums_of([0.1, 0.3, 0.2]) + BanditSums(**faults)).health
    assert {key: each.status for key, each in health.items() if each.advice} == {name: status}


def test_equal_arms_seldom_have_a_winner_where_plain_rates_often_do():
    found = [watch(Week(seed, [0.1] * 2, requests=4_000, updates=12)) for seed in range(30)]
    assert sum(each["winner"] for each in found) <= 1 < sum(each["naive"] for each in found)
