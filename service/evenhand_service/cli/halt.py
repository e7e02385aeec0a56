"""`evenhand halt`: the kill switch."""

from typing import Annotated

import typer

from evenhand_service.cli.admin_client import Admin, Author, DataDir, Url, experiment_path
from evenhand_service.cli.output import Json, print_json, say


def halt(
    experiment: Annotated[str, typer.Argument(help="Its name.")],
    reason: Annotated[str, typer.Option(help="Kept in the history and the report.")] = "",
    arm: Annotated[str | None, typer.Option(help="Of a bandit: remove only this arm.")] = None,
    url: Url = None,
    data_dir: DataDir = None,
    author: Author = None,
    as_json: Json = False,
) -> None:
    """End an experiment's phase now, and serve its units the defaults."""
    path = experiment_path(experiment, "halt")
    done = Admin(url, data_dir, author).call(
        "POST", path, json={"reason": reason} | ({} if arm is None else {"arm": arm})
    )
    if as_json:
        print_json(done)
    elif arm and not done["changed"]:
        say(f"{experiment} had already stopped drawing {arm}.")
    elif arm and experiment not in done["halted"]:
        say(f"Removed {arm} from {experiment} in version {done['version']}. The other arms keep running.")
    elif done["changed"]:
        say(f"Halted {experiment} in version {done['version']}. To run it again, raise its `phase`.")
    else:
        say(f"{experiment} had already ended.")
