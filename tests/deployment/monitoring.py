"""The queries in the alert rules and in the Grafana dashboard."""

import json

from ruamel.yaml import YAML

from tests.support.programs import ROOT

PROMETHEUS = ROOT / "config/prometheus"


def read_yaml(path):
    return YAML(typ="safe").load(path)


def alerts():
    return [rule for group in read_yaml(PROMETHEUS / "alerts.yml")["groups"] for rule in group["rules"]]


def panel_queries():
    dashboard = json.loads((ROOT / "config/grafana/dashboards/evenhand.json").read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
