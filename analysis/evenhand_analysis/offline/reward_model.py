"""A cross-fitted reward model: the mean reward of each cell, which is an action in a context.

A cell shrinks towards its context's mean, and that towards the overall mean. A cell that was never logged
gets exactly its context's mean, so a policy's expected reward can be computed without a list of all actions.
"""

from dataclasses import dataclass

import numpy as np

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.offline.totals import Totals

FOLDS = 5


@dataclass(frozen=True)
class RewardModel:
    """`cells[fold]` and `contexts[fold]` were fitted without that fold."""

    cells: Floats
    contexts: Floats
    context_of: Ints
    logged: Flags

    def expected(self, probabilities: Floats) -> Floats:
        """Σ π(a|x)·q(x,a) by fold and context, from a policy's probability of each logged cell."""
        gains = (self.cells - self.contexts[:, self.context_of]) * probabilities
        return np.asarray(self.contexts + [np.bincount(self.context_of, gain) for gain in gains])


class RewardSums:
    def __init__(self) -> None:
        self._totals = Totals(3)

    def add(self, cells: Ints, folds: Ints, reward: Floats) -> None:
        self._totals.add(cells * FOLDS + folds, (np.ones(len(reward)), reward, reward**2))

    def fit(self, context_of: Ints) -> RewardModel:
        """`context_of` has an entry for every cell, logged or not."""
        counters = np.zeros((len(context_of), FOLDS, 3))
        counters.reshape(-1, 3)[: len(self._totals.table)] = self._totals.table
        everything = counters.sum(axis=1)
        cells, contexts = [], []
        for fold in range(FOLDS):
            rows, rewards, squares = (everything - counters[:, fold]).T
            count = max(rows.sum(), 1)
            mean = rewards.sum() / count
            noise = max(squares.sum() / count - mean**2, 0)
            by_context = np.array([np.bincount(context_of, each) for each in (rows, rewards)])
            contexts.append(_shrunk(by_context[0], by_context[1], mean, noise))
            cells.append(_shrunk(rows, rewards, contexts[-1][context_of], noise))
        return RewardModel(np.array(cells), np.array(contexts), context_of, everything[:, 0] > 0)


def _shrunk(rows: Floats, rewards: Floats, prior: Floats | float, noise: float) -> Floats:
    """Empirical Bayes shrinkage of group means towards the prior, given the rewards' variance `noise`."""
    surplus, seen = rewards - rows * prior, rows > 0
    signal = (np.sum(surplus[seen] ** 2 / rows[seen]) - noise * seen.sum()) / max(rows.sum(), 1)
    if signal <= 0 or not noise:
        return np.zeros(len(rows)) + prior
    return np.asarray(prior + surplus / (rows + noise / signal))
