"""The health check on a table's rows that a metric leaves out, because they have no value for it."""

from dataclasses import dataclass
from operator import add

from evenhand_analysis import formatting
from evenhand_analysis.report.balance_checks import Imbalance, balance_check
from evenhand_analysis.report.model import Check
from evenhand_analysis.report.plan import AnalysisPlan
from evenhand_analysis.stats.difference_test import Evidence, too_many

_ADVICE = (
    "The rows that remain may not be comparable. If an empty cell means zero, write 0. Otherwise find out "
    "why the values are missing."
)


@dataclass(frozen=True)
class RowCounts:
    """Sums over units, each of which has some rows, and some of those left out."""

    rows: float = 0.0
    rows_squared: float = 0.0
    left_out: float = 0.0
    left_out_squared: float = 0.0
    products: float = 0.0

    def __add__(self, other: "RowCounts") -> "RowCounts":
        return RowCounts(*map(add, vars(self).values(), vars(other).values()))


def left_out_rows(plan: AnalysisPlan, counts: dict[str, dict[str, RowCounts]]) -> Check | None:
    """`counts` is by metric and then by arm. An imbalance fails only in a metric that the verdict reads."""
    imbalances, details, observed = [], [], dict[str, float]()
    for name, arms in counts.items():
        if not any(each.left_out for each in arms.values()):
            continue
        shown = [f"{arms[arm].left_out:,.0f} of {arms[arm].rows:,.0f} in {arm}" for arm in plan.shares]
        detail = f"{name} leaves out rows with no value: {formatting.listed(shown)}."
        observed |= {f"{name}:{arm}": arms[arm].left_out for arm in plan.shares}
        found = {
            arm: _imbalance(arms[plan.control], arms[arm], plan.balance_alpha)
            for arm in list(plan.shares)[1:]
        }
        if any(each.decisive for each in found.values()):
            detail += " The arms differ by more than chance."
        details.append(detail)
        if name in plan.decision_metrics:
            imbalances += [
                Imbalance(detail, it.decisive, arm if it.suspect else None) for arm, it in found.items()
            ]
    if not details:
        return None
    return balance_check("Missing values", imbalances, _ADVICE, details).model_copy(
        update={"observed": observed}
    )


def _imbalance(one: RowCounts, other: RowCounts, alpha: float) -> Evidence:
    """A unit's rows tend to go missing together, so the counts are divided by their dispersion."""
    both = one + other
    if not (0 < both.left_out < both.rows and one.rows and other.rows):
        return Evidence()
    rate = both.left_out / both.rows
    squares = both.left_out_squared - 2 * rate * both.products + rate**2 * both.rows_squared
    dispersion = max(squares / both.left_out, 1 - rate)
    fewer, more = sorted((one, other), key=lambda each: each.left_out / each.rows)
    return too_many(more.left_out / dispersion, fewer.left_out / dispersion, more.rows / both.rows, alpha)
