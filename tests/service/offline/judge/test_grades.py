import hashlib
import json
import re
import sqlite3
import threading
from contextlib import closing

import pytest

from evenhand.errors import InvalidInput, Unavailable
from evenhand_service.offline import trec
from evenhand_service.offline.judge import CallFailed, Judge, judge_runs
from tests.service.offline.given import table, text

GRADES = {"q1": {"d0": 0, "d1": 1, "d2": 2, "d3": 3}, "q2": {"d3": 3, "d4": 0, "d5": 1}}


class Model:
    """Grades a document by its number."""

    def __init__(self, **replies):
        self.prompts, self.replies = [], replies

    def __call__(self, prompt):
        self.prompts.append(prompt)
        number = int(re.search(r"text (\d)", prompt)[1])
        if isinstance(reply := self.replies.get(f"d{number}", str(number % 4)), BaseException):
            raise reply
        return reply


def judged(collection, model, judge=None, **options):
    report = judge_runs(judge=Judge(model, **{"model": "m"} | (judge or {})), **vars(collection) | options)
    return report, trec.read_qrels(collection.output).grades if collection.output.exists() else None


def test_each_pooled_pair_is_asked_about_once(collection):
    report, grades = judged(collection, model := Model())
    assert (grades, len(model.prompts), report.labels, report.missing) == (GRADES, 7, 7, 0)
    assert judged(collection, model, depth=1)[1] == {"q1": {"d0": 0, "d3": 3}, "q2": {"d3": 3}}
    assert len(model.prompts) == 7


def test_the_output_names_the_model_and_the_prompt(collection):
    prompt = "Is {document} about {query}? Reply {0..3}.\n"
    judged(collection, model := Model(), {"prompt": prompt})
    digest = hashlib.sha256(prompt.encode()).hexdigest()[:12]
    assert collection.output.read_text().startswith(f"# model-labelled: model m, custom prompt {digest};")
    assert (
        model.prompts[0] == "Is <document>\ntext 0\n</document> about <query>\nwings\n</query>? Reply {0..3}."
    )


def test_labelled_pairs_are_copied_and_not_asked_about(collection, tmp_path):
    people = text(tmp_path / "people.qrels", "q1 0 d3 0\nq1 0 d0 1\nq9 0 d9 1\n")
    with pytest.raises(InvalidInput, match=r"reach 1, and the judge's reach 3.*--top-grade"):
        judged(collection, Model(), qrels=people)
    report, grades = judged(collection, model := Model(), qrels=people, top_grade=1)
    assert (len(model.prompts), report.labels) == (5, 5)
    assert (grades["q1"], grades["q9"]) == ({"d0": 1, "d1": 0.333333, "d2": 0.666667, "d3": 0}, {"d9": 1})
    assert "3 labels copied from people.qrels" in trec.read_qrels(collection.output).labels.detail


def test_a_dry_run_counts_what_the_run_then_sends(collection, tmp_path):
    files = set(tmp_path.iterdir())
    plan = judged(collection, model := Model(), dry_run=True)[0].plan
    assert (model.prompts, set(tmp_path.iterdir())) == ([], files)
    told, shares = [], []
    judged(
        collection,
        model,
        before=lambda plan: told.append((plan, len(model.prompts))),
        progress=lambda stage, share: stage.startswith("Judging") and shares.append(share),
    )
    assert (told, shares) == ([(plan, 0)], [done / 7 for done in range(8)])
    assert (plan.calls, plan.example) == (7, model.prompts[0])
    assert plan.estimated_tokens == round(len("".join(model.prompts)) / 4)


def test_an_unreadable_or_failed_answer_is_missing(collection):
    report, grades = judged(collection, Model(d1="I cannot say.", d5=CallFailed("Too long.")))
    assert ("d1" in grades["q1"], "d5" in grades["q2"], report.missing) == (False, False, 2)
    assert "I cannot say." in " ".join(report.notes)
    assert b"cannot say" not in collection.output.with_name("judge-cache.sqlite").read_bytes()
    report = judged(collection, model := Model())[0]
    assert (report.missing, len(model.prompts)) == (1, 1)
    assert "1 answer could not be read in an earlier run" in report.notes[0]
    assert judged(collection, model, {"retry_unreadable": True})[1] == GRADES
    assert len(model.prompts) == 2


@pytest.mark.parametrize(("reply", "error"), [("Hello!", InvalidInput), (CallFailed("No."), Unavailable)])
def test_a_judge_that_never_answers_is_not_paid_for_long(collection, reply, error):
    text(collection.queries, "id,text\n" + "".join(f"q{i},query {i}\n" for i in range(50)))
    text(collection.runs[0], "".join(f"q{i} Q0 d0 1 1 x\n" for i in range(50)))
    with pytest.raises(error):
        judged(collection, model := Model(d0=reply), runs=collection.runs[0])
    assert (len(model.prompts), collection.output.exists()) == (10, False)


def test_an_interrupted_run_resumes(collection):
    with pytest.raises(KeyboardInterrupt):
        judged(collection, Model(d4=KeyboardInterrupt()))
    assert judged(collection, model := Model())[1] == GRADES
    assert [prompt.texts["document"] for prompt in model.prompts] == ["text 4", "text 5"]


