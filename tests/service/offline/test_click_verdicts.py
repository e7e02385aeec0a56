"""A comparison on click labels does not mistake their error for a difference between rankers."""

from collections import Counter

import numpy as np
import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_service.offline.clicks import labels_from_table
from evenhand_service.offline.compare import compare_runs
from evenhand_service.offline.trec import read_qrels, write_qrels
from tests.analysis.offline.simulated_clicks import CURVE, World, as_table
from tests.service.offline.given import text

LOGS = {
    "thin": ({"queries": 2000, "items": 10}, 100_000),
    "thin and even": ({"queries": 2000, "items": 10, "skew": 0}, 60_000),
    "thick": ({"queries": 300, "items": 10}, 2_000_000),
}
METRICS = ["ndcg@10", "precision@3"]


def as_run(ranking):
    return {str(query): list(map(str, items)) for query, items in enumerate(ranking.tolist())}


def contest(seed, shape, searches):
    """Labels, the main logging ranker, and one that is as good and was never logged."""
    world = World.seeded(seed, **shape)
    logged, other, unlogged = (world.ranker(1.2) for _ in range(3))
    log = as_table(world.counts([logged, other], (0.9, 0.1), searches))
    return labels_from_table(log).grades, as_run(logged), as_run(unlogged)


@pytest.mark.calibrate
@pytest.mark.parametrize("log", LOGS)
def test_an_equal_ranker_that_was_never_logged_seldom_gets_a_verdict(log, runs=60):
    wrong, exact, covered = Counter(), Counter(), Counter()
    for seed in range(runs):
        for name, result in compare_runs(*contest(seed, *LOGS[log]), METRICS).metrics.items():
            wrong[name] += result.outcome != "unclear"
            exact[name] += result.outcome != "unclear" or result.withheld_for == "click_labels"
            covered[name] += result.unshrunk_interval[0] < 0 < result.unshrunk_interval[1]
    print(log, runs, "verdicts", dict(wrong), "taken as exact", dict(exact), "covered", dict(covered))
    assert max(wrong.values()) <= 0.05 * runs + 2 * np.sqrt(0.05 * 0.95 * runs)
    assert min(covered.values()) >= 0.9 * runs


def test_shrinkage_alone_gives_no_verdict():
    withheld = 0
    for seed in range(3):
        report = compare_runs(*contest(seed, *LOGS["thin and even"]))
        result = report.metrics["ndcg@10"]
        assert result.outcome == "unclear"
        withheld += result.withheld_for == "click_labels" and "click labels" in report.summary
    assert withheld >= 2


def test_the_curve_error_is_that_of_the_curve():
    """Over logs, a ranking's unshrunk gain moves with the estimated curve by as much as the labels say."""
    world = World.seeded(0, queries=100, items=10)
    rankers = [world.ranker(1.2), world.ranker(1.2)]
    top = [(str(query), str(items[0]), str(items[-1])) for query, items in enumerate(rankers[0])]
    moved, stated = [], []
    for _ in range(30):
        log = as_table(world.counts(rankers, (0.9, 0.1), 200_000))
        ratios = []
        for bias in (None, CURVE):
            grades = labels_from_table(log, bias=bias).grades
            ends = [[grades[query][item] for item in items] for query, *items in top]
            sums = np.sum([[(g + g.correction, g.curve_error) for g in each] for each in ends], axis=0)
            ratios.append((np.log(sums[1, 0] / sums[0, 0]), np.diff(sums[:, 1] / sums[:, 0])[0]))
        moved.append(ratios[0][0] - ratios[1][0])
        stated.append(ratios[0][1])
        assert ratios[1][1] == 0
    assert np.mean(stated) == approx(np.std(moved), rel=0.4)


def qrels(path, good, bad="0"):
    lines = (f"{n} {good} good 2\n{n} {bad} bad 1\n" for n in range(30))
    return text(path, "# second field: correction/curve error\n" + "".join(lines))


@pytest.mark.parametrize("metric", ["ndcg@1", "precision@1", "recall@1", "mrr", "map"])
@pytest.mark.parametrize(
    ("errors", "doubt"), [("-0.5/0.1", None), ("-1.5/0", "click_labels"), ("0/0.6", "click_labels")]
)
def test_a_verdict_must_clear_the_errors_wherever_the_labels_are_copied(tmp_path, metric, errors, doubt):
    path = qrels(tmp_path / "clicks.qrels", errors)
    grades = read_qrels(path).grades
    write_qrels(tmp_path / "copy.tsv", grades, "model", "copied")
    runs = [{str(n): order for n in range(30)} for order in (["bad", "good"], ["good", "bad"])]
    for labels in (path, grades, tmp_path / "copy.tsv"):
        result = compare_runs(labels, *runs, [metric], relevance_level=1.5).metrics[metric]
        assert (result.outcome, result.withheld_for) == ("unclear" if doubt else "better", doubt)


def test_errors_that_cannot_be_read_are_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"line 3: the second field is .*0\.1/x"):
        read_qrels(qrels(tmp_path / "clicks.qrels", "0/0", "0.1/x"))
