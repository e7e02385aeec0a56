"""Prints a config plan: the changes to phases and layers, and any warnings."""

from collections.abc import Mapping, Sequence
from typing import Any

from evenhand_service.cli.output import print_table, say


def print_plan(plan: Mapping[str, Any]) -> None:
    from evenhand.versions.plan_rows import phase_row, shift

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
        rows = [[each["layer"], shift(each["free_before"], each["free_after"])] for each in plan["layers"]]
        print_table(["Layer", "Free"], rows)
    if plan["settings"]:
        say("\n" + "\n".join(plan["settings"]))
    print_standing(plan["standing"])
    print_warnings(plan["warnings"])


def print_standing(standing: Sequence[str]) -> None:
    if standing:
        say("\nThese changes were made outside the file, and stand:")
        for sentence in standing:
            say(f"  {sentence}")
        say("To undo one, roll back; or write it into the file and apply, then change it there.")


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")
