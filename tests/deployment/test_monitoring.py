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
    "EventsLost": {"evenhand_lost_events": ("7x30", "7x20 9x9")},
    "ResultsStale": {"evenhand_results_age_seconds": ("1x30", "0+60x30")},
    "PartitionsMissing": {"evenhand_missing_partitions": ("0x28 12x1", "1x30")},
    "HealthCheckFailed": {f'evenhand_health_failed{{{PHASE},check="srm"}}': ("0x30", "1x30")},
    "ExperimentHalted": {f"evenhand_experiment_halted{{{PHASE}}}": ("1x30", "0x25 1x4")},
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


def test_each_alert_fires_on_its_fault_and_is_quiet_without_it(promtool):
    tests = [
        {
            "name": f"{name} {'fires' if firing else 'is quiet'}",
            "interval": "1m",
            "input_series": [
                {"series": series, "values": values[firing]}
                for series, values in SCENARIOS[name.removeprefix("Evenhand")].items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{name}",alertstate="firing"}}) or vector(0)',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": "{}", "value": firing}],
                }
            ],
        }
        for name in (rule["alert"] for rule in alerts())
        for firing in (0, 1)
    ]
    promtool("test", "rules", "document.yml", document={"rule_files": ["alerts.yml"], "tests": tests})
