"""The `evenhand` command, and the one place where errors become messages."""

import errno
import sys
from typing import Annotated

import typer

from evenhand.errors import InvalidInput, Unavailable
from evenhand_service.cli import config, offline, people, ramp
from evenhand_service.cli.analyze import analyze
from evenhand_service.cli.backup import backup
from evenhand_service.cli.consume import consume
from evenhand_service.cli.dashboard import dashboard
from evenhand_service.cli.demo import demo
from evenhand_service.cli.erase import erase
from evenhand_service.cli.events import events
from evenhand_service.cli.explain import explain
from evenhand_service.cli.export import export
from evenhand_service.cli.halt import halt
from evenhand_service.cli.import_events import import_events
from evenhand_service.cli.init import init, schema
from evenhand_service.cli.judge import judge, pairwise
from evenhand_service.cli.labels import labels
from evenhand_service.cli.list_experiments import list_experiments
from evenhand_service.cli.ope import ope
from evenhand_service.cli.output import say
from evenhand_service.cli.restore import restore
from evenhand_service.cli.results import results
from evenhand_service.cli.serve import serve
from evenhand_service.cli.ship import ship
from evenhand_service.cli.size import size
from evenhand_service.cli.status import status

# Plain tracebacks for bugs: typer's own can show local variables, and so secrets.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command()(demo)
app.command()(init)
app.command()(serve)
config.app.command()(schema)
app.add_typer(config.app, name="config")
app.command()(consume)
app.command("list")(list_experiments)
app.command()(results)
app.command()(events)
app.command()(dashboard)
app.command()(halt)
app.add_typer(ramp.app, name="ramp")
app.command()(ship)
app.command()(explain)
app.command()(size)
app.command()(analyze)
app.command()(export)
app.command("import")(import_events)
app.command()(backup)
app.command()(restore)
app.command()(erase)
app.command()(status)
app.add_typer(people.tokens, name="token")
app.command()(people.audit)
offline.app.command()(judge)
offline.app.command()(pairwise)
offline.app.command()(labels)
app.add_typer(offline.app, name="offline")
app.command()(ope)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"evenhand {version('evenhand')}")
        raise typer.Exit


@app.callback()
def _evenhand(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """The experiment service for recommender and search teams."""


def main() -> None:
    try:
        app(prog_name="evenhand")
    except Exception as error:
        if (message := _message(error)) is None:
            raise
        say(f"Error: {message}", err=True)
        sys.exit(1)


def _message(error: Exception) -> str | None:
    """Returns None for a bug, which keeps its traceback."""
    if isinstance(error, InvalidInput | Unavailable):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error.strerror}. Free some space, or write elsewhere."
    if isinstance(error, UnicodeEncodeError):
        return f"{error.object[error.start : error.end]!a} is not {error.encoding}. Use a UTF-8 terminal."
    return None
