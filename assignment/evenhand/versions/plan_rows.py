"""Formats a plan's table rows, for both the terminal and the dashboard."""

from collections.abc import Mapping
from typing import Any

from evenhand.config.kinds import KINDS
from evenhand.formatting import exact_percent


def phase_row(phase: Mapping[str, Any]) -> list[object]:
    change = {
        "start": KINDS[phase["kind"]].start_summary,
        "update": f"{phase['summary']}; nobody in it is redrawn",
        "stop": "ends for good, and releases its units",
    }.get(phase["action"], phase["summary"])
    traffic = shift(phase["traffic_before"], phase["traffic_after"])
    return [phase["layer"] or "(holdout)", phase["experiment"], phase["phase"], traffic, change]


def shift(before: float, after: float) -> str:
    return exact_percent(after) if before == after else f"{exact_percent(before)} → {exact_percent(after)}"
