"""`evenhand offline labels`: graded labels from impressions and clicks."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.errors import InvalidInput
from evenhand_analysis.formatting import aligned
from evenhand_analysis.render.canvas import BOLD, DIM, Canvas
from evenhand_service.cli import archive_options, read_options
from evenhand_service.cli.offline import column
from evenhand_service.cli.output import Json, print_json, say, screen
from evenhand_service.cli.progress import progress_bar

if TYPE_CHECKING:
    from evenhand_analysis.offline.click_labels import ClickReport


def _events(metavar: str, text: str, default: str | bool = False, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=f"From the archive: {text}", show_default=default)


def labels(
    out: Annotated[
        Path, typer.Option("--out", "--output", "-o", metavar="QRELS", help="The labels to write.")
    ],
    files: Annotated[
        list[str] | None,
        typer.Argument(help="Tables or globs, with a row an impression.", show_default="the archive"),
    ] = None,
    query: Annotated[str | None, column("The query; in the archive, its property.", "query")] = None,
    item: Annotated[str | None, column("The item shown.", "item")] = None,
    position: Annotated[str | None, column("Its place; in the archive, its property.", "position")] = None,
    clicked: Annotated[str | None, column("Whether it was clicked.", "clicked")] = None,
    ranker: Annotated[str | None, column("The randomly chosen ranker.", "ranker, if present")] = None,
    time: Annotated[str | None, column("When it was shown.", "time, if present")] = None,
    impressions: Annotated[
        str | None, column("How many impressions the row is.", "impressions, if present")
    ] = None,
    randomised: Annotated[
        bool, typer.Option("--randomised", help="Declares that items changed position only at random.")
    ] = False,
    pool_days: Annotated[
        bool, typer.Option("--pool-days", help="Compare across days. Declares that interest was steady.")
    ] = False,
    bias: Annotated[
        str | None, typer.Option(metavar="1,0.6,...", help="A known curve, to use in place of an estimate.")
    ] = None,
    min_searches: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Leave out rarer queries. 0 labels all.", show_default="10"),
    ] = None,
    as_json: Json = False,
    experiments: Annotated[
        list[str] | None, _events("NAME", "only this experiment. Repeatable.", False, "--experiment")
    ] = None,
    since: Annotated[str | None, _events("TIME", "such as 7d or 2027-01-02.")] = None,
    where: Annotated[
        list[str] | None, _events("PROPERTY=VALUE", "only such impressions. Repeatable.")
    ] = None,
    impression_event: Annotated[str | None, _events("TYPE", "an item shown.", "impression")] = None,
    click_event: Annotated[str | None, _events("TYPE", "an item chosen.", "click")] = None,
    unit_type: Annotated[str | None, _events("TYPE", "whose events.", "the experiment's, or user")] = None,
    wait: archive_options.Wait = archive_options.WAIT_S,
    data_dir: archive_options.ServerDir = None,
    archive: archive_options.Location = None,
    namespace: archive_options.Namespace = None,
    redis: archive_options.Redis = None,
    kafka: archive_options.Kafka = None,
    engine: archive_options.Engine = None,
    encoding: read_options.Encoding = None,
    delimiter: read_options.Delimiter = None,
    decimal: read_options.Decimal = None,
    sheet: read_options.Sheet = None,
) -> None:
    """Turn impressions and clicks into graded labels, corrected for position bias."""
    from evenhand_service.offline.clicks import labels_from_archive, labels_from_table

    shared = _given(query=query, position=position, bias=_curve(bias), min_searches=min_searches)
    shared |= {"randomised": randomised, "pool_days": pool_days}
    of_table = _given(item=item, clicked=clicked, ranker=ranker, time=time, impressions=impressions)
    of_table |= _given(encoding=encoding, delimiter=delimiter, decimal=decimal, sheet=sheet)
    of_archive = _given(experiment=experiments, since=since, where=where, unit_type=unit_type)
    of_archive |= _given(impression_event=impression_event, click_event=click_event, engine=engine)
    of_archive |= _given(data_dir=data_dir, archive=archive, namespace=namespace, redis=redis, kafka=kafka)
    if misplaced := next(iter(of_archive if files else of_table), None):
        advice = "the archive. Leave it out, or give no file" if files else "a table. Give a file"
        raise InvalidInput(f"--{misplaced.replace('_', '-')} is for {advice}.")
    with progress_bar() as progress:
        if files:
            report = labels_from_table(files, out, progress=progress, **shared, **of_table).report
        else:
            of_archive["experiments"] = of_archive.pop("experiment", ())
            of_archive["since_ms"] = archive_options.since_ms(of_archive.pop("since", None))
            of_archive["where"] = dict(map(_condition, where or []))
            report = labels_from_archive(out, wait_s=wait, progress=progress, **shared, **of_archive).report
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        _print(report)
    say(f"Wrote {out}.", err=True)


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _curve(text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise InvalidInput(
            f"--bias is {text[:60]!r}. Give a number for each position, as in 1,0.6,0.45."
        ) from None


def _condition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise InvalidInput(f"--where is {text[:60]!r}. Give PROPERTY=VALUE.")
    return name, value


def _print(report: "ClickReport") -> None:
    canvas = Canvas(*screen())
    table = [["Position", "Examination", "95% interval", ""]]
    for each in report.bias:
        interval = "{:.3f} to {:.3f}".format(*each.interval) if each.interval else ""
        remark = "interpolated" if each.interpolated else ""
        table.append([f"{each.position}", f"{each.examination:.3f}", interval, remark])
    header, *rows = (f"  {line}" for line in aligned(table))
    canvas.prose(report.summary, 0, "", BOLD)
    canvas.lines += ["", canvas.paint(header, DIM), *rows, ""]
    canvas.prose(" ".join(report.notes), 0, "", DIM)
    typer.echo("\n".join(canvas.lines))
