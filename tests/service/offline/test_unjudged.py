"""Comparisons of runs whose documents are not all judged."""

import itertools
import json
import random

import numpy as np
import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.ranking_metrics import Metric
from evenhand_service.offline import silent, trec
from evenhand_service.offline.compare import compare_runs
from evenhand_service.offline.entries import RUN
from evenhand_service.offline.run_pairs import RunPairs
from evenhand_service.offline.score import Scorer, score_run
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
    for words in "unjudged documents could overturn it", "judged@10", "0 30%", "--unjudged irrelevant":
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


@pytest.mark.parametrize("depth", ["@2", "@4", ""])
def test_no_grading_goes_beyond_a_topic_s_bounds(depth):
    rng, names = random.Random(depth), list("abcdefg")
    qrels, runs, graded = {}, [{}, {}], {}
    for topic in map(str, range(80)):
        known = rng.sample(names, rng.randint(2, 5))
        qrels[topic] = {name: rng.choice([-1, 0, 0, 0.5, 1, 2]) for name in known}
        for run in runs:
            run[topic] = rng.sample(names, rng.randint(1, 6))
        ranked = {name for run in runs for name in run[topic][: int(depth[1:] or 9)]}
        unknown = sorted(ranked - {*known})
        # Each grading is scored as a topic of its own.
        for n, grades in enumerate(itertools.product([0, 0.5, 1, 2], repeat=len(unknown))):
            graded[f"{topic}-{n}"] = qrels[topic] | dict(zip(unknown, grades, strict=True))
    mean_slack = {"mrr": 0, "ndcg": 0.005, "map": 0.03} | ({"precision": 0, "recall": 0} if depth else {})
    metrics, origins = [kind + depth for kind in mean_slack], {name: name.split("-")[0] for name in graded}
    old, new = (score_run(graded, {n: run[t] for n, t in origins.items()}, metrics).per_topic for run in runs)
    scorer = Scorer(qrels, 1, {}, silent)
    compared = RunPairs(scorer, [trec.read_entries(run, RUN)[0] for run in runs], False, False)
    for metric, allowed in zip(metrics, mean_slack.values(), strict=True):
        found = {topic: [] for topic in scorer.topics}
        for name, topic in origins.items():
            found[topic].append(new[name][metric] - old[name][metric])
        low, high = compared.pairs(Metric.named(metric)).coverage.bounds
        slack = np.array([[*map(min, found.values())] - low, high - [*map(max, found.values())]])
        assert slack.min() >= -1e-12, metric
        assert slack.mean() <= allowed + 1e-12, metric


@pytest.mark.parametrize("way", [1, -1])
def test_a_lead_that_only_unjudged_documents_make_significant_is_withheld(way):
    """If `new` is relevant, the arms win 21 and 19 topics, as chance might have it."""
    qrels = {n: {"good": 1, "also": 1, "bad": 0} for n in range(40)}
    old = {n: ["good", "also" if n < 21 else "bad"] for n in qrels}
    new = {n: ["new", "bad" if n < 21 else "also"] for n in qrels}
    result = compare_runs(qrels, *[old, new][::way], ["precision@2"]).metrics["precision@2"]
    assert result.judged.difference_range == approx(sorted([-0.525 * way, -0.025 * way]))
    assert (result.outcome, result.withheld_for) == ("unclear", "unjudged")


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
