"""How far back in the archive a phase's results reach."""

from evenhand.protocol.messages import MAX_AGE_MS
from evenhand_analysis.aggregates.measures import HISTORY_MS

SETTLING_MS = MAX_AGE_MS + 86_400_000
"""This long after a phase ends, only an import can bring events for it. A day allows for backlogs."""


def horizon_ms(started_ms: int, first_exposure_ms: int | None) -> int:
    """No earlier event affects the phase. An exposure that names its arm may be dated before the start."""
    return min(started_ms, started_ms if first_exposure_ms is None else first_exposure_ms) - HISTORY_MS
