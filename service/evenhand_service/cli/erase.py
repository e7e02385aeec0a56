"""`evenhand erase`: remove units' events from everything that Evenhand keeps."""

import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_service.cli.admin_client import Admin, Author, DataDir, ErrorResponse, Url
from evenhand_service.cli.output import Json, print_json, say
from evenhand_service.cli.progress import progress_bar
from evenhand_service.cli.read_options import Delimiter, Encoding, Sheet
from evenhand_service.tables.options import ReadOptions

_POLL_S = 0.2
_PATIENCE_S = 120
"""How long the server may fail to answer, as it does while it restarts."""
_MENTIONS_SHOWN = 20


def erase(
    units: Annotated[list[str] | None, typer.Argument(metavar="UNIT...", help="Their ids.")] = None,
    unit_type: Annotated[str, typer.Option(help="The same ids of other types stay.")] = "user",
    files: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="FILE", help="One id a line, or a table."),
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="The table's column of ids.", show_default="unit, or user_id")
    ] = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    forget_node: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Stop waiting for a node whose disk is gone for good."),
    ] = None,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Remove units' events from the archive, the journals and running results. This cannot be undone."""
    if not (units or files or forget_node):
        raise InvalidInput("Give the ids of the units to erase, or --from FILE.")
    if column and not files:
        raise InvalidInput("--column names a column of the file in --from. Give that too.")
    options = ReadOptions(encoding=encoding, delimiter=delimiter, sheet=sheet)
    ids = _gather(units or [], files or [], unit_type, column, options)
    admin = Admin(url, data_dir, author)
    forgotten = [admin.call("DELETE", f"/v1/nodes/{quote(name, safe='')}") for name in forget_node or []]
    for each in forgotten:
        say(f"Erasures no longer wait for node {each['node']} on {each['host']}.", err=as_json)
    if ids:
        done = _erase(admin, {"units": ids, "unit_type": unit_type})
        print_json(done) if as_json else say("\n".join(describe(done, ids)))
    elif as_json:
        print_json({"forgotten": forgotten})


def describe(done: Mapping[str, Any], ids: Sequence[str]) -> list[str]:
    units = f"{done['units']:,} {'unit' if done['units'] == 1 else 'units'} of type {done['unit_type']}"
    records = f"{done['records']:,} {'record' if done['records'] == 1 else 'records'}"
    lines = [f"Erased {units}: {records} removed."]
    if not done["records"]:
        lines.append("If you expected some, check the ids' spelling and --unit-type.")
    if mentions := done["in_config"]:
        lines.append("The config's history is never rewritten, and still names:")
        for each in mentions[:_MENTIONS_SHOWN]:
            lines.append(f"  {show(ids[each['index']])} in {each['field']}, from version {each['version']}")
        if len(mentions) > _MENTIONS_SHOWN:
            lines.append(f"  and {len(mentions) - _MENTIONS_SHOWN:,} more, in erasure {done['id']}")
    return lines


def _gather(
    units: list[str], files: list[Path], unit_type: str, column: str | None, options: ReadOptions
) -> list[str]:
    """The different ids, in order. Reading stops as soon as there are too many."""
    from evenhand_service.state.erasures import MAX_UNITS

    ids: dict[str, None] = {}

    def add(more: list[str]) -> None:
        ids.update(dict.fromkeys(more))
        if len(ids) > MAX_UNITS:
            raise InvalidInput(f"An erasure takes at most {MAX_UNITS:,} units. Split the list.")

    add(units)
    for path in files:
        from evenhand_service.tables.unit_list import read_units

        listed, count = read_units(path, unit_type, column, options), 0
        for batch in listed.batches:
            add(batch)
            count += len(batch)
        if not count:
            raise InvalidInput(f"{path} holds no ids.")
        where = f"column {show(listed.column)}" if listed.column else "every line, as it has no known header"
        say(f"Read {count:,} from {path}: {where}.", err=True)
    for each in ids:
        each.encode()  # An argument that is not UTF-8 is refused by name, and not sent as something else.
    return list(ids)


def _erase(admin: Admin, body: Mapping[str, Any]) -> Mapping[str, Any]:
    from evenhand_service.state.erasures import STEPS

    headers = {"idempotency-key": secrets.token_hex()}

    def submit() -> Any:
        return admin.call("POST", "/v1/erasures", json=body, params={"wait": 0}, headers=headers)

    def poll(id: str) -> Any:
        try:
            return admin.call("GET", f"/v1/erasures/{id}")
        except ErrorResponse as error:
            # The store was emptied. With the same key, this is still the same erasure.
            if error.problem["code"] == "not_found":
                return submit()
            raise

    progress, answered_at = submit(), time.monotonic()
    goes_on = f"Erasure {progress['id']} goes on in the server: see `evenhand status`."
    try:
        with progress_bar() as show_progress:
            while not progress["done"]:
                show_progress(f"Waiting for {progress['waiting_for']}", progress["step"] / STEPS)
                time.sleep(_POLL_S)
                try:
                    progress, answered_at = poll(progress["id"]), time.monotonic()
                except InvalidInput as error:
                    if time.monotonic() > answered_at + _PATIENCE_S:
                        raise InvalidInput(f"{error} {goes_on}") from None
                    progress["waiting_for"] = f"the server. {error}"
    except KeyboardInterrupt:
        say(goes_on, err=True)
        raise
    return dict(progress)
