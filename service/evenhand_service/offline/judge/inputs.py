"""Reading what a judge is asked about: the runs' top results, and the texts of queries and documents."""

import csv
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.formatting import count, listed
from evenhand_service.offline import Progress, trec
from evenhand_service.tables import streams
from evenhand_service.tables.ids import normal_form
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Files, Table, expand
from evenhand_service.tables.source import BATCH_ROWS, normalised_name

MAX_DEPTH = 1000


@dataclass(frozen=True)
class Kind:
    noun: str
    ids: tuple[str, ...]
    texts: tuple[tuple[str, ...], ...]
    """The text joins the first column that the table has from each group."""
    advice: str = ""


QUERIES = Kind(
    "query",
    ("topic", "query_id", "qid", "_id", "id", "query"),
    (("text", "query", "question", "title"),),
)
DOCUMENTS = Kind(
    "document",
    (
        "doc_id",
        "docid",
        "docno",
        "corpus_id",
        "document_id",
        "item_id",
        "_id",
        "id",
        "pid",
        "document",
        "item",
    ),
    (("title", "name"), ("text", "body", "contents", "content", "passage", "abstract", "description")),
    " Or name the columns with --field.",
)


def top_results(run: trec.File, depth: int, progress: Progress, reading: ReadOptions) -> dict[str, list[str]]:
    """Each topic's first documents, in the order in which `offline score` ranks them."""
    if not 1 <= depth <= MAX_DEPTH:
        raise InvalidInput(f"--depth is {depth}. Give 1 to {MAX_DEPTH:,}.")
    return trec.read_run(run, depth, reading, progress)


class TextReader:
    """Keeps only the texts that are wanted, cuts long ones, and notes what it cut or could not find."""

    def __init__(self, max_characters: int, progress: Progress, reading: ReadOptions) -> None:
        self._limit, self._progress, self._reading = max_characters, progress, reading
        self._notes: list[str] = []
        self._cut = 0

    @property
    def notes(self) -> list[str]:
        cut = f"Cut to --max-characters, {self._limit:,}: {count(self._cut, 'text')}."
        return [*dict.fromkeys(self._notes), *([cut] if self._cut else [])]

    def cut(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text)
        self._cut += len(text) > self._limit
        return text[: self._limit]

    def read(
        self, files: Files, kind: Kind, wanted: Collection[str], fields: Sequence[str] = ()
    ) -> dict[str, str]:
        found: dict[str, str] = {}
        paths, other = expand(files), ""
        for path in paths:
            for row, (name, text) in enumerate(self._rows(path, kind, fields), 1):
                other = other or name
                if text and name in wanted and found.setdefault(name, text) != text:
                    raise InvalidInput(f"{path} gives {kind.noun} {show(name)} a second text. Keep one.")
                if not row % 50_000:
                    self._progress(f"Reading {path.name}: {row:,} rows", None)
        if absent := [name for name in wanted if name not in found]:
            if not found:
                raise InvalidInput(
                    f"{paths[0]} has no text for any {kind.noun} of the runs: they have {show(min(absent))},"
                    f" and it has {show(other)}."
                )
            self._notes.append(
                f"{paths[0]} has no text for {len(absent):,} of the runs' {kind.noun} ids, such as"
                f" {show(min(absent))}. They are not judged."
            )
        return {name: self.cut(text) for name, text in found.items()}

    def _rows(self, path: Path, kind: Kind, fields: Sequence[str]) -> Iterator[tuple[str, str]]:
        if not fields and self._lacks_header(path, kind):
            lines = self._tab_separated(path)
            while rows := list(islice(lines, BATCH_ROWS)):
                names, texts = zip(*rows, strict=True)
                yield from zip(normal_form(pa.array(names)).to_pylist(), texts, strict=True)
            return
        table = Table(
            path, [*kind.ids, *fields, *(name for group in kind.texts for name in group)], self._reading
        )
        key = next(filter(table.has, kind.ids), None)
        columns = list(fields) or [
            name for group in kind.texts if (name := next(filter(table.has, group), ""))
        ]
        if not key or not columns:
            usual = ", ".join(kind.texts[-1] if key else kind.ids)
            raise InvalidInput(
                f"{path} has no column for a {kind.noun}'s {'text' if key else 'id'}. Its header names"
                f" {', '.join(map(show, table.columns[:30]))}. Name one of them: {usual}."
                + (kind.advice if key else "")
            )
        if kind is DOCUMENTS:
            self._notes.append(f"The judge is shown each document's {listed(columns)}.")
        for batch in table.batches(names=[key], texts=columns, may_be_empty=set(columns) - {key}):
            labels = [f"{name}: " if len(fields) > 1 else "" for name in columns]
            cells = (batch.texts[name].to_pylist() for name in columns)
            for name, *row in zip(batch.ids[key].to_pylist(), *cells, strict=True):
                parts = (label + cell.strip() for label, cell in zip(labels, row, strict=True) if cell)
                yield name.strip(), "\n".join(parts).strip()

    def _lacks_header(self, path: Path, kind: Kind) -> bool:
        """MS MARCO's files have lines of an id, a tab and a text, with no header or quoting."""
        if streams.suffix(path) not in (".tsv", ".txt"):
            return False
        with streams.reading(path), streams.open_text(path, self._reading) as lines:
            first = [line.rstrip().split("\t") for line in islice(lines, 10)]
        names = {normalised_name(cell.strip('"')) for cells in first for cell in cells}
        return bool(first) and len(first[0]) == 2 and not names & {*kind.ids, *kind.texts[-1]}

    def _tab_separated(self, path: Path) -> Iterator[tuple[str, str]]:
        with streams.reading(path), streams.open_text(path, self._reading) as lines:
            for number, line in enumerate(lines, 1):
                name, tab, text = _valid(line, path, number).partition("\t")
                if not tab and line.strip():
                    raise InvalidInput(f"{path}, line {number}: give an id, a tab and the text.")
                if name.startswith('"'):
                    # A text may begin with a quotation, so only a quoted id shows that the cells are quoted.
                    name, text, *_ = *next(csv.reader([line.rstrip()], delimiter="\t")), ""
                yield name.strip(), text.strip()


def read_prompt(file: trec.File, reading: ReadOptions) -> str:
    path = expand(file)[0]
    with streams.reading(path), streams.open_text(path, reading) as lines:
        return "".join(_valid(line, path, number) for number, line in enumerate(lines, 1))


def _valid(line: str, path: Path, number: int) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{path}, line {number}: this {streams.NOT_UTF8}.") from None
    return line
