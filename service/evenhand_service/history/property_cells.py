"""Properties as the `property:NAME` columns of a table, and back, with their types.

A column of one type has that type, and one that mixes types is JSON. CSV has no types, so a cell is read as a
number or a boolean if it looks like one, and text that would be misread is written as a JSON string.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.protocol import properties
from evenhand.protocol.parsing import InvalidField

PREFIX = "property:"
WHOLE = "properties"
"""The column of JSON objects that an export has instead, if there are more than MAX_COLUMNS names."""
MAX_COLUMNS = 200

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_BOOLEANS = {spell(str(flag)): flag for flag in (True, False) for spell in (str, str.lower, str.upper)}
_MISREAD = re.compile(rf'|{_NUMBER.pattern}|{"|".join(_BOOLEANS)}|["\s].*|.*\s|.*[\x00-\x1f].*', re.DOTALL)
_TYPES = {
    pa.string(): {"text"},
    pa.bool_(): {"boolean"},
    pa.int64(): {"integer", "long integer"},
    pa.float64(): {"integer", "fraction"},
}


def column_type(kinds: Collection[str]) -> pa.DataType:
    """The type that holds exactly every value of these kinds, which are those of `filters.entries`."""
    return next((each for each, held in _TYPES.items() if held.issuperset(kinds)), pa.json_())


def to_columns(stored: pa.Array, types: Mapping[str, pa.DataType]) -> Iterator[pa.Array]:
    coded = stored.cast(pa.string()).dictionary_encode()
    objects = [orjson.loads(text) for text in coded.dictionary.to_pylist()]
    for name, kind in types.items():
        values = [each.get(name) for each in objects]
        if kind == pa.json_():
            values = [None if value is None else _json(value) for value in values]
        yield pa.array(values, kind).take(coded.indices)


def as_cells(title: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column for CSV. One that holds no properties is unchanged."""
    if not title.startswith(PREFIX):
        return column.cast(pa.string()) if title == WHOLE else column
    if column.type == pa.json_():
        return _mapped(column, lambda text: _cell(orjson.loads(text)))
    return _mapped(column, _cell) if column.type == pa.string() else column


def from_columns(
    columns: Mapping[str, pa.Array], place: Callable[[int], str], *, text_is_exact: bool
) -> pa.Array:
    """The archive's column, from columns named `property:NAME` or WHOLE. Raises `InvalidInput`.

    Text is exact if the file's format tells it from numbers. `place` locates a row.
    """
    coded = {name: _unwrapped(column).dictionary_encode() for name, column in columns.items()}
    # Each distinct combination of cells is converted once.
    groups = np.zeros(len(next(iter(coded.values()))), np.int64)
    for each in coded.values():
        combined = groups * (len(each.dictionary) + 1) + each.indices.fill_null(-1).to_numpy() + 1
        groups = pa.array(combined).dictionary_encode().indices.to_numpy().astype(np.int64)
    firsts = np.unique(groups, return_index=True)[1]
    values = []
    for name, each in coded.items():
        cells = each.dictionary.to_pylist()
        if name == WHOLE or isinstance(columns[name].type, pa.JsonType):
            cells = [_loaded(cell) for cell in cells]
        elif not text_is_exact:
            cells = [_value(cell) if isinstance(cell, str) else cell for cell in cells]
        cells.append(None)
        values.append([cells[code] for code in each.indices.take(firsts).fill_null(-1).to_pylist()])
    stored = []
    for row, found in zip(firsts.tolist(), zip(*values, strict=True), strict=True):
        try:
            stored.append(_stored(dict(zip(columns, found, strict=True))))
        except InvalidField as invalid:
            column = f"{PREFIX}{invalid.field}" if invalid.field else "the properties"
            raise InvalidInput(f"{place(row)}: {column} {invalid}.") from None
    return pa.array(stored, pa.string()).take(groups)


def _stored(cells: dict[str, Any]) -> str | None:
    whole = {} if (given := cells.pop(WHOLE, None)) in (None, "") else given
    if not isinstance(whole, dict):
        raise InvalidField("must be a JSON object")
    # A data frame writes a missing number as NaN.
    own = {name[len(PREFIX) :]: cell for name, cell in cells.items() if cell is not None and cell == cell}
    return properties.stored(whole | own)


def _unwrapped(column: pa.Array) -> pa.Array:
    if isinstance(column.type, pa.JsonType):
        return column.storage
    if pa.types.is_dictionary(column.type):
        return _unwrapped(column.dictionary_decode())
    if pa.types.is_decimal(column.type) or pa.types.is_floating(column.type):
        return column.cast(pa.float64())
    is_plain = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
    return column if is_plain else column.cast(pa.string())


def _mapped(column: pa.ChunkedArray, convert: Callable[[str], str]) -> pa.ChunkedArray:
    coded = _unwrapped(column.combine_chunks()).dictionary_encode()
    return pc.take(pa.array(map(convert, coded.dictionary.to_pylist()), pa.string()), coded.indices)


def _json(value: properties.Value) -> str:
    return orjson.dumps(value).decode()


def _cell(value: properties.Value) -> str:
    return value if isinstance(value, str) and not _MISREAD.fullmatch(value) else _json(value)


def _value(cell: str) -> properties.Value | None:
    if match := _NUMBER.fullmatch(cell):
        if match.lastindex:
            return float(cell)
        # A longer integer is an id, and can only be kept as text.
        return int(cell) if len(cell) <= 20 and int(cell) in properties.INTEGERS else cell
    if cell.startswith('"'):
        with suppress(ValueError):
            return str(orjson.loads(cell))
    return _BOOLEANS.get(cell, cell or None)


def _loaded(cell: Any) -> Any:
    """What is not JSON stays as it is."""
    with suppress(ValueError, TypeError):
        return orjson.loads(cell)
    return cell
