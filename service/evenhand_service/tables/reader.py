"""Reading files, globs or a data frame as batches of validated columns."""

import glob
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_service.tables import workbooks
from evenhand_service.tables.delimited import Delimited
from evenhand_service.tables.frames import Frame, InMemory
from evenhand_service.tables.ids import Ids, parse_names
from evenhand_service.tables.json_records import JsonRecords
from evenhand_service.tables.numbers import Numbers
from evenhand_service.tables.options import ReadOptions, checked
from evenhand_service.tables.parquet import Parquet
from evenhand_service.tables.source import Cells, Describe, Source, as_numpy, matches, position, without_empty
from evenhand_service.tables.streams import reading, unzipped
from evenhand_service.tables.times import Times

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Data = Files | Frame


class NoRows(InvalidInput):
    """The files have a header and nothing else."""


@dataclass(frozen=True)
class Batch:
    """One or more rows. Columns are keyed by the names that the caller asked for."""

    rows: int
    numbers: dict[str, Floats]
    """Finite, or NaN for an empty cell where that is allowed. They may be read-only."""
    texts: dict[str, pa.Array]
    """Arrow strings; null for an empty cell where that is allowed."""
    labels: dict[str, pa.DictionaryArray]
    """Dictionary-encoded strings, for columns of few values. A dictionary may hold unused values."""
    ids: dict[str, pa.Array]
    """As `texts`, but an id that was saved as the number 7.0 is "7". The `names` are here too."""
    times: dict[str, Ints]
    """In epoch milliseconds."""
    lists: dict[str, pa.ListArray]
    """Of words, from a list or from text such as `a b` or `["a", "b"]`. An empty one is null."""
    unchecked: dict[str, pa.Array]
    """Columns as the file holds them, in any type and without validation."""
    place: Callable[[int], str]
    """Gives a row's location, such as "a.csv, line 12". It may reread the file, so it is for errors only."""
    source: int = 0
    """The place in `Table.sources` of the file or sheet that the rows are from."""

    def reject(self, bad: ArrayLike, column: str, advice: str) -> None:
        """Raises for the first row where `bad` holds, if any: "a.csv, line 12: COLUMN is VALUE. ADVICE"."""
        if (mask := np.asarray(bad)).any():
            cells = pa.array(
                (self.labels | self.texts | self.ids | self.lists | self.numbers)[column], from_pandas=True
            )
            raise InvalidInput(f"{_describe(self.place, column, cells, int(mask.argmax()))}. {advice}")


class _Parsers(NamedTuple):
    """One file's."""

    numbers: Numbers
    ids: dict[str, Ids]
    times: dict[str, Times]


class Table:
    """One or more files with the same columns, read as one; or a data frame.

    `expected` names columns that the caller will ask for: they tell a header from a title above it.
    Names match whatever their case, and a space matches an underscore.
    `every_key` is as for `JsonRecords`, and `exact_header` as for `Delimited`.
    """

    def __init__(
        self,
        data: Data,
        expected: Sequence[str] = (),
        options: ReadOptions | None = None,
        *,
        every_key: bool = False,
        exact_header: bytes | None = None,
    ) -> None:
        self.options = checked(options)
        self.sources: list[Source] = (
            [InMemory(data)]
            if isinstance(data, Frame)
            else [
                source
                for path in expand(data)
                for source in _open(path, expected, self.options, every_key, exact_header)
            ]
        )

    @property
    def name(self) -> str:
        first, *others = dict.fromkeys(source.path for source in self.sources)
        return first.name + (f" and {len(others)} more" if others else "")

    @property
    def columns(self) -> list[str]:
        """The names that every file has exactly once."""
        names = (name.strip() for name in self.sources[0].names)
        return [
            name for name in names if name and all(len(matches(each, name)) == 1 for each in self.sources)
        ]

    def parts(self) -> list["Table"]:
        """A table for each file or sheet."""
        parts = [copy(self) for _ in self.sources]
        for part, source in zip(parts, self.sources, strict=True):
            part.sources = [source]
        return parts

    def has(self, name: str) -> bool:
        """Whether any file has the column. Reading it then fails with the name of a file that lacks it."""
        return any(matches(source, name) for source in self.sources)

    def batches(
        self,
        *,
        numbers: Sequence[str] = (),
        texts: Sequence[str] = (),
        labels: Sequence[str] = (),
        ids: Sequence[str] = (),
        names: Sequence[str] = (),
        times: Sequence[str] = (),
        lists: Sequence[str] = (),
        unchecked: Sequence[str] = (),
        may_be_empty: Collection[str] = (),
    ) -> Iterator[Batch]:
        """Read to the end before trusting any batch: a file's last row can show that it was misread.

        `ids` must match what the service has stored. `names`, such as actions and documents, need only match
        each other, so they may be any text, and are given in their `normal_form`.
        """
        kinds = {"number": numbers, "text": texts, "label": labels, "id": ids, "time": times, "list": lists}
        kinds["name"] = names
        asked = [(kind, name) for kind, each in kinds.items() for name in dict.fromkeys(each)]
        wanted = [[position(source, name) for _, name in asked] for source in self.sources]
        rows = 0
        for index, (source, positions) in enumerate(zip(self.sources, wanted, strict=True)):
            if isinstance(source, JsonRecords):
                source.id_positions = {position(source, name) for name in ids}
            # A format that has numbers of its own writes them with a point.
            decimal = self.options["decimal"] if isinstance(source, Delimited) else None
            parsers = _Parsers(
                Numbers(source.point_is_decimal, decimal, partial(_columns, source, numbers)),
                {name: Ids(partial(_column, source, name), source.text_is_exact) for name in ids},
                {name: Times(partial(_column, source, name)) for name in times},
            )
            with reading(source.path):
                for cells in source.read(positions, [position(source, name) for name in unchecked]):
                    if len(cells.columns[0]):
                        rows += len(cells.columns[0])
                        yield _checked(cells, parsers, asked, unchecked, may_be_empty, index)
        if not rows:
            raise NoRows(f"{self.sources[0].place} has a header but no rows.")


