"""Scales, histograms and differences."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.config.model import Config
from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.report.monitor_state import MonitorState, update_monitor_state
from evenhand_service.dashboard import chart_data, chart_geometry
from evenhand_service.dashboard.config_diff import Difference, differences
from evenhand_service.dashboard.rendering import standalone
from tests.analysis.builders import arm, binary, phase_of, report_of, timed
from tests.assignment.configs import experiment, one_layer
from tests.traps.families import users_give_up
from tests.traps.site import Site


@given(st.lists(st.floats(-1e18, 1e18), max_size=4))
def test_a_linear_scale_holds_zero_and_every_value_on_a_few_ticks(values):
    scale = chart_geometry.linear(values, str)
    slack = (scale.high - scale.low) * 1e-12
    assert all(scale.low - slack <= value <= scale.high + slack for value in values)
    assert 0 in dict(scale.ticks) and 2 <= len(scale.ticks) <= 6


@given(st.floats(0, 1e8))
def test_a_time_scale_has_a_few_different_labels(span_s):
    start = datetime(2027, 1, 2, 3, 4, 5, 600_000, UTC)
    scale = chart_geometry.times([start, start + timedelta(seconds=span_s)])
    assert 1 <= len({label for _, label in scale.ticks}) == len(scale.ticks) <= 5


def test_a_histogram_holds_nearly_every_request_and_peaks_at_the_typical_one():
    rng, units = np.random.default_rng(0), np.arange(200_000)
    arms = [
        arm(len(units), timed(units, typical * rng.lognormal(0, 0.3, len(units)))) for typical in (40, 400)
    ]
    plot = chart_data.latency_histograms(report_of(arms))
    for series, typical in zip(plot.series, (40, 400), strict=True):
        assert 0.995 < sum(share for _, share in series.line) / 2 <= 1 + 1e-9
        assert max(series.line, key=lambda point: point[1])[0] == pytest.approx(typical, rel=0.15)


@pytest.mark.parametrize("latency_ms", [0, 50, 599_999, 1e9])
def test_latencies_that_are_all_alike_can_be_drawn_unless_none_fits_a_bucket(latency_ms):
    arms = [arm(50, timed(np.arange(50), np.full(50, latency_ms))), arm(0)]
    assert ("<polygon" in standalone("report", report=report_of(arms))) == (latency_ms < 1e9)


def test_too_little_data_is_explained_and_gets_no_colour():
    report = report_of([arm(20, binary(20, 2)), arm(20, binary(20, 9))], phase_of(max_duration="7d"))
    assert (
        report.verdict.flat
        and not update_monitor_state(MonitorState(), report).points[0].primary["treatment"].lift
    )
    page = standalone("report", report=report)
    assert report.metrics["bought"].comparisons["treatment"].reason in page
    assert "Too early" in page and 'class="comparison plain"' in page
    summary = report.metrics["bought"].comparisons["treatment"].summary
    assert "%" in summary and 'class="range"' not in page
    assert not any(summary in text for text in (page, terminal.render(report), markdown.render(report)))


def test_a_failed_check_is_open_with_its_advice():
    report = report_of([arm(5000, binary(5000, 500)), arm(4000, binary(4000, 500))], phase_of())
    before_the_fold = standalone("report", report=report).partition("<details")[0]
    assert report.health["srm"].detail in before_the_fold and 'class="advice"' in before_the_fold


def test_a_check_that_delays_a_ship_is_open_and_names_the_arm():
    report = report_of([arm(5000, binary(5000, 500)), arm(4740, binary(4740, 700))], phase_of())
    check = report.health["srm"]
    assert (check.status, check.delays) == ("pending", ["treatment"])
    before_the_fold = standalone("report", report=report).partition('id="health"')[2].partition("<details")[0]
    assert check.detail in before_the_fold and "treatment cannot ship until" in before_the_fold


def test_a_withheld_result_is_not_coloured_or_labelled_as_a_win():
    site = Site(np.random.default_rng(1), 5000)
    users_give_up(site, 1)
    report = site.last_report()
    comparison = report.metrics["ctr"].comparisons["treatment"]
    assert (comparison.outcome, comparison.withheld.cause) == ("better", "denominator")
    page = standalone("report", report=report)
    assert 'class="comparison unsure"' in page and ">Withheld<" in page
    assert 'class="comparison good"' not in page and ">Better<" not in page


def test_differences_name_each_setting_and_tell_true_from_one():
    before = Config.model_validate(one_layer({"a": 1, "b": None}, old=experiment(0.1), kept=experiment(0.1)))
    after = Config.model_validate(one_layer({"a": True}, kept=experiment(0.2)))
    assert list(differences(before, after)) == [
        Difference("layers.ranking.defaults.a", "1", "true"),
        Difference("layers.ranking.defaults.b", "null", None),
        Difference(
            "layers.ranking.experiments.old",
            'traffic: 0.1\narms: [{"name": "control"}, {"name": "treatment"}]',
            None,
        ),
        Difference("layers.ranking.experiments.kept.traffic", "0.1", "0.2"),
    ]
    assert not list(differences(after, after))
