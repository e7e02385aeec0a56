"""Detecting clustered rows: a column that looks like the randomisation unit when no unit was given.

If rows were randomised one by one, those that share a value of any column fall into different arms as often
as chance predicts. A column whose repeated values each stay in one arm is what was randomised.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evenhand.config.model import MAX_ARMS
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.tables.cells import CellNumbers
from evenhand_service.tables.keys import keys
from evenhand_service.tables.reader import Batch, Table
from evenhand_service.tables.source import as_numpy

Hashes = NDArray[np.uint64]

_SAMPLE_VALUES = 1 << 15
_ARM_BITS = np.uint64(MAX_ARMS.bit_length())
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_LONGEST_ID = 200
"""A column that averages more bytes per row than this is free text."""
_FRACTION = r"^\s*-?\d*[.,]\d*[1-9]\d*\s*$"
_FALSE_POSITIVE_RATE = 1e-6
"""The highest false-positive rate allowed for a column that is independent of the arm."""
_CONTAMINATION = 0.1
"""Real units sometimes see two arms. This share of the crossings expected by chance is tolerated."""
_MIN_DESIGN_EFFECT = 1.05
"""Clustering that cannot raise the variance by this factor is harmless."""
_MIN_CLUSTERS = 6


class ClusterSearch:
    """Most columns cross arms in the first batch, and are not read again. The rest are read to the end."""

    def __init__(self, table: Table, arm: str | None, columns: Sequence[str]) -> None:
        self._samples: dict[str, _Sample] = {}
        if not columns:
            return
        head = next(table.batches(labels=[arm] if arm else [], unchecked=columns))
        cells = CellNumbers(arm).of(head)
        for name, values in head.unchecked.items():
            if pa.types.is_nested(values.type) or values.nbytes > _LONGEST_ID * len(values):
                continue
            (sample := _Sample()).add(values, cells)
            found = sample.clustering()
            if not found.cross_freely and (found.clusters_by_arm.any() or not _is_measurement(values)):
                self._samples[name] = _Sample()

    @property
    def columns(self) -> list[str]:
        """The candidate columns, which `add` expects in `Batch.unchecked`."""
        return list(self._samples)

    def add(self, batch: Batch, cells: Ints) -> None:
        for name, sample in self._samples.items():
            sample.add(batch.unchecked[name], cells)

    def reject_clusters(self) -> None:
        clustering = {name: sample.clustering() for name, sample in self._samples.items()}
        if not (found := [name for name in clustering if clustering[name].keep_to_arms]):
            return
        # Sessions keep to an arm because their users do, so the unit is the coarsest column.
        coarsest = max(clustering[name].rows_per_value for name in found)
        unit = next(name for name in found if clustering[name].rows_per_value > 0.9 * coarsest)
        others = [show(name) for name in found if name != unit][:5]
        also = f" The same holds for {formatting.listed(others)}." if others else ""
        raise InvalidInput(
            f"Rows that share a value of {show(unit)} keep to one arm, so it looks like the unit that was"
            f" randomised, with about {clustering[unit].rows_per_value:,.1f} rows each.{also} Taking rows as"
            f" independent would make the intervals too narrow. Give --unit {show(unit)}, or"
            " --independent-rows if each row was randomised by itself."
        )


@dataclass(frozen=True)
class _Clustering:
    """How one column's values fall across arms. A cluster is a value with several rows, all in one arm."""

    rows_per_value: float
    clusters_by_arm: Ints
    design_effect: float
    """The factor on the variance if the rows of each cluster were alike."""
    crossed: int
    """The number of values that are in several arms."""
    crossed_share: float
    """The share of rows that have such a value."""
    chances: NDArray[np.float64]
    """For each repeated value, the probability of being in several arms if rows were randomised."""

    @property
    def cross_freely(self) -> bool:
        return self.crossed_share > 0.5 or self.crossed > 20 + 3 * _CONTAMINATION * float(self.chances.sum())

    @property
    def keep_to_arms(self) -> bool:
        # A column that duplicates the arm, or describes one arm only, has at most one cluster in the others.
        several = self.clusters_by_arm.sum() >= _MIN_CLUSTERS and (self.clusters_by_arm > 1).sum() > 1
        # Chernoff's bound on so few crossings, which holds for any tilt below 1.
        tilt = 0.02
        log_chance = np.log1p((tilt - 1) * self.chances).sum() - self.crossed * math.log(tilt)
        return bool(
            several
            and not self.cross_freely
            and self.design_effect >= _MIN_DESIGN_EFFECT
            and self.crossed <= _CONTAMINATION * self.chances.sum()
            and log_chance < math.log(_FALSE_POSITIVE_RATE)
        )


