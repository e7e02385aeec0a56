"""`evenhand halt`: the kill switch."""

from typing import Annotated

import typer

from evenhand_service.cli.admin_client import Admin, Author, DataDir, Url, experiment_path
from evenhand_service.cli.output import Json, print_json, say


def halt(
    experiment: Annotated[str, typer.Argument(help="Its name.")],
    reason: Annotated[str, typer.Option(help="Kept in the history and the report.")] = "",
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """End an experiment's phase now, and serve its units the defaults."""
    path = experiment_path(experiment, "halt")
    done = Admin(url, data_dir, author).call("POST", path, json={"reason": reason})
    if as_json:
        print_json(done)
    elif done["changed"]:
        say(f"Halted {experiment} in version {done['version']}. To run it again, raise its `phase`.")
    else:
        say(f"{experiment} had already ended.")
