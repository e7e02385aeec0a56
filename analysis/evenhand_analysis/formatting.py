"""Numbers, times, lists and tables as a report words them. Measured figures are rounded."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime

from evenhand.durations import DAY_MS, HOUR_MS
from evenhand.formatting import printable


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if 1 <= abs(share) < 1e4 else f"{100 * share:.3g}%"


def lift(share: float) -> str:
    if abs(share) >= 1e4:
        return f"{100 * share:+.0e}%"
    digits = 0 if abs(share) >= 1 else 1 if abs(share) >= 0.001 or not share else 2
    return f"{100 * share:+,.{digits}f}%"


def with_interval(estimate: float, interval: Sequence[float], form: Callable[[float], str] = lift) -> str:
    return "{} ({} to {})".format(*map(form, (estimate, *interval)))


def span(ms: float) -> str:
    for unit, size_ms in (("days", DAY_MS), ("hours", HOUR_MS), ("minutes", 60_000)):
        if ms >= 2 * size_ms:
            return f"{ms / size_ms:,.0f} {unit}"
    return f"{ms / 1000:.0f} s"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with its columns aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def instant(epoch_ms: int) -> datetime:
    return datetime.fromtimestamp(epoch_ms / 1000, UTC)


def clock(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"
