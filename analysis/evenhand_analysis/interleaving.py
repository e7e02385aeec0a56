"""Analysing an interleaving whose clicks you have credited yourself."""

import numpy as np
from numpy.typing import ArrayLike

from evenhand_analysis.aggregates.preference import Preference, sum_preferences
from evenhand_analysis.report.kinds.interleaving import estimate_preference
from evenhand_analysis.report.model import InterleavingResult


def compare_rankers(
    control_clicks: ArrayLike, treatment_clicks: ArrayLike, *, mde: float | None = None
) -> InterleavingResult:
    """The live report's analysis, from each user's credited clicks on each ranker's items.

    Both arguments have one count a user, in the same order. `mde` is the preference to plan for, chosen
    before any data was seen. The interval stays valid however often this is called as clicks come in.
    """
    control, treatment = np.asarray(control_clicks, float), np.asarray(treatment_clicks, float)
    if control.ndim != 1 or control.shape != treatment.shape:
        raise ValueError(f"Give one count a user for each ranker. Got {control.shape} and {treatment.shape}.")
    clicks = np.column_stack([control, treatment])
    if len(bad := np.flatnonzero(~((clicks >= 0) & (clicks < 1e15) & (clicks == clicks.round())).all(1))):
        raise ValueError(f"Clicks are whole numbers from 0. User {bad[0]} has {clicks[bad[0]].tolist()}.")
    if mde is not None and not 0 < mde < 1:
        raise ValueError(f"mde must lie between 0 and 1, such as 0.04 for 52% against 48%. Got {mde}.")
    sums = sum_preferences(np.zeros(len(clicks), np.int64), 1, clicks, np.zeros((len(clicks), 6)))
    return estimate_preference(Preference(sums[0]), ("control", "treatment"), mde)[0]