def expand(files: Files) -> list[Path]:
    """Expands globs, and lists each file once. A name that exists is never taken for a glob."""
    found: dict[Path, Path] = {}
    for given in [files] if isinstance(files, str | os.PathLike) else files:
        name = os.fspath(given)
        names = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if not names:
            raise InvalidInput(f"{name}: no such file.")
        for path in map(Path, names):
            if not path.is_file():
                raise InvalidInput(f"{path} is a directory or a pipe. Give files, or a glob such as '*.csv'.")
            found.setdefault(path.resolve(), path)
    if not found:
        raise InvalidInput("No file was given.")
    return list(found.values())


def _open(
    path: Path, expected: Sequence[str], options: ReadOptions, every_key: bool, exact_header: bytes | None
) -> Iterator[Source]:
    for file in unzipped(path):
        with reading(file.path):
            if file.suffix in workbooks.SUFFIXES:
                yield from workbooks.sheets(file, expected, options)
            elif file.suffix in (".parquet", ".pq"):
                yield Parquet(file)
            elif file.suffix in (".jsonl", ".ndjson", ".json"):
                yield JsonRecords(file.in_utf8(options["encoding"]), every_key)
            else:
                text = file.in_utf8(options["encoding"])
                yield Delimited(
                    text, expected, options["delimiter"], exact_header, decimal=options["decimal"]
                )


def _column(source: Source, name: str) -> Iterator[pa.Array]:
    return (cells for cells, _ in _columns(source, [name]))


def _columns(source: Source, names: Sequence[str]) -> Iterator[tuple[pa.Array, Describe]]:
    """Reads with a copy of the source, so as not to disturb the reading that is under way."""
    for cells in copy(source).read([position(source, name) for name in names]):
        for name, column in zip(names, cells.columns, strict=True):
            yield column, partial(_describe, cells.place, name, column)


def _checked(
    cells: Cells,
    parsers: _Parsers,
    asked: list[tuple[str, str]],
    unchecked: Sequence[str],
    may_be_empty: Collection[str],
    source: int,
) -> Batch:
    others = dict(zip(unchecked, cells.columns[len(asked) :], strict=True))
    batch = Batch(len(cells.columns[0]), {}, {}, {}, {}, {}, {}, others, cells.place, source)
    for (kind, name), column in zip(asked, cells.columns[: len(asked)], strict=True):
        describe = partial(_describe, cells.place, name, column)
        if kind == "number":
            batch.numbers[name] = parsers.numbers.parse(column, describe)
            empty = np.isnan(batch.numbers[name])
        elif kind in ("id", "name"):
            batch.ids[name] = (parsers.ids[name].parse if kind == "id" else parse_names)(column, describe)
            empty = as_numpy(batch.ids[name].is_null().cast(pa.uint8()))
        elif kind == "time":
            empty = as_numpy(column.is_null(nan_is_null=True).cast(pa.uint8()))
            if not empty.any():
                batch.times[name] = parsers.times[name].parse(column, describe)
        elif kind == "list":
            batch.lists[name] = _words(column)
            empty = as_numpy(batch.lists[name].is_null().cast(pa.uint8()))
        elif kind == "text":
            batch.texts[name] = without_empty(column.cast(pa.string()))
            empty = as_numpy(batch.texts[name].is_null().cast(pa.uint8()))
        else:
            # Checking every row for an empty label, and not just the dictionary, slows `analyze` by 17%.
            encoded = column.dictionary_encode()
            if (names := without_empty(encoded.dictionary.cast(pa.string()))).null_count:
                batch.labels[name] = without_empty(column.cast(pa.string())).dictionary_encode()
            else:
                batch.labels[name] = pa.DictionaryArray.from_arrays(encoded.indices, names, safe=False)
            empty = as_numpy(batch.labels[name].is_null().cast(pa.uint8()))
        if name not in may_be_empty and empty.any():
            raise InvalidInput(f"{describe(int(empty.argmax()))}. Fill it in, or remove the row.")
    return batch


def _words(cells: pa.Array) -> pa.ListArray:
    if pa.types.is_nested(cells.type):
        cells = pc.binary_join(cells.cast(pa.list_(pa.string())), " ")
    distinct = cells.cast(pa.string()).dictionary_encode()
    spaced = pc.replace_substring_regex(distinct.dictionary, r"""[\s,\[\]{}"']+""", " ")
    return pc.split_pattern(without_empty(pc.utf8_trim_whitespace(spaced)), " ").take(distinct.indices)


def _describe(place: Callable[[int], str], name: str, cells: pa.Array, row: int) -> str:
    value = (cells[row].cast(pa.string()) if pa.types.is_temporal(cells.type) else cells[row]).as_py()
    return f"{place(row)}: {name} is {'empty' if value in (None, '') else show(value)}"
