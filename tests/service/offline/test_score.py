import csv
import gzip
import json
import math
import platform
import random
import sys

import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_service.offline.score import score_run
from tests.service.offline.given import public, table, text
from tests.support.evenhand import evenhand

NAMES = {
    "map": "map",
    "mrr": "recip_rank",
    "precision@5": "P_5",
    "precision@10": "P_10",
    "recall@10": "recall_10",
    "recall@100": "recall_100",
    "ndcg": "ndcg",
    "ndcg@5": "ndcg_cut_5",
    "ndcg@10": "ndcg_cut_10",
}
QRELS = "# graded\n1 0 a 2\n1 0 b 0\n1 0 c -1\n\n2 0 d#1 1\n3 0 e -2\n"
RUN = "2 Q0 x 1 9 tag\n1 Q0 a 1 5 tag and more\n9 Q0 z 1 1 tag\n1 Q0 b 2 5 tag\n2 Q0 d#1 2 10 tag\n"


@pytest.fixture
def files(tmp_path):
    return text(tmp_path / "qrels.txt", QRELS), text(tmp_path / "run.txt", RUN)


@pytest.mark.parametrize("case", ["out.test.aq", "out.test.aql", "out.test.aqc"])
def test_nist_s_regression_files_score_as_trec_eval_prints_them(case):
    folder, expected = public("trec_eval_official")
    case = expected["cases"][case]
    files = folder / case["qrels"], folder / case["run"]
    report = score_run(*files, list(NAMES), relevance_level=case["relevance_level"])
    for topic, scores in (report.per_topic | {"all": report.scores}).items():
        assert {NAMES[name]: round(value, 4) for name, value in scores.items()} == case["values"][topic]
    assert sorted({*case["values"]} - {"all", *case["topics_in_run"]}) == report.missing_topics


def test_nist_s_commented_judgements_score_as_the_plain_ones():
    folder, _ = public("trec_eval_official")
    plain = score_run(folder / "qrels.test", folder / "results.test")
    assert score_run(folder / "qrels.test.with-comments", folder / "results.test") == plain


@pytest.mark.parametrize("level", [1, 2])
def test_trec_dl19_matches_its_references_topic_by_topic(level):
    folder, expected = public("trec_dl19")
    names = NAMES | {"mrr@10": "rr_10"}
    rows = list(csv.DictReader((folder / "expected_per_topic.csv").read_text().splitlines()))
    for run, values in expected["runs"].items():
        report = score_run(
            folder / "qrels.txt", folder / f"run_{run}.txt", list(names), relevance_level=level
        )
        means = values[f"relevance_level_{level}"]
        assert report.scores == approx({name: means[theirs] for name, theirs in names.items()})
        topics = {
            row["topic"]: row for row in rows if (row["run"], row["relevance_level"]) == (run, str(level))
        }
        for topic, scores in report.per_topic.items():
            assert scores == approx({name: float(topics[topic][theirs]) for name, theirs in names.items()})


def random_topics(rng):
    """Grades and scores by topic and document. Some topics and documents are in only one of the two."""
    names = ["a", "B", "b", "d1", "d10", "d2", "é", "日", "\uff5e", "😀", *map(str, range(20))]
    qrels, run = {}, {}
    for topic in map(str, range(12)):
        if topic == "0" or rng.random() < 0.8:
            documents = rng.sample(names, rng.randint(1, 20))
            qrels[topic] = {document: rng.choice([-2, -1, 0, 0, 1, 1, 2, 3]) for document in documents}
            # trec_eval's C code misbehaves on a topic whose grades are all negative.
            qrels[topic]["never-ranked"] = rng.choice([0, 0, 1])
        if topic == "0" or rng.random() < 0.8:
            documents, spread = rng.sample(names, rng.randint(1, 30)), rng.choice([0, 2, 1000])
            # Quarters are exact in the 32-bit floats that trec_eval compares.
            run[topic] = {document: rng.randint(-spread, spread) / 4 for document in documents}
    return qrels, run


