"""Prometheus's config, the alert rules and the dashboard's queries, through promtool."""

import json
import shutil
import subprocess

import pytest

from tests.deployment.monitoring import PROMETHEUS, alerts, panel_queries
from tests.support.programs import program

NODE = 'instance="a"'
PHASE = 'experiment="x",phase="1"'
BUCKET = f'evenhand_http_request_duration_seconds_bucket{{{NODE},route="assign",le="%s"}}'
HALTED_AT = f"evenhand_experiment_halted_timestamp_seconds{{{PHASE}}}"
FAILED = f'evenhand_health_failed{{{PHASE},check="srm"}}'
LOST, MISSING = "evenhand_lost_events", "evenhand_missing_partitions"
AGE, WEAK = "evenhand_results_age_seconds", "evenhand_topic_weaknesses"

# For each alert and series: a value each minute while all is well, and then while it is not.
SCENARIOS = {
    "NodeDown": {'up{job="evenhand"}': ("1x30", "0x30")},
    "ServerErrors": {
        f'evenhand_http_requests_total{{{NODE},status="2xx"}}': ("0+1000x30", "0+1000x30"),
        f'evenhand_http_requests_total{{{NODE},status="5xx"}}': ("0+1x30", "0+50x30"),
    },
    "AssignSlow": {
        BUCKET % "0.001": ("0+100x30", "0+90x30"),
        BUCKET % "0.1": ("0+100x30", "0+100x30"),
        BUCKET % "+Inf": ("0+100x30", "0+100x30"),
    },
    "ProcessesRestarting": {"evenhand_process_restarts_total": ("0x20 1x9", "0+1x30")},
    "ConfigStale": {"evenhand_config_age_seconds": ("0.2x30", "0+60x30")},
    "ConfigDiffers": {
        'evenhand_config_version{worker="0"}': ("4x30", "4x30"),
        'evenhand_config_version{worker="1"}': ("4x30", "3x30"),
    },
    "JournalFilling": {
        f'evenhand_journal_backlog_bytes{{{NODE},worker="0"}}': ("40x30", "60x30"),
        f'evenhand_journal_backlog_bytes{{{NODE},worker="1"}}': ("40x30", "60x30"),
        f"evenhand_journal_quota_bytes{{{NODE}}}": ("100x30", "100x30"),
    },
    "EventsRefused": {"evenhand_events_refused_total": ("7x30", "0+1x30")},
    "ExposuresUnlogged": {"evenhand_exposures_unlogged_total": ("7x30", "0+1x30")},
    "EventsLost": {LOST: ("7x30", "7x20 9x9")},
    "ResultsStale": {AGE: ("1x30", "0+60x30")},
    "PartitionsMissing": {MISSING: ("0x28 12x1", "1x30")},
    "HealthCheckFailed": {FAILED: ("0x30", "1x30")},
    "TopicNotDurable": {WEAK: ("0x30", "1x30")},
    "ArchiveDamaged": {"evenhand_archive_damaged_files": ("0x30", "0x28 1x1")},
    "ArchiveNotMaintained": {"evenhand_archive_maintained": ("1x20 0x9", "0x30")},
    "ExperimentHalted": {HALTED_AT: ("60x30", "0x25 1550x4")},
}


@pytest.fixture
def promtool(tmp_path):
    def run(*arguments, document=None):
        (tmp_path / "document.yml").write_text(json.dumps(document))
        command = [program("promtool", "install it, or run `make test` on Debian"), *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    shutil.copy(PROMETHEUS / "alerts.yml", tmp_path)
    return run


def test_the_prometheus_config_and_its_rules_are_valid(promtool, tmp_path):
    (tmp_path / "admin-token").write_text("token")
    config = (PROMETHEUS / "prometheus.yml").read_text().replace("/run/secrets/", "")
    (tmp_path / "prometheus.yml").write_text(config)
    promtool("check", "config", "prometheus.yml")


def test_every_panel_is_valid_promql(promtool):
    rules = [{"record": f"panel{n}", "expr": query} for n, query in enumerate(panel_queries())]
    promtool("check", "rules", "document.yml", document={"groups": [{"name": "panels", "rules": rules}]})


def case(name, series, firing, minutes):
    """A promtool test that the alert is firing, or is not, at each of these minutes."""
    return {
        "name": f"{name} {'fires' if firing else 'is quiet'} on {series}",
        "interval": "1m",
        "input_series": [{"series": each, "values": values} for each, values in series.items()],
        "promql_expr_test": [
            {
                "expr": f'count(ALERTS{{alertname="Evenhand{name}",alertstate="firing"}}) or vector(0)',
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": "{}", "value": firing}],
            }
            for minute in minutes
        ],
    }


def check(promtool, *tests):
    promtool("test", "rules", "document.yml", document={"rule_files": ["alerts.yml"], "tests": tests})


def test_each_alert_fires_on_its_condition_and_is_quiet_without_it(promtool):
    tests = [
        case(name, {series: values[firing] for series, values in SCENARIOS[name].items()}, firing, [30])
        for name in (rule["alert"].removeprefix("Evenhand") for rule in alerts())
        for firing in (0, 1)
    ]
    check(promtool, *tests)


@pytest.mark.parametrize("gap", ["stale", "stale _x20", "stale _x90"])
def test_no_alert_takes_the_end_of_a_gap_for_news(promtool, gap):
    well = {HALTED_AT: 60, f"evenhand_experiment_halted{{{PHASE}}}": 1, LOST: 7, MISSING: 0, AGE: 1, WEAK: 0}
    series = {name: f"{value}x30 {gap} {value}x200" for name, value in well.items()}
    names = [rule["alert"].removeprefix("Evenhand") for rule in alerts()]
    check(promtool, *(case(name, series, 0, range(20, 230, 1 if "Halted" in name else 10)) for name in names))


def test_a_halt_is_news_for_15_minutes_even_if_it_came_during_a_gap(promtool):
    series = {HALTED_AT: "0x5 stale _x30 2100x30"}
    check(promtool, case("ExperimentHalted", series, 1, [37, 49]), case("ExperimentHalted", series, 0, [51]))


def test_old_losses_that_return_to_an_emptied_redis_are_not_new(promtool):
    brief = {LOST: "7x30 0 7x200", MISSING: "0x232"}
    long = {LOST: "7x30 0x90 7x200", MISSING: "0x30 12x90 0x200"}
    check(
        promtool,
        *(case("EventsLost", series, 0, range(230)) for series in (brief, long)),
        case("EventsLost", {LOST: "7x30 stale _x20 9x30"}, 1, [55]),
    )


def test_a_missed_scrape_does_not_end_an_alert(promtool):
    alerting = {
        "ResultsStale": AGE,
        "PartitionsMissing": MISSING,
        "HealthCheckFailed": FAILED,
        "TopicNotDurable": WEAK,
    }
    check(
        promtool,
        *(case(name, {series: "500x20 stale 500x9"}, 1, range(10, 30)) for name, series in alerting.items()),
    )


def test_results_are_stale_while_a_restarted_consumer_never_catches_up(promtool):
    check(promtool, case("ResultsStale", {AGE: "1x10 stale", MISSING: "0x30"}, 1, [20]))
