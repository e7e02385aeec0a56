"""What a breakdown can be by, and how segments that share units are related."""

from collections.abc import Container
from typing import Literal, NamedTuple

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats

DATE, DAYS = "date", "days_since_exposure"
MAX_TESTED = 40
"""The test of whether an effect differs compares this many segments at most, the largest."""
RANDOM_GROUPS = 256
"""Segments' correlations are estimated from this many random groups of each arm's units."""


class By(NamedTuple):
    kind: Literal["dimension", "property", "date", "days_since_exposure", "experiment", "column"]
    """A column is a table's."""
    name: str = ""

    @classmethod
    def parse(cls, text: str, dimensions: Container[str]) -> "By | None":
        """A dimension wins over the other names."""
        prefix, _, name = text.partition(":")
        if text in dimensions:
            return cls("dimension", text)
        if text in (DATE, DAYS):
            return cls("date" if text == DATE else "days_since_exposure")
        if name and prefix in ("property", "experiment"):
            return cls("property" if prefix == "property" else "experiment", name)
        return None

    @property
    def splits_events(self) -> bool:
        """Whether a unit can be in several segments."""
        return self.kind == "property" or self.is_time

    @property
    def is_time(self) -> bool:
        return self.kind in (DATE, DAYS)


def correlations_of(y: Floats, d: Floats) -> Floats:
    """Of the segments' ratios ΣY/ΣD. Each segment is a row, and each random group of units a column."""
    totals = d.sum(axis=1, keepdims=True)
    residuals = y - d * np.divide(
        y.sum(axis=1, keepdims=True), totals, out=np.zeros_like(totals), where=totals != 0
    )
    lengths = np.linalg.norm(residuals, axis=1, keepdims=True)
    residuals = np.divide(residuals, lengths, out=np.zeros_like(residuals), where=lengths > 0)
    correlations: Floats = residuals @ residuals.T
    np.fill_diagonal(correlations, 1)
    return correlations
