"""The interface that each file format implements, and the lookup of columns by name."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evenhand.errors import InvalidInput
from evenhand.formatting import show

BATCH_ROWS = 1 << 16
MISSING = ("NULL", "null", "\\N", "NaN", "nan", "None", "NA", "N/A", "n/a", "#N/A", "<NA>")
"""What databases, data frames and spreadsheets write for a missing value."""
_NAMES_SHOWN = 30

Describe = Callable[[int], str]
"""Gives the start of a row's error message, such as `a.csv, line 3: price is "1,234"`."""


class Cells(NamedTuple):
    """Rows as the file holds them, with one array for each column. An empty cell is null."""

    columns: list[pa.Array]
    place: Callable[[int], str]
    """A row's place for a message, such as "a.csv, line 12". It may read the file again."""


class Source(Protocol):
    path: Path
    sheet: str | None
    place: str
    """For a message: the path, and any sheet."""
    names: list[str]
    point_is_decimal: bool
    """Whether the point in 1.234 is certainly a decimal mark, and not a thousands separator."""
    text_is_exact: bool
    """Whether the format tells text from numbers, so that the text 7.0 was never the number 7."""
    share_read: float | None
    """How far `read` has got, if that is known."""

    def read(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[Cells]:
        """The `unchecked` columns come last, and nothing in them is an error. Text may be left as bytes."""


def numbered_row(path: Path, start: int, row: int) -> str:
    return f"{path}, row {start + row + 1}"


def normalised_name(name: str) -> str:
    """Normalises a column's name: case is ignored, and spaces and hyphens match underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def matches(source: Source, name: str) -> list[int]:
    exact = [i for i, held in enumerate(source.names) if held == name]
    return exact or [
        i for i, held in enumerate(source.names) if normalised_name(held) == normalised_name(name)
    ]


def position(source: Source, name: str) -> int:
    found = matches(source, name)
    if len(found) > 1:
        raise InvalidInput(f"{source.place} has {len(found)} columns named {show(name)}. Rename all but one.")
    if not found:
        names = [held.strip() for held in source.names if held.strip()]
        listed = ", ".join(map(show, names[:_NAMES_SHOWN])) + (", ..." if names[_NAMES_SHOWN:] else "")
        raise InvalidInput(f"{source.place} has no column {show(name)}. Its header names {listed or 'none'}.")
    return found[0]


def without_empty(text: pa.Array) -> pa.Array:
    """Replaces each empty string with null."""
    lengths = pc.binary_length(text)
    return pc.if_else(lengths.cast(pa.bool_()), text, None) if pc.min(lengths).as_py() == 0 else text


def text_bytes(text: pa.Array) -> NDArray[np.uint8]:
    """The bytes of all the strings. One look at them can spare a slower pass over each string."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]


def as_numpy(numbers: pa.Array) -> NDArray[Any]:
    """Null becomes NaN. DLPack avoids Arrow's import of pandas, which adds about 0.2 s to a command."""
    return np.asarray(numbers) if numbers.null_count else np.from_dlpack(numbers)
