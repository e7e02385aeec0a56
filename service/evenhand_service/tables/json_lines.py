"""Reading JSON lines with orjson, because Arrow's reader rejects a column that mixes 7 with "7"."""

import io
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand_service.tables.source import Cells

_BATCH_ROWS = 20_000


class JsonLines:
    """The columns are the keys of the first rows, or with `every_key` of all, which takes a second pass."""

    point_is_decimal = text_is_exact = True
    share_read: float | None = None
    typed: Collection[str] = ()
    """The columns to give as JSON, in which 7 differs from "7". The others are text."""

    def __init__(self, path: Path, every_key: bool = False) -> None:
        self.path = path
        rows = islice(self._rows(), None if every_key else _BATCH_ROWS)
        self.names = list({name: None for _, row in rows for name in row})

    def read(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[Cells]:
        rows = self._rows()
        while batch := list(islice(rows, _BATCH_ROWS)):
            place = partial(self._place, [line for line, _ in batch])
            names = (self.names[i] for i in (*positions, *unchecked))
            columns = ((name, [row.get(name) for _, row in batch]) for name in names)
            yield Cells([(as_json if name in self.typed else _text)(each) for name, each in columns], place)

    def _place(self, lines: list[int], row: int) -> str:
        return f"{self.path}, line {lines[row]}"

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        stream = pa.input_stream(self.path, buffer_size=1 << 16)
        with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text:
            for number, line in enumerate(text, 1):
                if line.isspace():
                    continue
                try:
                    row = orjson.loads(line)
                except orjson.JSONDecodeError as error:
                    raise InvalidInput(
                        f"{self.path}, line {number}: this is not JSON in UTF-8 ({error.msg})."
                        " Give one whole object a line."
                    ) from None
                if not isinstance(row, dict):
                    raise InvalidInput(f"{self.path}, line {number}: give one JSON object a line.")
                yield number, row


def as_json(values: list[Any]) -> pa.Array:
    return pa.array([None if each is None else orjson.dumps(each).decode() for each in values], pa.json_())


def _text(values: list[Any]) -> pa.Array:
    cells = [v or None if isinstance(v, str) else None if v is None else _json(v) for v in values]
    return pa.array(cells, pa.binary()).cast(pa.string())


def _json(value: Any) -> bytes:
    """JSON has one kind of number, so 7.0 is 7."""
    return orjson.dumps(value).removesuffix(b".0")
