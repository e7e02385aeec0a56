"""Answers: the summaries that the history process has computed, and what each was computed from."""

import gzip
import zlib
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import numpy as np
import orjson
from pydantic import BaseModel, PlainSerializer, PlainValidator

from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.state.history_status import Heartbeat
from evenhand_service.state.summary_documents import reader_of

FORMAT = 1
"""Stored results hold answers too, so a change to them or to `Summary` must go on reading this format."""
ANSWERS = "answers"
SETTLED_ANSWERS = "settled-answers"
"""Kinds of note, by `Query.key`. A settled answer is a copy from the archive, kept while it is being read."""


class DamagedAnswer(Exception):
    """It fails its checksum."""


def _summary(value: Any) -> Summary:
    summary: Summary = value if isinstance(value, Summary) else reader_of(Summary)(value)
    return summary


def _json(summary: Summary) -> Any:
    options = orjson.OPT_SERIALIZE_NUMPY
    return orjson.Fragment(orjson.dumps(summary, option=options, default=np.ascontiguousarray))


class Part(BaseModel, frozen=True):
    """The result of one query. It is consistent in itself, and has its own units."""

    summary: Annotated[Summary, PlainValidator(_summary), PlainSerializer(_json)]
    measures: frozenset[str]
    whole: bool = False
    """Whether it also has the counts and all else that the health checks read."""
    positions: tuple[int, ...]
    as_of_ms: int

    def reaches(self, positions: Sequence[int]) -> bool:
        return all(own >= other for own, other in zip(self.positions, positions, strict=False))


class Answer(BaseModel, frozen=True):
    """A phase's metrics, or one of its breakdowns. A new metric adds a part, and a refresh replaces all."""

    fingerprint: str
    """Of the definition of the phase's units."""
    imports: int
    erasures: int
    missing_records: int = 0
    """How many imports and erasures the archive had, and how many records it lacked."""
    parts: tuple[Part, ...] = ()
    """The newest first."""
    settled: bool = False
    """It is stored in the archive, as no more events can arrive for it."""
    completeness: Completeness | None = None
    monitor_state: MonitorState | None = None
    """Both as they were when it settled."""
    frozen: bool = False
    """Its events are no longer all kept, so what it lacks cannot be computed."""
    outdated: bool = False
    """It is frozen, and leaves out an import or a change of `exclude_units`."""

    def follows(self, heartbeat: Heartbeat) -> bool:
        """Whether no import, damage or repair has changed its events."""
        intact = self.settled or self.missing_records == heartbeat.missing_records
        return intact and self.imports >= heartbeat.imports

    def part_with(self, keys: Collection[str], *, whole: bool = False) -> Part | None:
        return next((p for p in self.parts if p.measures.issuperset(keys) and p.whole >= whole), None)


def encode(answers: dict[str, Answer]) -> bytes:
    """Gzipped JSON. Gzip carries a checksum of it."""
    document = {"format": FORMAT, "answers": {key: each.model_dump() for key, each in answers.items()}}
    return gzip.compress(orjson.dumps(document, default=sorted), compresslevel=1, mtime=0)


def decode(data: bytes) -> dict[str, Answer]:
    """Raises `DamagedAnswer` or `NewerFormat`."""
    try:
        document = orjson.loads(gzip.decompress(data))
    except (gzip.BadGzipFile, EOFError, zlib.error, orjson.JSONDecodeError) as error:
        raise DamagedAnswer(str(error)) from None
    require_format("A phase's stored summary", document["format"], FORMAT)
    return {key: Answer.model_validate(each) for key, each in document["answers"].items()}
