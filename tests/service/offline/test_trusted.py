"""`offline compare --trusted`, from files to the report."""

import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from statsmodels.stats.inter_rater import cohens_kappa

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.terminal import render
from evenhand_service.offline import trec
from evenhand_service.offline.compare import compare_runs
from evenhand_service.offline.score import score_run
from tests.service.offline.given import text
from tests.support.evenhand import evenhand

TOPICS, DOCUMENTS = 200, 20


def by_topic(values):
    return {f"q{n}": {f"d{i}": each for i, each in enumerate(row)} for n, row in enumerate(values.tolist())}


def collection(seed=0, noise=0.3, liking=0):
    """Human grades, a model's, and two runs. The treatment is better, but the model may like the control."""
    rng = np.random.default_rng(seed)
    grades = rng.choice(4, (TOPICS, DOCUMENTS), p=[0.5, 0.2, 0.2, 0.1])
    old, new = (grades + rng.normal(0, spread, grades.shape) for spread in (2, 1.2))
    model = np.clip(grades + rng.normal(0, noise, grades.shape) + liking * (old - grades), 0, 3)
    return by_topic(grades), by_topic(model), by_topic(old), by_topic(new)


def first(qrels, count):
    return dict(list(qrels.items())[:count])


def test_trusted_labels_overturn_a_judge_that_likes_the_worse_run():
    human, model, *runs = collection(liking=0.7)
    assert compare_runs(model, *runs).outcome == "worse"
    result = compare_runs(model, *runs, trusted=first(human, 40)).metrics["ndcg@10"]
    truth = compare_runs(human, *runs).metrics["ndcg@10"].difference
    assert result.outcome == "better"
    assert result.trusted.model_difference < 0 < result.interval[0] < truth < result.interval[1]
    assert result.treatment - result.control == approx(result.difference)


def test_a_good_judge_saves_judgements_and_its_agreement_is_reported():
    human, model, *runs = collection()
    trusted = first(human, 30)
    result = compare_runs(model, *runs, trusted=trusted).metrics["ndcg@10"]
    found = result.trusted
    old, new = ([t["ndcg@10"] for t in score_run(trusted, run).per_topic.values()] for run in runs)
    assert found.trusted_interval == approx(tuple(stats.ttest_rel(new, old).confidence_interval()))
    narrowing = np.ptp(found.trusted_interval) / np.ptp(result.interval)
    assert narrowing > 1.3
    assert (found.topics, found.trusted_topics, found.trusted_judgements) == (200, 30, 600)
    assert found.saved_judgements == round(600 * (narrowing**2 - 1))
    a, b = (np.array([[*each[t].values()] for t in trusted]).ravel() for each in (model, human))
    assert found.agreement.correlation == approx(stats.pearsonr(a, b).statistic)
    assert found.agreement.kappa == approx(
        cohens_kappa(stats.contingency.crosstab(a >= 1, b >= 1).count).kappa
    )
    assert (found.agreement.documents, found.agreement.share) == (600, approx(np.mean((a >= 1) == (b >= 1))))


def test_the_command_says_what_the_model_saved(tmp_path):
    human, model, *runs = collection()
    trec.write_qrels(qrels := tmp_path / "model.qrels", model, "model", "tiny")
    files = [
        text(tmp_path / f"{n}.json", json.dumps(each)) for n, each in enumerate([first(human, 30), *runs])
    ]
    page = tmp_path / "report.html"
    shown = evenhand("offline", "compare", "--qrels", qrels, "--trusted", *files, "--html", page).stdout
    for words in "200 topics, 30 of them trusted", "kappa", "human judgements", "are model-labelled: tiny":
        assert words in " ".join(shown.split())
        assert words in page.read_text()


def test_the_model_s_scale_of_grades_changes_nothing_but_what_it_calls_relevant():
    human, model, *runs = collection()
    small = {topic: {name: grade / 4 for name, grade in grades.items()} for topic, grades in model.items()}
    ours, scaled = (
        compare_runs(each, *runs, trusted=first(human, 30)).metrics["ndcg@10"] for each in (model, small)
    )
    assert scaled.interval == approx(ours.interval)
    assert scaled.trusted.agreement.correlation == approx(ours.trusted.agreement.correlation)
    assert scaled.trusted.agreement.kappa is None
    assert "Try a lower --relevance-level" in " ".join(scaled.remarks)


