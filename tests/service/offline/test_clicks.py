"""Labels from a table of clicks choose the better ranker, and claim no more than the log shows."""

import json
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.click_labels import Unidentified
from evenhand_service.offline.clicks import labels_from_table
from evenhand_service.offline.compare import compare_runs
from evenhand_service.offline.outputs import write_labels
from evenhand_service.offline.trec import read_qrels
from tests.analysis.offline.simulated_clicks import CURVE, World, as_table, true_ndcg, write_run
from tests.service.offline.given import text
from tests.support.evenhand import evenhand

HEADER = "query,item,position,clicked\n"
CONTESTS = {
    "90 to 10": ({}, (1.2, 0.8), (0.9, 0.1), 300_000),
    "95 to 5, with a long tail": ({"queries": 2000}, (1.2, 0.9), (0.95, 0.05), 100_000),
    "a third ranker that was never logged": ({"items": 10}, (1.2, 1.2, 0.9), (0.9, 0.1), 300_000),
}
"""The world, each ranker's noise, the logged rankers' shares, and searches. The last ranker is the best."""


def click_rates(rows):
    totals = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for query, item, *_, shown, clicks in rows.tolist():
        totals[str(query)][str(item)] += clicks, shown
    return {query: {item: c / n for item, (c, n) in items.items()} for query, items in totals.items()}


def compared(directory, rankers):
    runs = (
        write_run(directory / name, each) for name, each in (("a.run", rankers[0]), ("b.run", rankers[-1]))
    )
    return compare_runs(directory / "labels.qrels", *runs, ["ndcg@10"]).metrics["ndcg@10"]


@pytest.mark.parametrize("contest", CONTESTS)
@pytest.mark.parametrize("runs", [1, pytest.param(20, marks=pytest.mark.calibrate)])
def test_the_better_ranker_is_chosen_where_click_rates_choose_the_logging_one(tmp_path, contest, runs):
    shape, noises, shares, searches = CONTESTS[contest]
    outcomes, gains = Counter(), []
    for seed in range(runs):
        world = World.seeded(seed, **shape)
        rankers = [world.ranker(noise) for noise in noises]
        rows = world.counts(rankers[: len(shares)], shares, searches)
        write_labels(tmp_path / "labels.qrels", click_rates(rows), "clicks", "raw rates")
        raw = compared(tmp_path, rankers)
        labels_from_table(as_table(rows), tmp_path / "labels.qrels")
        result = compared(tmp_path, rankers)
        truth = true_ndcg(world, rankers[-1]) - true_ndcg(world, rankers[0])
        assert raw.treatment - raw.control < 0 < truth
        outcomes[result.outcome] += 1
        gains.append((truth, result.treatment - result.control, raw.treatment - raw.control))
    print(contest, dict(outcomes), "true, labelled and raw gain:", np.mean(gains, axis=0).round(3))
    assert outcomes["better"] >= 0.9 * runs


@pytest.mark.parametrize("dropped", [[], ["ranker"]])
def test_a_ranker_with_little_traffic_is_neither_flattered_nor_penalised(tmp_path, dropped):
    errors = []
    for seed in range(4):
        world = World.seeded(seed)
        rankers = [world.ranker(1), world.ranker(1)]
        log = as_table(world.counts(rankers, (0.95, 0.05), 300_000)).drop_columns(dropped)
        labels_from_table(log, tmp_path / "labels.qrels", randomised=bool(dropped))
        result = compared(tmp_path, rankers)
        errors.append(
            result.treatment - result.control - np.diff([true_ndcg(world, each) for each in rankers])
        )
    assert abs(np.mean(errors)) < 0.01


@pytest.fixture(scope="module")
def rows():
    world = World.seeded(0, queries=20)
    return world.counts([world.ranker(1.2), world.ranker(0.8)], (0.5, 0.5), 6000)


def test_only_what_was_shown_is_labelled_and_one_impression_decides_little(rows):
    lucky, unseen = [0, 100, 0, 0, 10, 1, 1], [0, 101, 0, 0, 10, 1, 0]
    rare, one_sided = [100, 0, 0, 0, 1, 9, 5], [101, 0, 0, 0, 1, 50, 5]
    log = as_table(np.vstack([rows, lucky, unseen, rare, one_sided]))
    grades, report = labels_from_table(log)
    shown = {(str(query), str(item)) for query, item in [*rows[:, :2], (0, 100), (0, 101)]}
    assert {(query, item) for query in grades for item in grades[query]} == shown
    assert 0.1 < grades["0"]["101"] < grades["0"]["100"] < max(grades["0"].values()) <= 3
    assert report.left_out == {"unknown_position": 0, "rare_query": 9, "one_ranker": 50}
    assert labels_from_table(log, min_searches=0).grades.keys() - grades.keys() == {"100", "101"}


