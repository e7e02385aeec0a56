"""Parsing cells as numbers, including TRUE and FALSE, and decimal commas where they are unambiguous."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Floats
from evenhand_service.tables.source import Describe, as_numpy

_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
_COULD_BE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_PLAIN = "Write a plain number, with no thousands separator, currency or percent sign."


class Numbers:
    """Parses one file's numbers. A file has one decimal mark, and any of its rows may show which."""

    def __init__(self, point_is_decimal: bool) -> None:
        self._point_is_decimal = point_is_decimal
        self._first_use: dict[str, tuple[Describe, int]] = {}
        self._unambiguous = False

    def parse(self, cells: pa.Array, describe: Describe) -> Floats:
        """An empty cell becomes NaN."""
        if not (pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)):
            is_flag = pa.types.is_boolean(cells.type)
            cells = cells.cast(pa.int8()) if is_flag else self._parse_text(cells.cast(pa.string()), describe)
        values: Floats = as_numpy(cells).astype(np.float64, copy=False)
        if pa.types.is_floating(cells.type) and np.isinf(values).any():
            raise InvalidInput(f"{describe(int(np.isinf(values).argmax()))}. Give a finite number.")
        return values

    def finish(self) -> None:
        """Rejects a file in which every point or comma could mark either decimals or thousands."""
        for mark, (describe, row) in self._first_use.items():
            if not self._unambiguous:
                raise InvalidInput(
                    f"{describe(row)}, and nothing in the file shows whether {mark!r} marks decimals or"
                    " thousands. Save it comma-separated, with decimal points and no thousands separator."
                )

    def _parse_text(self, text: pa.Array, describe: Describe) -> pa.Array:
        # Trying the plain cast first halves the time of `analyze` on a large CSV file.
        with suppress(pa.ArrowInvalid):
            numbers = text.cast(pa.float64())
            self._record_mark(".", text, describe)
            return numbers
        text = pc.ascii_lower(pc.utf8_trim_whitespace(text))
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(text, word), digit, text)
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        if (row := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
            raise InvalidInput(f"{describe(row)}, which is not a number. {_PLAIN}")
        for mark in ".,":
            self._record_mark(mark, text, describe)
        return pc.replace_substring(text, ",", ".").cast(pa.float64())

    def _record_mark(self, mark: str, text: pa.Array, describe: Describe) -> None:
        if mark in self._first_use and self._unambiguous:
            return
        marked = pc.match_substring(text, mark)
        if not marked.true_count:
            return
        self._first_use.setdefault(mark, (describe, pc.indices_nonzero(marked)[0].as_py()))
        if len(self._first_use) > 1:
            one, other = (describe(row) for describe, row in self._first_use.values())
            raise InvalidInput(f"{other}, but {one}. Use one decimal mark and no thousands separator.")
        self._unambiguous = (mark == "." and self._point_is_decimal) or bool(
            pc.match_substring_regex(text.filter(marked), _COULD_BE_THOUSANDS).false_count
        )
