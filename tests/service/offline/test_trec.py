"""Runs and judgements as the field's tools write them."""

import json

import pyarrow as pa
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.offline import trec, trec_lines
from evenhand_service.offline.compare import compare_runs
from evenhand_service.offline.score import score_run
from tests.service.offline.given import text

GRADES = {"t1": {"apple": 1.5, "fig": 0}, "t2": {"fig": 1}}
RANKED = {"t1": ["pear", "apple"], "t2": ["fig"]}
RUNS = {
    "trec.run": "t1 Q0 apple 2 1 x\nt2 Q0 fig 1 1 x\nt1 Q0 pear 1 2 x\n",
    "no-tag.txt": "t1 0 pear 1 2\nt1 0 apple 2 1\nt2 0 fig 1 1",
    "tabs-and-spaces.txt": "t1 Q0 pear\t1\t2\tx\nt1\tQ0\tapple\t2\t 1\tx\nt2 Q0 fig 1 1 x\n",
    "tabs-first.txt": "t1\tQ0\tpear\t1\t 2\tmy run\nt1 Q0 apple 2 1 x\nt2\tQ0\tfig\t1\t1\tx\ty\n",
    "old-mac.txt": "t1 Q0 pear 1 2 x\rt1 Q0 apple 2 1 x\rt2 Q0 fig 1 1 x\r",
    "msmarco.tsv": "t1\tpear\t1\nt1\tapple\t2\nt2\tfig\t1\n",
    "from-zero.tsv": "t1\tpear\t0\nt2\tfig\t0\nt1\tapple\t1\n",
    "filtered.tsv": "t1\tpear\t3\nt1\tapple\t8\nt2\tfig\t2\n",
    "tevatron.txt": "t1\tapple\t-0.4\nt1\tpear\t0.9\nt2\tfig\t1\n",
    "whole-scores.txt": "t1 pear 70\nt1 apple 12\nt2 fig 9\n",
    "colbert.tsv": "t1\tpear\t1\t22.5\nt1\tapple\t2\t20\nt2\tfig\t1\t3\n",
    "no-header.csv": "t1,pear,0.9\nt1,apple,0.4\nt2,fig,1\n",
    "pyterrier.csv": ",qid,docid,rank,score,query\n0,t1,pear,0,2,a b\n1,t1,apple,1,1,a b\n2,t2,fig,0,1,c\n",
    "ranks.csv": "user_id,item_id,rank\nt1,apple,2\nt1,pear,1\nt2,fig,1\n",
    "header.txt": "query doc score\nt1 pear 2\nt1 apple 1\nt2 fig 1\n",
    "commented-out.txt": "t1 Q0 pear 1 2 x\n#t1 Q0 fig 1 3 x\nt1 Q0 apple 2 1 x\nt2 Q0 fig 1 1 x\n",
    "ranx.json": json.dumps({"t1": {"apple": 0.4, "pear": 0.9}, "t2": {"fig": 1}, "t3": {}}, indent=2),
    "nested-first.jsonl": "\n".join(
        json.dumps({"more": {}, "qid": t, "doc": d, "rank": n})
        for t in RANKED
        for n, d in enumerate(RANKED[t])
    ),
    "lists.json": json.dumps(RANKED),
    "rows.jsonl": "\n".join(
        json.dumps({"q_id": t, "doc_id": d, "score": -n}) for t in RANKED for n, d in enumerate(RANKED[t])
    ),
}
QRELS = {
    "trec.qrels": "t1 0 apple 1.5\nt1 4.5 fig 0\nt2 Q0 fig 1\n",
    "msmarco.tsv": "t1\t0\tapple\t1.5\nt1\t0\tfig\t0\nt2\t0\tfig\t1\n",
    "three.tsv": "t1\tapple\t1.5\nt1\tfig\t0\nt2\tfig\t1\n",
    "beir.tsv": "query-id\tcorpus-id\tscore\nt1\tapple\t1.5\nt1\tfig\t0\nt2\tfig\t1\n",
    "quepid.csv": "query,docid,rating\nt1,apple,1.5\nt1,fig,0\nt2,fig,1\n",
    "ranx.json": json.dumps(GRADES),
}


