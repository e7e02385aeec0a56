"""Parsing cells as numbers, with either decimal mark, grouped thousands, and words such as yes and no."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_service.tables.source import MISSING, Describe, as_numpy

_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", **dict.fromkeys(map(str.lower, MISSING))}
_OTHER = {".": ",", ",": "."}
_SPACING = " '\N{RIGHT SINGLE QUOTATION MARK}"
_ONE_MARK = "Use one decimal mark, or name it in --decimal."
_PLAIN = "Write a plain number, with no unit, currency or percent sign."


def _pattern(mark: str) -> str:
    """Digits may be grouped in threes, or as in India."""
    other = _OTHER[mark]
    grouped = rf"[1-9]\d{{0,2}}([{other}{_SPACING}]\d{{3}})+|[1-9]\d?([{other}]\d\d)+[{other}]\d{{3}}"
    return rf"^[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|({grouped})([{mark}]\d*)?)$"


class _Mark(NamedTuple):
    mark: str
    reason: Callable[[], str]


class Numbers:
    """Parses one file's numbers. A file has one decimal mark: `decimal`, or the first that a number shows.

    `columns` reads all its columns of numbers again, since the row that shows the mark may come late.
    """

    def __init__(
        self,
        point_is_decimal: bool,
        decimal: str | None = None,
        columns: Callable[[], Iterable[tuple[pa.Array, Describe]]] | None = None,
    ) -> None:
        self._point_is_decimal, self._decimal, self._columns = point_is_decimal, decimal, columns
        self._known = _Mark(decimal, lambda: f"--decimal is {decimal!r}") if decimal else None

    def parse(self, cells: pa.Array, describe: Describe) -> Floats:
        """An empty cell becomes NaN, as does a word for a missing value."""
        if not _is_number(cells):
            is_flag = pa.types.is_boolean(cells.type)
            cells = cells.cast(pa.int8()) if is_flag else self._parse_text(cells.cast(pa.string()), describe)
        values: Floats = as_numpy(cells).astype(np.float64, copy=False)
        if pa.types.is_floating(cells.type) and np.isinf(values).any():
            raise InvalidInput(f"{describe(int(np.isinf(values).argmax()))}. Give a finite number.")
        return values

    def _parse_text(self, text: pa.Array, describe: Describe) -> pa.Array:
        # Trying the plain cast first halves the time of `analyze` on a large CSV file.
        if self._known.mark == "." if self._known else self._point_is_decimal:
            with suppress(pa.ArrowInvalid):
                text[:100].cast(pa.float64())
                return text.cast(pa.float64())
        tidy = _tidied(text)
        if self._known is None and pc.match_substring_regex(tidy, "[.,]").true_count:
            columns = self._columns() if self._columns else [(text, describe)]
            self._known = next(filter(None, (self._shown(*each) for each in columns)), None)
        mark = self._known.mark if self._known else "."
        if (row := _first(tidy, _pattern(mark), False)) >= 0:
            if self._known and _first(tidy[row : row + 1], _pattern(_OTHER[mark]), True) == 0:
                advice = "" if self._decimal else f" {_ONE_MARK}"
                raise InvalidInput(f"{describe(row)}, but {self._known.reason()}.{advice}")
            raise InvalidInput(f"{describe(row)}, which is not a number. {_PLAIN}")
        # A workbook's or JSON's own number 1.234 must not become 1234 because of text in another cell.
        in_doubt = mark == "," and self._point_is_decimal and not self._decimal
        if self._known and in_doubt and (row := _first(tidy, r"^[+-]?\d+\.\d+$", True)) >= 0:
            raise InvalidInput(f"{describe(row)}, but {self._known.reason()}. {_ONE_MARK}")
        if self._known is None and (row := _first(tidy, "[.,]", True)) >= 0:
            raise InvalidInput(
                f"{describe(row)}, and nothing in the file shows whether that marks decimals or thousands."
                " Give --decimal '.' or --decimal ','."
            )
        digits = pc.replace_substring_regex(tidy, f"[{_OTHER[mark]}{_SPACING}]", "")
        return pc.replace_substring(digits, ",", ".").cast(pa.float64())

    def _shown(self, cells: pa.Array, describe: Describe) -> _Mark | None:
        """The mark of the first number that can be read with one mark and not the other."""
        if _is_number(cells):
            return None
        tidy = _tidied(cells.cast(pa.string()))
        point, comma = (pc.match_substring_regex(tidy, _pattern(mark)) for mark in ".,")
        if self._point_is_decimal:
            comma = pc.and_not(comma, pc.and_(point, pc.match_substring(tidy, ".")))
        if (row := pc.index(pc.xor(point, comma), True).as_py()) < 0:
            return None
        return _Mark("." if point[row].as_py() else ",", lambda: describe(row))


def _is_number(cells: pa.Array) -> bool:
    return bool(pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type))


def _first(text: pa.Array, pattern: str, matching: bool) -> int:
    return int(pc.index(pc.match_substring_regex(text, pattern), matching).as_py())


def _tidied(text: pa.Array) -> pa.Array:
    """With ASCII's digits, spaces and minus, and with words replaced by what they stand for."""
    if pc.string_is_ascii(text).false_count:
        # NFKC would also turn the exponent of 10² into a digit.
        plain = pc.match_substring_regex(text, r"\p{No}")
        text = pc.replace_substring(
            pc.if_else(plain, text, pc.utf8_normalize(text, "NFKC")), "\N{MINUS SIGN}", "-"
        )
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    words = pc.index_in(text, pa.array(_WORDS))
    return pc.if_else(words.is_valid(), pa.array(_WORDS.values(), pa.string()).take(words), text)