@pytest.mark.skipif(
    (sys.platform, platform.machine()) == ("linux", "aarch64"), reason="pytrec-eval-terrier has no wheel here"
)
@pytest.mark.parametrize("seed", range(40))
def test_random_runs_score_as_trec_eval_scores_them(tmp_path, seed):
    import ir_measures
    from ir_measures import AP, RR, P, R, nDCG

    rng = random.Random(seed)
    qrels, run = random_topics(rng)
    level, k = rng.randint(1, 3), rng.choice([1, 2, 5, 10, 50])
    measures = {"ndcg": nDCG, "map": AP(rel=level), "mrr": RR(rel=level)}
    measures |= {f"ndcg@{k}": nDCG @ k, f"map@{k}": AP(rel=level) @ k}
    measures |= {f"precision@{k}": P(rel=level) @ k, f"recall@{k}": R(rel=level) @ k}
    results = ir_measures.pytrec_eval.evaluator(measures.values(), qrels).iter_calc(run)
    reference = {(each.query_id, each.measure): each.value for each in results}

    def write(name, line, values):
        lines = [line.format(topic, *pair) for topic, pairs in values.items() for pair in pairs.items()]
        (tmp_path / name).write_text("\n".join(rng.sample(lines, len(lines))), encoding="utf-8")
        return tmp_path / name

    files = write("qrels", "{} 0 {} {}", qrels), write("run", "{} Q0 {} 1 {} tag", run)
    report = score_run(*files, [*measures, f"mrr@{k}"], relevance_level=level)
    assert report.per_topic.keys() == qrels.keys()
    for topic, scores in report.per_topic.items():
        expected = {name: reference[topic, measure] for name, measure in measures.items()}
        # trec_eval has no cut-off for the reciprocal rank.
        expected[f"mrr@{k}"] = expected["mrr"] if expected["mrr"] >= 1 / k else 0
        assert scores == approx(expected, abs=1e-12)


def test_judged_is_the_share_of_the_first_documents_that_have_any_grade(tmp_path):
    qrels = text(tmp_path / "qrels", "1 0 a 0\n1 0 c 2\n2 0 a 1\n")
    report = score_run(
        qrels, {"1": ["a", "b", "c", "d", "e"]}, ["judged@2", "judged@3", "judged@10", "judged"]
    )
    assert list(report.per_topic["1"].values()) == approx([1 / 2, 2 / 3, 2 / 5, 2 / 5])
    assert report.scores["judged@2"] == 0.25


def test_a_run_with_no_judged_document_is_told_how_the_ids_differ():
    assert 'it has "D7", and the qrels has "7"' in score_run({"1": ["7"]}, {"1": ["D7"]}).notes[0]


def test_scores_that_differ_only_in_double_precision_do_not_tie(tmp_path):
    qrels = text(tmp_path / "qrels", "1 0 a 1\n")
    run = text(tmp_path / "run", "1 Q0 a 1 0.30000000000000004 tag\n1 Q0 b 2 0.3 tag\n")
    assert score_run(qrels, run, ["mrr"]).scores == {"mrr": 1}


def test_a_fractional_grade_is_its_own_gain_and_is_relevant_from_the_relevance_level(tmp_path):
    qrels = text(tmp_path / "qrels", "1 0 a 0.5\n1 0 b 1.5\n1 0 c -0.5\n")
    run = text(tmp_path / "run", "1 Q0 a 1 3 tag\n1 Q0 b 2 2 tag\n1 Q0 c 3 1 tag\n")
    ndcg = (0.5 + 1.5 / math.log2(3)) / (1.5 + 0.5 / math.log2(3))
    assert score_run(qrels, run, ["ndcg", "mrr"]).scores == approx({"ndcg": ndcg, "mrr": 0.5})
    lenient, strict = (score_run(qrels, run, ["mrr"], relevance_level=level) for level in (0.5, 2))
    assert (lenient.scores, lenient.notes) == ({"mrr": 1}, [])
    assert strict.scores == {"mrr": 0}
    assert strict.notes == ["No grade reaches --relevance-level 2, so only nDCG can be above 0."]


@pytest.mark.parametrize("level", [0, -1, 1001, math.nan])
def test_a_relevance_level_out_of_range_is_refused(files, level):
    with pytest.raises(InvalidInput, match="Give a grade above 0"):
        score_run(*files, relevance_level=level)


