"""`evenhand offline judge`: a model's grades for the pooled top results of some runs."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Unpack

from evenhand.errors import InvalidInput
from evenhand_analysis.formatting import count
from evenhand_service.offline import Progress, silent, trec
from evenhand_service.offline.entries import MAX_GRADE
from evenhand_service.offline.judge import inputs, prompts
from evenhand_service.offline.judge.answers import Scale
from evenhand_service.offline.judge.asking import Judge, Session
from evenhand_service.offline.judge.reports import JudgeReport, Plan
from evenhand_service.offline.outputs import qrels_path, write_labels
from evenhand_service.offline.run_pairs import COPIED
from evenhand_service.offline.trec import ByTopic, File
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Files, expand

DEFAULT_GRADES = ("0", "1", "2", "3")


def judge_runs(
    runs: Files,
    queries: Files,
    documents: Files,
    judge: Judge,
    output: File,
    *,
    depth: int = 10,
    qrels: Files = (),
    top_grade: float | None = None,
    grades: Sequence[str] = DEFAULT_GRADES,
    fields: Sequence[str] = (),
    whole_grades: bool = False,
    dry_run: bool = False,
    before: Callable[[Plan], None] = lambda _: None,
    progress: Progress = silent,
    **reading: Unpack[ReadOptions],
) -> JudgeReport:
    """Grade each run's first `depth` results for each topic, and write them to `output` as qrels.

    Pairs that `qrels` already label are not asked about, and those labels are copied to the output.
    `top_grade` rescales the judge's grades to their scale. `grades` are the answers that the judge's prompt
    allows, from the worst to the best. `fields` are the documents' columns to show. `whole_grades` writes the
    grade that the judge stated in place of the expected grade. `before` is told the cost before the first
    call, and `dry_run` stops there.
    """
    scale = Scale.of_grades(grades)
    if judge.prompt is None and tuple(scale.values) != DEFAULT_GRADES:
        raise InvalidInput("Our prompt asks for 0, 1, 2 or 3. Other --grades need your own --prompt.")
    template = prompts.Template(
        prompts.GRADING if judge.prompt is None else judge.prompt, ("query", "document")
    )
    existing_files = expand(qrels) if qrels else []
    path = qrels_path(output, [runs, queries, documents, *existing_files], "model")
    labels = _existing(existing_files, reading)
    copied = sum(map(len, labels.values()))
    factor = _rescaling(scale, labels, top_grade)
    tops = [inputs.top_results(run, depth, progress, reading) for run in expand(runs)]
    pool = sorted({(topic, name) for top in tops for topic, names in top.items() for name in names})
    unlabelled = [(topic, name) for topic, name in pool if name not in labels.get(topic, ())]

    reader = inputs.TextReader(judge.max_characters, progress, reading)
    query_texts = reader.read(queries, inputs.QUERIES, {topic for topic, _ in pool})
    wanted = {name for topic, name in pool if topic in query_texts}
    document_texts = reader.read(documents, inputs.DOCUMENTS, wanted, fields)
    asked = [(topic, name) for topic, name in unlabelled if topic in query_texts and name in document_texts]
    questions = [{"query": query_texts[topic], "document": document_texts[name]} for topic, name in asked]
    session = Session(judge, template, scale, questions, path)

    known = f", {len(pool) - len(unlabelled):,} of them labelled already" if copied else ""
    report = session.plan(
        [f"The pool has {count(len(pool), 'pair')} at depth {depth}{known}.", *reader.notes]
    )
    before(report.plan)
    if dry_run:
        return report

    graded = 0
    for (topic, name), answer in zip(asked, session.answers(progress), strict=True):
        if (grade := answer.stated if whole_grades else answer.finest) is not None:
            labels.setdefault(topic, {})[name] = round(grade * factor, 6)
            graded += 1
    names = ", ".join(file.name for file in existing_files)
    detail = session.source + (f"; {copied:,} {COPIED} {names}" if copied else "")
    write_labels(path, labels, "model", detail)
    counts = {"labels": graded, "missing": len(unlabelled) - graded}
    return report.model_copy(update=session.outcome() | counts)


def _existing(files: Sequence[Path], reading: ReadOptions) -> ByTopic:
    """Where several files label a pair, the first counts."""
    found: ByTopic = {}
    for file in files:
        for topic, grades in trec.read_qrels(file, reading).grades.items():
            found[topic] = grades | found.get(topic, {})
    return found


def _rescaling(scale: Scale, existing: ByTopic, top_grade: float | None) -> float:
    """Labels on two scales in one file would let one kind outweigh the other."""
    if top_grade is not None:
        if not 0 < top_grade <= MAX_GRADE:
            raise InvalidInput(f"--top-grade is {top_grade:g}. Give above 0, and up to {MAX_GRADE:,}.")
        return top_grade / scale.highest
    highest = max((max(grades.values()) for grades in existing.values()), default=scale.highest)
    if math.ceil(highest) != scale.highest:
        raise InvalidInput(
            f"The grades in --qrels reach {highest:g}, and the judge's reach {scale.highest:g}. Give the"
            " top of their scale as --top-grade, and the judge's grades are rescaled to it."
        )
    return 1
