"""Whether an effect differs across segments, what a breakdown says of itself, and interactions."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import logsumexp
from statsmodels.stats.meta_analysis import combine_effects

from evenhand_analysis.aggregates.summary import NO_VALUE, OTHER, Breakdown, Population, Summary, Trend
from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.report.sources import Dated, Sources
from evenhand_analysis.stats.heterogeneity import SCALES, chi_squared_tail, spread
from tests.analysis.builders import START_MS, arm, report_of
from tests.analysis.segmented import ARMS, KEY, PHASE, by_others, concurrent, of_events, summed, surfaces


def broken_down(breakdown, by, **options):
    return report_of([arm(0), arm(0)], PHASE, summary={"breakdowns": {by: breakdown}}, by=by, **options)


@pytest.mark.parametrize("freedom", [1, 2, 3, 10, 39])
def test_the_tail_is_scipy_s(freedom):
    for statistic in (0, 0.01, 1, 7.5, 40, 900):
        assert chi_squared_tail(statistic, freedom) == pytest.approx(
            stats.chi2.sf(statistic, freedom), rel=1e-9
        )


def test_independent_estimates_give_cochran_s_q_and_the_mixture_s_likelihood_ratio():
    estimates, variances = np.array([0.1, -0.02, 0.05, 0.2]), np.array([0.03, 0.02, 0.05, 0.1]) ** 2
    found, due = (
        spread(estimates, np.diag(variances)),
        combine_effects(estimates, variances).test_homogeneity(),
    )
    assert (found.statistic, found.freedom, found.p_value) == pytest.approx(
        (due.statistic, due.df, due.pvalue)
    )
    differences = np.eye(4)[1:] - np.eye(4)[0]
    null, *mixed = (
        stats.multivariate_normal.logpdf(
            differences @ estimates, cov=differences @ np.diag(variances + s**2) @ differences.T
        )
        for s in (0, *SCALES)
    )
    assert found.log_e == pytest.approx(logsumexp(mixed, b=1 / len(SCALES)) - null)


def test_segments_that_share_units_agree_with_a_poisson_regression_clustered_by_unit(monkeypatch):
    for module in ("tests.analysis.segmented", "evenhand_analysis.report.segments"):
        monkeypatch.setattr(f"{module}.RANDOM_GROUPS", 2000)
    arms = list(surfaces(np.random.default_rng(0), 2000, [0, 0.3, 0.6]))
    found = broken_down(of_events(arms), "property:surface").breakdown.heterogeneity["ctr"]["treatment"]
    clicks, exposures = np.array(arms).transpose(1, 0, 2, 3)
    treated, surface, user = (each[exposures > 0] for each in np.indices(clicks.shape))
    design = np.column_stack(
        [np.eye(3)[surface], treated, treated * (surface == 1), treated * (surface == 2)]
    )
    model = sm.GLM(clicks[exposures > 0], design, sm.families.Poisson(), exposure=exposures[exposures > 0])
    due = model.fit(cov_type="cluster", cov_kwds={"groups": 2 * user + treated}).wald_test(
        np.eye(6)[4:], scalar=True
    )
    assert (found.statistic, found.freedom) == (pytest.approx(due.statistic, rel=0.005), 2)


def test_a_difference_is_said_first_and_equal_lifts_on_unequal_rates_are_none():
    rng = np.random.default_rng(1)
    report = broken_down(of_events(surfaces(rng, 4000, [0, 1])), "property:surface")
    assert report.breakdown.summary.startswith(
        "The effect of treatment on ctr differs by property:surface: it is"
    )
    for text in (terminal.render(report, 110), markdown.render(report)):
        assert text.index("differs by") < text.index("This splits events") < text.rindex("s0")
    same = broken_down(of_events(surfaces(rng, 4000, [0.5, 0.5])), "property:surface").breakdown
    assert "no clear sign" in same.summary and not same.heterogeneity["ctr"]["treatment"].differs


def test_a_dimension_says_what_it_splits_and_explains_its_odd_segments_first():
    some = Population(dict.fromkeys(ARMS, summed(np.ones(3), np.ones(3))))
    found = broken_down(Breakdown(dict.fromkeys([NO_VALUE, "", " ", OTHER], some)), "surface").breakdown
    assert [each.label for each in found.segments.values()] == ["(empty)", "' '", NO_VALUE, OTHER]
    assert found.note.startswith(
        "(none) holds the units whose first exposure did not carry surface. (empty) holds"
    )
    assert "(other) pools" in found.note and "break down by property:surface" in found.note
    assert "Too few segments" in found.summary
    assert (
        "No first exposure carried surface"
        in broken_down(Breakdown({NO_VALUE: some}), "surface").breakdown.summary
    )
    named_date = broken_down(Breakdown({"x": some}), "date", sources=Sources(dimensions=("date",))).breakdown
    assert named_date.splits == "units"


def test_a_ratio_whose_exposures_lack_the_property_says_so():
    clicks, exposures = (
        Population(dict.fromkeys(ARMS, each)) for each in (arm(3), summed(np.zeros(3), np.ones(3)))
    )
    found = broken_down(Breakdown({"search": clicks, NO_VALUE: exposures}), "property:surface").breakdown
    assert found.summary.startswith("No exposure event carried surface, so ctr cannot be split by it.")


def test_an_interaction_is_named_with_its_breakdown_and_stands_in_for_it():
    arms, clicks, exposures = concurrent(np.random.default_rng(0), 60_000, 4, 0.12)
    totals = [summed(clicks[arms[0] == index], exposures[arms[0] == index]) for index in (0, 1)]
    sources = Sources(
        interactions=Dated(Summary(interactions=by_others(arms, clicks, exposures)), START_MS),
        pending_in_breakdown=frozenset(["ctr"]),
    )
    report = report_of(totals, PHASE, sources=sources, by="experiment:e1")
    assert {each.experiment: each.test.differs for each in report.interactions} == {
        "e1": True,
        "e2": False,
        "e3": False,
    }
    check = report.health["interactions"]
    assert check.status == "warn" and "`--by experiment:e1`" in check.advice and "e2" not in check.advice
    assert report.verdict.decision == "ship" and "depends on e1" in report.verdict.reason
    assert set(report.breakdown.segments) == set(ARMS) and not report.breakdown.pending


def test_a_pending_breakdown_by_day_shows_the_trend_s_in_the_order_of_time():
    some = Population(dict.fromkeys(ARMS, summed(np.ones(3), np.ones(3))))
    trend = Dated(
        Summary(trend=Trend(KEY, by_day=Breakdown(dict.fromkeys(["10", "9", "0"], some)))), START_MS
    )
    sources = Sources(trend=trend, pending_in_breakdown=frozenset(["ctr"]))
    report = report_of([arm(0), arm(0)], PHASE, sources=sources, by="days_since_exposure")
    assert list(report.breakdown.segments) == list(report.trend.by_days_since_exposure) == ["0", "9", "10"]
    brief = report_of([arm(0), arm(0)], PHASE, sources=Sources(trend=trend, lists_days=False))
    assert brief.trend.by_days_since_exposure == {}
