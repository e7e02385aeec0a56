"""Vectorised 64-bit hashing of Arrow string columns, for grouping rows by unit, context or action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evenhand_analysis.aggregates.arrays import Ints

_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=np.uint64)


# Calling mmh3 for each row instead makes `evenhand ope --unit` 45% slower.
def keys(columns: Sequence[pa.Array], rows: int) -> Ints:
    """A nonzero hash of each row of these string columns. A null hashes as an empty string."""
    state = np.zeros(rows, dtype=np.uint64)
    for column in columns:
        _hash_column(state, column.fill_null("") if column.null_count else column)
    return (state | np.uint64(1)).view(np.int64)


def _hash_column(state: NDArray[np.uint64], texts: pa.Array) -> None:
    """Mixes each string's length, and then its bytes eight at a time, into its row's hash."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1]
    padded = bytes(data[bounds[0] : bounds[-1]]) + bytes(8)
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts, left = (bounds[:-1] - bounds[0]).astype(np.int64), np.diff(bounds)
    state[:] = _mix(state + left.astype(np.uint64) + np.uint64(1))
    rows: Any = slice(None)
    while len(left):
        state[rows] = _mix(state[rows] ^ words[starts] & _BYTE_MASKS.take(np.minimum(left, 8)))
        starts, left = starts + 8, left - 8
        if not (longer := left > 0).all():
            rows = np.flatnonzero(longer) if isinstance(rows, slice) else rows[longer]
            starts, left = starts[longer], left[longer]


def _mix(x: NDArray[Any]) -> NDArray[Any]:
    """Applies SplitMix64's finaliser in place, so that every input bit affects every output bit."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x
