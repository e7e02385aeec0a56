"""`evenhand analyze`: the report on an experiment whose data is in a file."""

from typing import Annotated

import typer

from evenhand.errors import InvalidInput
from evenhand_service.cli.output import Html, Json
from evenhand_service.cli.read_options import Decimal, Delimiter, Encoding, Sheet
from evenhand_service.cli.results import Markdown, print_report


def analyze(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="CSV, Parquet, JSON, workbooks or zip. Globs too.")
    ],
    control: Annotated[str, typer.Option(metavar="NAME", help="The control arm's name.")],
    metric: Annotated[
        list[str],
        typer.Option(
            metavar="COL|NUM/DEN", help="A mean over rows, or a ratio of sums. Repeatable; the first decides."
        ),
    ],
    arm: Annotated[
        str | None,
        typer.Option(
            metavar="COL", help="The column that names each row's arm.", show_default="a file or sheet each"
        ),
    ] = None,
    unit: Annotated[
        str | None,
        typer.Option(
            metavar="COL", help="What was randomised, if it has several rows. NUM/COL is then a unit's total."
        ),
    ] = None,
    independent_rows: Annotated[
        bool,
        typer.Option(
            "--independent-rows", help="Each row was randomised, even if a column looks like a unit."
        ),
    ] = False,
    totals: Annotated[
        str | None,
        typer.Option(
            metavar="COL", help="Rows are totals: this counts their units, and a metric those that converted."
        ),
    ] = None,
    covariate: Annotated[
        str | None, typer.Option(metavar="COL|NUM/DEN", help="From before the experiment, for CUPED.")
    ] = None,
    weight: Annotated[
        list[str] | None,
        typer.Option(metavar="ARM=N", help="An arm's intended weight. Repeatable.", show_default="equal"),
    ] = None,
    mde: Annotated[float | None, typer.Option(help="The relative effect that was planned for.")] = None,
    lower: Annotated[
        list[str] | None, typer.Option(metavar="METRIC", help="A metric that should fall. Repeatable.")
    ] = None,
    guardrail: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC=MARGIN", help="0.1 tolerates a rise of 10%, -0.02 a fall. Repeatable."),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COL", help="Break the results down by this.")] = None,
    hypothesis: Annotated[str, typer.Option(help="Quoted beside a flat result.")] = "",
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    as_json: Json = False,
    markdown: Markdown = False,
    html: Html = None,
) -> None:
    """Report on an experiment from a file with a row for each unit or event."""
    from evenhand_service.tables.analyze import analyze as analyze_table

    report = analyze_table(
        files,
        arm=arm,
        control=control,
        metrics=metric,
        unit=unit,
        independent_rows=independent_rows,
        totals=totals,
        covariate=covariate,
        weights=_numbers_by_name("--weight", weight, "control=90"),
        mde=mde,
        lower_is_better=lower or (),
        guardrails=_numbers_by_name("--guardrail", guardrail, "errors/requests=0.1"),
        by=by,
        hypothesis=hypothesis,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        sheet=sheet,
    )
    print_report(report, as_json, markdown, html)


def _numbers_by_name(option: str, texts: list[str] | None, example: str) -> dict[str, float]:
    found = {}
    for text in texts or ():
        try:
            name, number = text.rsplit("=", 1)
            found[name] = float(number)
        except ValueError:
            raise InvalidInput(
                f"{option} is {text[:60]!r}. Give a name and a number, as in {example}."
            ) from None
    return found
