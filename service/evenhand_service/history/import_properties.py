"""The columns that hold an import's properties: `property:NAME`, and `properties` for whole objects."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_service.history.property_cells import MAX_COLUMNS, PREFIX, WHOLE, from_columns
from evenhand_service.tables.delimited import Delimited
from evenhand_service.tables.json_records import JsonRecords, as_json
from evenhand_service.tables.reader import Batch
from evenhand_service.tables.source import Source, normalised_name

_WITH_COMMAS = r"^-?[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)?$|^-?[0-9]+(\.[0-9]{3})*,[0-9]+$"
_WITH_POINTS = r"^-?[1-9][0-9]{0,2}(\.[0-9]{3})+$"


class PropertyColumns:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._columns: dict[str, str] = {}
        """The file's name for each, by export's."""

    @property
    def texts(self) -> list[str]:
        """Those to read as text, since CSV has no types."""
        return list(self._columns.values()) if isinstance(self._source, Delimited) else []

    @property
    def typed(self) -> list[str]:
        return [] if self.texts else list(self._columns.values())

    def add(self, column: str) -> bool:
        """False if it is some other column."""
        prefix, colon, name = column.partition(":")
        if normalised_name(column) == WHOLE:
            title = WHOLE
        elif normalised_name(prefix) + colon == PREFIX:
            name = name if self._source.text_is_exact else name.strip()
            # Properties are not declared, so only the prefix shows that the header's case was changed.
            title = PREFIX + (name if prefix.islower() else name.lower())
        else:
            return False
        if title in self._columns:
            raise InvalidInput(f"{self._source.path} has two columns for {show(title)}. Remove one.")
        self._columns[title] = column
        if len(self._columns.keys() - {WHOLE}) > MAX_COLUMNS:
            raise InvalidInput(
                f"{self._source.path} has over {MAX_COLUMNS} columns of properties. Give each row's as one "
                f"JSON object, in the column `{WHOLE}`."
            )
        if isinstance(self._source, JsonRecords) and title != WHOLE:
            self._source.typed = {*self._source.typed, column}
        return True

    def stored(self, batch: Batch) -> pa.Array:
        """The archive's column. The batch's texts have had export's escape of formulas undone."""
        unclear = _WITH_COMMAS if self._source.point_is_decimal else f"{_WITH_COMMAS}|{_WITH_POINTS}"
        for column, cells in () if self._source.text_is_exact else batch.texts.items():
            batch.reject(
                np.asarray(pc.match_substring_regex(cells, unclear).fill_null(False)),
                column,
                "It could be text or a number. Write a number as 1234.5 in a file with commas between its "
                "cells, or text as a JSON string.",
            )
        held = batch.texts | batch.unchecked
        try:
            columns = {title: _flat(held[column]) for title, column in self._columns.items()}
            return from_columns(columns, batch.place, text_is_exact=not self.texts)
        except (pa.ArrowException, KeyError, TypeError) as error:
            raise InvalidInput(
                f"{self._source.path} has properties that are not text, numbers or booleans: {error}"
            ) from None


def _flat(cells: pa.Array) -> pa.Array:
    """A warehouse keeps an object as a struct or a map."""
    return as_json(cells.to_pylist(maps_as_pydicts="strict")) if pa.types.is_nested(cells.type) else cells
