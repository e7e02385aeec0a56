"""Prints a config plan, for a terminal or a pull request: its changes and its warnings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evenhand_service.cli.output import print_table, say

_HOW_TO_SETTLE = "`evenhand config pull` writes them into the file. To undo one, roll back."


def print_plan(plan: Mapping[str, Any]) -> None:
    say(_headline(plan))
    for header, *rows in _tables(plan):
        say()
        print_table(header, rows)
    if plan["settings"]:
        say("\n" + "\n".join(plan["settings"]))
    print_standing(plan["standing"])
    print_warnings(plan["warnings"])


def plan_as_markdown(plan: Mapping[str, Any]) -> str:
    from evenhand_analysis.render.markdown import bullets, table

    blocks = ["### Evenhand plan", _headline(plan), *map(table, _tables(plan)), bullets(plan["settings"])]
    if plan["standing"]:
        blocks += [
            "**Changes made outside the file, which stand**",
            bullets(plan["standing"]),
            _HOW_TO_SETTLE,
        ]
    if plan["warnings"]:
        blocks += ["**Warnings**", bullets(plan["warnings"])]
    return _document(blocks)


def refusal_as_markdown(headline: str, errors: Sequence[str]) -> str:
    from evenhand_analysis.render.markdown import bullets, escaped

    return _document(["### Evenhand plan", f"**{escaped(headline)}.**", bullets(errors)])


def _document(blocks: Sequence[str]) -> str:
    """A word joiner after each @ keeps a user's text from mentioning anyone."""
    return "\n\n".join(filter(None, blocks)).replace("@", "@&#8288;")


def _headline(plan: Mapping[str, Any]) -> str:
    if plan["changed"]:
        return f"Applying this would make version {plan['version']}."
    return f"Nothing to change: version {plan['version']} stands."


def _tables(plan: Mapping[str, Any]) -> Iterator[list[list[str]]]:
    from evenhand.versions.plan_rows import phase_row, shift

    if phases := [list(map(str, phase_row(each))) for each in plan["phases"]]:
        yield [["Layer", "Experiment", "Phase", "Traffic", "Change"], *phases]
    if layers := [[each["layer"], shift(each["free_before"], each["free_after"])] for each in plan["layers"]]:
        yield [["Layer", "Free"], *layers]


def print_standing(standing: Sequence[str]) -> None:
    if standing:
        say("\nThese changes were made outside the file, and stand:")
        for sentence in standing:
            say(f"  {sentence}")
        say(_HOW_TO_SETTLE)


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")
