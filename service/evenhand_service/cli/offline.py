"""`evenhand offline`: a run's relevance, and paired comparisons."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.errors import InvalidInput
from evenhand_service.cli.output import Html, Json, print_json, say, screen, write_html
from evenhand_service.cli.progress import progress_bar
from evenhand_service.cli.read_options import Decimal, Delimiter, Encoding, Sheet

if TYPE_CHECKING:
    from evenhand_analysis.offline.sections import OfflineReport

app = typer.Typer(help="Score and compare rankers on judged data.", no_args_is_help=True)

Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric", help="precision@K, recall@K, ndcg[@K], mrr[@K], map[@K] or judged[@K]. Repeatable."
    ),
]
RelevanceLevel = Annotated[float, typer.Option(help="The lowest grade that counts as relevant.")]
SkipMissing = Annotated[
    bool, typer.Option("--skip-missing", help="Leave out judged topics that a run lacks, not score them 0.")
]


def column(text: str, default: str | bool = True, *names: str) -> Any:
    return typer.Option(*names, metavar="COL", help=text, show_default=default)


@app.command()
def score(
    qrels: Annotated[str, typer.Argument(help="The judgements: TREC lines, a table or nested JSON.")],
    run: Annotated[str, typer.Argument(help="The ranking, in the same formats or MS MARCO's.")],
    metrics: Metrics = None,
    relevance_level: RelevanceLevel = 1,
    skip_missing: SkipMissing = False,
    per_topic: Annotated[bool, typer.Option("--per-topic", help="Show each topic too.")] = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
) -> None:
    """Score a run as trec_eval does."""
    from evenhand_service.offline.score import DEFAULT_METRICS, score_run

    with progress_bar() as progress:
        report = score_run(
            qrels,
            run,
            metrics or DEFAULT_METRICS,
            relevance_level=relevance_level,
            skip_missing=skip_missing,
            progress=progress,
            encoding=encoding,
            delimiter=delimiter,
            decimal=decimal,
            sheet=sheet,
        )
    if not as_json:
        print_offline(report, as_json, per_topic)
        return
    print_json(report.scores | ({"per_topic": report.per_topic} if per_topic else {}))
    for note in report.notes:
        say(note, err=True)


@app.command()
def compare(
    files: Annotated[
        list[str],
        typer.Argument(help="Tables of scores; with --qrels, the control's run and the treatment's."),
    ],
    qrels: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judgements, to compare two runs.")
    ] = None,
    trusted: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Human judgements of a random few topics, to correct a model's --qrels."
        ),
    ] = None,
    unjudged: Annotated[
        str,
        typer.Option(
            metavar="unknown|irrelevant",
            help="Unless irrelevant, a verdict that they could overturn is withheld.",
        ),
    ] = "unknown",
    metrics: Metrics = None,
    relevance_level: RelevanceLevel = 1,
    skip_missing: SkipMissing = False,
    control: Annotated[list[str] | None, column("The control's scores. Repeat for each dimension.")] = None,
    treatment: Annotated[list[str] | None, column("The treatment's, in the same order.")] = None,
    winner: Annotated[
        str | None, column("Pairwise verdicts, whose values --control and --treatment then name.", "winner")
    ] = None,
    unit: Annotated[str | None, column("Whose input a row is, where users repeat.")] = None,
    dimension: Annotated[str | None, column("What a row scores, where dimensions are rows.")] = None,
    judge: Annotated[str | None, column("Who scored a row. Needs --input.")] = None,
    input_id: Annotated[str | None, column("The input that a row scores.", True, "--input")] = None,
    pre_treatment: Annotated[
        list[str] | None,
        typer.Option(metavar="COL=VALUE", help="Keep these rows. Declares that no arm could change COL."),
    ] = None,
    fired: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="CONTROL_COL TREATMENT_COL", help="Compare how often the arms fired."),
    ] = None,
    min_effect: Annotated[float | None, typer.Option(help="The smallest gain worth having.")] = None,
    mechanism: Annotated[str | None, typer.Option(help="Why the change should help, for a null.")] = None,
    seed: Annotated[int, typer.Option(help="The bootstrap's.")] = 0,
    as_json: Json = False,
    html: Html = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
) -> None:
    """Compare two runs, or two arms' judged scores, input by input."""
    from evenhand_service.offline.compare import compare_runs, compare_scores

    with progress_bar() as progress:
        shared: dict[str, Any] = {"min_effect": min_effect, "mechanism": mechanism, "seed": seed}
        shared |= {"encoding": encoding, "delimiter": delimiter, "decimal": decimal, "sheet": sheet}
        if qrels is None:
            if metrics or relevance_level != 1 or skip_missing or trusted or unjudged != "unknown":
                raise InvalidInput(
                    "--metric, --relevance-level, --skip-missing, --trusted and --unjudged are for runs: give"
                    " --qrels."
                )
            report = compare_scores(
                files,
                control or (),
                treatment or (),
                winner=winner,
                unit=unit,
                dimension=dimension,
                judge=judge,
                input_id=input_id,
                pre_treatment=_conditions(pre_treatment or []),
                fired=fired,
                progress=progress,
                **shared,
            )
        elif len(files) != 2 or any(
            (control, treatment, winner, unit, dimension, judge, input_id, pre_treatment, fired)
        ):
            raise InvalidInput(
                "With --qrels, give the control's run and the treatment's, and name no columns."
            )
        else:
            report = compare_runs(
                qrels,
                files[0],
                files[1],
                metrics or ["ndcg@10"],
                trusted=trusted,
                unjudged=unjudged,
                relevance_level=relevance_level,
                skip_missing=skip_missing,
                progress=progress,
                **shared,
            )
    print_offline(report, as_json, html=html)


def print_offline(
    report: "OfflineReport", as_json: bool, per_topic: bool = False, html: Path | None = None
) -> None:
    from evenhand_analysis.offline.terminal import render

    if html:
        from evenhand_service.dashboard.offline_page import offline_page

        write_html(html, "offline", **offline_page(report))
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        typer.echo(render(report, *screen(), per_topic))


def _conditions(texts: list[str]) -> dict[str, str]:
    conditions: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or name in conditions:
            raise InvalidInput(f"--pre-treatment is {text[:60]!r}. Give COL=VALUE, once for a column.")
        conditions[name] = value
    return conditions
