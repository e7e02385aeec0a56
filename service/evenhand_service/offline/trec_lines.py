"""Reading runs and judgements that have no header: TREC's, MS MARCO's and their relatives."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Floats, Ints, run_starts
from evenhand_analysis.offline.ranking_metrics import numbered
from evenhand_service.offline import Progress
from evenhand_service.offline.entries import QRELS, RUN, Kind, Part, as_arrow
from evenhand_service.tables.ids import parse_names
from evenhand_service.tables.numbers import Numbers
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.source import Describe, as_numpy
from evenhand_service.tables.streams import NOT_UTF8, open_text

PERCENT_ENCODED = "ids: percent-encoded"
"""The comment above a file whose ids would otherwise hold spaces."""
WITH_ERRORS = "second field: correction/curve error"
"""The comment above a file whose click labels carry their errors, in the field that other tools ignore."""
_ERRORS = r"^-?\d{1,15}(\.\d+)?/-?\d{1,15}(\.\d+)?$"
_BLOCK_CHARACTERS = 1 << 21
_HEAD_LINES = 100
_NEWLINE = ord("\n")
_TAGGED = 6
"""trec_eval ignores whatever follows a run's tag, so any longer line is read as this many fields."""
_FIELDS = {
    QRELS: {4: (2, 3), 3: (1, 2)},
    RUN: {_TAGGED: (2, 4), 5: (2, 4), 4: (1, 3), 3: (1, 2)},
}
"""By the number of fields, which of them hold the document and the value. The topic is the first."""
_NUMBER = re.compile(r"[+-]?([\d.,]+(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)


class Layout(NamedTuple):
    delimiter: str | None
    """None for any white space."""
    width: int


class _Block(NamedTuple):
    """Whole lines of a file."""

    path: Path
    text: str
    data: NDArray[np.uint8]
    lines: range


class _Fields(NamedTuple):
    columns: list[pa.Array]
    line_numbers: range | Ints


class Head(NamedTuple):
    comments: list[str]
    lines: list[str]
    """The first few that are neither empty nor comments."""


def head(path: Path, options: ReadOptions) -> Head:
    comments = []

    def lines() -> Iterator[str]:
        for block in _blocks(path, options, 1 << 14):
            for line in filter(None, map(str.strip, block.text.split("\n"))):
                if line.startswith("#"):
                    comments.append(line[1:].strip())
                else:
                    yield line

    return Head(comments, list(islice(lines(), _HEAD_LINES)))


def layout_of(line: str, kind: Kind, options: ReadOptions) -> Layout | None:
    """How a line splits into the fields of this kind of file, if it does. Tabs let an id hold spaces."""
    given = options["delimiter"]
    for delimiter in [given] if given not in (None, " ") else ["\t", None, ",", ";"]:
        fields = line.split(delimiter)
        if (width := min(len(fields), _TAGGED)) in _FIELDS[kind] and not fields[0].startswith('"'):
            # A TREC line may mix tabs with spaces.
            mixed = delimiter == "\t" and len(fields) < len(line.split()) and line.split()[1] in ("0", "Q0")
            if not mixed and _NUMBER.fullmatch(fields[_FIELDS[kind][width][1]].strip()):
                return Layout(delimiter, width)
    return None


def read(path: Path, kind: Kind, first: Head, options: ReadOptions, progress: Progress) -> Iterable[Part]:
    layouts = Counter(filter(None, (layout_of(line, kind, options) for line in first.lines)))
    layout = max(layouts, key=layouts.__getitem__, default=_usual(kind))
    # ColBERT's runs have four fields, as judgements do, but their second is the document.
    if kind is RUN and layout.width == 4 and all(_has_iteration(line) for line in first.lines):
        layout = _usual(kind)
    parts: Iterable[Part] = _parts(path, kind, layout, first.comments, options, progress)
    if kind is RUN and layout.width == 3 and _holds_ranks(path, parts := list(parts)):
        return [part._replace(values=-part.values) for part in parts]
    return parts


def _parts(
    path: Path, kind: Kind, layout: Layout, comments: list[str], options: ReadOptions, progress: Progress
) -> Iterator[Part]:
    wanted, numbers = (0, *_FIELDS[kind][layout.width]), Numbers(layout.delimiter != ";", options["decimal"])
    encoded = PERCENT_ENCODED in comments
    second = [1] if kind is QRELS and layout.width == 4 and WITH_ERRORS in comments else []
    for block in _blocks(path, options, _BLOCK_CHARACTERS):
        chosen = *wanted, *second
        fields = _regular_fields(block, layout, chosen) or _any_fields(block, layout, chosen, kind)
        (topics, documents, values), place = fields.columns[:3], partial(_place, path, fields.line_numbers)
        scores = numbers.parse(values, partial(_describe, place, kind.value, values))
        topics, documents = (
            _ids(cells, partial(_describe, place, name, cells), encoded)
            for name, cells in (("topic", topics), ("document", documents))
        )
        yield Part(topics, documents, scores, place, _errors(fields.columns[3], place) if second else None)
        progress(f"Reading {path.name}: {block.lines[-1]:,} lines", None)


def _errors(cells: pa.Array, place: Callable[[int], str]) -> Floats:
    """A label of another kind has 0 in this field, and no error."""
    pairs = pc.replace_substring_regex(cells, "^Q?0$", "0/0")
    if (row := pc.index(pc.match_substring_regex(pairs, _ERRORS), False).as_py()) >= 0:
        raise InvalidInput(
            f"{_describe(place, 'second field', cells, row)}. Give 0, or two numbers, as in -0.2/0.01."
        )
    return as_numpy(pc.split_pattern(pairs, "/").flatten().cast(pa.float64())).reshape(-1, 2)


def _blocks(path: Path, options: ReadOptions, size: int) -> Iterator[_Block]:
    start = 1
    with open_text(path, options) as file:
        file.reconfigure(newline=None)
        while text := file.read(size) + file.readline():
            if ("\0" in text or not text.isascii()) and (bad := re.search("[\0\udc80-\udcff]", text)):
                line = start + text.count("\n", 0, bad.start())
                raise InvalidInput(
                    f"{path}, line {line}: this {NOT_UTF8}. If it is gzipped, end its name in .gz."
                )
            text += "" if text.endswith("\n") else "\n"
            data = np.frombuffer(text.encode(), np.uint8)
            lines = range(start, start := start + int(np.count_nonzero(data == _NEWLINE)))
            yield _Block(path, text, data, lines)


def _regular_fields(block: _Block, layout: Layout, wanted: Sequence[int]) -> _Fields | None:
    """Slices lines that have one space or tab between fields and no comment, three times as fast."""
    data, width, spaced = block.data, layout.width, layout.delimiter in (None, "\t")
    if (
        not (spaced and block.text.isascii())
        or (is_gap := data <= ord(" "))[0]
        or (is_gap[1:] & is_gap[:-1]).any()
    ):
        return None
    gaps = np.flatnonzero(is_gap)
    if len(gaps) != width * len(block.lines) or (data[ends := gaps[width - 1 :: width]] != _NEWLINE).any():
        return None
    starts = np.append(0, ends[:-1] + 1)
    if (data[starts] == ord("#")).any():
        return None
    columns, every_other = [], as_arrow(np.arange(0, 2 * len(starts), 2))
    for field in wanted:
        bounds = np.empty(2 * len(starts), np.int32)
        bounds[::2], bounds[1::2] = gaps[field - 1 :: width] + 1 if field else starts, gaps[field::width]
        columns.append(_slices(data, bounds).take(every_other))
    return _Fields(columns, block.lines)


def _any_fields(block: _Block, layout: Layout, wanted: Sequence[int], kind: Kind) -> _Fields:
    lines = _slices(block.data, np.append(0, np.flatnonzero(block.data == _NEWLINE) + 1).astype(np.int32))
    lines = pc.utf8_trim_whitespace(lines)
    is_comment = as_numpy(pc.starts_with(lines, "#").cast(pa.int8()))
    kept = np.flatnonzero((as_numpy(pc.binary_length(lines)) > 0) & (is_comment == 0))
    lines, line_numbers = lines.take(as_arrow(kept)), block.lines[0] + kept
    fields = _split(lines, layout)
    bounds = as_numpy(fields.offsets)
    if (wrong := np.minimum(np.diff(bounds), _TAGGED) != layout.width).any():
        row = int(wrong.argmax())
        raise InvalidInput(
            f"{_place(block.path, line_numbers, row)}: {_misfit(lines[row].as_py(), kind, layout)}"
        )
    columns = [pc.utf8_trim_whitespace(fields.values.take(as_arrow(bounds[:-1] + field))) for field in wanted]
    if (empty := np.min([as_numpy(pc.binary_length(cells)) for cells in columns], axis=0) == 0).any():
        place = _place(block.path, line_numbers, int(empty.argmax()))
        raise InvalidInput(f"{place}: a field is empty. Fill it in, or remove the line.")
    return _Fields(columns, line_numbers)


def _slices(data: NDArray[np.uint8], bounds: Ints) -> pa.Array:
    return pa.StringArray.from_buffers(len(bounds) - 1, pa.py_buffer(bounds), pa.py_buffer(data))


def _split(lines: pa.Array, layout: Layout) -> pa.ListArray:
    if not layout.delimiter:
        return pc.ascii_split_whitespace(lines)
    fields = pc.split_pattern(lines, layout.delimiter)
    fits = np.diff(as_numpy(fields.offsets)) == layout.width
    if layout.delimiter == "\t" and not fits.all():
        return pc.if_else(fits, fields, pc.ascii_split_whitespace(lines))
    return fields


def _ids(cells: pa.Array, describe: Describe, percent_encoded: bool) -> pa.Array:
    if percent_encoded and pc.match_substring(cells, "%").true_count:
        distinct = cells.dictionary_encode()
        cells = pa.array(map(unquote, distinct.dictionary.to_pylist())).take(distinct.indices)
    return parse_names(cells, describe)


def _holds_ranks(path: Path, parts: list[Part]) -> bool:
    """Whether the third of three fields is a rank, as in MS MARCO's runs, or a score, as in Tevatron's."""
    values = np.concatenate([part.values for part in parts])
    if not ((values >= 0) & (values == np.floor(values))).all():
        return False
    topics = as_numpy(pa.concat_arrays([part.topics for part in parts]).dictionary_encode().indices)
    order = np.argsort(topics, kind="stable")
    topics, values = topics[order], values[order]
    steps = np.diff(values)[topics[1:] == topics[:-1]]
    if (steps >= 0).all():
        return True
    ordered = values[np.lexsort((values, topics))]
    consecutive = ordered[run_starts(topics)].max() <= 1 and np.ptp(ordered - numbered(topics)) == 0
    if consecutive == (steps <= 0).all():
        raise InvalidInput(
            f"{path} does not show whether its third field is a rank or a score. Add a header that says"
            " which: topic, document, and rank or score."
        )
    return bool(consecutive)


def _has_iteration(line: str) -> bool:
    """Whether the second field is the one that TREC's files have and nothing uses."""
    return line.split()[1:2] in (["0"], ["Q0"])


def _usual(kind: Kind) -> Layout:
    return Layout(None, len(kind.line.split()))


def _misfit(line: str, kind: Kind, layout: Layout) -> str:
    if layout.width != _usual(kind).width:
        return f"{show(line)} does not have {layout.width} fields, as the other lines do. Mend or remove it."
    swapped = min(len(line.split()), _TAGGED) == _usual(RUN if kind is QRELS else QRELS).width
    advice = (
        "Give the judgements first, and then the run."
        if swapped and _has_iteration(line)
        else f"Mend or remove it. A table needs a header that names topic, document and {kind.value}."
    )
    return f"{show(' '.join(line.split()))} is not `{kind.line}`. {advice}"


def _place(path: Path, line_numbers: range | Ints, row: int) -> str:
    return f"{path}, line {line_numbers[row]}"


def _describe(place: Callable[[int], str], name: str, cells: pa.Array, row: int) -> str:
    return f"{place(row)}: the {name} is {show(cells[row].as_py())}"
