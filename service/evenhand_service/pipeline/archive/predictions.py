"""Files of members' covariates, which history writes for the live tier. They are a cache, and hold no ids."""

import hashlib
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.storage import Storage

DIRECTORY = "predictions"
_SUFFIX = ".v1.arrow"


class Predictions(NamedTuple):
    """For some members of one phase."""

    keys: Ints
    """Sorted, and never empty."""
    covariates: dict[str, list[NDArray[Any]]]
    """By measure, the last three variables of its `Moments`. One that has only zeros may be absent."""

    def rows_of(self, keys: Ints) -> Ints:
        """-1 for a unit that is not among them."""
        rows = np.searchsorted(self.keys[:-1], keys)
        return np.where(self.keys[rows] == keys, rows, -1)


def write(storage: Storage, predictions: Predictions, erasures: int, existing: Container[str]) -> str:
    """Returns its name, which has its checksum and the number of erasures that it follows."""
    columns = [(key, each) for key, own in predictions.covariates.items() for each in own]
    table = pa.table(
        [predictions.keys, *(each for _, each in columns)], names=["unit_key", *(key for key, _ in columns)]
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(table)
    data = sink.getvalue().to_pybytes()
    if (name := f"{DIRECTORY}/{erasures}-{_checksum(data)}{_SUFFIX}") not in existing:
        storage.write(name, data)
    return name


def read(storage: Storage, name: str) -> Predictions:
    """Raises FileNotFoundError once it has been replaced, or DamagedFile."""
    data = storage.read(name)
    if not name.endswith(f"-{_checksum(data)}{_SUFFIX}"):
        storage.delete(name)
        raise DamagedFile(f"{storage.uri(name)} failed its checksum, and will be written again")
    table = pa.ipc.open_file(data).read_all()
    keys, *columns = (each.to_numpy() for each in table.columns)
    found = Predictions(keys, {})
    for key, column in zip(table.column_names[1:], columns, strict=True):
        found.covariates.setdefault(key, []).append(column)
    return found


def names(storage: Storage) -> set[str]:
    return {entry.name for entry in storage.list(DIRECTORY)}


def delete_before(storage: Storage, erasures: int) -> None:
    """Deletes the files that may hold a unit of one of the first so many erasures."""
    for name in names(storage):
        if not name.startswith(f"{DIRECTORY}/{erasures}-"):
            storage.delete(name)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
