"""`evenhand ramp`: see where an experiment's ramp stands, and pause or resume it."""

from typing import Annotated, Any

import typer

from evenhand.errors import InvalidInput
from evenhand_analysis.formatting import one_line
from evenhand_service.cli.admin_client import Admin, Author, DataDir, Url, experiment_path
from evenhand_service.cli.output import Json, print_json, say

app = typer.Typer(no_args_is_help=True, help="See, pause or resume an experiment's ramp.")

Experiment = Annotated[str, typer.Argument(help="Its name.")]


@app.command()
def status(experiment: Experiment, url: Url = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Say which step it is on, when the next is due, and what that waits for."""
    ramp = Admin(url, data_dir).call("GET", experiment_path(experiment, "results"))["ramp"]
    if ramp is None:
        raise InvalidInput(f"{experiment} has no `ramp`. Add one to it in the config.")
    if as_json:
        print_json(ramp)
    else:
        say(one_line(ramp["summary"]))


@app.command()
def pause(
    experiment: Experiment,
    reason: Annotated[str, typer.Option(help="Kept in the history and the report.")] = "",
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Keep it at its present traffic. Guardrails can still halt it."""
    path = experiment_path(experiment, "ramp/pause")
    done = Admin(url, data_dir, author).call("POST", path, json={"reason": reason})
    _print(done, as_json, f"Paused the ramp of {experiment}", f"The ramp of {experiment} was paused already.")


@app.command()
def resume(
    experiment: Experiment,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Let it go on. A step that fell due meanwhile is taken at once."""
    done = Admin(url, data_dir, author).call("POST", experiment_path(experiment, "ramp/resume"))
    _print(done, as_json, f"Resumed the ramp of {experiment}", f"The ramp of {experiment} was not paused.")


def _print(done: dict[str, Any], as_json: bool, changed: str, unchanged: str) -> None:
    if as_json:
        print_json(done)
    else:
        say(f"{changed} in version {done['version']}." if done["changed"] else unchanged)
