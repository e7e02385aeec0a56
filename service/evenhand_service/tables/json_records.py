"""Reading JSON with DuckDB: an array of objects, or objects one after another, as in JSON lines."""

import functools
import json
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand_service.tables.source import Cells, without_empty
from evenhand_service.tables.streams import NOT_UTF8, LocalFile

if TYPE_CHECKING:
    import duckdb

MAX_RECORD_BYTES = 16 << 20
MAX_DEPTH = 1024
"""It is orjson's, which later reads some nested values."""
_BATCH_ROWS = 20_000
_OBJECTS = "Give an array of objects, or one object a line."


class JsonRecords:
    """The columns are the keys of the first rows, or with `every_key` of all, which takes a second pass."""

    point_is_decimal = text_is_exact = True
    share_read: float | None = None
    sheet: str | None = None
    typed: Collection[str] = ()
    """The columns to give as JSON, in which 7 differs from "7". The others are text."""
    id_positions: Collection[int] = ()
    """The columns in which a float too long to be exact is refused. As text, 1e17 is the same as "1e17"."""

    def __init__(self, file: LocalFile, every_key: bool = False) -> None:
        self.path, self.place, self._file = file.path, str(file.path), _plain(file)
        with self._file.text() as text:
            start = text.read(MAX_RECORD_BYTES).lstrip()
        if not start:
            raise InvalidInput(f"{self.path} is empty. {_OBJECTS}")
        self._is_array = start.startswith("[")
        self._is_lines = bool(re.match(r"\{[^\r\n]*\}[ \t]*([\r\n]|$)", start))
        keys = (pc.list_flatten(each.columns[0]) for each in self._select(["json_keys(json)"]))
        names = (each.unique().to_pylist() for each in islice(keys, None if every_key else 1))
        self.names = list({name: None for each in names for name in each})

    def read(self, positions: Sequence[int], unchecked: Sequence[int] = ()) -> Iterator[Cells]:
        names = [self.names[i] for i in (*positions, *unchecked)]
        pointers = [
            "'/" + name.replace("~", "~0").replace("/", "~1").replace("'", "''") + "'" for name in names
        ]
        ids = [(place, names[place - 1]) for place, i in enumerate(positions, 1) if i in self.id_positions]
        texts = f"json_extract_string(json, [{', '.join(pointers)}]::VARCHAR[])"
        values = f"json_extract(json, [{', '.join(pointers)}]::VARCHAR[])"
        # JSON has one kind of number, so 7.0 is 7, unless it may have lost digits.
        # DuckDB works out each distinct expression once.
        columns = [
            f"nullif({values}[{place}]::VARCHAR, 'null')"
            if name in self.typed
            else f"if(ends_with({texts}[{place}], '.0') AND json_type(json, {pointer}) = 'DOUBLE'"
            f" AND abs(try_cast({texts}[{place}] AS DOUBLE)) < {2**53},"
            f" left({texts}[{place}], -2), {texts}[{place}])"
            for place, (name, pointer) in enumerate(zip(names, pointers, strict=True), 1)
        ]
        columns += [
            f"if(abs(try_cast({texts}[{place}] AS DOUBLE)) >= {2**53},"
            f" regexp_matches({values}[{place}]::VARCHAR, '^-?[0-9]+[.eE]'), false)"
            for place, _ in ids
        ]
        for cells in self._select(columns):
            for (_, name), is_long_float in zip(ids, cells.columns[len(names) :], strict=True):
                if (row := pc.index(is_long_float, True).as_py()) >= 0:
                    raise InvalidInput(
                        f"{cells.place(row)}: {name} is a number that has lost digits. Write it as a string."
                    )
            typed = zip(names, cells.columns[: len(names)], strict=True)
            found = [
                each.cast(pa.json_()) if name in self.typed else without_empty(each) for name, each in typed
            ]
            yield Cells(found, cells.place)
        if self._is_array:
            self._require_end()

    def _select(self, columns: Sequence[str]) -> Iterator[Cells]:
        import duckdb

        # By its descriptor, since DuckDB takes a name for a glob.
        with self._file.location.open("rb") as file, _database().cursor() as cursor:
            query = (
                f"SELECT starts_with(json, '{{'), if(strlen(json) > {MAX_DEPTH}, json, NULL),"
                f" {', '.join(columns)} FROM read_json_objects('/dev/fd/{file.fileno()}',"
                f" format = '{'array' if self._is_array else 'unstructured'}',"
                f" compression = '{self._file.compression or 'uncompressed'}',"
                f" maximum_object_size = {MAX_RECORD_BYTES})"
            )
            start = 0
            try:
                for batch in cursor.sql(query).to_arrow_reader(_BATCH_ROWS):
                    is_object, long, *found = batch.columns
                    cells = Cells(found, partial(self._place, start))
                    _check(cells, is_object, long)
                    yield cells
                    start += batch.num_rows
            except (duckdb.Error, OSError, pa.ArrowException) as error:
                raise self._refusal(str(error)) from None

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._file.text() as text:
            yield from ((number, line) for number, line in enumerate(text, 1) if not line.isspace())

    def _place(self, start: int, row: int) -> str:
        if self._is_lines and (found := next(islice(self._lines(), start + row, None), None)):
            return f"{self.path}, line {found[0]}"
        return f"{self.path}, record {start + row + 1}"

    def _refusal(self, error: str) -> InvalidInput:
        """DuckDB's errors count records, and only roughly, so the line at fault is found again."""
        if "maximum_object_size" in error:
            return InvalidInput(f"{self.path} has a record of over {MAX_RECORD_BYTES >> 20} MB. {_OBJECTS}")
        if "UTF-" in error:
            return InvalidInput(f"{self.path} {NOT_UTF8}.")
        with self._file.text() as text:
            whole = text.read(MAX_RECORD_BYTES)
        documents = self._lines() if self._is_lines else [(1, whole)] * (len(whole) < MAX_RECORD_BYTES)
        for first_line, document in documents:
            try:
                json.loads(document.rstrip())
            except json.JSONDecodeError as own:
                if self._is_lines or own.msg != "Extra data":
                    place = f"{self.path}, line {first_line + own.lineno - 1}"
                    return InvalidInput(f"{place}: this is not JSON ({own.msg}). {_OBJECTS}")
            except (RecursionError, ValueError):
                break
        if found := re.search(r"record/value (\d+): ([^.]*)", error):
            where = f"near record {max(1, int(found[1]) - 1)}"
            return InvalidInput(f"{self.path}, {where}: this is not JSON ({found[2]}). {_OBJECTS}")
        reason = re.sub(r'"?/dev/fd/\d+"?', self.path.name, error).splitlines()[0][:200]
        return InvalidInput(f"{self.path} cannot be read as JSON: {reason}")

    def _require_end(self) -> None:
        """DuckDB accepts an array that was cut off after a comma."""
        with self._file.bytes() as stream:
            blocks = (block.rstrip() for block in iter(partial(stream.read, 1 << 20), b""))
            if not deque(filter(None, blocks), maxlen=1)[0].endswith(b"]"):
                raise InvalidInput(f"{self.path} is cut off: its array does not close.")


