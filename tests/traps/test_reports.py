"""What the report says of each trap: the right figure, and the check that names the cause."""

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx
from scipy import stats

from evenhand.assign.engine import Snapshot
from evenhand.protocol.records import unit_key
from evenhand_analysis.render import terminal
from evenhand_analysis.report.halting import evidence_of_harm
from evenhand_analysis.report.plan import Limit
from evenhand_analysis.stats.student_t import critical_t, p_value
from evenhand_service.tables.analyze import analyze
from tests.analysis.builders import pair
from tests.service.pipeline.rollup.world import applied
from tests.traps.families import FAMILIES
from tests.traps.site import START_MS, Requests, Site


def trap(name, users=20_000, **more):
    fill, settings = FAMILIES[name]
    fill(site := Site(np.random.default_rng(1), users, **settings | more), 1.0)
    return site


def compared(report, metric="ctr"):
    return next(iter(report.metrics[metric].comparisons.values()))


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("untriggered_users_only_click_less", "untriggered", "never fired the trigger"),
        ("users_give_up", "denominator", "click is at -1"),
        ("control_reads_more_flags", "denominator", "exposure is at -5"),
        ("timeouts_log_no_latency", "observations", "latency events per exposure"),
        ("control_logs_no_clicks", "silent_arms", "control has click events from 0 of"),
        ("clicks_name_only_the_user", "unit_type", "click events that name no device"),
        ("slow_clocks_hide_clicks", "early_events", "before a first exposure"),
        ("exposures_are_stamped_late", "history", "differs by arm for ctr"),
        ("carry_over", "history", "differs by arm for ctr"),
        ("errors_are_stamped_hours_early", "history", "differs by arm for errors"),
        ("no_assign_names_both_units", "unit_type", "could undo the win"),
        ("the_best_customers_spend_less", "outliers", "its outliers point the other way"),
        ("client_drops_events", "dropped_events", "Callers dropped"),
        ("one_ranker_returns_nothing", "list_lengths", "0 from control (0 empty)"),
    ],
)
def test_the_failing_check_names_the_cause(name, check, words):
    report = trap(name).last_report()
    assert (report.verdict.decision, report.health[check].status) == ("hold", "fail")
    assert words in report.verdict.reason
    assert report.health[check].advice


@pytest.mark.parametrize(
    ("name", "weights", "metric"),
    [
        ("errors_in_one_arm", (9, 1), "errors"),
        ("errors_in_one_arm", (99, 1), "errors"),
        ("revenue_vanishes", (19, 1), "revenue"),
        ("untriggered_users_suffer", (1, 1), "latency_p95"),
        ("slow_clock_hides_latency", (1, 1), "latency_p95"),
        ("shared_ids_hide_errors", (1, 1), "errors"),
        ("error_storms", (1, 1), "errors"),
        ("the_heaviest_users_wait_longer", (1, 1), "latency_p95"),
        ("harm_is_diluted", (1, 1), "latency_p95"),
    ],
)
def test_hidden_harm_halts(name, weights, metric):
    assert metric in [harm.metric for harm in trap(name, weights=weights).last_report().halts]


def test_a_small_arm_halts_after_no_more_errors_than_an_even_one():
    def errors_needed(treated):
        limit = Limit(0.5, higher_is_better=False, halt_only=True, guardrails=2)
        arms = ((np.zeros(20_000 - treated), np.arange(treated) < errors) for errors in range(1, 200))
        return next(
            errors for errors, each in enumerate(arms, 1) if evidence_of_harm(pair(*each), limit).decisive
        )

    assert [errors_needed(treated) for treated in (10_000, 2000, 200)] == [17, 6, 3]


def test_a_guardrail_that_was_not_shown_within_its_margin_is_not_said_to_hold(rng):
    site = Site(rng, 20_000)
    site.serve(site.visits(), 0.15)
    verdict = site.last_report().verdict
    assert verdict.decision == "ship"
    assert verdict.reason.endswith(
        "latency_p95 holds. errors can only halt, and is not clearly beyond its margin of 50%."
    )


def test_an_effect_on_the_untriggered_gives_the_lift_over_all_units():
    comparison = compared(trap("untriggered_users_only_click_less", 100_000).last_report())
    assert (comparison.lift, comparison.overall) == (approx(-0.09, abs=0.02), None)


