"""Parsing cells as identifiers, which data frames and spreadsheets tend to take for numbers."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand_service.tables.source import Describe, as_numpy, without_empty

_MISSING = pa.array(["NULL", "null", "\\N", "NaN", "nan", "None", "NA", "N/A", "n/a", "#N/A"])
_SHORTENED = r"^\d[.,]\d+[eE]\+\d+$"
_AS_TEXT = "Save the column as text."


class Ids:
    """Parses one column of one file. Leading zeros stay, and a whole number is never written as 7.0.

    `column` reads the whole column again, since any row may show that its ids are text and not numbers.
    """

    def __init__(self, column: Callable[[], Iterable[pa.Array]], text_is_exact: bool) -> None:
        self._column, self._text_is_exact = column, text_is_exact

    def parse(self, cells: pa.Array, describe: Describe) -> pa.Array:
        """Strings, with null for an empty cell."""
        if pa.types.is_floating(cells.type):
            return _whole_numbers(cells, describe)
        text = without_empty(cells.cast(pa.string()))
        if pa.types.is_decimal(cells.type):
            return _without_zero_fraction(text)
        if self._text_is_exact:
            return text
        if (row := pc.index(pc.is_in(text, _MISSING), True).as_py()) >= 0:
            raise InvalidInput(
                f"{describe(row)}, which stands for a missing value. Leave the cell empty, or if that is the"
                " id, give the file as Parquet or JSON lines."
            )
        if not (pc.match_substring(text, ".").true_count or pc.match_substring(text, ",").true_count):
            return text
        if (row := pc.index(pc.match_substring_regex(text, _SHORTENED), True).as_py()) >= 0:
            raise InvalidInput(f"{describe(row)}, a number that has lost digits. {_AS_TEXT}")
        return _without_zero_fraction(text) if self._all_whole_numbers else text

    @cached_property
    def _all_whole_numbers(self) -> bool:
        return not any(
            pc.match_substring_regex(cells, r"^-?\d+([.,]0+)?$").false_count for cells in self._column()
        )


def _without_zero_fraction(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"[.,]0+$", "")


def _whole_numbers(cells: pa.Array, describe: Describe) -> pa.Array:
    numbers = as_numpy(cells)
    empty = np.isnan(numbers)
    if (inexact := np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)).any():
        raise InvalidInput(f"{describe(int(inexact.argmax()))}, a number that has lost digits. {_AS_TEXT}")
    if (fractional := numbers % 1 > 0).any():
        raise InvalidInput(f"{describe(int(fractional.argmax()))}, which is not a whole number. {_AS_TEXT}")
    return pa.array(np.nan_to_num(numbers).astype(np.int64), mask=empty).cast(pa.string())
