"""Reading relevance judgements (qrels) and runs in the field's usual formats, and writing judgements."""

import gzip
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import orjson

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.model import Labels, LabelSource
from evenhand_analysis.offline.unshrunk import ClickGrade
from evenhand_service.offline import Progress, silent, trec_lines, trec_tables
from evenhand_service.offline.entries import QRELS, RUN, Entries, Kind, Part
from evenhand_service.runtime.disk import write_atomically
from evenhand_service.tables import workbooks
from evenhand_service.tables.frames import Frame
from evenhand_service.tables.options import ReadOptions, checked
from evenhand_service.tables.reader import expand
from evenhand_service.tables.streams import open_text, reading, suffix

File = str | os.PathLike[str]
Data = File | Frame | Mapping[Any, Any]
"""A file or a glob, a data frame, or documents by topic."""
ByTopic = dict[str, dict[str, float]]
"""A grade or a score, by topic and then by document."""

_BINARY_SUFFIXES = (".parquet", ".pq", *workbooks.SUFFIXES)
_TABLE_SUFFIXES = (".csv", ".jsonl", ".ndjson", ".json")
_MARKS: dict[LabelSource, str] = {"model": "model-labelled", "clicks": "click-labelled"}
_NESTED = re.compile(r'\{\s*"(\\.|[^"\\])*"\s*:\s*[{\[]')
_WORDS = re.compile(r"\D*[,;\t|]\D*")
_UNSAFE = re.compile(r"^[#\"]|[\s\0]")


@dataclass(frozen=True)
class Qrels:
    grades: ByTopic
    labels: Labels | None
    """How the grades were made, if the file says."""


def read_qrels(data: Data, options: ReadOptions | None = None, progress: Progress = silent) -> Qrels:
    entries, labels = read_entries(data, QRELS, options, progress)
    grades: ByTopic = {topic: {} for topic in entries.topic_names}
    values = entries.values.tolist()
    for row in np.flatnonzero(entries.errors.any(axis=1)):
        values[row] = ClickGrade.of(values[row], *entries.errors[row].tolist())
    rows = entries.topics.tolist(), entries.documents.to_pylist(), values
    for topic, document, grade in zip(*rows, strict=True):
        grades[entries.topic_names[topic]][document] = grade
    return Qrels(grades, labels)


def read_run(
    data: Data, depth: int | None = None, options: ReadOptions | None = None, progress: Progress = silent
) -> dict[str, list[str]]:
    """Each topic's first `depth` documents, or all of them, best first."""
    entries, _ = read_entries(data, RUN, options, progress)
    rows, _ = entries.ranked(depth=depth)
    ranked: dict[str, list[str]] = {topic: [] for topic in entries.topic_names}
    documents = entries.names(rows).to_pylist()
    for topic, document in zip(entries.topics[rows].tolist(), documents, strict=True):
        ranked[entries.topic_names[topic]].append(document)
    return ranked


def read_entries(
    data: Data, kind: Kind, options: ReadOptions | None = None, progress: Progress = silent
) -> tuple[Entries, Labels | None]:
    options, name = checked(options), "the run" if kind is RUN else "the qrels"
    if isinstance(data, Frame):
        return Entries(name, kind, trec_tables.read_table(data, kind, options)), None
    if isinstance(data, Mapping):
        return Entries(name, kind, trec_tables.read_nested(name, data, kind)), None
    comments: list[str] = []

    def parts(paths: list[Path]) -> Iterator[Part]:
        for path in paths:
            progress(f"Reading {path.name}", None)
            with reading(path):
                yield from _read_file(path, kind, options, progress, comments)

    return Entries(os.fspath(data), kind, parts(expand(data))), _labels(comments)


