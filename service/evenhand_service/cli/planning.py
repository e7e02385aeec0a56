"""A plan for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from evenhand.problems import percent
from evenhand_service.cli.output import print_table, say


def print_plan(plan: Mapping[str, Any]) -> None:
    if not plan["changed"]:
        say(f"Nothing to change: version {plan['version']} stands.")
    else:
        say(f"Applying this would make version {plan['version']}.")
    if plan["phases"]:
        say()
        print_table(
            ["Layer", "Experiment", "Phase", "Traffic", "Change"], list(map(phase_row, plan["phases"]))
        )
    if plan["layers"]:
        say()
        rows = [[each["layer"], _shift(each["free_before"], each["free_after"])] for each in plan["layers"]]
        print_table(["Layer", "Free"], rows)
    if plan["settings"]:
        say("\n" + "\n".join(plan["settings"]))
    print_warnings(plan["warnings"])


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")


def phase_row(phase: Mapping[str, Any]) -> list[object]:
    interleaves = phase["kind"] == "interleaving"
    change = {
        "start": "starts: callers run both rankers" if interleaves else "starts, with arms drawn afresh",
        "update": f"{phase['summary']}; nobody in it is redrawn",
        "stop": "ends for good, and releases its units",
    }.get(phase["action"], phase["summary"])
    traffic = _shift(phase["traffic_before"], phase["traffic_after"])
    return [phase["layer"] or "(holdout)", phase["experiment"], phase["phase"], traffic, change]


def _shift(before: float, after: float) -> str:
    return percent(after) if before == after else f"{percent(before)} → {percent(after)}"
