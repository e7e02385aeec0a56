"""`evenhand ship`: launch an arm."""

import sys
from typing import Annotated

import typer

from evenhand_service.cli.admin_client import Admin, Author, DataDir, Url, experiment_path
from evenhand_service.cli.output import Json, print_json, say
from evenhand_service.cli.plan_output import print_plan


def ship(
    experiment: Annotated[str, typer.Argument(help="Its name.")],
    arm: Annotated[str, typer.Option(help="The arm that every unit will get.")],
    plan_only: Annotated[bool, typer.Option("--plan", help="Show the plan, and change nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask. Only a terminal is ever asked.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """Make an arm's params its layer's defaults, and stop the experiment."""
    admin, path = Admin(url, data_dir, author), experiment_path(experiment, "ship")
    planned, done = admin.call("POST", f"{path}/plan", json={"arm": arm}), None
    if not as_json:
        print_plan(planned)
    if planned["changed"] and not plan_only:
        if sys.stdin.isatty() and not (yes or as_json):
            typer.confirm(f"\nShip {arm}?", abort=True)
        as_planned = {"if-match": f'"{planned["current_version"]}"'}
        done = admin.call("POST", path, json={"arm": arm}, headers=as_planned)
    if as_json:
        print_json({"plan": planned, "committed": done})
    elif done:
        say(f"\nShipped {arm} in version {done['version']}.")
        say("If you keep the config in a file, this stands until the file changes the same values.")
