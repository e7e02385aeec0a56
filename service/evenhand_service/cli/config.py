"""`evenhand config`: validate, plan, apply, pull, history, show and rollback."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.errors import ErrorDetail, InvalidConfig, InvalidInput
from evenhand_analysis.formatting import instant
from evenhand_service.cli.admin_client import Admin, Author, DataDir, ErrorResponse, Url
from evenhand_service.cli.output import Json, author_of, print_json, print_table, say
from evenhand_service.cli.plan_output import (
    plan_as_markdown,
    print_plan,
    print_standing,
    print_warnings,
    refusal_as_markdown,
)

if TYPE_CHECKING:
    from evenhand_service.state.config_sync.config_files import ConfigFiles

app = typer.Typer(help="Check, preview, apply, pull and roll back configs.", no_args_is_help=True)

File = Annotated[
    Path, typer.Argument(help="A config in YAML or JSON, or a directory of them.", metavar="FILE")
]
IfVersion = Annotated[int | None, typer.Option(min=1, help="Change nothing unless this version is current.")]
Layers = Annotated[
    list[str] | None,
    typer.Option(
        "--layer", metavar="NAME", help="Only this layer, and new metrics that it uses. Repeatable."
    ),
]


@app.command()
def validate(
    file: File,
    as_json: Json = False,
    _: Annotated[str, typer.Option("--url", metavar="URL", help="Unused. `plan` asks a server.")] = "",
) -> None:
    """Check a config by itself. Needs no server."""
    from evenhand.versions import edits
    from evenhand.versions.plan import plan

    with _printing_errors(file, "is not valid", as_json):
        files = _read(file)
        config = files.load().config
        with files.locating_errors():
            version = edits.apply(None, config, author="", now_ms=0)
    layers, warnings = version.config.layers, plan(None, version).warnings
    counts = {"layers": len(layers), "experiments": sum(len(layer.experiments) for layer in layers.values())}
    if as_json:
        print_json({"refused": False, **counts, "warnings": warnings})
    else:
        say(f"{file} is valid. Layers: {counts['layers']}. Experiments: {counts['experiments']}.")
        print_warnings(warnings)


@app.command()
def plan(
    file: File,
    layers: Layers = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if the file lacks a change that was made outside it.")
    ] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Show what applying a config would do to traffic, or why it would be refused. Changes nothing."""
    if markdown and as_json:
        raise InvalidInput("--markdown and --json contradict each other. Give one of them.")
    with _printing_errors(file, "would be refused", as_json, markdown):
        planned = _send(Admin(url, data_dir, author), "POST", "/v1/config/plan", _read(file), layers)
        if planned["refusals"]:
            raise InvalidConfig(ErrorDetail((), reason) for reason in planned["refusals"])
    if as_json:
        print_json({"refused": False, **planned})
    elif markdown:
        say(plan_as_markdown(planned))
    else:
        print_plan(planned)
    if check and planned["standing"]:
        say(f"The config has drifted from {file}. Run `evenhand config pull`, and commit.", err=True)
        raise typer.Exit(1)


