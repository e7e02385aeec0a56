"""`evenhand export`: the archive's events, units or logged choices, as Parquet or CSV."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from evenhand.errors import InvalidInput
from evenhand_analysis.formatting import count
from evenhand_service.cli import archive_options
from evenhand_service.cli.output import say
from evenhand_service.runtime.clock import now_ms

_SUFFIXES = (".parquet", ".csv", ".csv.gz")


def export(
    experiment: Annotated[
        str | None, typer.Argument(help="Only what counts for this experiment, each row with its arm.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="A .parquet, .csv or .csv.gz.", show_default="CSV, printed"
        ),
    ] = None,
    units: Annotated[bool, typer.Option("--units", help="A row for each unit, with its metrics.")] = False,
    ope: Annotated[
        bool,
        typer.Option("--ope", help="A row for each logged choice or bandit's decision, with its reward."),
    ] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 7d, 2027-01-02 or 2027-01-02T10:00:00Z.")
    ] = None,
    phase: Annotated[int | None, typer.Option(help="An earlier phase.", show_default="the latest")] = None,
    triggered: Annotated[
        bool, typer.Option("--triggered", help="Only units that fired the trigger, from then on.")
    ] = False,
    reward: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="With --ope, the rewarding event.", show_default="a bandit's own, or click"
        ),
    ] = None,
    unit_type: Annotated[str, typer.Option(help="With --ope and no experiment.")] = "user",
    wait: archive_options.Wait = archive_options.WAIT_S,
    data_dir: archive_options.ServerDir = None,
    archive: archive_options.Location = None,
    namespace: archive_options.Namespace = None,
    redis: archive_options.Redis = None,
    kafka: archive_options.Kafka = None,
    engine: archive_options.Engine = None,
) -> None:
    """Write deduplicated events from the archive, or a row for each unit."""
    from evenhand_service.history.export import Request, tables
    from evenhand_service.history.export_files import write_file, write_standard_output
    from evenhand_service.results.reports import find_phase

    if units and ope:
        raise InvalidInput("--units and --ope cannot go together. Give one.")
    if experiment is None and (units or triggered or phase is not None):
        raise InvalidInput(
            "--units, --triggered and --phase need an experiment: evenhand export NAME --units."
        )
    if out and not out.name.lower().endswith(_SUFFIXES):
        raise InvalidInput(f"--out is {out}. Give a name that ends in {', '.join(_SUFFIXES)}.")
    if out and not out.parent.is_dir():
        raise InvalidInput(f"--out is {out}, but there is no directory {out.parent}.")
    since_ms = archive_options.since_ms(since)
    with archive_options.reading(
        wait, data_dir=data_dir, archive=archive, namespace=namespace, redis=redis, kafka=kafka, engine=engine
    ) as opened:
        found = None if experiment is None else find_phase(opened.version, experiment, phase)
        if found and triggered and not found.definition.trigger:
            raise InvalidInput(f"{experiment} has no trigger. Leave out --triggered.")
        bandit = found.definition if found and found.draws_per_request else None
        if bandit and not ope:
            raise InvalidInput(
                f"{experiment} is a bandit, so a unit belongs to no one arm. For a row for each "
                f"request, use `evenhand export {experiment} --ope`."
            )
        request = Request(
            "decisions" if bandit else "units" if units else "choices" if ope else "events",
            found,
            triggered,
            since_ms,
            reward or (bandit.credited_event if bandit else "click"),
            unit_type,
        )
        with closing(tables(*opened, request, now_ms())) as exported:
            rows = write_file(exported, out) if out else write_standard_output(exported)
    hint = (
        f" --ope needs events of a {unit_type} with request, item and propensity."
        if ope and not (rows or bandit)
        else ""
    )
    say(f"Wrote {count(rows, 'row')}{f' to {out}' if out else ''}.{hint}", err=True)
    if found and found.definition.trigger and not triggered:
        say("Its report's metrics count from the trigger: add --triggered for those.", err=True)
