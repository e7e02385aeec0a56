"""Where a report's figures come from, when one summary does not hold them all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from evenhand.durations import HOUR_MS
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.model import Check

_FRESH_MS, _STALE_MS, _STALE_SHARE = 5 * 60_000, 6 * HOUR_MS, 0.1


def is_old(age_ms: int, elapsed_ms: int) -> bool:
    """Whether figures from history trail the live ones by too much for a ship to rest on them."""
    return age_ms > min(max(_FRESH_MS, _STALE_SHARE * elapsed_ms), _STALE_MS)


class Dated(NamedTuple):
    summary: Summary
    as_of_ms: int


@dataclass(frozen=True)
class Sources:
    """Metrics are given by name. By default the report's own summary holds everything."""

    separate: dict[str, Dated] = field(default_factory=dict)
    """Exploratory metrics that are read from another summary, which has its own units."""
    pending: frozenset[str] = frozenset()
    """Metrics that are still being computed."""
    pending_guardrails: frozenset[str] = frozenset()
    """Guardrails of which only the sums after the warm-up are still being computed."""
    judged_until_ms: int | None = None
    """Where history computes a deciding metric: the time of its sums, past which no duration has run."""
    breakdown: Dated | None = None
    dimensions: tuple[str, ...] = ()
    """The declared ones, which win over `date` and the other names of breakdowns."""
    pending_in_breakdown: frozenset[str] = frozenset()
    absent_from_breakdown: frozenset[str] = frozenset()
    """Metrics that can no longer be computed for it."""
    trend: Dated | None = None
    expects_trend: bool = False
    """Whether a trend will come, so that a ship that it could withhold should wait for it."""
    history_is_up: bool = False
    history_decides: bool = False
    """Whether only history can compute the primary metric or a guardrail."""
    history_fails: bool = False
    """Whether its last attempt at something that the report needs failed."""
    lists_days: bool = True
    """Whether the report gives the trend's figures for each day. They are slow, and decide nothing."""
    interactions: Dated | None = None
    catalogues_as_of_ms: int | None = None
    provisional: Check | None = None
    """It says why the summary only stands in for an ended phase's own, and so gives no verdict."""
    notes: tuple[str, ...] = ()
    name_units: Callable[[list[str]], list[str]] = list
    """Gives the ids of those that it can among some outliers, as the summary names them."""


ONE_SUMMARY = Sources()
