"""How far back in the archive a phase's results reach."""

from evenhand.protocol.messages import MAX_AGE_MS
from evenhand_analysis.aggregates.measures import HISTORY_GAP_MS, HISTORY_SPANS, RECENT_MS

SETTLING_MS = MAX_AGE_MS + 86_400_000
"""This long after a phase ends, only an import can bring events for it. A day allows for backlogs."""


def first_ms(started_ms: int, first_exposure_ms: int | None) -> int:
    """An exposure that names its arm may be dated before the start."""
    return started_ms if first_exposure_ms is None else min(started_ms, first_exposure_ms)


def horizon_ms(started_ms: int, first_exposure_ms: int | None) -> int:
    """No earlier event affects the phase, other than as a covariate."""
    return first_ms(started_ms, first_exposure_ms) - RECENT_MS


def history_horizon_ms(started_ms: int, first_exposure_ms: int | None) -> int:
    """Where its covariates begin."""
    return first_ms(started_ms, first_exposure_ms) - HISTORY_GAP_MS - HISTORY_SPANS[-1][1]
