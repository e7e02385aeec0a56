"""A pairwise judge's position bias, from its verdicts on the same inputs in both orders."""

import math

import numpy as np

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.formatting import count
from evenhand_analysis.offline.paired import signs
from evenhand_analysis.report.model import Interval, Part
from evenhand_analysis.stats.sequential import ALPHA
from evenhand_analysis.stats.student_t import critical_t


class PositionBias(Part):
    inputs: int
    first_wins: float
    """The share of verdicts for whichever arm came first, a tie counting half. It is 0.5 without bias."""
    interval: Interval
    consistent: float
    """The share of inputs that had the same winner, or a tie, in both orders."""
    summary: str


def position_bias(control_first: Floats, treatment_first: Floats) -> PositionBias | None:
    """Each argument is the treatment's chance of winning in that order, or NaN. None if no input has both."""
    both = ~np.isnan(control_first + treatment_first)
    if not both.any():
        return None
    control_first, treatment_first = control_first[both], treatment_first[both]
    shares = (1 - control_first + treatment_first) / 2
    # As in Agresti and Coull's interval, an input at each extreme gives a few equal shares some width.
    padded = np.append(shares, [0, 1])
    margin = critical_t(ALPHA, len(padded) - 1) * padded.std(ddof=1) / math.sqrt(len(padded))
    share = float(shares.mean())
    low, high = np.clip(
        [min(padded.mean() - margin, share), max(padded.mean() + margin, share)], 0, 1
    ).tolist()
    consistent = float(np.mean(signs(control_first - 0.5) == signs(treatment_first - 0.5)))
    favoured = "first" if low > 0.5 else "second" if high < 0.5 else None
    finding = f"The judge favours the {favoured} position" if favoured else "No bias is established"
    return PositionBias(
        inputs=len(shares),
        first_wins=share,
        interval=(low, high),
        consistent=consistent,
        summary=f"{finding}: the arm shown first wins {share:.1%} [{low:.1%}, {high:.1%}] of the time,"
        f" against 50% without bias. The two orders agree on {consistent:.0%} of"
        f" {count(len(shares), 'input')}, and each verdict averages them.",
    )