def as_json(values: list[Any]) -> pa.Array:
    return pa.array([None if each is None else orjson.dumps(each).decode() for each in values], pa.json_())


def _check(cells: Cells, is_object: pa.Array, long: pa.Array) -> None:
    if is_object.false_count:
        raise InvalidInput(f"{cells.place(pc.index(is_object, False).as_py())} is not an object. {_OBJECTS}")
    if long.null_count == len(long):
        return
    brackets = pc.add(pc.count_substring(long, "["), pc.count_substring(long, "{"))
    for row in pc.indices_nonzero(pc.greater(brackets, MAX_DEPTH)).to_pylist():
        try:
            orjson.loads(long[row].as_py())
        except orjson.JSONDecodeError as error:
            if re.search("depth|recursion", error.msg):
                raise InvalidInput(f"{cells.place(row)} is nested over {MAX_DEPTH:,} deep.") from None


def _plain(file: LocalFile) -> LocalFile:
    """The file, or a copy that DuckDB can read: with no byte-order mark, and gzipped if at all."""
    with file.bytes() as stream:
        marked = stream.read(3) == b"\xef\xbb\xbf"
    return file.in_utf8("utf-8-sig") if marked or file.compression not in (None, "gzip") else file


@functools.cache
def _database() -> "duckdb.DuckDBPyConnection":
    import duckdb

    offline = dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False)
    return duckdb.connect(config={**offline, "enable_external_file_cache": False, "threads": 1})
