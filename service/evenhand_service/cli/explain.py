"""`evenhand explain`: why a unit gets what it gets, from the code that decides."""

import json
from typing import Annotated

import orjson
import typer

from evenhand.errors import InvalidInput
from evenhand_service.cli.admin_client import Admin, DataDir, Url
from evenhand_service.cli.output import Json, print_json, say

_PAIR = "NAME=VALUE"


def explain(
    unit: Annotated[str, typer.Argument(help="The unit's id.")],
    attribute: Annotated[
        list[str] | None,
        typer.Option(
            "--attribute", "-a", metavar=_PAIR, help="Text; NAME:=VALUE for JSON, as in beta:=true."
        ),
    ] = None,
    layer: Annotated[list[str] | None, typer.Option(help="Only this layer.")] = None,
    unit_type: Annotated[str, typer.Option(help="What kind of unit it is.")] = "user",
    also: Annotated[
        list[str] | None, typer.Option(metavar="TYPE=UNIT", help="Another unit of the same request.")
    ] = None,
    id: Annotated[str | None, typer.Option(help="The request's id, which a bandit draws by.")] = None,
    url: Url = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Show a unit's arm in each layer, and the steps that lead there. Logs no exposure."""
    request: dict[str, object] = {
        "units": dict(_pair("--also", each) for each in also or ()) | {unit_type: unit},
        "attributes": dict(map(_attribute, attribute or ())),
    }
    if layer:
        request["layers"] = layer
    if id is not None:
        request["id"] = id
    reply = Admin(url, data_dir).call("POST", "/v1/explain", json=request)
    if as_json:
        print_json(reply)
        return
    say(f"Config version {reply['config_version']}")
    for name, each in reply["layers"].items():
        arm = f"{each['experiment']}, phase {each['phase']}, arm {each['arm']}" if each["arm"] else "no arm"
        say(f"\n{name}: {arm} ({each['reason']})")
        for step in each["steps"]:
            say(f"  {step}")
        say(f"  Params: {json.dumps(each['params'], ensure_ascii=False)}")
        for ranker, params in each.get("rankers", {}).items():
            say(f"  Ranker {ranker}: {json.dumps(params, ensure_ascii=False)}")


def _pair(option: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise InvalidInput(f"{option}: {text!r} is not a pair. Write {_PAIR}.")
    return name, value


def _attribute(text: str) -> tuple[str, object]:
    name, value = _pair("--attribute", text)
    if not name.endswith(":"):
        return name, value
    try:
        return name[:-1], orjson.loads(value)
    except orjson.JSONDecodeError:
        raise InvalidInput(
            f"--attribute: {value!r} is not JSON. For text, write {name[:-1]}={value}."
        ) from None
