"""The queries in the alert rules and in the Grafana dashboard."""

import json

import yaml

from tests.support.programs import ROOT

PROMETHEUS = ROOT / "config/prometheus"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def alerts():
    return [rule for group in read_yaml(PROMETHEUS / "alerts.yml")["groups"] for rule in group["rules"]]


def panel_queries():
    dashboard = json.loads((ROOT / "config/grafana/dashboards/evenhand.json").read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