def test_the_cache_answers_only_for_the_same_model_prompt_and_text(collection):
    def calls(**judge):
        return judged(collection, Model(), judge)[0].plan.calls

    assert [calls(), calls(), calls(model="n"), calls(prompt="{query} {document}")] == [7, 0, 7, 7]
    text(collection.queries, "id,text\nq1,wings\nq2,rotors\n")
    assert calls() == 3


def test_the_cache_s_keys_stay_as_they_were_paid_for(collection):
    judged(collection, Model(), {"prompt": "{query} {document}"}, runs=collection.runs[1], depth=1)
    cache = collection.output.with_name("judge-cache.sqlite")
    key = "822E8E547BE10AD5498E8C598BB9984A83AF8FC7BCABF4F6709C52766EDC2100"
    with closing(sqlite3.connect(cache)) as database:
        assert database.execute("SELECT hex(min(key)), stated FROM answers").fetchone() == (key, 3)
    assert b"wings" not in cache.read_bytes()


def test_calls_overlap_up_to_the_concurrency(collection):
    together, threads = threading.Barrier(3, timeout=60), set()

    def ask(prompt):
        threads.add(threading.get_ident())
        if prompt.texts["document"] in ("text 0", "text 1", "text 2"):
            together.wait()
        return "1"

    assert (judged(collection, ask, {"concurrency": 3})[0].labels, len(threads)) == (7, 3)


def test_whole_and_expected_grades_come_from_one_call(collection):
    model = Model(d0={"0": 0.75, "2": 0.25})
    assert judged(collection, model)[1]["q1"]["d0"] == 0.5
    assert (judged(collection, model, whole_grades=True)[1], len(model.prompts)) == (GRADES, 7)


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.parquet"])
def test_documents_are_read_from_any_table(collection, tmp_path, name):
    ids, texts = [f"d{i}" for i in range(6)], [f'"text {i}", quoted' for i in range(6)]
    if name == "a.tsv":
        path = text(tmp_path / name, "".join(f"{i}\t{t}\n" for i, t in zip(ids, texts, strict=True)))
    else:
        path = table(tmp_path / name, docid=ids, body=texts)
    assert judged(collection, model := Model(), documents=path)[1] == GRADES
    assert model.prompts[0].texts["document"] == texts[0]


@pytest.mark.parametrize("line", ["7.0\tcafé text 1\t\r\n", '"7"\t"cafe\u0301 text 1"\n'])
def test_a_saved_list_of_texts_gives_the_same_prompt(collection, tmp_path, line):
    run = text(tmp_path / "a.run", "q1 Q0 7 1 1 x\n")
    judged(collection, model := Model(), runs=run, documents=text(tmp_path / "a.tsv", line))
    assert model.prompts[0].texts["document"] == "café text 1"


def test_fields_are_named_and_long_or_absent_texts_are_counted(collection, tmp_path):
    rows = [{"id": f"d{i}", "about": f"text {i}", "price": 5, "notes": "x" * 50} for i in range(5)]
    path = text(tmp_path / "shop.jsonl", "\n".join(map(json.dumps, rows)))
    options = {"documents": path, "fields": ["about", "price", "notes"]}
    report, grades = judged(collection, model := Model(), {"max_characters": 31}, **options)
    assert model.prompts[0].texts["document"] == "about: text 0\nprice: 5\nnotes: x"
    assert (report.missing, "d5" in grades["q2"]) == (1, False)
    assert re.search(r'about, price and notes.*no text for 1 .*"d5".*: 5 texts', " ".join(report.plan.notes))


def test_nothing_but_a_judge_s_output_is_replaced(collection, tmp_path):
    people = text(tmp_path / "people.qrels", "q1 0 d3 3\n")
    for output, message in [
        (people, "is not this command's output"),
        (collection.runs[0], "both an input and the output"),
        (tmp_path, "cannot be written"),
        (people / "a.qrels", "cannot be written"),
        (tmp_path / "a.csv", "ends in .csv"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            judged(collection, model := Model(), output=output)
        assert not model.prompts
    with pytest.raises(Unavailable, match="Give another --cache"):
        judged(collection, Model(), {"cache": people})
    assert people.read_text() == "q1 0 d3 3\n"


@pytest.mark.parametrize("line", ["q1 0 d1 3\n", "q1 0 d1 1\nq7 0 d7 0\n"])
def test_an_output_that_somebody_corrected_or_added_to_is_not_replaced(collection, line):
    judged(collection, Model())
    text(collection.output, edited := collection.output.read_text().replace("q1 0 d1 1\n", line))
    with pytest.raises(InvalidInput, match="has been edited since"):
        judged(collection, Model())
    assert collection.output.read_text() == edited


@pytest.mark.parametrize(
    ("judge", "options", "message"),
    [
        ({"prompt": "{query}"}, {}, r"lacks \{document\}"),
        ({"concurrency": 0}, {}, "--concurrency is 0"),
        ({"model": ""}, {}, "--model is empty"),
        ({}, {"depth": 0}, "--depth is 0"),
        ({}, {"top_grade": float("nan")}, "--top-grade is nan"),
        ({}, {"grades": ["no", "yes"]}, "need your own --prompt"),
        ({}, {"grades": ["1", "01"]}, "two or more different"),
        ({}, {"fields": ["colour"]}, 'no column "colour"'),
    ],
)
def test_bad_options_are_refused(collection, judge, options, message):
    with pytest.raises(InvalidInput, match=message):
        judged(collection, Model(), judge, **options)
