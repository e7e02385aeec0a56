"""`evenhand config`: validate, plan, apply, history, show and rollback."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from evenhand.errors import InvalidConfig, InvalidInput
from evenhand_analysis.formatting import instant
from evenhand_service.cli.admin_client import Admin, Author, DataDir, ErrorResponse, Url
from evenhand_service.cli.output import Json, print_json, print_table, say
from evenhand_service.cli.plan_output import print_plan, print_standing, print_warnings

app = typer.Typer(help="Check, preview, apply and roll back configs.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(help="A config in YAML or JSON.", metavar="FILE")]
IfVersion = Annotated[int | None, typer.Option(min=1, help="Change nothing unless this version is current.")]
_YAML = {"content-type": "application/yaml"}


@app.command()
def validate(
    file: File,
    as_json: Json = False,
    _: Annotated[str, typer.Option("--url", metavar="URL", help="Unused. `plan` asks a server.")] = "",
) -> None:
    """Check a config by itself. Needs no server."""
    from evenhand.config.loading import decode, load_config, with_lines
    from evenhand.versions import edits
    from evenhand.versions.plan import plan

    try:
        text = decode(_read(file))
        with with_lines(text):
            version = edits.apply(None, load_config(text), author="", now_ms=0)
    except InvalidConfig as error:
        errors = [{"field": each.field, "line": each.line, "detail": each.message} for each in error.details]
        raise _print_errors(file, "is not valid", errors, as_json) from None
    layers, warnings = version.config.layers, plan(None, version).warnings
    counts = {"layers": len(layers), "experiments": sum(len(layer.experiments) for layer in layers.values())}
    if as_json:
        print_json({"refused": False, **counts, "warnings": warnings})
    else:
        say(f"{file} is valid. Layers: {counts['layers']}. Experiments: {counts['experiments']}.")
        print_warnings(warnings)


@app.command()
def plan(
    file: File, url: Url = None, data_dir: DataDir = None, author: Author = None, as_json: Json = False
) -> None:
    """Show what applying a config would do to traffic, or why it would be refused. Changes nothing."""
    with _printing_errors(file, "would be refused", as_json):
        admin = Admin(url, data_dir, author)
        planned = admin.call("POST", "/v1/config/plan", content=_read(file), headers=_YAML)
    if as_json:
        print_json({"refused": False, **planned})
    else:
        print_plan(planned)


@app.command()
def apply(
    file: File,
    if_version: IfVersion = None,
    first: Annotated[
        bool, typer.Option("--first", help="Do nothing if a config is already applied.")
    ] = False,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Apply what a config changes from the last one applied. Changes made outside the file stand."""
    if first and if_version:
        raise InvalidInput("--first and --if-version contradict each other. Give one of them.")
    with _printing_errors(file, "was refused, and nothing changed", as_json):
        admin, headers = Admin(url, data_dir, author), _YAML | _if_match(0 if first else if_version)
        try:
            done = admin.call("PUT", "/v1/config", content=_read(file), headers=headers)
        except ErrorResponse as response:
            if not (first and response.problem["code"] == "version_conflict"):
                raise
            version = admin.call("GET", "/v1/config")["version"]
            done = {"version": version, "changed": False, "halted": [], "standing": []}
    _print_commit(done, as_json)


@app.command()
def history(url: Url = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """List every apply, halt and rollback, oldest first."""
    reply = Admin(url, data_dir).call("GET", "/v1/config/history")
    if as_json:
        print_json(reply)
        return
    rows = []
    for each in reply["versions"]:
        time = f"{instant(each['time_ms']):%Y-%m-%d %H:%M:%S}"
        rows.append([each["version"], time, each["author"], each["action"], each["note"]])
    print_table(["Version", "Time (UTC)", "Author", "Action", "Note"], rows)


@app.command()
def show(
    version: Annotated[int | None, typer.Argument(min=1, help="The current one by default.")] = None,
    url: Url = None,
    data_dir: DataDir = None,
    _: Annotated[bool, typer.Option("--json", help="It is JSON anyway.")] = False,
) -> None:
    """Print an applied config as JSON, with its buckets. It can be edited and applied."""
    print_json(Admin(url, data_dir).call("GET", f"/v1/config/history/{version}" if version else "/v1/config"))


@app.command()
def rollback(
    version: Annotated[int, typer.Argument(min=1, help="A number from `config history`.")],
    if_version: IfVersion = None,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Restore an earlier config as a new version. Phases that have ended stay ended."""
    admin = Admin(url, data_dir, author)
    done = admin.call("POST", "/v1/config/rollback", json={"version": version}, headers=_if_match(if_version))
    _print_commit(done, as_json)


def _read(file: Path) -> bytes:
    """Reads at most one byte past the size limit, which is enough for the file to be rejected."""
    from evenhand.config.yaml_reader import MAX_CONFIG_BYTES

    with file.open("rb") as stream:
        return stream.read(MAX_CONFIG_BYTES + 1)


def _if_match(version: int | None) -> dict[str, str]:
    return {} if version is None else {"if-match": f'"{version}"'}


@contextmanager
def _printing_errors(file: Path, outcome: str, as_json: bool) -> Iterator[None]:
    try:
        yield
    except ErrorResponse as response:
        if errors := response.problem.get("errors"):
            raise _print_errors(file, outcome, errors, as_json) from None
        raise


def _print_errors(file: Path, outcome: str, errors: Sequence[Mapping[str, Any]], as_json: bool) -> typer.Exit:
    """Prints FILE:LINE as compilers do, so that an editor can jump there. Returns the exit to raise."""
    if as_json:
        print_json({"refused": True, "errors": errors})
    else:
        say(f"{file} {outcome}:", err=True)
        for each in errors:
            place = f"{file}:{each['line']}" if each.get("line") else str(file)
            say(": ".join(filter(None, [place, each["field"], each["detail"]])), err=True)
    return typer.Exit(1)


def _print_commit(done: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(done)
        return
    if not done["changed"]:
        say(f"Nothing to change: version {done['version']} stands.")
    elif done["action"] == "rollback":
        say(f"Version {done['version']} rolls back {done['note']}. Ended phases stay ended.")
    else:
        say(f"Applied version {done['version']}{': ' if done['note'] else ''}{done['note']}.")
    print_standing(done["standing"])
    print_warnings([f"{name} stands halted. Raise its `phase` to start afresh." for name in done["halted"]])
