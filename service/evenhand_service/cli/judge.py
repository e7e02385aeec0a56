"""`evenhand offline judge` and `evenhand offline pairwise`: labels from a model."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.formatting import count
from evenhand_service.cli.output import Json, print_json, say
from evenhand_service.cli.progress import progress_bar
from evenhand_service.cli.read_options import Decimal, Delimiter, Encoding, Sheet

if TYPE_CHECKING:
    from evenhand_service.offline.judge.reports import JudgeReport, Plan


def _option(metavar: str, text: str, *names: str, default: str | bool = True) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=default)


_QUERIES = _option("FILE", "A table of each topic's id and text.")
_DOCUMENTS = _option("FILE", "A table of each document's id and text. Repeatable.")
Endpoint = Annotated[str, _option("URL", "An OpenAI-compatible API, such as http://127.0.0.1:8080/v1.")]
Model = Annotated[str, _option("NAME", "The model to ask. The output and the cache record it.")]
Fields = Annotated[
    list[str] | None, _option("COL", "A column to show. Repeatable.", "--field", default="title and text")
]
Prompt = Annotated[Path | None, _option("FILE", "Your own prompt.", default="ours")]
Parameters = Annotated[
    list[str] | None, _option("NAME=VALUE", "For each request; null removes one. Repeatable.", "--param")
]
MaxCharacters = Annotated[int, _option("N", "Cut each text to this length.")]
Concurrency = Annotated[int, _option("N", "The most calls at once.")]
Retries = Annotated[int, _option("N", "Of a call that may succeed later.")]
Timeout = Annotated[float, _option("SECONDS", "For each call.")]
Proxy = Annotated[str | None, _option("URL", "Reach the endpoint through this HTTP proxy.")]
Cache = Annotated[Path | None, _option("FILE", "Of answers.", default="judge-cache.sqlite beside the output")]
RetryUnreadable = Annotated[
    bool, typer.Option("--retry-unreadable", help="Ask again where a cached answer could not be read.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Count the calls and tokens, show a prompt, and send nothing.")
]


def judge(
    context: typer.Context,
    runs: Annotated[list[str], typer.Argument(help="The rankings to pool: TREC files or tables.")],
    queries: Annotated[str, _QUERIES],
    documents: Annotated[list[str], _DOCUMENTS],
    endpoint: Endpoint,
    model: Model,
    output: Annotated[Path, _option("QRELS", "The file to write.", "--output", "-o")],
    depth: Annotated[int, _option("N", "Pool this many of each run's results for a topic.")] = 10,
    qrels: Annotated[
        list[str] | None, _option("FILE", "Labels that you have: copied, and not asked for. Repeatable.")
    ] = None,
    top_grade: Annotated[float | None, _option("N", "Rescale the judge's grades to end here.")] = None,
    fields: Fields = None,
    prompt: Prompt = None,
    grades: Annotated[str, _option("A,B,...", "The answers that --prompt allows, worst first.")] = "0,1,2,3",
    whole_grades: Annotated[
        bool, typer.Option("--whole-grades", help="Write the stated grade, and not the expected one.")
    ] = False,
    parameters: Parameters = None,
    max_characters: MaxCharacters = 4000,
    concurrency: Concurrency = 4,
    retries: Retries = 5,
    timeout: Timeout = 120,
    proxy: Proxy = None,
    cache: Cache = None,
    retry_unreadable: RetryUnreadable = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
) -> None:
    """Ask a model to grade the runs' top results, and write the grades as qrels."""
    from evenhand_service.offline.judge import judge_runs

    with _shared_arguments(context.params) as shared:
        report = judge_runs(
            runs,
            queries,
            documents,
            depth=depth,
            qrels=qrels or (),
            top_grade=top_grade,
            grades=grades.split(","),
            fields=fields or (),
            whole_grades=whole_grades,
            **shared,
        )
    _print(report, "grade", output, dry_run, as_json)


