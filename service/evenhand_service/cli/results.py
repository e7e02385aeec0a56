"""`evenhand results`: an experiment's report."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.errors import InvalidInput
from evenhand_service.cli.admin_client import Admin, DataDir, Url, experiment_path
from evenhand_service.cli.output import Html, Json, print_json, screen, write_html
from evenhand_service.cli.progress import progress_bar

if TYPE_CHECKING:
    from evenhand_analysis.report.model import Report

Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown.")]
_POLL_S = 0.5


def results(
    experiment: str,
    phase: Annotated[int | None, typer.Option(help="An earlier phase.", show_default="the latest")] = None,
    by: Annotated[
        str | None,
        typer.Option(
            help="Break the results down by a dimension, property:NAME, date, days_since_exposure or "
            "experiment:NAME."
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME: {...}'", help="Try a metric, written as in the config, without applying it."
        ),
    ] = None,
    wait: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="How long to wait for what is still being computed."),
    ] = 60,
    as_json: Json = False,
    markdown: Markdown = False,
    html: Html = None,
    url: Url = None,
    data_dir: DataDir = None,
) -> None:
    """Show an experiment's verdict, health and metrics."""
    from pydantic import ValidationError

    from evenhand_analysis.report.model import Report

    given = {"phase": phase, "by": by, "metric": metric}
    query = {name: value for name, value in given.items() if value is not None}
    admin, deadline = Admin(url, data_dir), time.monotonic() + wait

    def fetch() -> Report:
        try:
            return Report.model_validate(
                admin.call("GET", experiment_path(experiment, "results"), params=query)
            )
        except ValidationError:
            raise InvalidInput(
                "The server's report has another shape. Use the server's version of Evenhand."
            ) from None

    if _awaited(report := fetch()):
        with progress_bar() as show:
            while (awaited := _awaited(report)) and time.monotonic() < deadline:
                show(f"Computing {', '.join(awaited)}", None)
                time.sleep(_POLL_S)
                report = fetch()
    print_report(report, as_json, markdown, html)


def _awaited(report: "Report") -> list[str]:
    """Nothing is on its way while the consumers are down, and the report says that they are."""
    if report.health["lag"].status == "fail" and report.as_of is not None:
        return []
    final = report.health.get("final_results")
    awaited = ["the final results"] if final and final.observed.get("pending") else list(report.pending)
    if report.breakdown and report.breakdown.pending:
        awaited.append(f"the breakdown by {report.breakdown.dimension}")
    return awaited


def print_report(
    report: "Report", as_json: bool = False, markdown: bool = False, html: Path | None = None
) -> None:
    from evenhand_analysis.render.markdown import render as render_markdown
    from evenhand_analysis.render.terminal import render

    if as_json and markdown:
        raise InvalidInput("--json and --markdown cannot go together. Give one.")
    if html:
        write_html(html, "report", report=report)
    if as_json:
        print_json(report.model_dump(mode="json"))
    elif markdown:
        typer.echo(render_markdown(report))
    else:
        typer.echo(render(report, *screen()))