@app.command()
def apply(
    file: File,
    layers: Layers = None,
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
        admin, headers = Admin(url, data_dir, author), _if_match(0 if first else if_version)
        try:
            done = _send(admin, "PUT", "/v1/config", _read(file), layers, headers)
        except ErrorResponse as response:
            if not (first and response.problem["code"] == "version_conflict"):
                raise
            version = admin.call("GET", "/v1/config")["version"]
            done = {"version": version, "changed": False, "halted": [], "standing": []}
    _print_commit(done, as_json)


@app.command()
def pull(
    file: File,
    layers: Layers = None,
    force: Annotated[
        bool, typer.Option("--force", help="Where both changed one value, take the server's.")
    ] = False,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Write the changes made outside a config into it. Its comments and its own edits are kept."""
    from evenhand.config.loading import ConfigFile, from_tree
    from evenhand_service.cli.config_writing import write_config

    with _printing_errors(file, "was left as it is", as_json):
        admin, files = Admin(url, data_dir, author), _read(file) if file.exists() else None
        sent = files if files and files.texts else None
        pulled = _send(admin, "POST", "/v1/config/pull", sent, layers, force=force)
        wanted = ConfigFile(from_tree(pulled.pop("config")), pulled.pop("stated_version"))
        written = write_config(file, files, wanted)
    if as_json:
        print_json({"refused": False, **pulled, "written": list(map(str, written))})
        return
    version = f"version {pulled['version']}"
    say(
        f"Wrote {version} to {', '.join(map(str, written))}."
        if written
        else f"Nothing to pull from {version}."
    )
    for change in pulled["changes"]:
        say(f"  {change}")
    if pulled["unapplied"]:
        say(f"Kept the file's own edits, which are not applied yet: {', '.join(pulled['unapplied'])}.")
    _print_halted(pulled["halted"])


@app.command()
def history(url: Url = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """List every apply, halt, ship and rollback, oldest first."""
    from evenhand.versions.ramp_and_ship import SHIP_NOTE

    reply = Admin(url, data_dir).call("GET", "/v1/config/history")
    if as_json:
        print_json(reply)
        return
    rows = []
    for each in reply["versions"]:
        time = f"{instant(each['time_ms']):%Y-%m-%d %H:%M:%S}"
        action = "ship" if each["action"] == "apply" and SHIP_NOTE.match(each["note"]) else each["action"]
        rows.append([each["version"], time, author_of(each), action, each["note"]])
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


def _read(file: Path) -> "ConfigFiles":
    from evenhand_service.state.config_sync.config_files import ConfigFiles

    return ConfigFiles(file)


def _send(
    admin: Admin,
    method: str,
    path: str,
    files: "ConfigFiles | None",
    layers: list[str] | None,
    headers: Mapping[str, str] | None = None,
    **query: bool,
) -> Any:
    """A directory is sent as one document, so the server's errors have to be traced back to its files."""
    from evenhand.config.yaml_writer import to_yaml

    text = "".join(files.texts.values()) if files else ""
    if files and files.split:
        loaded = files.load(checked=False)
        text = to_yaml(loaded.config, loaded.version)
    try:
        return admin.call(
            method,
            path,
            content=(text or "\n" * bool(files)).encode(),
            params={"layer": layers or [], **query},
            headers={"content-type": "application/yaml", **(headers or {})},
        )
    except ErrorResponse as response:
        for each in response.problem.get("errors") or ():
            if files and files.split:
                found = files.locate_field(each["field"], each["detail"])
                each |= {"file": found.file, "line": found.line}
        raise


def _if_match(version: int | None) -> dict[str, str]:
    return {} if version is None else {"if-match": f'"{version}"'}


@contextmanager
def _printing_errors(file: Path, outcome: str, as_json: bool, markdown: bool = False) -> Iterator[None]:
    """Prints FILE:LINE as compilers do, so that an editor can jump there, and exits."""
    errors: list[dict[str, Any]]
    try:
        yield
        return
    except InvalidConfig as error:
        errors = [
            {"field": each.field, "line": each.line, "detail": each.message, "file": each.file}
            for each in error.details
        ]
    except ErrorResponse as response:
        if not (errors := response.problem.get("errors") or []):
            raise
    lines = []
    for each in errors:
        name = each.pop("file", None)
        if path := name and file.is_dir() and str(file / name):
            each["file"] = path
        place = ":".join(map(str, filter(None, [path or file, each.get("line")])))
        lines.append(": ".join(filter(None, [place, each["field"], each["detail"]])))
    if as_json:
        print_json({"refused": True, "errors": errors})
    elif markdown:
        say(refusal_as_markdown(f"{file} {outcome}", lines))
    else:
        say("\n".join([f"{file} {outcome}:", *lines]), err=True)
    raise typer.Exit(1)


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
    print_warnings(done.get("skipped", []))
    _print_halted(done["halted"])


def _print_halted(names: Sequence[str]) -> None:
    print_warnings([f"{name} stands halted. Raise its `phase` to start afresh." for name in names])
