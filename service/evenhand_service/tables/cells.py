"""Numbering a table's arms and segments."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.model import MAX_ARMS
from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_analysis.aggregates.summary import NO_VALUE, OTHER
from evenhand_service.tables.ids import normal_name
from evenhand_service.tables.reader import Batch, Table
from evenhand_service.tables.source import as_numpy
from evenhand_service.tables.streams import LocalFile

MAX_SEGMENTS = 250
_MERGE_ROWS = 1 << 20


class TooManySegments(Exception):
    """The table must be read again, with all but its `largest_segments` pooled."""


def as_printed(name: str) -> str:
    """Names that print alike are one: they differ only in their spaces, accents' encoding or unseen marks."""
    seen = "".join(each for each in name if unicodedata.category(each) != "Cf")
    return unicodedata.normalize("NFC", " ".join(seen.split()))


def label_key(name: str) -> str:
    return normal_name(as_printed(name))


class Labels:
    """Numbers the values of a column in the order that they appear. Any not in `kept` are pooled."""

    def __init__(self, column: str | None, limit: int, kept: pa.Array | None = None) -> None:
        self._column, self._limit, self._kept = column, limit, kept
        self._codes: dict[str, int] = {}
        self._spellings: list[str] = []
        self._codes_as_written: dict[str, int] = {}

    @property
    def names(self) -> list[str]:
        """7.0 is shown as 7, unless it stands beside such a name as 7.1."""
        if self._column is None:
            return [NO_VALUE]
        return self._spellings if any("." in key for key in self._codes) else list(self._codes)

    def codes(self, batch: Batch) -> Ints:
        if self._column is None:
            return np.zeros(batch.rows, np.uint16)
        labels = batch.labels[self._column]
        if labels.null_count or self._kept is not None:
            texts = labels.dictionary_decode().fill_null(NO_VALUE)
            texts = texts if self._kept is None else pc.if_else(pc.is_in(texts, self._kept), texts, OTHER)
            labels = texts.dictionary_encode()
        indices = as_numpy(labels.indices).astype(np.intp)
        codes = np.zeros(len(labels.dictionary), np.uint16)
        for index in np.flatnonzero(np.bincount(indices)).tolist():
            codes[index] = code = self._code(labels.dictionary[index].as_py())
            if code == self._limit:
                self._overflow(batch, self._column, indices == index)
        return codes[indices]

    def _code(self, written: str) -> int:
        if written not in self._codes_as_written:
            code = self._codes.setdefault(label_key(written) or NO_VALUE, len(self._codes))
            if code == len(self._spellings):
                self._spellings.append(as_printed(written) or NO_VALUE)
            self._codes_as_written[written] = code
        return self._codes_as_written[written]

    def _overflow(self, batch: Batch, column: str, rows: np.ndarray) -> None:
        batch.reject(
            rows, column, f"That makes over {self._limit} different values: check that it is the column."
        )


class _Segments(Labels):
    def _overflow(self, batch: Batch, column: str, rows: np.ndarray) -> None:
        raise TooManySegments


class CellNumbers:
    """Numbers each pair of an arm and a segment."""

    def __init__(self, arm: str | None, by: str | None = None, kept: pa.Array | None = None) -> None:
        self.arms, self._segments = Labels(arm, MAX_ARMS), _Segments(by, MAX_SEGMENTS, kept)

    def of(self, batch: Batch) -> Ints:
        return self._segments.codes(batch) * MAX_ARMS + self.arms.codes(batch)

    def names(self) -> dict[int, tuple[str, str]]:
        arms = self.arms.names
        return {
            place * MAX_ARMS + index: (arm, segment)
            for place, segment in enumerate(self._segments.names)
            for index, arm in enumerate(arms)
        }


def largest_segments(table: Table, by: str, unit: str | None, totals: str | None) -> pa.Array:
    """The values with the most units, leaving room for the one that pools the rest."""
    keys = ["segment", "unit"] if unit else ["segment"]

    def merged(tables: list[pa.Table], keys: list[str]) -> pa.Table:
        sums = pa.concat_tables(tables).group_by(keys, use_threads=False).aggregate([("units", "sum")])
        return sums.select([*keys, "units_sum"]).rename_columns([*keys, "units"])

    tables: list[pa.Table] = []
    names, numbers = [unit] if unit else [], [totals] if totals else []
    for batch in table.batches(labels=[by], names=names, numbers=numbers, may_be_empty=[by, *numbers]):
        columns = {"segment": batch.labels[by].dictionary_decode().fill_null(NO_VALUE)}
        columns |= {"unit": batch.ids[unit]} if unit else {}
        units = np.nan_to_num(batch.numbers[totals]) if totals else np.ones(batch.rows)
        tables.append(pa.table(columns | {"units": units}))
        if sum(map(len, tables)) > _MERGE_ROWS + 2 * len(tables[0]):
            tables = [merged(tables, keys)]
    sizes = merged(tables, keys)
    if unit:
        sizes = merged([pa.table({"segment": sizes["segment"], "units": np.ones(len(sizes))})], ["segment"])
    order = pc.select_k_unstable(sizes, MAX_SEGMENTS - 1, [("units", "descending"), ("segment", "ascending")])
    return sizes["segment"].take(order).combine_chunks()


def source_names(table: Table) -> Sequence[str]:
    """What tells the table's files or sheets apart: their own names, their sheets', or their folders'."""
    sources = table.sources
    if len(sources) < 2:
        raise InvalidInput("Name the column of arms in --arm, or give a file or a sheet for each arm.")
    for names in (
        [LocalFile(source.path).stem for source in sources],
        [source.sheet or "" for source in sources],
        [source.path.absolute().parent.name for source in sources],
    ):
        if all(names) and len(set(names)) == len(names):
            return names
    raise InvalidInput(
        f"Files or sheets have the same name, among them {show(sources[0].path.name)}, so they cannot name"
        " the arms. Rename them, or name a column in --arm."
    )
