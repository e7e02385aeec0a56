"""Comparisons of runs whose documents are not all judged."""

import itertools
import json
import random

import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_service.offline.compare import compare_runs
from evenhand_service.offline.score import score_run
from tests.service.offline.given import public, text
from tests.support.evenhand import evenhand


def clicked(new_documents):
    """Labels of the old ranker's top ten, and a new ranker that puts some other documents above them."""
    rng = random.Random(0)
    old = {f"q{n}": [f"old{i}" for i in range(10)] for n in range(40)}
    qrels = {topic: {name: rng.choice([0, 1, 1, 2]) for name in names} for topic, names in old.items()}
    new = {topic: [f"new{i}" for i in range(new_documents)] + names for topic, names in old.items()}
    return qrels, old, new


@pytest.mark.parametrize("metric", ["ndcg@10", "precision@10", "recall@10", "mrr@10", "map@10"])
@pytest.mark.parametrize("swapped", [False, True])
def test_labels_of_one_ranker_s_results_give_no_verdict_against_another(metric, swapped):
    qrels, *runs = clicked(7)
    runs, shares = (runs[::-1], (0.3, 1)) if swapped else (runs, (1, 0.3))
    report = compare_runs(qrels, *runs, [metric])
    result = report.metrics[metric]
    assert (report.outcome, result.withheld, result.withheld_for) == ("unclear", True, "unjudged")
    assert (result.judged.metric, (result.judged.control, result.judged.treatment)) == (
        "judged@10",
        approx(shares),
    )
    assert result.judged.difference_range[0] < 0 < result.judged.difference_range[1]
    declared = compare_runs(qrels, *runs, [metric], unjudged="irrelevant")
    assert declared.outcome == ("better" if swapped else "worse")
    assert declared.metrics[metric].interval == result.interval


def test_the_command_shows_each_arm_s_judged_share_and_the_remedy(tmp_path):
    files = [text(tmp_path / f"{n}.json", json.dumps(each)) for n, each in enumerate(clicked(7))]
    shown = " ".join(evenhand("offline", "compare", "--qrels", *files).stdout.split())
    for words in "unjudged documents could reverse it", "judged@10", "0 30%", "--unjudged irrelevant":
        assert words in shown


def test_a_verdict_stands_where_a_few_unjudged_documents_could_not_reverse_it():
    qrels, old, _ = clicked(0)
    best = {topic: sorted(names, key=qrels[topic].get, reverse=True) for topic, names in old.items()}
    worst = {topic: [*names[:0:-1], "unseen"] for topic, names in best.items()}
    result = compare_runs(qrels, best, worst).metrics["ndcg@10"]
    assert (result.outcome, result.judged.treatment) == ("worse", approx(0.9))


def test_pooled_judgements_still_decide_at_the_depth_of_their_pool():
    folder, _ = public("trec_dl19")
    for run in "splade", "tasb", "ada2":
        runs = folder / "run_bm25.txt", folder / f"run_{run}.txt"
        for way, outcome in (1, "better"), (-1, "worse"):
            report = compare_runs(folder / "qrels.txt", *runs[::way], ["ndcg@10", "precision@10"])
            assert [result.outcome for result in report.metrics.values()] == [outcome] * 2


@pytest.mark.parametrize("seed", range(6))
def test_the_range_is_that_of_trying_every_grading(seed):
    """It is exact for precision. Elsewhere a mix that it does not try may go a little further."""
    rng, names = random.Random(seed), list("abcdefg")
    grades = {"a": 2, "b": rng.choice([0, 1])}
    runs = [{"t": rng.sample(names, 5)} for _ in range(2)]
    open_names = sorted({*runs[0]["t"][:4], *runs[1]["t"][:4]} - {*grades})
    # Each grading is a topic of its own.
    gradings = itertools.product([0, 2], repeat=len(open_names))
    qrels = {n: grades | dict(zip(open_names, each, strict=True)) for n, each in enumerate(gradings)}
    slack = {"precision@4": 0, "mrr@4": 0, "ndcg@4": 0.05, "recall@4": 0.05, "map@4": 0.1}
    old, new = (score_run(qrels, dict.fromkeys(qrels, run["t"]), list(slack)).per_topic for run in runs)
    for metric, result in compare_runs({"t": grades}, *runs, list(slack)).metrics.items():
        differences = [new[topic][metric] - old[topic][metric] for topic in old]
        low, high = result.judged.difference_range
        assert -1e-12 <= low - min(differences) <= slack[metric] + 1e-12
        assert -1e-12 <= max(differences) - high <= slack[metric] + 1e-12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unjudged": "zero"}, "Give unknown or irrelevant"),
        ({"metrics": ["judged@10"]}, "has no verdict"),
        ({"metrics": ["mrr"], "relevance_level": 3}, "top grade in the qrels is 2"),
    ],
)
def test_a_comparison_that_means_nothing_is_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        compare_runs(*clicked(1), **options)