def test_trusted_topics_that_the_model_did_not_label_shift_nothing():
    human, model, *runs = collection(noise=0.05)
    labelled = dict(list(model.items())[20:])
    result = compare_runs(labelled, *runs, trusted=first(human, 60)).metrics["ndcg@10"]
    alone, truth = (compare_runs(each, *runs).metrics["ndcg@10"].difference for each in (labelled, human))
    assert result.trusted.model_difference == approx(alone)
    assert result.outcome == "better"
    assert result.trusted.weight > 0
    assert result.interval[0] < truth < result.interval[1]


def test_trusted_labels_of_only_one_run_s_results_give_no_verdict_for_it():
    human, model, old, new = collection()
    shown = {topic: sorted(old[topic], key=old[topic].get)[-5:] for topic in first(human, 60)}
    partial = {topic: {name: human[topic][name] for name in names} for topic, names in shown.items()}
    result = compare_runs(model, old, new, trusted=partial).metrics["ndcg@10"]
    assert result.interval[1] < 0
    assert (result.outcome, result.withheld_for) == ("unclear", "unjudged")


def test_with_every_topic_trusted_the_model_is_not_used():
    human, model, *runs = collection()
    report = compare_runs(first(model, 50), *runs, trusted=human)
    result = report.metrics["ndcg@10"]
    assert (result.interval, result.trusted.saved_judgements) == (result.trusted.trusted_interval, 0)
    assert "every topic is trusted" in " ".join(render(report).split())


@pytest.mark.parametrize("count", [1, 9])
def test_too_few_trusted_topics_give_no_interval_and_no_verdict(count):
    human, model, *runs = collection()
    result = compare_runs(model, *runs, trusted=first(human, count)).metrics["ndcg@10"]
    assert (result.outcome, result.interval) == ("unclear", None)
    assert "At least 10 trusted topics" in result.null.needed


def test_trusted_topics_that_were_picked_by_their_result_give_no_verdict():
    human, model, *runs = collection()
    old, new = (score_run(model, run).per_topic for run in runs)
    best = sorted(model, key=lambda topic: old[topic]["ndcg@10"] - new[topic]["ndcg@10"])[:30]
    result = compare_runs(model, *runs, trusted={topic: human[topic] for topic in best}).metrics["ndcg@10"]
    assert (result.outcome, result.withheld_for) == ("unclear", "trusted_topics")


def test_trusted_labels_that_list_only_the_relevant_documents_must_be_declared_complete():
    human, model, *runs = collection()
    relevant = {topic: {d: g for d, g in grades.items() if g} for topic, grades in first(human, 60).items()}
    assert compare_runs(model, *runs, trusted=relevant).metrics["ndcg@10"].withheld_for == "unjudged"
    declared, full = (
        compare_runs(model, *runs, trusted=each, unjudged="irrelevant").metrics["ndcg@10"]
        for each in (relevant, first(human, 60))
    )
    assert (declared.outcome, declared.interval) == ("better", approx(full.interval))
    assert declared.trusted.agreement == full.trusted.agreement


def test_a_topic_that_a_run_lacks_is_left_out_of_both_sets_of_labels():
    human, model, old, new = collection()
    del new["q0"], new["q199"]
    result = compare_runs(model, old, new, trusted=first(human, 40), skip_missing=True).metrics["ndcg@10"]
    assert (result.trusted.topics, result.pairs, result.outcome) == (198, 39, "better")


def test_labels_that_cannot_show_the_model_s_error_are_refused(tmp_path):
    human, model, *runs = collection()
    with pytest.raises(InvalidInput, match="Have the model label the trusted topics"):
        compare_runs(first(model, 1), *runs, trusted={"q1": human["q1"]})
    trec.write_qrels(
        mixed := tmp_path / "mixed.qrels", model, "model", "tiny, with labels copied from a.qrels"
    )
    with pytest.raises(InvalidInput, match="Judge again"):
        compare_runs(mixed, *runs, trusted=first(human, 30))
