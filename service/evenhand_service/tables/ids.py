"""Parsing cells as identifiers, which data frames and spreadsheets tend to take for numbers."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand_service.tables.source import MISSING, Describe, as_numpy, text_bytes, without_empty

_SHORTENED = r"^-?(\d([.,]\d+)?[eE]\+\d+|(9\d{15}|[1-9]\d{16,})\.0)$"
"""A float in either notation. From about 9e15 it cannot hold every whole number."""
_ZERO_FRACTION = r"^(-?\d+)[.,](00?|0{4,})$"
"""Three zeros may be thousands."""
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
        if (row := pc.index(pc.is_in(text, pa.array(MISSING)), True).as_py()) >= 0:
            raise InvalidInput(
                f"{describe(row)}, which stands for a missing value. Leave the cell empty, or if that is the"
                " id, give the file as Parquet or JSON lines."
            )
        _reject_shortened(text, describe)
        if not _has_marks(text):
            return text
        return _without_zero_fraction(text) if self._all_whole_numbers else text

    @cached_property
    def _all_whole_numbers(self) -> bool:
        return not any(
            pc.match_substring_regex(cells, r"^-?\d+([.,]0+)?$").false_count for cells in self._column()
        )


def parse_names(cells: pa.Array, describe: Describe) -> pa.Array:
    """Strings in their `normal_form`, with null for an empty cell. Any text is a name, even None or 0.5."""
    if pa.types.is_floating(cells.type) and not (as_numpy(cells) % 1 > 0).any():
        return _whole_numbers(cells, describe)
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    text = without_empty(cells.cast(pa.string()))
    if pa.types.is_integer(cells.type):
        return text
    if pa.types.is_decimal(cells.type):
        return _without_zero_fraction(text)
    _reject_shortened(text, describe)
    return normal_form(text)


def normal_form(text: pa.Array) -> pa.Array:
    """One spelling for names that are only compared with each other: 7.0 is 7, and accents are composed.

    Each is changed by itself, so that two columns or files agree. Ids that the service stores are not
    changed so, since it tells them apart by their bytes.
    """
    if text_bytes(text).max(initial=0) > 127:
        text = pc.utf8_normalize(text, "NFC")
    if _has_marks(text) and pc.ends_with(text, "0").true_count:
        text = pc.replace_substring_regex(text, _ZERO_FRACTION, r"\1")
    return text


def normal_name(name: str) -> str:
    """The `normal_form` of one name."""
    return re.sub(_ZERO_FRACTION, r"\1", unicodedata.normalize("NFC", name), flags=re.ASCII)


def _has_marks(text: pa.Array) -> bool:
    data = text_bytes(text)
    return bool((data == ord(".")).any() or (data == ord(",")).any())


def _reject_shortened(text: pa.Array, describe: Describe) -> None:
    if not ((text_bytes(text) == ord("+")).any() or pc.ends_with(text, ".0").true_count):
        return
    if (row := pc.index(pc.match_substring_regex(text, _SHORTENED), True).as_py()) >= 0:
        raise InvalidInput(f"{describe(row)}, a number that has lost digits. {_AS_TEXT}")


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