def _read_file(
    path: Path, kind: Kind, options: ReadOptions, progress: Progress, comments: list[str]
) -> Iterable[Part]:
    """The content decides the format of text, as tools name the same format .txt, .tsv, .trec or .run."""
    if suffix(path) in _BINARY_SUFFIXES:
        return trec_tables.read_table(path, kind, options)
    with open_text(path, options) as text:
        start = text.read(4096).lstrip()
    if _NESTED.match(start) and (content := _whole_json(path, options)) and trec_tables.is_nested(content):
        return trec_tables.read_nested(str(path), content, kind)
    if start.startswith(("{", "[")) and suffix(path) in _TABLE_SUFFIXES:
        return trec_tables.read_table(path, kind, options)
    head = trec_lines.head(path, options)
    comments += head.comments
    others = [line for line in head.lines if not trec_lines.layout_of(line, kind, options)]
    if header := next(filter(trec_tables.is_header, others), None):
        if not options["delimiter"] and not set(header) & set(",;\t|"):
            options = options | {"delimiter": " "}
        return trec_tables.read_table(path, kind, options)
    # A header that names other columns gets the table's error, which lists them.
    if head.lines and suffix(path) in (*_TABLE_SUFFIXES, ".tsv") and _WORDS.fullmatch(head.lines[0]):
        return trec_tables.read_table(path, kind, options)
    return trec_lines.read(path, kind, head, options, progress)


def _whole_json(path: Path, options: ReadOptions) -> Any:
    """None for JSON lines."""
    with open_text(path, options) as text:
        try:
            return orjson.loads(text.read())
        except orjson.JSONDecodeError as error:
            if "after document" in error.msg:
                return None
            raise InvalidInput(
                f"{path}, line {error.lineno}: this is not JSON ({error.msg}). JSON has no NaN or Infinity,"
                " and if the file is not UTF-8, give its --encoding."
            ) from None


def _labels(comments: list[str]) -> Labels | None:
    for comment in comments:
        mark, _, detail = comment.partition(":")
        for source in _MARKS:
            if mark == _MARKS[source]:
                return Labels(source=source, detail=detail.strip())
    return None


def check_output(file: File) -> None:
    """Refuses a name that `write_qrels` would refuse, before the work of making the grades."""
    ending = Path(Path(file).name.lower().removesuffix(".gz")).suffix
    if ending in (*_BINARY_SUFFIXES, *_TABLE_SUFFIXES, ".zip", ".zst", ".bz2", ".lz4"):
        raise InvalidInput(
            f"{file} ends in {ending}, but judgements are written as TREC lines. Name it .qrels or .txt."
        )


def _second_field(grade: float) -> str:
    return f"{grade.correction:.4f}/{grade.curve_error:.4f}" if isinstance(grade, ClickGrade) else "0"


def write_qrels(
    file: File, grades: Mapping[str, Mapping[str, float]], source: LabelSource, detail: str
) -> None:
    """Writes TREC lines under a comment that says how the grades were made, replacing the file whole."""
    check_output(file)
    comments = [f"{_MARKS[source]}: {' '.join(detail.split())}"]
    names = {name: name for topic, documents in grades.items() for name in (topic, *documents)}
    if any(map(_UNSAFE.search, names)):
        comments.append(trec_lines.PERCENT_ENCODED)
        names = {name: _UNSAFE.sub(lambda m: quote(m[0]), name.replace("%", "%25")) for name in names}
    if any(isinstance(grade, ClickGrade) for documents in grades.values() for grade in documents.values()):
        comments.append(trec_lines.WITH_ERRORS)
    values = {grade for documents in grades.values() for grade in documents.values()}
    written = {grade: np.format_float_positional(float(grade), trim="-") for grade in values}
    gap = "\t" if suffix(Path(file)) == ".tsv" else " "
    lines = [f"# {comment}\n" for comment in comments]
    for topic, documents in grades.items():
        lines += (
            f"{names[topic]}{gap}{_second_field(grade)}{gap}{names[name]}{gap}{written[grade]}\n"
            for name, grade in documents.items()
        )
    content = "".join(lines).encode()
    write_atomically(Path(file), gzip.compress(content, 6) if Path(file).suffix.lower() == ".gz" else content)
