"""Reading runs and judgements from tables, and from the nested mappings of ranx, BEIR and pytrec_eval."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.offline.unshrunk import ClickGrade
from evenhand_service.offline.entries import RUN, Kind, Part
from evenhand_service.tables.frames import Frame
from evenhand_service.tables.ids import normal_form
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Table
from evenhand_service.tables.source import normalised_name

_TOPIC = ("topic", "query_id", "qid", "q_id", "query", "topic_id", "queryid", "user_id", "user")
_DOCUMENT = (
    *("document", "doc_id", "docid", "docno", "doc", "corpus_id", "item"),
    *("document_id", "item_id", "pid", "passage_id", "product_id"),
)
_RANK = ("rank", "position")


def is_header(line: str) -> bool:
    return _names_columns(re.split(r'[,;\t|"]', line) + line.split())


def _names_columns(cells: Sequence[str]) -> bool:
    names = set(map(normalised_name, cells))
    return not names.isdisjoint(_TOPIC) and not names.isdisjoint(_DOCUMENT)


def read_table(data: Path | Frame, kind: Kind, options: ReadOptions) -> Iterator[Part]:
    values = (*kind.columns, *_RANK) if kind is RUN else kind.columns
    table = Table(data, [*_TOPIC, *_DOCUMENT, *values], options)
    topic, document, value = (next(filter(table.has, each), each[0]) for each in (_TOPIC, _DOCUMENT, values))
    for batch in table.batches(numbers=[value], names=[topic, document]):
        topics, documents = (pc.utf8_trim_whitespace(batch.ids[name]) for name in (topic, document))
        yield Part(topics, documents, batch.numbers[value] * (-1 if value in _RANK else 1), batch.place)


def is_nested(content: object) -> bool:
    """A data frame saved as JSON is nested too, but by column."""
    return (
        isinstance(content, dict)
        and all(isinstance(each, dict | list) for each in content.values())
        and not _names_columns(list(content))
    )


def read_nested(name: str, content: Mapping[Any, Any], kind: Kind) -> Iterator[Part]:
    """A topic maps its documents to values, or lists them: a run's best first, or the relevant ones."""
    topics: list[Any] = []
    documents: list[Any] = []
    values: list[Any] = []
    for topic, held in content.items():
        if isinstance(held, str) or not isinstance(held, Mapping | Sequence):
            raise InvalidInput(f"{name}: topic {show(topic)} is {show(held)}. Give its documents.")
        if isinstance(held, Mapping):
            values += held.values()
        else:
            values += range(len(held), 0, -1) if kind is RUN else [1] * len(held)
        documents += held
        topics += [topic] * len(held)
    place = partial(_place, name, topics, documents)
    for cells, allowed, rule in (
        (documents, str | Real, "Give the document's id."),
        (values, Real, f"The {kind.value} must be a number."),
    ):
        if wrong := {each for each in set(map(type, cells)) if not issubclass(each, allowed)}:
            row = next(row for row, cell in enumerate(cells) if type(cell) in wrong)
            raise InvalidInput(f"{place(row)}: {show(cells[row])} cannot be used. {rule}")
    errors = None
    if kind is not RUN and ClickGrade in set(map(type, values)):
        errors = np.array(
            [(v.correction, v.curve_error) if isinstance(v, ClickGrade) else (0, 0) for v in values]
        )
    yield Part(_ids(topics), _ids(documents), np.array(values, dtype=np.float64), place, errors)


def _ids(names: list[Any]) -> pa.Array:
    """JSON's keys are always text, so the key "7.0" may well have been a number."""
    text = pc.utf8_trim_whitespace(pa.array(map(str, names), pa.string()))
    return normal_form(text)


def _place(name: str, topics: list[Any], documents: list[Any], row: int) -> str:
    return f"{name}, topic {show(topics[row])}, document {show(documents[row])}"
