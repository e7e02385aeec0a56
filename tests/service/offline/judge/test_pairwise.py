import csv
import json

import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_service.offline.compare import compare_scores
from evenhand_service.offline.judge import Judge, judge_answers, judge_lists
from tests.service.offline.given import table
from tests.support.evenhand import evenhand


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def answers(tmp_path):
    return table(
        tmp_path / "answers.csv",
        user=[f"=u{i // 2}" for i in range(60)],
        question=[f"question {i}" for i in range(60)],
        old=["poor"] * 60,
        new=["good"] * 60,
    )


def test_a_judge_that_always_picks_the_first_finds_only_ties(answers, tmp_path):
    report = judge_answers(answers, "old", "new", Judge(lambda _: "A", "m"), output := tmp_path / "v.parquet")
    assert (report.position_bias.first_wins, report.position_bias.consistent) == (1, 0)
    compared = compare_scores(output)
    assert (compared.outcome, compared.metrics["wins"].ties) == ("unclear", 60)
    assert any("favours the first position" in note for note in compared.notes)


def test_probabilities_show_a_preference_beneath_the_bias(answers, serve, tmp_path):
    def answer(request):
        first = 0.9 if request.prompt.index("good") < request.prompt.index("poor") else 0.7
        return {"A": first, "B": 1 - first}

    server, output = serve(answer), tmp_path / "v.csv"
    command = ["offline", "pairwise", answers, "--control", "old", "--treatment", "new", "--keep", "user"]
    done = evenhand(*command, "--endpoint", server.url, "--model", "m", "-o", output)
    assert "the arm shown first wins 80.0%" in done.stdout
    assert (len(server.requests), rows(output)[0]["user"]) == (120, "'=u0")
    compared = json.loads(evenhand("offline", "compare", output, "--unit", "user", "--json").stdout)
    result = compared["metrics"]["wins"]
    assert (result["outcome"], result["units"], result["treatment"]) == ("better", 30, approx(0.6))
    assert any("model-labelled: model m, default prompt" in note for note in compared["notes"])


def test_one_order_alone_is_no_verdict(answers, tmp_path):
    def ask(prompt):
        return "Sorry." if (prompt.texts["query"], prompt.texts["a"]) == ("question 0", "poor") else "A"

    report = judge_answers(answers, "old", "new", Judge(ask, "m"), output := tmp_path / "v.csv")
    assert (report.labels, report.missing, rows(output)[0]["winner"]) == (59, 1, "")
    assert compare_scores(output).metrics["wins"].pairs == 59


def test_lists_are_shown_in_rank_order_and_equal_ones_cost_nothing(collection, tmp_path):
    shown = []

    def ask(prompt):
        shown.append((prompt.texts["a"], prompt.texts["b"]))
        return "A" if prompt.texts["a"] > prompt.texts["b"] else "B"

    texts, output = (collection.queries, collection.documents), tmp_path / "v.csv"
    judge_lists(*collection.runs, *texts, Judge(ask, "m"), output, depth=2)
    old, new = ["text 0", "text 1"], ["text 3", "text 2"]
    assert shown == [(old, new), (new, old)]
    assert [(row["topic"], row["winner"]) for row in rows(output)] == [("q1", "treatment"), ("q2", "tie")]
    assert judge_lists(*collection.runs, *texts, Judge(ask, "m"), output, depth=2).plan.calls == 0


@pytest.mark.parametrize("name", ["v.csv", "v.parquet"])
def test_verdicts_as_they_were_written_are_replaced(answers, tmp_path, name):
    def ask(prompt):
        number, good_first = int(prompt.texts["query"].split()[1]), prompt.texts["a"] == "good"
        return ["A", None, number / 61 if good_first else 0.3, None if good_first else "B"][number % 4]

    for _ in range(2):
        report = judge_answers(answers, "old", "new", Judge(ask, "m"), tmp_path / name, keep=["user"])
    assert (report.labels, report.plan.calls) == (30, 0)


@pytest.mark.parametrize("edit", [{"winner": "control"}, {"labelled_by": "people"}, {"checked": "control"}])
def test_verdicts_that_somebody_edited_are_not_replaced(answers, tmp_path, edit):
    arguments = answers, "old", "new", Judge(lambda _: "A", "m"), (output := tmp_path / "v.csv")
    judge_answers(*arguments)
    first, *others = rows(output)
    table(
        output,
        **{name: [cell, *(row.get(name, "") for row in others)] for name, cell in (first | edit).items()},
    )
    with pytest.raises(InvalidInput, match="has been edited since"):
        judge_answers(*arguments)
    assert rows(output)[0] == first | edit


def test_another_table_is_not_replaced(answers, collection, tmp_path):
    for output, message in (
        (collection.queries, "not this command's output"),
        (tmp_path / "v.txt", "are a table"),
    ):
        with pytest.raises(InvalidInput, match=message):
            judge_answers(answers, "old", "new", Judge(lambda _: "A", "m"), output)
