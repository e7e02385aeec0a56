"""Tables of pairwise verdicts, which `offline pairwise` writes and `offline compare` reads."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.formatting import listed
from evenhand_analysis.offline.paired import signs
from evenhand_analysis.offline.verdicts import position_bias
from evenhand_service.offline import Progress, silent
from evenhand_service.offline.score_table import ScoreTable
from evenhand_service.runtime.disk import write_atomically
from evenhand_service.tables.formulas import escape_formulas
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Files, Table
from evenhand_service.tables.source import normalised_name

WINNER, LABELLED_BY = "winner", "labelled_by"
ORDERS = ("control_first", "treatment_first")
"""The treatment's chance of winning, with that arm shown first."""
COLUMNS = (WINNER, *ORDERS, LABELLED_BY)
SUFFIXES = (".csv", ".parquet")
CONTROL, TREATMENT, TIE = "control", "treatment", "tie"
SHARES = ("control's share", "treatment's share")
_TIES = (TIE, "draw", "equal", "both", "neither", "tie (bothbad)")
_NAMES_SHOWN = 30


def write(
    path: Path,
    inputs: Mapping[str, Sequence[str | None]],
    control_first: Floats,
    treatment_first: Floats,
    margins: Floats,
    labelled_by: str,
) -> None:
    """`inputs` are the columns that identify each row. A margin's sign names the winner, and NaN none."""
    table = pa.table(
        {name: pa.array(cells, pa.string()) for name, cells in inputs.items()}
        | {WINNER: pa.array(_winners(margins), mask=np.isnan(margins))}
        | {
            name: pa.array(chances, mask=np.isnan(chances))
            for name, chances in zip(ORDERS, (control_first, treatment_first), strict=True)
        }
        | {LABELLED_BY: pa.repeat(labelled_by, len(margins))}
    )
    sink = pa.BufferOutputStream()
    if path.suffix.lower() == ".parquet":
        pq.write_table(table, sink)
    else:
        pyarrow.csv.write_csv(escape_formulas(table), sink)
    write_atomically(path, sink.getvalue().to_pybytes())


def is_as_written(path: Path, inputs: Sequence[str]) -> bool:
    """Whether the table holds a model's verdicts alone, with no winner corrected and no column added."""
    known = {normalised_name(name) for name in (*inputs, *COLUMNS)}
    if not known.issuperset(map(normalised_name, Table(path, [*inputs, *COLUMNS]).columns)):
        return False
    table = ScoreTable(path, ORDERS, [WINNER, LABELLED_BY], [*ORDERS, WINNER], silent)
    margins = sum((table.numbers[name] for name in ORDERS), np.array(-1.0))
    winners = np.array(table.names(WINNER))[table.codes(WINNER)]
    # Identical arms tie with neither order asked.
    unasked = np.isnan([table.numbers[name] for name in ORDERS]).all(axis=0) & (winners == TIE)
    given = np.where(np.isnan(margins), "", _winners(margins))
    by_model = all(name.startswith("model-labelled") for name in table.names(LABELLED_BY))
    return by_model and bool((unasked | (winners == given)).all())


def _winners(margins: Floats) -> NDArray[np.str_]:
    return np.asarray(np.array([CONTROL, TIE, TREATMENT])[signs(margins) + 1])


def winner_column(files: Files, arms: Sequence[str], options: ReadOptions) -> str | None:
    """`winner`, if the table has that column and no `arms` are named as columns of scores."""
    table = Table(files, [WINNER, *arms], options)
    if not table.has(WINNER) or any(map(table.has, arms)):
        return None
    if arms:
        raise InvalidInput(
            f"{table.sources[0].path} has no column {show(arms[0])}. Its header names"
            f" {', '.join(map(show, table.columns[:_NAMES_SHOWN]))}."
            f" If the rows are verdicts, add --winner {WINNER}."
        )
    return WINNER


class VerdictTable(ScoreTable):
    """Each verdict becomes a score for each arm, in the `SHARES` of `numbers`: 1 for a win, 0.5 for a tie."""

    def __init__(
        self,
        winner: str,
        controls: Sequence[str],
        treatments: Sequence[str],
        files: Files,
        numbers: Sequence[str],
        texts: Sequence[str],
        may_be_empty: Collection[str],
        progress: Progress,
        options: ReadOptions,
    ) -> None:
        if len(controls) > 1 or len(treatments) > 1:
            raise InvalidInput("With --winner, give one --control and one --treatment, as it names them.")
        arms = next(iter(controls), CONTROL), next(iter(treatments), TREATMENT)
        header = Table(files, [winner, *numbers, *texts], options)
        orders = ORDERS if normalised_name(winner) == WINNER and all(map(header.has, ORDERS)) else ()
        sources = [LABELLED_BY] if header.has(LABELLED_BY) else []
        optional = {*may_be_empty, *({winner, *orders, *sources} - {*numbers, *texts})}
        super().__init__(files, [*numbers, *orders], [*texts, winner, *sources], optional, progress, options)
        shares = self._stated(winner, *arms)
        self.notes.append("A score is an arm's share of the wins, and a tie counts half.")
        if sources and (models := list(filter(None, self.names(LABELLED_BY)))):
            self.notes.append(f"The verdicts are {listed(models[:_NAMES_SHOWN])}.")
        if orders:
            shares = self._refined(shares, swapped=arms == (TREATMENT, CONTROL))
        self.numbers |= dict(zip(SHARES, (1 - shares, shares), strict=True))

    def _stated(self, winner: str, control: str, treatment: str) -> Floats:
        if control.casefold() == treatment.casefold():
            raise InvalidInput(f"--control and --treatment are both {show(control)}. Give two names.")
        values = dict.fromkeys(_TIES, 0.5) | {"": np.nan, control.casefold(): 0, treatment.casefold(): 1}
        shares = np.array([values.get(name.casefold(), -1) for name in self.names(winner)])[
            self.codes(winner)
        ]
        advice = (
            f"Give {show(control)}, {show(treatment)} or {show(TIE)}, or name the arms as the file does with"
            " --control and --treatment."
        )
        self.reject(shares < 0, winner, advice)
        return np.asarray(shares, dtype=float)

    def _refined(self, stated: Floats, swapped: bool) -> Floats:
        """The judge's probabilities, except where somebody has changed the winner that they gave."""
        for name in ORDERS:
            self.reject(np.abs(self.numbers[name] - 0.5) > 0.5, name, "Give a probability, from 0 to 1.")
        control_first, treatment_first = (self.numbers[name] for name in ORDERS)
        if bias := position_bias(control_first, treatment_first):
            self.notes.append(bias.summary)
        margins = (control_first + treatment_first - 1) * (-1 if swapped else 1)
        agree = ~np.isnan(margins + stated) & (signs(margins) == signs(stated - 0.5))
        if (agree & (np.abs(0.5 + margins / 2 - stated) > 0)).any():
            self.notes.append("Each win is shared between the arms by the judge's probabilities.")
        return np.where(agree, 0.5 + margins / 2, stated)