def pairwise(
    context: typer.Context,
    files: Annotated[
        list[str],
        typer.Argument(help="Tables of answers; with --queries, the control's run and the treatment's."),
    ],
    endpoint: Endpoint,
    model: Model,
    output: Annotated[Path, _option("FILE", "The verdicts: .csv or .parquet.", "--output", "-o")],
    queries: Annotated[str | None, _QUERIES] = None,
    documents: Annotated[list[str] | None, _DOCUMENTS] = None,
    depth: Annotated[int | None, _option("N", "Show this many results of each run.", default="5")] = None,
    fields: Fields = None,
    control: Annotated[str | None, _option("COL", "The control's answers.")] = None,
    treatment: Annotated[str | None, _option("COL", "The treatment's answers.")] = None,
    query: Annotated[str | None, _option("COL", "What they answer.", default="query or question")] = None,
    keep: Annotated[list[str] | None, _option("COL", "Copy this column to the output. Repeatable.")] = None,
    prompt: Prompt = None,
    parameters: Parameters = None,
    max_characters: MaxCharacters = 4000,
    concurrency: Concurrency = 4,
    retries: Retries = 5,
    timeout: Timeout = 120,
    proxy: Proxy = None,
    cache: Cache = None,
    retry_unreadable: RetryUnreadable = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
) -> None:
    """Ask a model which of two lists or answers is better, in both orders."""
    from evenhand_service.offline.judge import judge_answers, judge_lists

    with _shared_arguments(context.params) as shared:
        if queries and documents and len(files) == 2 and not (control or treatment or query or keep):
            if depth is not None:
                shared["depth"] = depth
            report = judge_lists(files[0], files[1], queries, documents, fields=fields or (), **shared)
        elif control and treatment and depth is None and not (queries or documents or fields):
            report = judge_answers(files, control, treatment, query=query, keep=keep or (), **shared)
        else:
            raise InvalidInput(
                "Give two runs with --queries and --documents, or a table of answers with --control and"
                " --treatment. The options of one do not apply to the other."
            )
    _print(report, "verdict", output, dry_run, as_json)


@contextmanager
def _shared_arguments(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments that every judging function takes, from the options that both commands have."""
    from evenhand_service.offline.judge import ChatEndpoint, Judge
    from evenhand_service.offline.judge.inputs import read_prompt

    def picked(*names: str) -> Any:
        return {name: given[name] for name in names}

    endpoint = ChatEndpoint(
        given["endpoint"],
        given["model"],
        parameters=dict(map(_parameter, given["parameters"] or ())),
        timeout_s=given["timeout"],
        proxy=given["proxy"],
    )
    with endpoint, progress_bar() as progress:
        judge = Judge(
            endpoint,
            prompt=read_prompt(given["prompt"], picked("encoding")) if given["prompt"] else None,
            **picked("max_characters", "concurrency", "retries", "cache", "retry_unreadable"),
        )
        shared = picked("output", "dry_run", "encoding", "delimiter", "decimal", "sheet")
        yield shared | {"judge": judge, "progress": progress, "before": _say_plan(given["dry_run"])}


def _parameter(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise InvalidInput(f"--param is {show(text)}. Give NAME=VALUE, such as max_tokens=16.")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _say_plan(dry_run: bool) -> Callable[["Plan"], None]:
    return lambda plan: None if dry_run else say("\n".join([*plan.notes, plan.summary]), err=True)


def _print(report: "JudgeReport", noun: str, output: Path, dry_run: bool, as_json: bool) -> None:
    plan = report.plan
    if as_json:
        print_json(report.model_dump(mode="json"))
    elif dry_run:
        example = ["The first call's prompt:", "", plan.example, ""] if plan.example else []
        say("\n".join([*example, *plan.notes, plan.summary, "Nothing was sent."]))
    else:
        lines = [f"Wrote {count(report.labels, noun)} to {output}, {report.labelled_by}."]
        lines += [f"Missing: {count(report.missing, noun)}."] if report.missing else []
        lines += [f"The server counted {count(report.tokens_used, 'token')}."] if report.tokens_used else []
        lines += [report.position_bias.summary] if report.position_bias else []
        say("\n".join([*lines, *report.notes]))