def test_scores_decide_the_order_and_a_tie_goes_to_the_later_name(files):
    report = score_run(*files, ["mrr", "mrr@1", "MRR@2", "p@10"])
    assert report.per_topic == {
        "1": {"mrr": 0.5, "mrr@1": 0, "MRR@2": 0.5, "p@10": 0.1},
        "2": {"mrr": 1, "mrr@1": 1, "MRR@2": 1, "p@10": 0.1},
        "3": {"mrr": 0, "mrr@1": 0, "MRR@2": 0, "p@10": 0},
    }


def test_a_missing_topic_scores_zero_unless_skipped_and_is_named_either_way(files):
    counted, skipped = (score_run(*files, ["mrr"], skip_missing=skip) for skip in (False, True))
    assert (counted.scores["mrr"], skipped.scores["mrr"]) == (0.5, 0.75)
    assert (skipped.missing_topics, skipped.unjudged_topics) == (["3"], ["9"])
    assert "scored 0" in counted.notes[0]


def test_a_topic_with_only_negative_grades_scores_zero(tmp_path, files):
    report = score_run(files[0], text(tmp_path / "bad.txt", "3 Q0 e 1 1 tag\n"), list(NAMES))
    assert set(report.per_topic["3"].values()) == {0}


def test_gzip_windows_text_and_tables_give_the_same_scores(tmp_path, files):
    expected = score_run(*files).per_topic
    (packed := tmp_path / "qrels.gz").write_bytes(
        gzip.compress(QRELS.replace("\n", "\r\n").encode("utf-8-sig"))
    )
    assert score_run(packed, text(tmp_path / "run.tsv", RUN.replace(" ", "\t"))).per_topic == expected
    qrels = text(tmp_path / "qrels.tsv", "query-id\tcorpus-id\tscore\n1\ta\t2\n2\td#1\t1\n3\te\t0\n")
    run = table(tmp_path / "run.parquet", topic=[1, 1, 2], doc_id=["a", "b", "d#1"], score=[5, 5, 1.5])
    assert score_run(qrels, run).per_topic == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("qrels", "1 0 a 1\n# note\n1 0 b\n", "line 3: .* is not `topic 0 document grade`"),
        ("qrels", "1 0 a nan\n", "line 1: the grade is nan"),
        ("qrels", "1 0 a 99999999999\n", "line 1: the grade is 1e"),
        ("qrels", RUN, "line 1: .* judgements first"),
        ("run", "1 Q0 a 1 2 t\n1 Q0 b 2 high t\n", 'line 2: the score is "high"'),
        ("run", "1 Q0 a 1 nan t\n", "line 1: the score is nan"),
        ("run", "1 Q0 a 1 2 t\n1 Q0 a 2 1 t\n", 'line 2: topic "1" has "a" twice'),
        ("run.csv", "topic,doc,score\n1,a,2\n1,a,1\n", "line 3: .* twice"),
        ("run", "# nothing\n", "has no lines"),
        ("run", "q1 Q0 a 1 2 t\n", "share no topic"),
        ("run.gz", RUN, "cannot be read"),
    ],
)
def test_a_bad_line_is_named(tmp_path, files, name, content, message):
    bad = text(tmp_path / name, content)
    with pytest.raises(InvalidInput, match=message):
        score_run(*((bad, files[1]) if name == "qrels" else (files[0], bad)))


@pytest.mark.parametrize("metric", ["ndcg@0", "precision", "bleu", "ndcg@99999999999"])
def test_an_unknown_metric_is_refused_with_the_known_ones(files, metric):
    with pytest.raises(InvalidInput, match="Give precision@K"):
        score_run(*files, [metric])


def test_the_command_prints_bare_scores_as_json_and_warns_beside_them(files):
    done = evenhand("offline", "score", *files, "--metric", "mrr", "--json")
    assert json.loads(done.stdout) == {"mrr": 0.5}
    assert "scored 0" in done.stderr
    assert "  all    0.5000" in evenhand("offline", "score", *files, "--metric", "mrr", "--per-topic").stdout
