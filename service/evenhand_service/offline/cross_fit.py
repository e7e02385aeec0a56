"""Cross-fitting: one pass fits a reward model, and a second predicts each row from the other folds."""

import numpy as np

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.aggregates.numbering import Numbering
from evenhand_analysis.offline.reward_model import FOLDS, RewardSums
from evenhand_analysis.offline.totals import Totals
from evenhand_service.offline import Progress
from evenhand_service.offline.decision_log import Log, Policy
from evenhand_service.tables.keys import keys
from evenhand_service.tables.reader import Batch

MAX_CELLS = 2_000_000
_TOLERANCE = 1e-6
_ROUNDED_TOTAL = 1.01
_INCONSISTENT = (
    "An earlier row has another value for the same action and context, so the policy's other actions cannot"
    " be known. Name every column that it depends on with --context, or give its choices as"
    " --target-action, or your own model as --q-logged and --q-target."
)


class CrossFit:
    """Memory grows with the number of cells, which are the distinct pairs of context and action."""

    def __init__(self, log: Log, action: str, progress: Progress) -> None:
        self._log, self._action = log, action
        self._cells, self._contexts = Numbering(), Numbering()
        self._stochastic = [policy for policy in log.policies if not policy.deterministic]
        self._cell_table = Totals(2 + len(self._stochastic))
        """For each cell: its context, whether it was logged, and its probability under `_stochastic`."""
        sums, rows = RewardSums(), 0
        for batch in log.batches("Fitting the reward model", progress):
            folds = self._folds(batch, rows, log.unit_keys(batch))
            sums.add(self._register_cells(batch), folds, batch.numbers[log.reward])
            rows += batch.rows
        cell_table = self._cell_table.table
        self._model = sums.fit(cell_table[:, 0].astype(np.int64))
        self._expected: dict[Policy, Floats] = {}
        self._unlogged_by_context: dict[Policy, Floats] = {}
        for policy, probabilities in zip(self._stochastic, cell_table[:, 2:].T, strict=True):
            logged = np.bincount(self._model.context_of, probabilities)
            if logged.max() > _ROUNDED_TOTAL:
                raise InvalidInput(
                    f"{policy.name} adds up to {logged.max():.3g} over the actions of one context, and may"
                    " add up to 1 at most. Check it, and name any slot or position with --context."
                )
            self._expected[policy] = self._model.expected(probabilities)
            self._unlogged_by_context[policy] = np.maximum(1 - logged, 0)
        self._rows, self._scored = rows, 0
        self.unlogged = {policy.name: 0.0 for policy in log.policies}
        """Each policy's probability on cells that were never logged, once every batch is predicted."""

    def predict(self, batch: Batch, unit_keys: Ints | None) -> list[Floats]:
        """The logged action's reward, then each policy's expected reward. Batches come in the log's order."""
        folds = self._folds(batch, self._scored, unit_keys)
        self._scored += batch.rows
        logged = self._cell_numbers(batch, self._action)
        contexts = self._model.context_of[logged]
        predictions = [self._model.cells[folds, logged]]
        for policy in self._log.policies:
            if policy.deterministic:
                chosen = self._cell_numbers(batch, policy.name)
                predictions.append(self._model.cells[folds, chosen])
                unlogged = float(np.count_nonzero(~self._model.logged[chosen]))
            else:
                predictions.append(self._expected[policy][folds, contexts])
                unlogged = float(self._unlogged_by_context[policy][contexts].sum())
            self.unlogged[policy.name] += unlogged / self._rows
        return predictions

    def _register_cells(self, batch: Batch) -> Ints:
        """Numbers the batch's cells, fills in `_cell_table` for new ones, and returns the logged cells."""
        contexts = self._contexts.numbers(keys([batch.ids[name] for name in self._log.context], batch.rows))
        for column in (*(policy.name for policy in self._log.policies if policy.deterministic), self._action):
            cells = self._cell_numbers(batch, column)
            self._cell_table.add(cells, ())
            self._cell_table.table[cells, 0] = contexts
        if self._cells.size > MAX_CELLS:
            raise InvalidInput(
                f"The log has over {MAX_CELLS:,} pairs of context and action. Give coarser --context columns."
            )
        cell_table = self._cell_table.table
        # In reverse, so that a new cell keeps its first row's value and an error names the later row.
        new = np.flatnonzero(cell_table[cells, 1] == 0)[::-1]
        cell_table[cells[new], 1] = 1
        for index, policy in enumerate(self._stochastic, 2):
            target = self._log.target(policy, batch)
            cell_table[cells[new], index] = target[new]
            batch.reject(np.abs(cell_table[cells, index] - target) > _TOLERANCE, policy.name, _INCONSISTENT)
        return cells

    def _cell_numbers(self, batch: Batch, action: str) -> Ints:
        columns = [batch.ids[name] for name in (*self._log.context, action)]
        return self._cells.numbers(keys(columns, batch.rows))

    @staticmethod
    def _folds(batch: Batch, first_row: int, unit_keys: Ints | None) -> Ints:
        return (np.arange(first_row, first_row + batch.rows) if unit_keys is None else unit_keys) % FOLDS
