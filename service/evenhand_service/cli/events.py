"""`evenhand events`: the event types that are arriving, with their volumes and properties."""

import json
import time
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from evenhand.errors import Unavailable
from evenhand.formatting import exact_percent
from evenhand_service.cli.admin_client import Admin, DataDir, Url
from evenhand_service.cli.output import Json, print_json, print_table, say

_WAIT_S, _POLL_S = 120.0, 0.5
_VALUE_CHARACTERS = 24


def events(
    span: Annotated[str, typer.Option(help="How far back, in event time: 1h, 1d, 7d or 30d.")] = "1d",
    url: Url = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Show the event types and properties that are arriving, and the metrics that read them."""
    admin, deadline = Admin(url, data_dir), time.monotonic() + _WAIT_S
    while (found := admin.call("GET", "/v1/event-types", params={"span": span}))["listing"] is None:
        if found["notice"] or time.monotonic() > deadline:
            raise Unavailable(found["notice"] or "The events are still being counted. Try again shortly.")
        time.sleep(_POLL_S)
    if as_json:
        print_json(found)
        return
    listing = found["listing"]
    say(f"{listing['events']:,} events dated in the last {span}, as of {_time(listing['as_of'])} UTC.")
    if found["pending"]:
        say(found["notice"] or "A newer count is under way.")
    say()
    print_table(("Type", "Events", "With a value", "Last", "Read by"), [*map(_type_row, listing["types"])])
    if listing["unlisted_events"]:
        say(f"{listing['unlisted_events']:,} more events are of rarer types.")
    if rows := [_property_row(kind, each) for kind in listing["types"] for each in kind["properties"]]:
        say()
        print_table(("Type", "Property", "Holds", "Sent with", "Common values"), rows)
    for field, sentence in (
        ("more_properties", "Only the most common properties are shown for"),
        ("sampled", "The properties' figures come from a sample for"),
    ):
        if names := [kind["type"] for kind in listing["types"] if kind[field]]:
            say(f"{sentence} {', '.join(names)}.")


def _time(instant: str) -> str:
    return instant[:19].replace("T", " ")


def _type_row(kind: Mapping[str, Any]) -> tuple[str, ...]:
    last = _time(kind["last"]) if kind["last"] else "not arriving"
    metrics = ", ".join(kind["metrics"]) or "no metric"
    return kind["type"], f"{kind['events']:,}", f"{kind['with_value']:,}", last, metrics


def _property_row(kind: Mapping[str, Any], each: Mapping[str, Any]) -> tuple[str, ...]:
    holds = "dimension" if each["dimension"] else ", ".join(each["types"])
    if each["range"]:
        holds += " ({:g} to {:g})".format(*each["range"])
    values = [_shown(common["value"]) for common in each["values"]] + ["..."] * each["more_values"]
    return (
        kind["type"],
        each["name"],
        holds,
        exact_percent(round(each["events"] / kind["events"], 3)),
        ", ".join(values),
    )


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _VALUE_CHARACTERS else f"{text[: _VALUE_CHARACTERS - 3]}..."
