"""Each unit's id by its number. All but the newest are in mapped files, since only outliers' are read."""

from pathlib import Path
from typing import Any

import pyarrow as pa

_FILE_IDS = 1 << 15


class UnitIds:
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
