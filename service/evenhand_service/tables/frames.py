"""Reading data frames that offer Arrow's stream interface, as pandas, Polars and DuckDB do."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

import pyarrow as pa

from evenhand_service.tables.source import BATCH_ROWS, Cells, numbered_row


@runtime_checkable
class Frame(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


class InMemory:
    path, place = Path("table"), "table"
    sheet: str | None = None
    point_is_decimal = text_is_exact = True
    share_read: float | None = None

    def __init__(self, frame: Frame) -> None:
        self._table = pa.table(frame)
        self.names: list[str] = self._table.column_names

    def read(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[Cells]:
        start = 0
        for batch in self._table.select([*positions, *unchecked]).to_batches(BATCH_ROWS):
            yield Cells(batch.columns, partial(numbered_row, self.path, start))
            start += batch.num_rows
