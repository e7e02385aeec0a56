"""The listing of the events that are arriving, which the history process computes on request."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from evenhand_service.state.stores import Store

LISTINGS = "arriving-events"
REQUESTS = "arriving-events-wanted"
"""Kinds of note, by span. A listing quotes properties' values, so an erasure discards it."""

Span = Literal["1h", "1d", "7d", "30d"]
BINS: dict[Span, int] = {"1h": 30, "1d": 24, "7d": 28, "30d": 30}
MAX_TYPES = 50
MAX_PROPERTIES = 25
MAX_VALUES = 5


class CommonValue(BaseModel, frozen=True):
    value: bool | int | float | str
    events: int


class Property(BaseModel, frozen=True):
    name: str
    dimension: bool = Field(description="Whether it is a declared dimension, and not a property.")
    events: int = Field(description="How many carry it.")
    types: dict[str, int] = Field(description="Events by the value's type: text, number or boolean.")
    values: list[CommonValue] = Field(description="The most common.")
    more_values: bool
    range: tuple[float, float] | None = Field(description="Of its numbers.")


class EventType(BaseModel, frozen=True):
    type: str
    events: int
    with_value: int = Field(description="How many were sent with a `value`.")
    last: datetime | None
    volumes: list[int] = Field(description="Events in equal parts of the span, oldest first.")
    metrics: list[str] = Field(description="The metrics that read it.")
    properties: list[Property]
    more_properties: bool
    sampled: bool = Field(description="Whether its properties' figures are estimated from a sample.")


class Listing(BaseModel, frozen=True):
    since: datetime
    until: datetime
    as_of: datetime = Field(description="It has every event that was acknowledged before this.")
    config_version: int
    events: int = Field(description="Of all types. An event counts once for each of its units.")
    types: list[EventType] = Field(description="Most events first. Those that metrics read are always here.")
    unlisted_events: int = Field(description="Of the types that there was no room for.")


class Stored(BaseModel, frozen=True):
    erasures: int
    """How many had been made when it was computed."""
    listing: Listing


def read_listing(store: Store, span: Span, erasures: int) -> Listing | None:
    """One that predates an erasure counts as absent."""
    stored = Stored.model_validate_json(note) if (note := store.note(LISTINGS, span)) else None
    return stored.listing if stored and stored.erasures >= erasures else None


def discard_listings(store: Store) -> None:
    for span in store.note_keys(LISTINGS):
        store.drop_note(LISTINGS, span)
