"""Named columns that grow in length, and in integer width only as their values demand."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from evenhand_analysis.aggregates.arrays import Ints


class Columns:
    def __init__(self) -> None:
        self.size = 0
        self._capacity = 0
        self._columns: dict[Hashable, NDArray[Any]] = {}

    def define(self, name: Hashable, dtype: DTypeLike = np.uint8) -> None:
        self._columns[name] = np.zeros(self._capacity, dtype)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._columns)

    def __getitem__(self, name: Hashable) -> NDArray[Any]:
        return self._columns[name][: self.size]

    def put(self, name: Hashable, rows: Ints | slice, values: NDArray[Any]) -> None:
        column = self._columns[name]
        if column.dtype.kind == "u" and len(values) and values.max() > np.iinfo(column.dtype).max:
            self._reallocate(name, np.min_scalar_type(int(values.max())))
        self._columns[name][rows] = values

    def extend(self, count: int) -> slice:
        """Add rows of zeros."""
        start = self.size
        if start + count > self._capacity:
            # Spare rows cost no memory until they are written.
            self._capacity = 2 * (start + count)
            for name, column in self._columns.items():
                self._reallocate(name, column.dtype)
        self.size += count
        return slice(start, self.size)

    def keep(self, rows: Ints) -> None:
        """Drop all but these rows, and give their memory back."""
        self._capacity = 2 * len(rows)
        for name, column in self._columns.items():
            self.define(name, column.dtype)
            self._columns[name][: len(rows)] = column[rows]
        self.size = len(rows)

    def _reallocate(self, name: Hashable, dtype: DTypeLike) -> None:
        values = self[name]
        self.define(name, dtype)
        self._columns[name][: self.size] = values

    def __getstate__(self) -> dict[str, Any]:
        return {"size": self.size, "_capacity": self.size, "_columns": {name: self[name] for name in self}}
