"""The schema of an interleave request, and a parser with a fast path for its long lists."""

from contextlib import suppress
from itertools import chain
from typing import Annotated, Any

import orjson
from pydantic import AfterValidator, ConfigDict, Field, PlainValidator, TypeAdapter, with_config
from typing_extensions import Required, TypedDict

from evenhand.config.fields import MAX_UNIT_BYTES, Name
from evenhand.protocol import messages
from evenhand.protocol.messages import MAX_RANKING, STRICT, Identifier, documented_as, identifier, with_units
from evenhand.protocol.parsing import MAX_JSON_VALUES, Parser

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1

Item = str | int
Rankings = dict[str, list[Item]]


def _item(value: object) -> Item:
    return value if type(value) is int and _LOWEST <= value <= _HIGHEST else identifier(value)


def _of_one_type(rankings: Rankings) -> Rankings:
    """Converts mixed text and integers to text, so that 7 and "7" are the same item."""
    if len(set(map(type, chain(*rankings.values())))) < 2:
        return rankings
    return {arm: [*map(str, items)] for arm, items in rankings.items()}


def _rankings_of(item: Any) -> Any:
    ranking = Annotated[list[item], Field(max_length=MAX_RANKING, fail_fast=True)]
    return Annotated[
        dict[str, ranking], Field(max_length=2, description="Each arm's whole list, best first.")
    ]


_AnyRankings: Any = Annotated[
    _rankings_of(Annotated[Item, PlainValidator(_item), documented_as(Item)]),
    AfterValidator(_of_one_type),
]
_PlainRankings: Any = Annotated[
    _rankings_of(Annotated[str, Field(min_length=1, max_length=MAX_UNIT_BYTES)])
    | _rankings_of(Annotated[int, Field(ge=_LOWEST, le=_HIGHEST)]),
    Field(union_mode="left_to_right"),
]
_EXAMPLE: Any = {
    "unit": "u1",
    "experiment": "two-tower",
    "request": "r-1",
    "rankings": {"control": ["a", "b", "c"], "treatment": ["a", "c", "d"]},
    "k": 3,
}


class _Fields(TypedDict, total=False):
    unit: Identifier
    units: messages.Units
    attributes: messages.Attributes
    properties: messages.Properties
    experiment: Required[Name]
    request: Required[Annotated[Identifier, Field(description="The same on all pages, and on their clicks.")]]
    k: Annotated[int, Field(ge=1, description="The page's length. The longer ranking's by default.")]
    offset: Annotated[int, Field(ge=0, description="How many items the earlier pages held.")]
    expose: Annotated[bool, Field(description="If false, the reply holds the exposure, and none is logged.")]
    sent_at: messages.SentAt
    time: messages.Time


@with_config(STRICT | ConfigDict(json_schema_extra={"examples": [_EXAMPLE]}))
class InterleaveRequest(_Fields):
    """Needs `unit` or `units`, and the `attributes` that the experiment targets."""

    rankings: _AnyRankings


@with_config(STRICT)
class _PlainRequest(_Fields):
    rankings: _PlainRankings


class _Parser(Parser[InterleaveRequest]):
    """Validates lists that are all ASCII or all integers without calling Python for each item.

    The general parser handles the rest, and all errors. With it alone, a request takes 13 to 76% longer.
    """

    def __init__(self) -> None:
        super().__init__(TypeAdapter(Annotated[InterleaveRequest, AfterValidator(with_units)]))
        self._plain = TypeAdapter(_PlainRequest).validator.validate_python

    def parse(self, body: bytes, context: object = None) -> InterleaveRequest:
        # A limit on characters equals the limit on bytes only in ASCII without escapes.
        if len(body) <= MAX_JSON_VALUES and body.isascii() and b"\\" not in body:
            with suppress(ValueError):
                return with_units(self._plain(orjson.loads(body), context=context))  # type: ignore[no-any-return]
        return super().parse(body, context)


INTERLEAVE_REQUEST = _Parser()
