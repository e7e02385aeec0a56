"""A few units from each band of size, so that a report can name its outliers."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenhand_analysis.aggregates.arrays import Ints, ranges, run_lengths, run_starts

_PER_BAND = 5
_FILE_IDS = 1 << 15


class Examples:
    """A unit that leaves its band is not replaced until another enters, so a band may have fewer."""

    def __init__(self) -> None:
        self._rows = np.zeros((0, 3), dtype=np.int64)
        """Cell, band and unit, sorted by the first two."""

    def add(self, cells: Ints, bands: Ints, units: Ints) -> None:
        large = np.flatnonzero(bands)
        rows = np.concatenate([self._rows, np.column_stack([cells[large], bands[large], units[large]])])
        rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
        starts = run_starts(rows[:, 0], rows[:, 1])
        self._rows = rows[ranges(starts, np.minimum(run_lengths(starts, len(rows)), _PER_BAND))]

    def remove(self, cells: Ints, bands: Ints, units: Ints) -> None:
        leaving = (cells.astype(np.int64) << 32 | units)[bands > 0]
        self._rows = self._rows[~np.isin(self._rows[:, 0] << 32 | self._rows[:, 2], leaving)]

    def of(self, cell: int, bands: list[int]) -> list[tuple[int, int]]:
        """The band and unit of the cell's examples in these bands."""
        rows = self._rows[self._rows[:, 0] == cell].tolist()
        return [(band, unit) for _, band, unit in rows if band in bands]


class UnitIds:
    """Each unit's id by its number, in files of _FILE_IDS ids."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files = 0
        self._newest: list[str] = []
        self._mapped: dict[int, pa.Array] = {}

    def extend(self, ids: list[str]) -> None:
        self._newest += ids
        while len(self._newest) >= _FILE_IDS:
            batch = pa.record_batch({"id": pa.array(self._newest[:_FILE_IDS], pa.string())})
            with pa.ipc.new_file(str(self._path(self._files)), batch.schema) as writer:
                writer.write(batch)
            del self._newest[:_FILE_IDS]
            self._files += 1

    def __getitem__(self, number: int) -> str:
        file, row = divmod(number, _FILE_IDS)
        if file == self._files:
            return self._newest[row]
        if file not in self._mapped:
            with pa.memory_map(str(self._path(file))) as source:
                self._mapped[file] = pa.ipc.open_file(source).get_batch(0)["id"]
        return str(self._mapped[file][row].as_py())

    def _path(self, file: int) -> Path:
        return self._directory / f"{file}.ids"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": {}}
