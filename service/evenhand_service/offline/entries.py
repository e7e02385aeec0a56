"""The rows of a run or of judgements, as columns: a topic, a document, and a score or a grade."""

import sys
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, ranges, run_lengths, run_starts
from evenhand_service.tables.keys import keys
from evenhand_service.tables.source import as_numpy, text_bytes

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
    errors: Floats | None = None
    """For click labels, a row for each: its correction and its curve error."""


class Entries:
    """`topics` index `topic_names`, which are in order of appearance. `hashes` are of topic and document."""

    def __init__(self, name: str, kind: Kind, parts: Iterable[Part]) -> None:
        self.name = name
        numbering: dict[str, int] = {}
        places: list[tuple[int, Callable[[int], str]]] = []
        # Growing these in place, and not joining the parts at the end, halves the memory that is touched.
        topics, values, hashes, text, ends = array("i"), array("d"), array("q"), bytearray(), array("q", [0])
        errors: dict[int, Floats] = {}
        for part in parts:
            if not (usable := np.abs(part.values) <= kind.largest).all():
                row = int(usable.argmin())
                raise InvalidInput(
                    f"{part.place(row)}: the {kind.value} is {part.values[row]:g}. {kind.rule}"
                )
            if not len(part.values):
                continue
            places.append((len(values), part.place))
            if part.errors is not None:
                errors[len(values)] = part.errors
            encoded = part.topics.dictionary_encode()
            names, codes = encoded.dictionary, as_numpy(encoded.indices)
            numbers = [numbering.setdefault(topic, len(numbering)) for topic in names.to_pylist()]
            topics.frombytes(np.array(numbers, np.int32)[codes].tobytes())
            values.frombytes(part.values.tobytes())
            hashes.frombytes(
                (keys([part.documents], len(codes)) * keys([names], len(names))[codes]).tobytes()
            )
            ends.frombytes((len(text) + np.cumsum(as_numpy(pc.binary_length(part.documents)))).tobytes())
            text += text_bytes(part.documents).data
        if not values:
            raise InvalidInput(f"{name} has no lines of the form `{kind.line}`.")
        self.topic_names = list(numbering)
        self.topics: Ints = np.frombuffer(topics, np.int32)
        self.values: Floats = np.frombuffer(values)
        self.errors = np.zeros((len(values) if errors else 0, 2))
        """As in a `Part`, with zeros for other labels. It is empty if there are no click labels."""
        for start, rows in errors.items():
            self.errors[start : start + len(rows)] = rows
        self.hashes: Ints = np.frombuffer(hashes, np.int64)
        self.documents = pa.LargeStringArray.from_buffers(len(values), pa.py_buffer(ends), pa.py_buffer(text))
        if (twice := self._first_repeat()) is not None:
            start, place = next(each for each in reversed(places) if each[0] <= twice)
            topic, document = self.topic_names[self.topics[twice]], self.documents[twice].as_py()
            raise InvalidInput(
                f"{place(twice - start)}: topic {show(topic)} has {show(document)} twice. Keep one."
            )

    @property
    def lengths(self) -> Ints:
        """The number of rows of each topic."""
        return run_lengths(self._sorted[1], len(self.values))

    def ranked(self, chosen: Flags | None = None, depth: int | None = None) -> tuple[Ints, Ints]:
        """The chosen rows down to a depth, by topic and then best first, and their positions in the topic."""
        order, starts = self._sorted
        if chosen is None or depth is not None:
            at = ranges(starts, self.lengths if depth is None else np.minimum(self.lengths, depth))
            at = at if chosen is None else at[chosen[order[at]]]
        else:
            at = np.flatnonzero(chosen[order])
        return order[at], at - starts[self.topics[order[at]]] + 1

    @cached_property
    def _sorted(self) -> tuple[Ints, Ints]:
        """The rows by topic and then by falling score, and where each topic starts among them.

        A tie goes to the later name, as in trec_eval.
        """
        topics, scores = self.topics, self.values
        # Most runs are written in order, and sorting would take longer than reading them.
        if (topics[1:] < topics[:-1]).any() or (
            (topics[1:] == topics[:-1]) & (scores[1:] > scores[:-1])
        ).any():
            order: Ints = np.argsort(scores)[::-1]
            order = order[np.argsort(topics.astype(np.min_scalar_type(topics.max()))[order], kind="stable")]
            topics, scores = topics[order], scores[order]
        else:
            order = np.arange(len(scores), dtype=np.int32)
        if (ties := (topics[1:] == topics[:-1]) & (scores[1:] == scores[:-1])).any():
            follows = np.append(False, ties)
            tied = np.flatnonzero(follows | np.append(ties, False))
            table = pa.table({"tie": as_arrow(np.cumsum(~follows[tied])), "name": self.names(order[tied])})
            by_name = pc.sort_indices(table, [("tie", "ascending"), ("name", "descending")])
            order[tied] = order[tied[as_numpy(by_name)]]
        return order, run_starts(topics)

    def names(self, rows: Ints) -> pa.Array:
        """The documents of these rows."""
        return self.documents.take(as_arrow(rows))

    def _first_repeat(self) -> int | None:
        """Compares hashes, and then the names of only those rows whose hashes repeat."""
        ordered = np.sort(self.hashes)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            seen = set()
            for row in np.flatnonzero(np.isin(self.hashes, repeated)):
                if (pair := (self.topics[row], self.documents[row].as_py())) in seen:
                    return int(row)
                seen.add(pair)
        return None


def as_arrow(numbers: Ints) -> pa.Array:
    """Arrow's own conversion imports pandas, if it is installed, which adds about 0.3 s to a command."""
    data = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, data])
