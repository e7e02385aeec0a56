"""Formatting estimates and their confidence intervals for the offline reports."""

from evenhand_analysis.formatting import number
from evenhand_analysis.report.model import Interval


def signed(value: float) -> str:
    return f"{value:+,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:+.3g}"


def level(value: float | None, interval: Interval | None) -> str:
    return number(value) + (f" [{number(interval[0])}, {number(interval[1])}]" if interval else "")


def change(value: float | None, interval: Interval | None) -> str:
    return "n/a" if value is None else f"{signed(value)} {bounds(interval)}".rstrip()


def bounds(interval: Interval | None) -> str:
    return f"[{signed(interval[0])}, {signed(interval[1])}]" if interval else ""