def test_grades_are_in_proportion_to_clicks_per_examination():
    log = {"query": ["q"] * 4, "item": [*"abcd"], "position": [0, 1, 1, 2], "clicks": [2e5, 2e5, 5e4, 1e5]}
    grades, report = labels_from_table(pa.table(log | {"impressions": [1e6] * 4}), bias=[0.8, 0.4])
    assert grades == {"q": approx({"a": 1.5, "b": 3, "c": 0.75}, abs=1e-3)}
    assert (report.top_rate, report.left_out["unknown_position"]) == (approx(0.4, abs=1e-3), 1e6)


def test_the_command_gives_the_same_labels_for_single_impressions_in_any_order(tmp_path, rows, monkeypatch):
    single = np.repeat(rows, rows[:, 5], axis=0)
    single[:, 6] = np.concatenate([np.arange(shown) < clicks for shown, clicks in rows[:, 5:]])
    log = as_table(np.random.default_rng(0).permutation(single)).drop_columns(["impressions", "time"])
    log = log.rename_columns({"query": "Search", "clicks": "clicked"})
    path, out = tmp_path / "log.txt", tmp_path / "out.qrels"
    pyarrow.csv.write_csv(log, path, pyarrow.csv.WriteOptions(delimiter="|"))
    done = evenhand("offline", "labels", path, "-o", out, "--query", "search", "--delimiter", "|", "--json")
    expected, written = labels_from_table(as_table(rows)), read_qrels(out)
    assert written.grades == expected.grades
    assert written.labels.source == "clicks"
    assert written.labels.detail.startswith(f"{expected.report.summary.removesuffix('.')}; checksum")
    assert [each["examination"] for each in json.loads(done.stdout)["bias"]] == approx(CURVE, rel=0.3)
    monkeypatch.setattr("evenhand_service.offline.click_log._PENDING_ROWS", 1)
    assert (
        labels_from_table(pa.concat_tables([log[:999], log[999:]]), query="search").grades == expected.grades
    )


def test_a_log_without_rankers_gives_a_curve_only_if_its_moves_are_declared_random(rows):
    world = World.seeded(0, queries=20)
    personalised = as_table(world.personalised([world.scores(1)], 10_000))
    with pytest.raises(Unidentified, match=r"no `ranker` column.*--randomised"):
        labels_from_table(personalised.drop_columns("ranker"))
    report = labels_from_table(as_table(rows).drop_columns("ranker"), randomised=True).report
    assert report.method == "all_changes" and "This assumes" in report.notes[0]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (HEADER + "q,a,1.5,1\n", {}, "line 2: position is 1.5"),
        (HEADER + "q,a,1,1\nq,b,-1,0\n", {}, "line 3: position is -1"),
        (HEADER + "q,a,1,2\n", {}, "clicked is 2.* --impressions"),
        (HEADER + "q,,1,1\n", {}, "item is empty"),
        ("query,item,position,clicks,impressions\nq,a,1,5,4\n", {}, "how many of the row's impressions"),
        ("query,item,clicked\nq,a,1\n", {}, "position"),
        (HEADER + "q,a,1,0\nq,a,2,0\n", {}, "No impression in the log was clicked"),
        (HEADER + "q,a,1,1\nq,b,2,0\n", {}, "cannot identify position bias: no item was shown at two"),
        (HEADER + "q,a,1,1\nq,b,2,0\n", {"bias": [1, 0.5]}, "searched 10 times"),
        (HEADER + "q,a,1,1\n", {"bias": [1, 0]}, "--bias needs a positive number"),
        (HEADER + "q,a,1,1\n", {"ranker": "model"}, "model"),
    ],
)
def test_a_log_that_cannot_be_used_names_the_cause_and_writes_nothing(tmp_path, content, options, message):
    with pytest.raises(InvalidInput, match=message):
        labels_from_table(text(tmp_path / "log.csv", content), tmp_path / "out.qrels", **options)
    assert not (tmp_path / "out.qrels").exists()


def test_the_log_is_not_overwritten(tmp_path):
    path = text(tmp_path / "log.txt", HEADER + "q,a,1,1\n")
    with pytest.raises(InvalidInput, match="both an input and the output"):
        labels_from_table(path, path, min_searches=0)


def test_only_unedited_click_labels_are_replaced(tmp_path):
    log = text(tmp_path / "log.csv", HEADER + 'red  shoes,007,1,1\n#50%,"a, b",1,0\ncafe\u0301,7.0,1,0\n')
    for _ in range(2):
        labels_from_table(log, out := tmp_path / "out.qrels", min_searches=0)
    for content in ("q 0 d 1\n", "# model-labelled: m\nq 0 d 1\n", out.read_text() + "q 0 d 0\n"):
        with pytest.raises(InvalidInput, match="is not this command's output"):
            labels_from_table(log, text(out, content), min_searches=0)
        assert out.read_text() == content