class _Sample:
    """Counts every row of the values whose hash is under a limit, which falls to keep memory bounded.

    Sampling by value finds a unit's rows however far apart they lie. An entry is a hash with the arm in its
    lowest bits.
    """

    def __init__(self) -> None:
        self._limit = np.uint64(2**64 - 1)
        self._entries: Hashes = np.zeros(0, np.uint64)
        self._counts: Ints = np.zeros(0, np.int64)
        self._pending: list[Hashes] = []
        self._pending_rows = 0

    def add(self, values: pa.Array, cells: Ints) -> None:
        hashes = _hashes(values)
        rows = np.flatnonzero(hashes < self._limit)
        arms = (cells[rows] % MAX_ARMS).astype(np.uint64)
        self._pending.append(hashes[rows] >> _ARM_BITS << _ARM_BITS | arms)
        self._pending_rows += len(rows)
        if self._pending_rows > _SAMPLE_VALUES:
            self._merge()

    def _merge(self) -> None:
        new, counts = np.unique(np.concatenate([self._entries[:0], *self._pending]), return_counts=True)
        self._pending, self._pending_rows = [], 0
        entries, counts = np.concatenate([self._entries, new]), np.concatenate([self._counts, counts])
        order = np.argsort(entries, kind="stable")
        entries, starts = np.unique(entries[order], return_index=True)
        if len(entries) > _SAMPLE_VALUES:
            self._limit = entries[_SAMPLE_VALUES] >> _ARM_BITS << _ARM_BITS
        kept = entries < self._limit
        self._entries, self._counts = entries[kept], np.add.reduceat(counts[order], starts)[kept]

    def clustering(self) -> _Clustering:
        self._merge()
        hashes = self._entries >> _ARM_BITS
        arms = (self._entries - (hashes << _ARM_BITS)).astype(np.intp)
        _, starts, arm_counts = np.unique(hashes, return_index=True, return_counts=True)
        sizes, crossed = np.add.reduceat(self._counts, starts), arm_counts > 1
        rows, clusters = max(int(sizes.sum()), 1), (sizes > 1) & ~crossed
        shares = np.bincount(arms, self._counts) / rows
        return _Clustering(
            rows_per_value=rows / max(len(sizes), 1),
            clusters_by_arm=np.bincount(arms[starts][clusters]),
            design_effect=1 + float(sizes[clusters] @ (sizes[clusters] - 1.0)) / rows,
            crossed=int(crossed.sum()),
            crossed_share=int(sizes[crossed].sum()) / rows,
            chances=1 - (shares ** sizes[sizes > 1, None]).sum(axis=1),
        )


def _hashes(values: pa.Array) -> Hashes:
    """An empty cell gets the highest hash, so that it is never sampled."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_temporal(values.type) and values.type.bit_width <= 64:
        values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    # Hashing numbers as text instead makes `analyze` 40% slower on a Parquet file with integer ids.
    if pa.types.is_integer(values.type):
        hashes = as_numpy(values.fill_null(0) if values.null_count else values).astype(np.uint64)
        hashes *= _GOLDEN_RATIO
    elif pa.types.is_floating(values.type):
        numbers = as_numpy(values).astype(np.float64)
        bits = numbers.view(np.uint64)
        hashes = (bits ^ bits >> np.uint64(32)) * _GOLDEN_RATIO
        hashes[np.isnan(numbers)] = 2**64 - 1
    else:
        needs_text = pa.types.is_decimal(values.type) or pa.types.is_boolean(values.type)
        texts = (values.cast(pa.string()) if needs_text else values).cast(pa.binary())
        hashes = keys([texts], len(texts)).view(np.uint64)
        hashes[as_numpy(pc.binary_length(texts)) == 0] = 2**64 - 1
    if values.null_count:
        hashes[as_numpy(values.is_null().cast(pa.uint8())) > 0] = 2**64 - 1
    return hashes


def _is_measurement(values: pa.Array) -> bool:
    """Whether most values have a fractional part, which no id has."""
    if pa.types.is_floating(values.type):
        numbers = as_numpy(values)
        return bool(np.mean(np.floor(numbers) < numbers) > 0.5)
    if pa.types.is_binary(values.type) or pa.types.is_string(values.type):
        return bool(pc.match_substring_regex(values[:1000], _FRACTION).true_count > len(values[:1000]) / 2)
    return False
