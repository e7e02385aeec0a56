"""Reading relevance judgements (qrels) and runs, from TREC files or from tables."""

import gzip
import math
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_service.offline import Progress
from evenhand_service.tables.reader import Table, expand

File = str | os.PathLike[str]
ByTopic = dict[str, dict[str, float]]
"""A grade or a score, by topic and then by document."""

MAX_GRADE = 1000
_TOPIC = ("topic", "query_id", "qid", "query")
_DOCUMENT = ("document", "doc_id", "docid", "docno", "doc", "corpus_id", "item")
_BINARY_SUFFIXES = (".parquet", ".pq", ".xlsx", ".xls", ".ods")
_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")

# A topic, a document, a value, and a line or row number, which a `_Place` formats for an error.
_Entry = tuple[str, str, float, int]
_Place = Callable[[int], str]


@dataclass(frozen=True)
class Kind:
    line: str
    widths: range
    value_field: int
    columns: tuple[str, ...]
    accepts: Callable[[float], bool]
    rule: str


QRELS = Kind(
    line="topic 0 document grade",
    widths=range(4, 5),
    value_field=3,
    columns=("grade", "relevance", "rel", "label", "score"),
    accepts=lambda grade: abs(grade) <= MAX_GRADE,
    rule=f"Give a number from -{MAX_GRADE} to {MAX_GRADE}.",
)
# trec_eval ignores whatever follows a run's tag.
RUN = Kind(
    "topic Q0 document rank score tag", range(6, 10**6), 4, ("score",), math.isfinite, "Give a number."
)


def read(file: File, kind: Kind, progress: Progress) -> ByTopic:
    found: ByTopic = {}
    count = 0
    for path in expand(file):
        for entries, place in _table(path, kind) if _is_table(path, kind) else [_trec(path, kind)]:
            for topic, document, value, where in entries:
                documents = found.setdefault(topic, {})
                if not kind.accepts(value):
                    raise InvalidInput(f"{place(where)}: the {kind.columns[0]} is {value:g}. {kind.rule}")
                if document in documents:
                    raise InvalidInput(
                        f"{place(where)}: topic {show(topic)} has {show(document)} twice. Keep one."
                    )
                documents[document] = value
                if not (count := count + 1) % 50_000:
                    progress(f"Reading {path.name}: {count:,} lines", None)
    if not found:
        raise InvalidInput(f"{file} has no lines of the form `{kind.line}`.")
    return found


def _is_table(path: Path, kind: Kind) -> bool:
    """The suffix decides, unless the first line is a TREC line: MS MARCO names its TREC files .tsv."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _TEXT_SUFFIXES:
        return suffix in _BINARY_SUFFIXES
    with closing(_lines(path)) as lines:
        _, fields = next(lines, (0, []))
    return not _is_trec(fields, kind)


def _is_trec(fields: list[str], kind: Kind) -> bool:
    return len(fields) in kind.widths and fields[1] in ("0", "Q0")


def _lines(path: Path) -> Generator[tuple[int, list[str]], None, None]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise InvalidInput(f"{path}, line {number}: this is not text. Save the file as UTF-8.")
                if (fields := line.split()) and not fields[0].startswith("#"):
                    yield number, fields
    except UnicodeDecodeError:
        raise InvalidInput(
            f"{path} is not UTF-8. Save it so, or end its name in .gz if it is gzipped."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path} cannot be read: {error}.") from None


def _trec(path: Path, kind: Kind) -> tuple[Iterator[_Entry], _Place]:
    place = partial("{}, line {}".format, path)

    def entries() -> Iterator[_Entry]:
        for number, fields in _lines(path):
            if len(fields) not in kind.widths:
                advice = (
                    "Give the judgements first, and then the run."
                    if _is_trec(fields, RUN if kind is QRELS else QRELS)
                    else "A table with a header needs a name ending in .csv, .tsv, .jsonl or .parquet."
                )
                raise InvalidInput(
                    f"{place(number)}: {show(' '.join(fields))} is not `{kind.line}`. {advice}"
                )
            try:
                value = float(text := fields[kind.value_field])
            except ValueError:
                raise InvalidInput(
                    f"{place(number)}: the {kind.columns[0]} is {show(text)}. {kind.rule}"
                ) from None
            yield fields[0], fields[2], value, number

    return entries(), place


def _table(path: Path, kind: Kind) -> Iterator[tuple[Iterator[_Entry], _Place]]:
    table = Table(path, expected=[*_TOPIC, *_DOCUMENT, *kind.columns])
    topic, document, value = (
        next(filter(table.has, names), names[0]) for names in (_TOPIC, _DOCUMENT, kind.columns)
    )
    for batch in table.batches(numbers=[value], texts=[topic, document]):
        topics, documents = (map(str.strip, batch.texts[name].to_pylist()) for name in (topic, document))
        yield (
            zip(topics, documents, batch.numbers[value].tolist(), range(batch.rows), strict=True),
            batch.place,
        )