@pytest.mark.parametrize("name", RUNS)
def test_each_format_of_run_gives_the_same_ranking(tmp_path, name):
    assert trec.read_run(text(tmp_path / name, RUNS[name])) == RANKED


@pytest.mark.parametrize("name", QRELS)
def test_each_format_of_judgements_gives_the_same_grades(tmp_path, name):
    assert trec.read_qrels(text(tmp_path / name, QRELS[name])) == trec.Qrels(GRADES, None)


def test_mappings_and_data_frames_are_scored_as_files_are():
    frame = pa.table({"qid": ["t1", "t1", "t2"], "docno": ["pear", "apple", "fig"], "score": [2, 1, 1]})
    assert score_run(GRADES, frame, ["mrr"]).scores == {"mrr": 0.75}
    assert score_run({1: [7]}, {1: {8: 2, 7: 1}}, ["mrr"]).scores == {"mrr": 0.5}


def test_shuffled_ranks_are_ranks_and_a_run_is_cut_at_its_depth(tmp_path):
    run = text(tmp_path / "run", "t b 2\nt a 1\nt c 3\n")
    assert trec.read_run(run, 2) == {"t": ["a", "b"]}


@pytest.mark.parametrize("values", [(3, 2, 1), (5, 9, 7)])
def test_a_third_field_that_could_be_a_rank_or_a_score_is_refused(tmp_path, values):
    with pytest.raises(InvalidInput, match=r"rank or a score\. Add a header"):
        trec.read_run(text(tmp_path / "run", "t a {}\nt b {}\nt c {}\n".format(*values)))


