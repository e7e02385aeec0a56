"""An effect that fades or grows is named, and a win that may not last is withheld."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.periods import PeriodSums
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.sources import Dated, Sources
from evenhand_analysis.stats.fading import TwoPeriods
from tests.analysis.builders import METRICS, START_MS, pair, phase_of
from tests.analysis.visitors import ARMS, CLICKS, Visitors, novelty, steady

PHASE = phase_of(primary="ctr", mde=0.1, min_duration="0s")


def visitors(effect, users=12_000, days=8, **options):
    return Visitors(np.random.default_rng(0), users, days, effect, **options)


def outcome(report):
    withheld = report.metrics[report.primary].comparisons["treatment"].withheld
    course = report.trend and report.trend.courses.get("treatment")
    return report.verdict.decision, withheld and withheld.cause, course and course.shape


@pytest.mark.parametrize("primary", ["ctr", "clicks"])
def test_a_novelty_effect_that_would_have_shipped_waits(primary):
    site, phase = visitors(novelty), phase_of(primary=primary, mde=0.1)
    assert site.report(phase, 7, Sources()).verdict.decision == "ship"
    report = site.report(phase, 7)
    assert outcome(report) == ("keep_running", "fading", "fading")
    course = report.trend.courses["treatment"]
    assert course.earlier.lift_interval[0] < 0.4 < course.earlier.lift_interval[1]
    assert course.later.lift_interval[0] < -0.08 < course.later.lift_interval[1]
    assert "the effect is fading" in report.verdict.reason and course.later.summary in report.verdict.reason


@pytest.mark.parametrize(
    ("effect", "shape"),
    [
        (steady(0.2), "unclear"),
        (lambda age: np.where(age < 1, 1.9, 1.25), "fading"),
        (lambda age: np.where(age < 1, 1.0, 1.5), "growing"),
    ],
)
def test_a_win_ships_if_the_later_days_win_and_the_verdict_says_how_it_changes(effect, shape):
    report = visitors(effect).report(PHASE, 8)
    assert outcome(report) == ("ship", None, shape)
    assert (f"is {shape}" in report.verdict.reason) == (shape != "unclear")


def test_an_effect_that_lasts_three_days_is_caught_too():
    report = visitors(lambda age: np.where(age < 3, 1.4, 0.9)).report(PHASE, 8)
    assert outcome(report) == ("keep_running", "fading", "fading") and "first 3 days" in report.verdict.reason


def test_where_lower_is_better_a_fall_that_wears_off_is_withheld(monkeypatch):
    monkeypatch.setitem(CLICKS, "ctr", CLICKS["ctr"].model_copy(update={"better": "lower"}))
    report = visitors(lambda age: np.where(age < 1, 0.6, 1.08)).report(PHASE, 7)
    assert outcome(report) == ("keep_running", "fading", "fading")


@pytest.mark.parametrize(("returns", "day"), [(0.4, 1), (0, 8), (0.005, 8)])
def test_an_experiment_with_no_later_days_to_speak_of_ships(returns, day):
    site = visitors(steady(0.4), days=day, returns=returns)
    assert outcome(site.report(PHASE, day))[:2] == ("ship", None)


def test_a_conversion_on_the_first_day_needs_no_sequel_but_must_not_only_come_sooner():
    phase = phase_of(primary="clicked", mde=0.1)
    lasting = visitors(lambda age: np.where(age < 1, 1.6, 1.0))
    assert outcome(lasting.report(phase, 8)) == ("ship", None, "unclear")
    hastened = visitors(lambda age: np.where(age < 1, 2.2, 0.15))
    assert hastened.report(phase, 8, Sources()).verdict.decision == "ship"
    assert outcome(report := hastened.report(phase, 8)) == ("keep_running", "fading", "fading")
    assert "catching up" in report.verdict.reason


def test_bringing_back_users_who_seldom_click_is_no_fade():
    site = visitors(steady(0.6), more_returns=1)
    periods = TwoPeriods(*site.trend(CLICKS["ctr"], 8).periods["1"].values())
    assert periods.change.z < -4
    course = site.report(PHASE, 8).trend.courses["treatment"]
    assert course.shape != "fading" and "click per unit" in course.summary


def test_a_bot_does_not_hide_a_fade():
    site = visitors(novelty)
    arrivals, (clicks, _) = site.arms[1]
    clicks[1, :, arrivals.argmin()] += 20_000
    assert outcome(site.report(phase_of(primary="clicks", mde=0.1), 7)) == (
        "keep_running",
        "fading",
        "fading",
    )


def test_a_ship_waits_for_a_trend_that_is_absent_old_or_of_another_metric():
    site = visitors(steady(0.4))
    fresh = site.sources(PHASE, 8)
    trend = fresh.trend.summary.trend
    for dated in (
        None,
        fresh.trend._replace(as_of_ms=START_MS + 7 * DAY_MS),
        Dated(Summary(trend=replace(trend, units=trend.units // 3)), fresh.trend.as_of_ms),
        Dated(Summary(trend=replace(trend, key="another")), fresh.trend.as_of_ms),
    ):
        verdict = site.report(PHASE, 8, replace(fresh, trend=dated)).verdict
        assert verdict.decision == "keep_running" and "still being computed" in verdict.reason
    minutes_old = fresh.trend._replace(as_of_ms=fresh.trend.as_of_ms - 600_000)
    assert site.report(PHASE, 8, replace(fresh, trend=minutes_old)).verdict.decision == "ship"
    absent = Sources(expects_trend=True)
    assert visitors(steady(0.4), days=1).report(PHASE, 1, absent).verdict.decision == "ship"
    assert visitors(steady(-0.4)).report(PHASE, 8, absent).verdict.decision == "hold"


def test_the_change_agrees_with_a_poisson_regression_clustered_by_unit():
    site, rows = visitors(novelty, users=2000), []
    for treated, (last_days, spans) in enumerate(site.totals(CLICKS["ctr"], 8)):
        first, whole = (np.array(spans[index])[:, last_days >= 1] for index in (0, -1))
        for later, (clicks, exposures) in enumerate([first, whole - first]):
            units = 2 * np.arange(len(clicks)) + treated
            rows.append(
                np.column_stack(
                    np.broadcast_arrays(clicks, exposures, units, 1, treated, later, treated * later)
                )
            )
    table = np.concatenate(rows)
    table = table[table[:, 1] > 0]
    model = sm.GLM(table[:, 0], table[:, 3:], sm.families.Poisson(), exposure=table[:, 1])
    due = model.fit(cov_type="cluster", cov_kwds={"groups": table[:, 2].astype(int)})
    found = TwoPeriods(*site.trend(CLICKS["ctr"], 8).periods["1"].values()).change
    assert (found.estimate, found.se) == pytest.approx((due.params[-1], due.bse[-1]), rel=0.002)


def test_a_heavy_tail_does_not_keep_the_later_days_of_a_sum_from_being_judged():
    rng, sums = np.random.default_rng(3), PeriodSums(METRICS["revenue"], ARMS)
    arms = np.arange(20_000) % 2
    first, later = (rng.lognormal(3, 2, len(arms)) * (rng.random(len(arms)) < 0.5) for _ in range(2))
    assert not pair(later[::2], later[1::2]).gate_open
    first *= 1 + arms
    sums.add(arms, np.ones_like(arms), [first + later], [[first]] * 3)
    periods = TwoPeriods(*sums.periods()["1"].values())
    assert periods.later.gate_open and periods.change.z < -3
