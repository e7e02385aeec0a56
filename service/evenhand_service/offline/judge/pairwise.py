"""`evenhand offline pairwise`: which of two result lists or answers a model prefers, asked in both orders."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.offline.verdicts import position_bias
from evenhand_service.offline import Progress, silent, verdicts
from evenhand_service.offline.judge import inputs, prompts
from evenhand_service.offline.judge.answers import Scale
from evenhand_service.offline.judge.asking import Judge, Session
from evenhand_service.offline.judge.reports import JudgeReport, Plan
from evenhand_service.offline.outputs import output_path
from evenhand_service.offline.trec import File
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Files, Table
from evenhand_service.tables.source import normalised_name

_FIRST_WINS = Scale({"A": 1, "B": 0, "tie": 0.5})
_QUERY = ("query", "question", "prompt", "input")

_Side = str | list[str]


class _Input(NamedTuple):
    query: str
    sides: tuple[_Side, _Side] | None
    """The control's and the treatment's, or None if a text is lacking."""
    kept: dict[str, str | None]
    """The cells that identify it in the output."""


def judge_lists(
    control: File,
    treatment: File,
    queries: Files,
    documents: Files,
    judge: Judge,
    output: File,
    *,
    depth: int = 5,
    fields: Sequence[str] = (),
    dry_run: bool = False,
    before: Callable[[Plan], None] = lambda _: None,
    progress: Progress = silent,
    **reading: Unpack[ReadOptions],
) -> JudgeReport:
    """Ask which run's first `depth` results are better for each topic, and write the verdicts as a table.

    A run that lacks a topic shows an empty list. The options are as for `judge_runs`.
    """
    path = _table_path(output, [control, treatment, queries, documents], ["topic"])
    old, new = (inputs.top_results(run, depth, progress, reading) for run in (control, treatment))
    if not old.keys() & new.keys():
        raise InvalidInput(
            f"The runs share no topic: one has {show(min(old))}, and the other {show(min(new))}."
        )
    reader = inputs.TextReader(judge.max_characters, progress, reading)
    query_texts = reader.read(queries, inputs.QUERIES, old.keys() | new.keys())
    lists = {topic: (old.get(topic, []), new.get(topic, [])) for topic in sorted(query_texts)}
    wanted = {name for first, second in lists.values() for name in (*first, *second)}
    texts = reader.read(documents, inputs.DOCUMENTS, wanted, fields)
    cases = []
    for topic, (first, second) in lists.items():
        complete = all(name in texts for name in (*first, *second))
        sides = ([texts[name] for name in first], [texts[name] for name in second]) if complete else None
        cases.append(_Input(query_texts[topic], sides, {"topic": topic}))
    return _judge(cases, judge, path, reader.notes, dry_run, before, progress)


def judge_answers(
    files: Files,
    control: str,
    treatment: str,
    judge: Judge,
    output: File,
    *,
    query: str | None = None,
    keep: Sequence[str] = (),
    dry_run: bool = False,
    before: Callable[[Plan], None] = lambda _: None,
    progress: Progress = silent,
    **reading: Unpack[ReadOptions],
) -> JudgeReport:
    """Ask which of the answers in the columns `control` and `treatment` is better, for each row of a table.

    `query` names the column that they answer, and `keep` the columns to copy to the output, such as a user's
    id. An empty answer is shown as empty, so that an arm cannot gain by giving none.
    """
    path = _table_path(output, [files], ["row", *keep])
    if normalised_name(control) == normalised_name(treatment):
        raise InvalidInput(f"--control and --treatment are both {show(control)}. Give two columns.")
    if taken := [name for name in keep if normalised_name(name) in ("row", *verdicts.COLUMNS)]:
        raise InvalidInput(f"--keep is {show(taken[0])}, which is a column of the output. Rename it.")
    table = Table(files, [control, treatment, *keep, *([query] if query else _QUERY)], reading)
    query = query or next(filter(table.has, _QUERY), _QUERY[0])
    reader = inputs.TextReader(judge.max_characters, progress, reading)
    cases: list[_Input] = []
    optional = {control, treatment, *keep} - {query}
    for batch in table.batches(texts=[query, control, treatment, *keep], may_be_empty=optional):
        columns = (batch.texts[name].to_pylist() for name in (query, control, treatment, *keep))
        for question, old, new, *others in zip(*columns, strict=True):
            kept = {"row": str(len(cases) + 1), **dict(zip(keep, others, strict=True))}
            cases.append(_Input(reader.cut(question), (reader.cut(old or ""), reader.cut(new or "")), kept))
    return _judge(cases, judge, path, reader.notes, dry_run, before, progress)


def _table_path(output: File, read: Sequence[Files], kept: Sequence[str]) -> Path:
    if Path(output).suffix.lower() not in verdicts.SUFFIXES:
        raise InvalidInput(f"The verdicts are a table. End {output} in {' or '.join(verdicts.SUFFIXES)}.")
    return output_path(output, read, lambda path: verdicts.is_as_written(path, kept))


def _judge(
    cases: Sequence[_Input],
    judge: Judge,
    path: Path,
    notes: list[str],
    dry_run: bool,
    before: Callable[[Plan], None],
    progress: Progress,
) -> JudgeReport:
    template = prompts.Template(
        prompts.PAIRWISE if judge.prompt is None else judge.prompt, ("query", "a", "b")
    )
    same = np.array([case.sides is not None and case.sides[0] == case.sides[1] for case in cases])
    asked = {row: case.sides for row, case in enumerate(cases) if case.sides and not same[row]}
    questions = [
        {"query": cases[row].query, "a": a, "b": b}
        for row, sides in asked.items()
        for a, b in (sides, sides[::-1])
    ]
    session = Session(judge, template, _FIRST_WINS, questions, path)
    counted = f"Each input is asked about in both orders: {len(asked):,} of {len(cases):,}."
    identical = f" Ties without a call, where both arms show the same: {same.sum():,}." if same.any() else ""
    report = session.plan([counted + identical, *notes])
    before(report.plan)
    if dry_run:
        return report

    first_wins = np.full((len(cases), 2), np.nan)
    answers = [answer.finest for answer in session.answers(progress)]
    first_wins[list(asked)] = np.array(answers, dtype=float).reshape(-1, 2)
    control_first, treatment_first = (1 - first_wins[:, 0]).round(6), first_wins[:, 1].round(6)
    # With only one order answered there is no verdict, since it would carry the judge's position bias.
    margins = np.where(same, 0, control_first + treatment_first - 1)
    missing = np.isnan(margins)
    kept = {name: [case.kept[name] for case in cases] for name in cases[0].kept}
    verdicts.write(path, kept, control_first, treatment_first, margins, report.labelled_by)
    found = {
        "labels": int((~missing).sum()),
        "missing": int(missing.sum()),
        "position_bias": position_bias(control_first, treatment_first),
    }
    return report.model_copy(update=session.outcome() | found)
