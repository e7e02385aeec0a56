"""Texts to 64-bit keys, an array at a time: a Python call a row would be most of a large log's cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evenhand_analysis.aggregates.arrays import Ints

_KEPT_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=np.uint64)


def keys(columns: Sequence[pa.Array], rows: int) -> Ints:
    """A key for each row of these string columns, never zero. A null counts as an empty text."""
    state = np.zeros(rows, dtype=np.uint64)
    for column in columns:
        _absorb(state, column.fill_null("") if column.null_count else column)
    return (state | np.uint64(1)).view(np.int64)


def _absorb(state: NDArray[np.uint64], texts: pa.Array) -> None:
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1]
    padded = bytes(data[bounds[0] : bounds[-1]]) + bytes(8)
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts, left = (bounds[:-1] - bounds[0]).astype(np.int64), np.diff(bounds)
    state[:] = _mix(state + left.astype(np.uint64) + np.uint64(1))
    rows: Any = slice(None)
    while len(left):
        state[rows] = _mix(state[rows] ^ words[starts] & _KEPT_BYTES.take(np.minimum(left, 8)))
        starts, left = starts + 8, left - 8
        if not (longer := left > 0).all():
            rows = np.flatnonzero(longer) if isinstance(rows, slice) else rows[longer]
            starts, left = starts[longer], left[longer]


def _mix(x: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser, in place: a bijection in which every bit moves every other."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x
