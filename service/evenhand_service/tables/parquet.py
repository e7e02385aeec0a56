"""Reading Parquet files in batches of rows."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow.parquet as pq

from evenhand_service.tables.source import BATCH_ROWS, Cells, numbered_row
from evenhand_service.tables.streams import LocalFile


class Parquet:
    point_is_decimal = text_is_exact = True
    share_read: float | None = None
    sheet: str | None = None

    def __init__(self, file: LocalFile) -> None:
        self.path, self.place, self._file = file.path, str(file.path), file
        with pq.ParquetFile(file.location) as opened:
            self.names: list[str] = opened.schema_arrow.names
            self._low_cardinality = _low_cardinality(opened.metadata)

    def read(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[Cells]:
        names = [self.names[i] for i in (*positions, *unchecked)]
        start = 0
        # Buffered reads keep memory flat however large a row group is.
        with pq.ParquetFile(
            self._file.location, read_dictionary=self._low_cardinality, pre_buffer=False, buffer_size=1 << 20
        ) as file:
            for batch in file.iter_batches(BATCH_ROWS, columns=list(dict.fromkeys(names))):
                self.share_read = (start + batch.num_rows) / max(1, file.metadata.num_rows)
                yield Cells([batch[name] for name in names], partial(numbered_row, self.path, start))
                start += batch.num_rows


def _low_cardinality(metadata: pq.FileMetaData) -> list[str]:
    """Columns under a byte per row, such as arms. Dictionary reads save `analyze` up to 15%."""
    if not metadata.num_row_groups:
        return []
    group = metadata.row_group(0)
    columns = map(group.column, range(group.num_columns))
    return [column.path_in_schema for column in columns if column.total_uncompressed_size < group.num_rows]
