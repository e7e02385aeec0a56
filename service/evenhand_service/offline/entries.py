"""The rows of a run or of judgements, as columns: a topic, a document, and a score or a grade."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.offline.ranking_metrics import numbered
from evenhand_service.tables.ids import Ids
from evenhand_service.tables.keys import keys
from evenhand_service.tables.source import as_numpy

MAX_GRADE = 1000


@dataclass(frozen=True)
class Kind:
    line: str
    columns: tuple[str, ...]
    """The names of a table's column of values, in order of preference."""
    largest: float
    rule: str

    @property
    def value(self) -> str:
        return self.columns[0]


QRELS = Kind(
    "topic 0 document grade",
    ("grade", "relevance", "rel", "label", "score", "rating", "judgment", "judgement"),
    MAX_GRADE,
    f"Give a number from -{MAX_GRADE} to {MAX_GRADE}.",
)
RUN = Kind("topic Q0 document rank score tag", ("score", "prediction"), sys.float_info.max, "Give a number.")


class Part(NamedTuple):
    """Some rows of one file. A rank is held as a negative score."""

    topics: pa.Array
    documents: pa.Array
    values: Floats
    place: Callable[[int], str]


class Entries:
    def __init__(self, name: str, kind: Kind, given: Iterable[Part]) -> None:
        self.name = name
        if not (parts := [part for part in given if len(part.values)]):
            raise InvalidInput(f"{name} has no lines of the form `{kind.line}`.")
        self.topic_names, self.topics = encode(part.topics for part in parts)
        self.documents = pa.chunked_array([part.documents for part in parts])
        self.values: Floats = np.concatenate([part.values for part in parts])
        if not (usable := np.abs(self.values) <= kind.largest).all():
            row = int(usable.argmin())
            raise InvalidInput(f"{_place(parts, row)}: the {kind.value} is {self.values[row]:g}. {kind.rule}")
        if (twice := self._first_repeat()) is not None:
            topic, document = self.topic_names[self.topics[twice]], self.documents[twice].as_py()
            raise InvalidInput(
                f"{_place(parts, twice)}: topic {show(topic)} has {show(document)} twice. Keep one."
            )

    def ranked(self) -> tuple[Ints, Ints]:
        """The rows by topic and then by falling score, and their positions.

        A tie goes to the later name, as in trec_eval.
        """
        order: Ints = np.arange(len(self.values))
        topics, scores = self.topics, self.values
        same_topic = topics[1:] == topics[:-1]
        # Most runs are written in order, and sorting would take longer than reading them.
        if (topics[1:] < topics[:-1]).any() or (same_topic & (scores[1:] > scores[:-1])).any():
            order = np.argsort(-scores)
            order = order[np.argsort(topics.astype(np.min_scalar_type(topics.max()))[order], kind="stable")]
            topics, scores = topics[order], scores[order]
            same_topic = topics[1:] == topics[:-1]
        if (ties := same_topic & (scores[1:] == scores[:-1])).any():
            follows = np.append(False, ties)
            tied = np.flatnonzero(follows | np.append(ties, False))
            table = pa.table({"tie": np.cumsum(~follows[tied]), "name": self.documents.take(order[tied])})
            by_name = pc.sort_indices(table.combine_chunks(), [("tie", "ascending"), ("name", "descending")])
            order[tied] = order[tied[as_numpy(by_name)]]
        return order, numbered(topics)

    def _first_repeat(self) -> int | None:
        """Compares hashes, and then the names of only those rows whose hashes repeat."""
        hashes = np.concatenate([keys([chunk], len(chunk)) for chunk in self.documents.chunks]) + self.topics
        ordered = np.sort(hashes)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            seen = set()
            for row in np.flatnonzero(np.isin(hashes, repeated)):
                if (pair := (self.topics[row], self.documents[row].as_py())) in seen:
                    return int(row)
                seen.add(pair)
        return None


def encode(columns: Iterable[pa.Array]) -> tuple[list[str], Ints]:
    """The distinct values in order of appearance, and each row's index in them."""
    encoded = pa.chunked_array(columns).dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), as_numpy(encoded.indices)


def text_ids(chunks: list[pa.Array]) -> list[pa.Array]:
    """A column of ids from text, read as a table's would be."""
    if any(pc.ends_with(chunk, ".0").true_count for chunk in chunks):
        ids = Ids(lambda: chunks, text_is_exact=False)
        return [ids.parse(chunk, lambda row: "An id") for chunk in chunks]
    return chunks


def _place(parts: list[Part], row: int) -> str:
    for part in parts:
        if row < len(part.values):
            break
        row -= len(part.values)
    return part.place(row)