def test_every_ratio_shows_its_two_sides_per_unit():
    report = trap("users_give_up").last_report()
    comparison = compared(report)
    lifts = comparison.lift, comparison.numerator.lift, comparison.denominator.lift
    assert lifts == approx((0.21, -0.16, -0.31), abs=0.04)
    assert f"Per unit: click {comparison.numerator.summary}" in terminal.render(report, width=200)


def test_request_ids_correct_slow_clocks():
    report = trap("slow_clocks_with_request_ids", 100_000).last_report()
    assert compared(report).lift == approx(-0.037, abs=0.015)
    assert report.health["early_events"].status == "pass"


def test_events_that_no_assign_links_to_an_arm_are_counted(rng):
    site = Site(rng, 20_000, unit_type="device")
    site.log("click", site.clicked(site.serve(site.visits(), 0.15)), 3000, "user")
    report = site.last_report()
    assert (report.verdict.decision, report.health["unit_type"].status) == ("hold", "fail")


def test_a_holdouts_second_phase_is_not_adjusted_for_its_first(rng):
    site = Site(rng, 40_000, **FAMILIES["holdout_history_is_treated"][1])
    site.labels = ["trap:2:holdout", "trap:2:everyone_else"]
    site.log("exposure", earlier := site.earlier_visits(3))
    site.log("click", site.clicked(earlier, 0.1), 3000)
    site.serve(site.visits(), 0.1)
    report = site.last_report()
    assert (compared(report).lift, compared(report).cuped) == (approx(0.1, abs=0.03), None)
    assert report.verdict.decision == "ship"


@pytest.mark.parametrize("excluded", [False, True])
@pytest.mark.parametrize("arm", [0, 1])
def test_a_shared_id_is_named_and_the_other_units_decide(rng, arm, excluded):
    site = Site(
        rng, 20_000, experiment={"primary": "clicks"}, config={"exclude_units": ["anonymous"] * excluded}
    )
    site.ids, site.arm[0] = pa.array(["anonymous", *site.ids.to_pylist()[1:]]), arm
    site.serve(site.visits(), 0.28)
    site.expose(shared := Requests(np.zeros(10_000, int), START_MS + np.arange(10_000)))
    site.log("click", shared)
    report = site.last_report()
    assert (report.verdict.decision, compared(report, "clicks").lift) == ("ship", approx(0.28, abs=0.07))
    assert sum(report.metrics["clicks"].units.values()) == 19_999
    assert (str(unit_key("user", "anonymous")) in report.health["outliers"].detail) != excluded


def test_a_win_that_rests_on_the_cap_shows_both_lifts_and_does_not_blame_bots():
    report = trap("heavy_users_pass_the_cap", 40_000).last_report()
    comparison = compared(report)
    assert comparison.uncapped.lift < 0 < comparison.lift_interval[0]
    assert comparison.withheld and report.verdict.decision != "ship"
    assert "raise its `cap`" in report.health["capped_units"].advice


@pytest.mark.parametrize(("warmup", "halts"), [(None, True), ("5m", False)])
def test_a_warmup_leaves_a_cold_cache_out_of_the_guardrails_only(rng, warmup, halts):
    site = Site(rng, 5000, experiment={"warmup": warmup})
    cold = Requests(np.arange(5000), START_MS + np.arange(5000))
    site.expose(cold)
    site.time(cold, 2)
    site.log("click", site.clicked(cold), 3000)
    site.serve(warm := Requests(cold.user, cold.time + 600_000))
    report = site.last_report()
    assert bool(report.halts) == halts
    assert sum(each.events["latency"].count for each in report.arms.values()) == len(cold) + len(warm)
    assert (compared(report, "latency_p95").lift < 0.05) != halts


def test_nothing_ships_until_the_warmup_is_over(rng):
    guardrails = {"errors": {"margin": 0.5, "halt_only": True}}
    site = Site(rng, 20_000, experiment={"warmup": "15d", "guardrails": guardrails})
    site.serve(site.visits(), 0.15)
    verdict = site.last_report().verdict
    assert (verdict.decision, "until the warm-up is over" in verdict.reason) == ("keep_running", True)


def test_an_arm_that_removes_every_error_ships_with_a_warning(rng):
    site = Site(rng, 20_000)
    site.fail(site.serve(site.visits(), 0.15), 0.005, 0)
    report = site.last_report()
    assert (report.verdict.decision, report.health["silent_arms"].status) == ("ship", "warn")