def test_tabs_let_an_id_hold_spaces(tmp_path):
    qrels = text(tmp_path / "qrels.tsv", "red shoes\tsize 9\t1\nhat\tcap\t2\n")
    assert trec.read_qrels(qrels).grades == {"red shoes": {"size 9": 1}, "hat": {"cap": 2}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.csv", "qid,doc_id,score\n1.0,7.0,2\n1.0,8.0,1\n"),
        ("run.txt", "1.0 Q0 7.0 1 2 x\n1.0 Q0 8.0 2 1 x\n"),
        ("run.json", '{"1.0": {"7.0": 2, "8.0": 1}}'),
        ("run.json", '{"1": [7.0, 8.0]}'),
    ],
)
def test_an_id_that_was_saved_as_a_float_is_the_whole_number(tmp_path, name, content):
    qrels = text(tmp_path / "qrels", "1 0 7 1\n")
    assert score_run(qrels, text(tmp_path / name, content), ["mrr"]).scores == {"mrr": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run", "{0} Q0 {0} 1 1 x"),
        ("run.csv", "qid,doc,score\n{0},{0},1"),
        ("run.json", '{{"{0}": ["{0}"]}}'),
    ],
)
@pytest.mark.parametrize(
    ("ours", "theirs"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9"), ("None", "None")]
)
def test_an_id_is_the_same_in_either_normal_form_and_may_be_any_word(tmp_path, name, content, ours, theirs):
    qrels = text(tmp_path / "qrels", f"{ours} 0 {ours} 1\n")
    assert score_run(qrels, text(tmp_path / name, content.format(theirs)), ["mrr"]).scores == {"mrr": 1}


def test_ids_that_only_resemble_numbers_stay_apart(tmp_path):
    run = text(tmp_path / "run", "1 Q0 v7.0 1 4 x\n1 Q0 7.10 2 3 x\n1 Q0 007 3 2 x\n1 Q0 7 4 1 x\n")
    assert trec.read_run(run) == {"1": ["v7.0", "7.10", "007", "7"]}


def test_a_long_file_is_read_whole_and_its_lines_keep_their_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(trec_lines, "_BLOCK_CHARACTERS", 50)
    lines = "".join(f"t{n % 3} Q0 d{n} 1 {-n} x\r\n" + "# a comment\n\n" * (n % 7) for n in range(60))
    assert trec.read_run(text(tmp_path / "run", lines))["t1"] == [f"d{n}" for n in range(1, 60, 3)]
    with pytest.raises(InvalidInput, match=f'line {lines.count(chr(10)) + 1}: topic "t1" has "d4" twice'):
        trec.read_run(text(tmp_path / "run", lines + "t1 Q0 d4 1 0 x\n"))


@pytest.mark.parametrize("name", ["trec.run", "ranx.json"])
def test_another_encoding_is_read_when_it_is_given_and_named_when_it_is_not(tmp_path, name):
    (run := tmp_path / name).write_bytes(RUNS[name].encode("utf-16"))
    assert score_run(GRADES, run, ["mrr"], encoding="utf-16").scores == {"mrr": 0.75}
    with pytest.raises(InvalidInput, match="--encoding"):
        score_run(GRADES, run)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.tsv", "t\ta\t1\nt\tb\n", "line 2: .* does not have 3 fields"),
        ("run.tsv", "t\ta\t1\nt\t\t2\n", "line 2: a field is empty"),
        ("run.txt", "t Q0 a 1 2 x\nt Q0 b 1 x\nt Q0 c 3 0 x y\n", "line 2: .* is not `topic Q0"),
        ("run.txt", "t Q0 a 1 2 x\nt  Q0 b 1 x\n", "line 2: .* is not `topic Q0"),
        ("run.txt", "t 0 a 1\nt 0 b 0\n", "line 1: .* judgements first"),
        ("run.csv", "who,what,score\nt,a,1\n", 'no column "topic"'),
        ("run.json", '{"t": {"a": "high"}}', 'topic "t", document "a": "high" cannot be used'),
        ("run.json", '{"t": [{"id": "a"}]}', "Give the document's id"),
        ("run.json", '{"t": ["a", "a"]}', "twice"),
        ("run.json", '{"t": {\n"a": NaN}}', "line 2: this is not JSON"),
        ("run.tsv", "My run\nt\ta\t1\n", "line 1: .* does not have 3 fields"),
        ("run.tsv", "t\t7\t#DIV/0!\nt\tb\t2\n", "line 1: the score is .* not a number"),
    ],
)
def test_a_bad_run_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InvalidInput, match=message):
        trec.read_run(text(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.qrels", "a.tsv", "a.txt.gz"])
@pytest.mark.parametrize("topic", ["t", "100%25", "red shoes", "#tag", "a\tb\nc\xa0%20", '"query"', "null"])
def test_written_judgements_read_back_whatever_their_ids(tmp_path, name, topic):
    grades = {topic: {"doc": 1 / 3, topic: 2, "b": 1e-7}}
    trec.write_qrels(tmp_path / name, grades, "clicks", "two\nlines")
    read = trec.read_qrels(tmp_path / name)
    assert (read.grades, read.labels.source, read.labels.detail) == (grades, "clicks", "two lines")


def test_judgements_are_written_as_trec_lines_and_never_under_a_table_s_name(tmp_path):
    trec.write_qrels(path := tmp_path / "qrels", GRADES, "model", "tiny")
    assert path.read_text() == "# model-labelled: tiny\nt1 0 apple 1.5\nt1 0 fig 0\nt2 0 fig 1\n"
    with pytest.raises(InvalidInput, match=r"Name it \.qrels"):
        trec.write_qrels(tmp_path / "qrels.parquet", GRADES, "model", "tiny")


@pytest.mark.parametrize(("source", "words"), [("model", "model-labelled"), ("clicks", "from clicks")])
def test_score_and_compare_say_how_the_labels_were_made(tmp_path, source, words):
    trec.write_qrels(qrels := tmp_path / "qrels", GRADES, source, "the details")
    for report in score_run(qrels, RANKED), compare_runs(qrels, RANKED, RANKED):
        assert report.labels.source == source
        assert f"The labels in {qrels} are {words}: the details." in report.notes
