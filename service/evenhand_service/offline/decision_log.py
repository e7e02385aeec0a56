"""A log of decisions for off-policy evaluation: the role of each column, and validation of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_service.offline import LARGEST, Progress
from evenhand_service.tables.keys import keys
from evenhand_service.tables.reader import Batch, Table

_SMALLEST_PROPENSITY = 1e-30
_PROPENSITY = "Give the logging policy's probability of the action that it took: above 0, and at most 1."
_TARGET = "Give the target policy's probability of that action, from 0 to 1."


@dataclass(frozen=True)
class Policy:
    """A column of the logged action's probability, a column of chosen actions, or one probability for all."""

    name: str
    deterministic: bool = False
    probability: float | None = None

    @property
    def is_column_of_probabilities(self) -> bool:
        return not self.deterministic and self.probability is None


@dataclass(frozen=True)
class Log:
    table: Table
    reward: str
    propensity: str
    policies: Sequence[Policy]
    unit: str | None
    predictions: Sequence[str]
    """The logged action's predicted reward, then each policy's. Empty without a given reward model."""
    action: str | None
    context: Sequence[str]

    def batches(self, stage: str, progress: Progress) -> Iterator[Batch]:
        probabilities = [each.name for each in self.policies if each.is_column_of_probabilities]
        choices = [each.name for each in self.policies if each.deterministic]
        needed = [name for name in (self.unit, self.action, *choices) if name]
        rows = 0
        for batch in self.table.batches(
            numbers=[self.reward, self.propensity, *probabilities, *self.predictions],
            names=[*needed, *self.context],
            may_be_empty=set(self.context) - {*needed, self.reward, self.propensity, *probabilities},
        ):
            _within(batch, self.propensity, _SMALLEST_PROPENSITY, 1, _PROPENSITY)
            for name in probabilities:
                _within(batch, name, 0, 1, _TARGET)
            for name in (self.reward, *self.predictions):
                within_limit(batch, name)
            yield batch
            rows += batch.rows
            progress(f"{stage}: {rows:,} rows", None)

    def unit_keys(self, batch: Batch) -> Ints | None:
        return keys([batch.ids[self.unit]], batch.rows) if self.unit else None

    def target(self, policy: Policy, batch: Batch) -> Floats:
        """The policy's probability of each logged action."""
        if policy.probability is not None:
            return np.full(batch.rows, policy.probability)
        if policy.deterministic and self.action:
            return np.asarray(pc.equal(batch.ids[policy.name], batch.ids[self.action]), dtype=float)
        return batch.numbers[policy.name]


def within_limit(batch: Batch, column: str) -> None:
    _within(batch, column, -LARGEST, LARGEST, f"Rescale the column to within ±{LARGEST:g}.")


def _within(batch: Batch, column: str, low: float, high: float, advice: str) -> None:
    values = batch.numbers[column]
    batch.reject((values < low) | (values > high), column, advice)
