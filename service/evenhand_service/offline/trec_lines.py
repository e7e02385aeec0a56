"""Reading runs and judgements that have no header: TREC's, MS MARCO's and their relatives."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Floats, Ints, run_starts
from evenhand_analysis.offline.ranking_metrics import numbered
from evenhand_service.offline import Progress
from evenhand_service.offline.entries import QRELS, RUN, Kind, Part, encode, text_ids
from evenhand_service.tables.numbers import Numbers
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.source import as_numpy
from evenhand_service.tables.streams import open_text

PERCENT_ENCODED = "ids: percent-encoded"
"""The comment above a file whose ids would otherwise hold spaces."""
_BLOCK_CHARACTERS = 1 << 20
_HEAD_LINES = 100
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


class Head(NamedTuple):
    comments: list[str]
    lines: list[str]
    """The first few that are neither empty nor comments."""


def head(path: Path, options: ReadOptions) -> Head:
    comments = []

    def lines() -> Iterator[str]:
        for _, block in _blocks(path, options, 1 << 14):
            for line in filter(None, map(str.strip, block.split("\n"))):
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


def read(path: Path, kind: Kind, first: Head, options: ReadOptions, progress: Progress) -> list[Part]:
    usual = Layout(None, len(kind.line.split()))
    layout = (layout_of(first.lines[0], kind, options) if first.lines else None) or usual
    # ColBERT's runs have four fields, as judgements do, but their second is the document.
    if kind is RUN and layout.width == 4 and all(_has_iteration(line) for line in first.lines):
        layout = usual
    document, value = _FIELDS[kind][layout.width]
    numbers, parts, count = Numbers(point_is_decimal=layout.delimiter != ";"), [], 0
    for start, block in _blocks(path, options, _BLOCK_CHARACTERS):
        lines, line_numbers = _lines(block, start)
        place = partial(_place, path, line_numbers)
        fields = _split(lines, layout, spaces=" " in block)
        bounds = as_numpy(fields.offsets)
        if (wrong := np.minimum(np.diff(bounds), _TAGGED) != layout.width).any():
            row = int(wrong.argmax())
            raise InvalidInput(f"{place(row)}: {_misfit(lines[row].as_py(), kind, layout, usual)}")
        columns = [fields.values.take(bounds[:-1] + field) for field in (0, document, value)]
        if layout.delimiter:
            columns = [_filled(column, place) for column in columns]
        parts.append(Part(columns[0], columns[1], _values(columns[2], numbers, kind, place), place))
        progress(f"Reading {path.name}: {(count := count + len(lines)):,} lines", None)
    encoded = PERCENT_ENCODED in first.comments
    topics, documents = (_ids(parts, field, encoded) for field in (0, 1))
    sign = -1 if kind is RUN and layout.width == 3 and _holds_ranks(path, parts) else 1
    return [Part(t, d, sign * p.values, p.place) for t, d, p in zip(topics, documents, parts, strict=True)]


def _blocks(path: Path, options: ReadOptions, size: int) -> Iterator[tuple[int, str]]:
    """Whole lines, and the number of the first."""
    start = 1
    with open_text(path, options) as text:
        text.reconfigure(newline=None)
        while block := text.read(size) + text.readline():
            if ("\0" in block or not block.isascii()) and (bad := re.search("[\0\udc80-\udcff]", block)):
                line = start + block.count("\n", 0, bad.start())
                raise InvalidInput(
                    f"{path}, line {line}: this is not UTF-8 text. Give its --encoding, such as utf-16 or"
                    " cp1252, or end the file's name in .gz if it is gzipped."
                )
            yield start, block
            start += block.count("\n")


def _lines(block: str, start: int) -> tuple[pa.Array, Ints]:
    lines = pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").flatten()
    lines = pc.utf8_trim_whitespace(lines) if not block.isascii() else pc.ascii_trim_whitespace(lines)
    kept = as_numpy(pc.binary_length(lines)) > 0
    if "#" in block:
        kept &= as_numpy(pc.starts_with(lines, "#").cast(pa.uint8())) == 0
    return lines if kept.all() else lines.filter(kept), (start + np.flatnonzero(kept)).astype(np.int32)


def _split(lines: pa.Array, layout: Layout, spaces: bool) -> pa.ListArray:
    if not layout.delimiter:
        return pc.ascii_split_whitespace(lines)
    fields = pc.split_pattern(lines, layout.delimiter)
    if layout.delimiter == "\t" and spaces:
        fits = pc.equal(pc.list_value_length(fields), layout.width)
        return pc.if_else(fits, fields, pc.ascii_split_whitespace(lines)) if fits.false_count else fields
    return fields


def _filled(cells: pa.Array, place: Callable[[int], str]) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    if (empty := as_numpy(pc.binary_length(cells)) == 0).any():
        raise InvalidInput(f"{place(int(empty.argmax()))}: a field is empty. Fill it in, or remove the line.")
    return cells


def _values(cells: pa.Array, numbers: Numbers, kind: Kind, place: Callable[[int], str]) -> Floats:
    return numbers.parse(cells, lambda row: f"{place(row)}: the {kind.value} is {show(cells[row].as_py())}")


def _ids(parts: list[Part], field: int, percent_encoded: bool) -> list[pa.Array]:
    chunks = [(part.topics, part.documents)[field] for part in parts]
    if percent_encoded:
        chunks = [pa.array(map(unquote, chunk.to_pylist()), pa.string()) for chunk in chunks]
    return text_ids(chunks)


def _holds_ranks(path: Path, parts: list[Part]) -> bool:
    """Whether the third of three fields is a rank, as in MS MARCO's runs, or a score, as in Tevatron's."""
    values = np.concatenate([part.values for part in parts])
    if not ((values >= 0) & (values == np.floor(values))).all():
        return False
    topics = encode(part.topics for part in parts)[1]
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


def _misfit(line: str, kind: Kind, layout: Layout, usual: Layout) -> str:
    other = len(line.split()) >= _TAGGED if kind is QRELS else len(line.split()) == 4
    if layout.width != usual.width:
        return f"{show(line)} does not have {layout.width} fields, as the first line does. Mend or remove it."
    advice = (
        "Give the judgements first, and then the run."
        if other and _has_iteration(line)
        else f"Mend or remove it. A table needs a header that names topic, document and {kind.value}."
    )
    return f"{show(' '.join(line.split()))} is not `{kind.line}`. {advice}"


def _place(path: Path, line_numbers: Ints, row: int) -> str:
    return f"{path}, line {line_numbers[row]}"
