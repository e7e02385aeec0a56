"""Summary documents: what a consumer publishes for each partition and phase, and reports are read from."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Protocol, get_args, get_origin, get_type_hints

import numpy as np
import orjson

from evenhand_analysis.aggregates.summary import Summary

FORMAT = 3
_HISTORY_ONLY = ("trend", "interactions", "catalogues", "bandit")


class Keyed(Protocol):
    @property
    def key(self) -> str: ...


def counts_name(phase: Keyed) -> str:
    return f"{phase.key}/counts"


def quantiles_name(phase: Keyed) -> str:
    return f"{phase.key}/quantiles"


def dump(summary: Summary, metric_keys: list[str]) -> bytes:
    live = {name: value for name, value in vars(summary).items() if name not in _HISTORY_ONLY}
    document = {"format": FORMAT, "metrics": metric_keys, "summary": live}
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY, default=np.ascontiguousarray)


def load(data: bytes, metric_keys: Iterable[str]) -> Summary | None:
    """None if the document was made for other metrics, or by another release. It will be replaced."""
    document = orjson.loads(data)
    if document["format"] != FORMAT or not set(document["metrics"]).issuperset(metric_keys):
        return None
    summary: Summary = reader_of(Summary)(document["summary"])
    return summary


@cache
def reader_of(kind: Any) -> Any:
    """A function that rebuilds a value of this type from its JSON. A field that is absent has its default."""
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        readers = [(field.name, reader_of(hints[field.name])) for field in fields(kind)]
        return lambda value: kind(**{name: read(value[name]) for name, read in readers if name in value})
    if get_origin(kind) is dict:
        read = reader_of(get_args(kind)[1])
        return lambda value: {key: read(item) for key, item in value.items()}
    return kind if kind in (int, float, str) else lambda value: np.array(value, dtype=float)
