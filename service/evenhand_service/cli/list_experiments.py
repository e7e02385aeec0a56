"""`evenhand list`: search the experiments, past and present."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from evenhand_analysis.formatting import one_line
from evenhand_service.cli.admin_client import Admin, DataDir, Url
from evenhand_service.cli.output import Json, print_json, print_table, say


def list_experiments(
    search: Annotated[
        str, typer.Option(metavar="TEXT", help="Words in the name, hypothesis, conclusion and the like.")
    ] = "",
    owner: Annotated[str, typer.Option(metavar="NAME", help="Only this owner's.")] = "",
    tag: Annotated[str, typer.Option("--tag", metavar="TAG", help="Only those with this tag.")] = "",
    layer: Annotated[str, typer.Option(metavar="NAME", help="Only this layer's.")] = "",
    metric: Annotated[str, typer.Option(metavar="NAME", help="A primary, guardrail or listed metric.")] = "",
    outcome: Annotated[
        str,
        typer.Option(
            metavar="WORD",
            help="draft, running, stopped, halted or shipped; "
            "or the verdict ship, hold, inconclusive or keep_running.",
        ),
    ] = "",
    url: Url = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List experiments with their outcomes and conclusions, including those deleted from the config."""
    given = {"search": search, "owner": owner, "tag": tag, "layer": layer, "metric": metric}
    query = {name: value for name, value in (given | {"outcome": outcome.lower()}).items() if value}
    reply = Admin(url, data_dir).call("GET", "/v1/experiments", params=query)
    if as_json:
        print_json(reply)
    elif reply["experiments"]:
        header = ["Experiment", "Layer", "Status", "Verdict", "Owner", "Tags", "Conclusion"]
        print_table(header, list(map(_row, reply["experiments"])))
    else:
        say("No experiment matches." if query else "There are no experiments yet.")


def _row(each: Mapping[str, Any]) -> list[str]:
    status = each["state"]
    if ship := each["shipped"]:
        status = f"shipped {ship['arm']}, by {ship['author']}, {ship['time'][:16].replace('T', ' ')} UTC"
    elif each["ended"]:
        status += f" {each['ended'][:10]}"
    verdict = each["results"]["decision"].replace("_", " ") if each["results"] else ""
    notes = [each["owner"] or "", ", ".join(each["tags"]), one_line(each["conclusion"])]
    return [each["experiment"], each["layer"] or "(holdout)", status, verdict, *notes]
