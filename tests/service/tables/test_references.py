"""Public experiments give their published results, from a file and through a real server."""

import csv
import json
from pathlib import Path

import pytest

from evenhand.errors import InvalidInput
from evenhand_service.runtime.clock import now_ms
from evenhand_service.tables.analyze import analyze
from tests.service.tables.helpers import exposure, send, settled_report
from tests.support.evenhand import Server

DATA = Path(__file__).parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the reference data is not beside the repository")

CONFIG = """
metrics:
  visit: {any: visit}
  conversion: {any: conversion}
  spend: {sum: purchase}
  comments: {count: comment}
  removal: {ratio: [removed, comment], cap: 10000}
layers:
  mail:
    experiments:
      hillstrom: {traffic: 1, primary: visit, arms: [{name: No}, {name: Mens}, {name: Womens}]}
  posts:
    experiments:
      reddit: {traffic: 1, primary: comments, arms: [{name: "0"}, {name: "1"}]}
"""
HILLSTROM = {"arm": "segment", "control": "No E-Mail", "metrics": ["visit", "conversion", "spend"]}


def rows(name):
    with (DATA / name).open(newline="") as file:
        return list(csv.DictReader(file))


def expected(name):
    return json.loads((DATA / name / "expected.json").read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("references") / "data", partitions=2) as running:
        running.apply(CONFIG)
        yield running


def check_welch(result, control, arm, figures, reference):
    found = [result["values"][control], result["values"][arm], figures["difference"], figures["se"]]
    assert found == pytest.approx([reference[name] for name in ("mean_c", "mean_t", "diff", "se")], rel=1e-9)


def check_hillstrom(report, adjusted, name_of=str, *, predicted=False):
    reference, control = expected("hillstrom"), name_of("No E-Mail")
    units = {name_of(arm): count for arm, count in reference["srm"]["counts"].items()}
    assert (report["health"]["srm"]["observed"], report["health"]["srm"]["status"]) == (units, "pass")
    for arm, references in reference["comparisons"].items():
        for metric in HILLSTROM["metrics"]:
            result, wanted = report["metrics"][metric], references[metric]
            comparison = result["comparisons"][name_of(arm)]
            plain = comparison["cuped"]["unadjusted"] if metric in adjusted else comparison
            check_welch(result, control, name_of(arm), plain, wanted["welch"])
            assert plain["lift"] == pytest.approx(wanted["tea_tasting"]["rel_effect_size"])
            if proportion := wanted.get("proportion"):
                assert plain["fixed_horizon"]["p_value"] == pytest.approx(proportion["p"], rel=1e-6, abs=0)
                assert plain["fixed_horizon"]["interval"] == pytest.approx(proportion["ci_wald"])
            if metric in adjusted and predicted:
                # The server has a regression's prediction as a further covariate, which adds nothing here.
                cuped = wanted["cuped_welch"]
                assert comparison["difference"] == pytest.approx(cuped["diff"], abs=0.01 * cuped["se"])
                assert comparison["se"] == pytest.approx(cuped["se"], rel=2e-4)
            elif metric in adjusted:
                # The reference pools its slope across arms, and ours weighs each arm's: they differ slightly.
                cuped, shift = wanted["cuped_welch"], wanted["cuped_welch"]["diff"] - wanted["welch"]["diff"]
                assert comparison["difference"] == pytest.approx(cuped["diff"], abs=0.02 * abs(shift))
                assert comparison["se"] == pytest.approx(cuped["se"], rel=2e-5)


def check_removal(result):
    wanted, found = expected("reddit_science")["removal_ratio"], result["comparisons"]["1"]
    assert result["values"] == pytest.approx({"0": wanted["control"], "1": wanted["treatment"]})
    assert found["difference"] == pytest.approx(wanted["effect_size"])
    assert found["fixed_horizon"]["p_value"] == pytest.approx(wanted["pvalue"], abs=5e-4)
    return found["fixed_horizon"]["z"], wanted["statistic"]


def check_reddit(report, ratio):
    found, wanted = check_removal(report["metrics"][ratio])
    assert found == pytest.approx(wanted, rel=1e-9)
    comments = report["metrics"]["comments"]
    check_welch(
        comments, "0", "1", comments["comparisons"]["1"], expected("reddit_science")["comments_per_post"]
    )


def test_hillstrom_from_its_file():
    path = DATA / "hillstrom/hillstrom.csv"
    check_hillstrom(analyze(path, **HILLSTROM).model_dump(), adjusted=())
    check_hillstrom(analyze(path, **HILLSTROM, covariate="history").model_dump(), HILLSTROM["metrics"])


def test_hillstrom_through_a_server(server):
    events, time = [], now_ms()
    for unit, row in enumerate(rows("hillstrom/hillstrom.csv")):
        events.append(exposure(unit, "hillstrom", row["segment"].split()[0], time=time))
        events.append(
            {"type": "purchase", "unit": unit, "value": float(row["history"]), "time": time - 10**8}
        )
        events += [{"type": name, "unit": unit} for name in ("visit", "conversion") if row[name] == "1"]
        if spend := float(row["spend"]):
            events.append({"type": "purchase", "unit": unit, "value": spend})
    send(server, events)
    check_hillstrom(
        settled_report(server, "hillstrom"), ["spend"], lambda arm: arm.split()[0], predicted=True
    )


def test_reddit_from_a_row_a_post_and_from_a_row_a_comment():
    options, folder = {"arm": "treatment", "control": "0"}, DATA / "reddit_science"
    report = analyze(folder / "posts.csv", **options, metrics=["removed/comments", "comments"])
    check_reddit(report.model_dump(), "removed/comments")
    by_post = analyze(folder / "comment_events_derived.csv", **options, metrics=["removed"], unit="post")
    check_removal(by_post.model_dump()["metrics"]["removed"])
    with pytest.raises(InvalidInput, match=r'Rows that share a value of "post" .* Give --unit "post"'):
        analyze(folder / "comment_events_derived.csv", **options, metrics=["removed"])
    by_comment = analyze(
        folder / "comment_events_derived.csv", **options, metrics=["removed"], independent_rows=True
    )
    false_p = by_comment.metrics["removed"].comparisons["1"].fixed_horizon.p_value
    assert false_p == pytest.approx(expected("reddit_science")["removal_naive_wrong"]["p"])


def test_reddit_through_a_server(server):
    events = [
        exposure(f"p{row['post']}", "reddit", row["treatment"]) for row in rows("reddit_science/posts.csv")
    ]
    for row in rows("reddit_science/comment_events_derived.csv"):
        kinds = ["comment", "removed"][: 1 + int(row["removed"])]
        events += [{"type": kind, "unit": f"p{row['post']}"} for kind in kinds]
    send(server, events)
    check_reddit(settled_report(server, "reddit"), "removal")
