"""Each cell's heaviest unit, which a guardrail sets aside to see whether that one unit decides it."""

from collections.abc import Callable

import numpy as np

from evenhand_analysis.arrays import Floats, Ints


class Leaders:
    """A leader's row is always current. One that shrinks stays until a heavier unit next changes."""

    def __init__(self, width: int) -> None:
        self._units = np.zeros(0, dtype=np.int64)
        self._weights = np.zeros(0)
        self._rows = np.zeros((0, width))

    def update(self, cells: Ints, units: Ints, weights: Floats, describe: Callable[[Ints], Floats]) -> None:
        """Take these members' new weights. `describe` gives the rows of those at some indices."""
        if not len(cells):
            return
        if (lacking := int(cells.max()) + 1 - len(self._units)) > 0:
            self._units = np.pad(self._units, (0, lacking), constant_values=-1)
            self._weights = np.pad(self._weights, (0, lacking))
            self._rows = np.pad(self._rows, ((0, lacking), (0, 0)))
        leading = np.flatnonzero(self._units[cells] == units)
        self._weights[cells[leading]] = weights[leading]
        rivals = np.flatnonzero(weights > self._weights[cells])
        np.maximum.at(self._weights, cells[rivals], weights[rivals])
        best = np.concatenate([leading, rivals])
        best = best[(weights[best] == self._weights[cells[best]]) & (weights[best] > 0)]
        if len(best):
            won, first = np.unique(cells[best], return_index=True)
            self._units[won], self._rows[won] = units[best[first]], describe(best[first])

    def of_cell(self, cell: int) -> dict[int, Floats]:
        """The leader's row by its unit, if there is one."""
        if cell >= len(self._units) or not self._weights[cell]:
            return {}
        return {int(self._units[cell]): self._rows[cell]}
