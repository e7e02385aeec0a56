import numpy as np
import pytest
from scipy import stats

from evenhand.errors import NotFound
from evenhand_analysis.aggregates.moments import WIDTH
from evenhand_analysis.aggregates.preference import Preference, sum_preferences
from evenhand_analysis.aggregates.summary import ArmSummary, EventTotals
from evenhand_analysis.interleaving import compare_rankers
from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.render.prometheus import gauges
from evenhand_analysis.report.monitor_state import MonitorState, update_monitor_state
from tests.analysis.builders import arm, phase_of, report_of


def clicks(won, lost, tied=0):
    """A row a user: the control's credited clicks, then the treatment's."""
    return np.array([[0, 1]] * won + [[1, 0]] * lost + [[1, 1]] * tied, float).reshape(-1, 2)


def report(rows, coins=(500, 500), experiment=None, **options):
    sums = sum_preferences(np.zeros(len(rows), int), 1, rows, np.zeros((len(rows), 6)))[0]
    sums[WIDTH + 4 : WIDTH + 6] = coins
    phase = phase_of(kind="interleaving", primary="ctr", **experiment or {})
    arms = [arm(900, ArmSummary(events={"click": EventTotals(2000, 2000)})), arm(600, mixed_units=500)]
    return report_of(arms, phase, summary={"preference": Preference(sums)}, **options)


def test_a_winner_is_sent_to_an_ab_test_in_every_rendering():
    found = report(clicks(600, 400, 100))
    merged = found.interleaving
    assert (merged.won, merged.lost, merged.tied) == (600, 400, 100)
    assert (merged.preference, merged.clicks) == (pytest.approx(1 / 6), {"control": 500, "treatment": 700})
    assert 0 < merged.interval[0] < merged.preference < merged.interval[1]
    assert (found.verdict.decision, found.verdict.arm) == ("ship", "treatment")
    assert "Preference is not lift: confirm a winner by an A/B test" in found.verdict.reason
    assert found.metrics["preference"].comparisons["treatment"].lift is None
    for text in (terminal.render(found), markdown.render(found)):
        assert "SHIP" not in text
        for words in ("A/B TEST NEXT", "won 600, lost 400 and tied 100", "500 / 500 requests", "+16.7%"):
            assert words in " ".join(text.split())
    assert "─●─" in terminal.render(found)
    values = {(each.name, each.labels.get("outcome")): each.value for each in gauges(found)}
    assert values["evenhand_preference_low", None] == merged.interval[0]
    assert values["evenhand_preference_units", "tied"] == 100


def test_units_are_one_group_whatever_their_first_coins_were():
    found = report(clicks(600, 400))
    assert {name: each.units for name, each in found.arms.items()} == {"interleaved": 1500}
    assert {each.status for each in found.health.values()} <= {"pass", "pending"}


@pytest.mark.parametrize(
    ("rows", "options", "decision", "words"),
    [
        (clicks(400, 600), {}, "hold", "treatment is worse"),
        (clicks(510, 490), {}, "keep_running", "does not show an improvement"),
        (clicks(510, 490), {"experiment": {"mde": 0.2}}, "inconclusive", "The plan is complete"),
        (clicks(600, 400), {"days": 1}, "keep_running", "Too early"),
        (clicks(99, 0), {}, "keep_running", "100 units with a credited click"),
        (clicks(100, 0), {}, "ship", "+100%"),
        (clicks(299, 1), {}, "ship", "is better"),
        (clicks(0, 0, 200), {}, "keep_running", "does not show"),
        (clicks(0, 0), {}, "keep_running", "No click has been credited"),
        (clicks(600, 400), {"coins": (300, 700)}, "hold", "Coin: 300 / 700"),
        (
            clicks(600, 400),
            {"coverage": {"partitions": 2, "missing_partitions": [1]}},
            "keep_running",
            "whole",
        ),
    ],
)
def test_the_verdict_follows_the_evidence(rows, options, decision, words):
    found = report(rows, **options)
    assert found.verdict.decision == decision
    assert words in found.verdict.reason
    assert "Preference is not lift" in markdown.render(found)
    assert "interleaving" in terminal.render(found)


def test_clicks_that_are_never_credited_raise_a_warning():
    check = report(clicks(0, 0)).health["credited_clicks"]
    assert (check.status, check.observed["clicks"]) == ("warn", 2000)


def test_a_coin_alarm_stands_and_the_timeline_keeps_the_interval():
    first = report(clicks(600, 400), coins=(300, 700))
    monitor_state = update_monitor_state(MonitorState(), first)
    later = report(clicks(600, 400), monitor_state=monitor_state)
    assert later.verdict.decision == "hold"
    assert later.timeline.points[0].primary["treatment"].difference_interval == first.interleaving.interval


def test_a_breakdown_is_refused():
    with pytest.raises(NotFound, match="no breakdown"):
        report(clicks(1, 1), by="country")


def test_one_bot_neither_makes_a_winner_nor_hides_a_clear_one():
    bot = [[0, 10_000_000]]
    assert compare_rankers(*np.vstack([clicks(2000, 2000), bot]).T).outcome == "unclear"
    assert compare_rankers(*np.vstack([clicks(10_000, 20_000), bot]).T).outcome == "worse"


def test_with_one_click_a_user_the_error_is_that_of_a_mean():
    rows = clicks(620, 380)
    assert compare_rankers(*rows.T).se == pytest.approx(stats.sem(rows[:, 1] - rows[:, 0]))


def test_the_error_is_the_bootstraps_over_users_who_have_tastes_of_their_own():
    rng = np.random.default_rng(0)
    both = rng.poisson(8, 2000)
    treatment = rng.binomial(both, rng.beta(1, 1, 2000))
    draws = rng.integers(2000, size=(2000, 2000))
    spread = (2 * treatment[draws].sum(1) / both[draws].sum(1)).std()
    assert compare_rankers(both - treatment, treatment).se == pytest.approx(spread, rel=0.05)


@pytest.mark.parametrize(
    ("control", "treatment"), [([1], [1, 2]), ([-1], [1]), ([0.5], [1]), ([np.nan], [1])]
)
def test_what_is_not_a_count_for_each_user_is_refused(control, treatment):
    with pytest.raises(ValueError, match=r"one count a user|User 0"):
        compare_rankers(control, treatment)