def test_latencies_from_another_surface_do_not_hold_an_arm_that_brings_more_requests(rng):
    site = Site(rng, 20_000)
    requests = site.serve(site.visits(), 0.15)
    site.serve(requests[site.treated[requests.user] & site.chance(requests, 0.13)], 0.15)
    site.time(requests[: site.users], delay_ms=5000)
    assert site.last_report().verdict.decision == "ship"


def test_logged_out_visitors_do_not_hold_an_experiment_whose_assigns_name_both_units(rng):
    site = Site(rng, 20_000)
    requests = site.serve(site.visits(), 0.15)
    site.log("exposure", requests, unit_type="device", linked_arms=site.arms(requests))
    site.ids = pa.array([f"visitor{number}" for number in range(site.users)])
    site.log("click", requests[site.chance(requests, 0.05)], unit_type="device")
    assert site.last_report().verdict.decision == "ship"


@pytest.mark.parametrize("cohort", [False, True])
def test_the_days_needed_follow_the_precision_so_far(rng, cohort):
    site = Site(rng, 3000, experiment={"mde": 0.03, "max_duration": "7d"})
    site.arrival *= 0.01 if cohort else 1
    site.serve(site.visits(returns=20 if cohort else 0))
    flat = list(site.reports())[-1].verdict.flat
    if cohort:
        assert flat.needed_days is None and "More units are needed" in flat.needed
    else:
        assert flat.needed_days == approx(14 * flat.needed_units / 3000, rel=0.5)


def test_small_tables_get_welchs_test(rng):
    """At any size, split, spread and distance from zero."""
    for _ in range(40):
        offset = rng.choice([0, 10, 1e6, 1e9, -1e12])
        arms = [offset + rng.normal(0, rng.uniform(0.5, 5), rng.integers(2, 150)).round(2) for _ in "ab"]
        table = pa.table({"arm": np.repeat(["a", "b"], list(map(len, arms))), "y": np.concatenate(arms)})
        found = compared(analyze(table, arm="arm", control="a", metrics=["y"]), "y")
        welch = stats.ttest_ind(arms[1] - offset, arms[0] - offset, equal_var=False)
        assert found.fixed_horizon.p_value == approx(welch.pvalue, rel=2e-3)
        assert found.fixed_horizon.interval == approx(tuple(welch.confidence_interval()), abs=2e-3)


@pytest.mark.parametrize("freedom", [1, 1.7, 4, 30, 99, 101, 5000, 9e5, 1e8])
def test_students_distribution_agrees_with_scipy(freedom):
    for t in (0, 1e-4, 0.5, 1.96, 5, 12):
        assert p_value(t, freedom) == approx(2 * stats.t.sf(t, freedom), rel=1e-4)
    assert critical_t(0.05, freedom) == approx(stats.t.ppf(0.975, freedom), rel=1e-7)


def test_nobody_whom_a_rule_excludes_is_enrolled_however_it_is_spelled(rng):
    for code in rng.integers(1, 10 ** rng.integers(1, 15, 40)).tolist():
        listed, sent = ([code, str(code)][index] for index in rng.integers(0, 2, 2))
        arms = [{"name": "a"}, {"name": "b"}]
        experiment = {"traffic": 1, "arms": arms, "targeting": {"zip": {"not_in": [listed]}}}
        snapshot = Snapshot(applied(None, {"layers": {"l": {"experiments": {"e": experiment}}}}, START_MS))
        reasons = [snapshot.decide({"user": "u"}, {"zip": each})[0].reason for each in (sent, code + 1)]
        assert reasons == ["not_targeted", "assigned"]


def test_a_win_under_the_automatic_cap_is_withheld_and_no_guardrail_has_that_cap():
    revenue = trap("the_loss_is_above_the_automatic_cap", 40_000).last_report().metrics["revenue"]
    comparison = revenue.comparisons["treatment"]
    assert comparison.uncapped.lift < 0 < comparison.lift_interval[0]
    assert (comparison.withheld.cause, revenue.automatic_cap < 200) == ("cap", True)
    guarded = trap("a_guardrails_harm_is_in_the_tail").last_report().metrics["revenue"]
    assert (guarded.automatic_cap, guarded.capped_units) == (None, 0)
