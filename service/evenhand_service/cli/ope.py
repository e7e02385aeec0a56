"""`evenhand ope`: what other policies would have earned on a log."""

from typing import Annotated

import typer

from evenhand_service.cli.offline import column, print_offline
from evenhand_service.cli.output import Html, Json
from evenhand_service.cli.progress import progress_bar
from evenhand_service.cli.read_options import Decimal, Delimiter, Encoding, Sheet


def ope(
    files: Annotated[list[str], typer.Argument(help="Tables or globs, with a row a logged decision.")],
    reward: Annotated[str, column("What the logged action earned.")] = "reward",
    propensity: Annotated[str, column("The logging policy's probability of that action.")] = "propensity",
    target: Annotated[
        list[str] | None, column("A target policy's probability of it. Repeatable.", "target_propensity")
    ] = None,
    target_action: Annotated[
        list[str] | None, column("The action that a target policy would take. Repeatable.")
    ] = None,
    uniform: Annotated[
        int | None, typer.Option(metavar="N", help="Evaluate a uniform choice among N actions.")
    ] = None,
    unit: Annotated[str | None, column("Whose row it is.", "unit, if present")] = None,
    q_logged: Annotated[
        str | None, column("The logged action's predicted reward.", "q_logged, if present")
    ] = None,
    q_target: Annotated[
        list[str] | None, column("A target policy's predicted reward; one each.", "q_target, if present")
    ] = None,
    action: Annotated[str | None, column("The logged action. Cross-fits a reward model.")] = None,
    context: Annotated[list[str] | None, column("A category for that model. Repeatable.")] = None,
    clip: Annotated[float, typer.Option(help="The largest weight in clipped IPS.")] = 10.0,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Estimate from a log what other policies would have earned."""
    from evenhand_service.offline.ope import evaluate_policies

    with progress_bar() as progress:
        report = evaluate_policies(
            files,
            reward=reward,
            propensity=propensity,
            targets=target or (),
            target_actions=target_action or (),
            uniform=uniform,
            unit=unit,
            q_logged=q_logged,
            q_targets=q_target or (),
            action=action,
            context=context or (),
            clip=clip,
            progress=progress,
            encoding=encoding,
            delimiter=delimiter,
            decimal=decimal,
            sheet=sheet,
        )
    print_offline(report, as_json, html=html)
