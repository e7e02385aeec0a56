import json

import numpy as np
import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.paired import Pairs, compare_pairs
from evenhand_analysis.offline.terminal import render
from evenhand_service.offline.compare import compare_runs, compare_scores
from tests.analysis.offline.simulated import judged
from tests.service.offline.given import public, table, text
from tests.support.evenhand import evenhand


def test_246_wins_219_losses_and_833_ties_are_a_null_with_four_parts(tmp_path):
    old, new = judged(246, 219, 833)
    arguments = ("offline", "compare", table(tmp_path / "a.csv", old=old, new=new))
    arguments += ("--control", "old", "--treatment", "new", "--mechanism", "It rewrites \x1b[2J queries.")
    result = json.loads(evenhand(*arguments, "--json").stdout)["metrics"]["score"]
    assert (result["wins"], result["losses"], result["ties"]) == (246, 219, 833)
    assert (round(result["tie_rate"], 2), round(result["sign_p_value"], 3)) == (0.64, 0.228)
    assert result["difference"] == approx(27 / 1298)
    assert result["interval"] == approx([-0.0118, 0.0534], abs=0.002)
    shown = " ".join(evenhand(*arguments).stdout.split())
    assert shown.startswith("This does not show an improvement.")
    parts = ["Estimate The difference is +0.0208 [", "tie rate is 64%", "illustrative", r"rewrites \x1b[2J"]
    assert sorted(parts, key=shown.index) == parts


def test_trec_dl19_comparisons_match_their_references():
    folder, expected = public("trec_dl19")
    names = {
        "ndcg@10": "ndcg_cut_10",
        "precision@10": "P_10",
        "mrr": "recip_rank",
        "recall@100": "recall_100",
    }
    for case in expected["paired"].values():
        runs = (folder / f"run_{case[arm]}.txt" for arm in "ab")
        report = compare_runs(
            folder / "qrels.txt", *runs, list(names), relevance_level=case["relevance_level"]
        )
        for name, result in report.metrics.items():
            theirs = case[names[name]]
            assert [result.wins, result.losses, result.ties] == [
                theirs[k] for k in ("wins", "losses", "ties")
            ]
            assert (result.difference, result.sign_p_value) == approx((theirs["diff"], theirs["sign_p"]))
            low, high = theirs["bootstrap_ci"]
            few = result.wins + result.losses < 20
            assert result.interval == (None if few else approx((low, high), abs=0.05 * (high - low)))


def test_a_topic_that_one_run_lacks_is_a_loss_or_is_dropped(tmp_path):
    qrels = text(tmp_path / "qrels", "1 0 a 1\n2 0 a 1\n")
    runs = text(tmp_path / "old", "1 Q0 a 1 1 t\n2 Q0 a 1 1 t\n"), text(tmp_path / "new", "1 Q0 a 1 1 t\n")
    answer = json.loads(evenhand("offline", "compare", "--qrels", qrels, *runs, "--json").stdout)
    assert answer["metrics"]["ndcg@10"]["losses"] == 1
    skipped = compare_runs(qrels, *runs, skip_missing=True).metrics["ndcg@10"]
    assert (skipped.pairs, skipped.dropped) == (1, {"control": 0, "treatment": 1})


def panel_of(path, differences, empty):
    """A row for each judge and input, from arrays of that shape. NaN differences have no row."""
    judge, inputs = np.nonzero(~np.isnan(differences))
    new = judge + np.where(empty, np.nan, differences)[judge, inputs]
    path = table(path / "a.csv", id=inputs, judge=judge, old=1.0 * judge, new=new)
    return compare_scores(path, "old", "new", judge="judge", input_id="id")


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("emptied", [100, 180])
def test_a_judge_s_empty_scores_are_counted_and_cost_it_none_of_its_share(tmp_path, shared, emptied):
    differences = np.array([[-0.5] * 200 + [np.nan] * 200, [0.5] * 200 + [np.nan] * 200])
    if not shared:
        differences[1] = differences[1, ::-1]
    empty = np.array([np.arange(400) < emptied, [False] * 400])
    result = panel_of(tmp_path, differences, empty).metrics["score"]
    assert (result.outcome, result.difference) == ("unclear", approx(0, abs=1e-9))
    assert result.dropped == result.agreement.judges["0"].dropped == {"control": 0, "treatment": emptied}


@pytest.mark.parametrize("judges", [1, 3])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_verdict_stands_only_if_uneven_empty_scores_could_not_overturn_it(tmp_path, judges, direction):
    def report(emptied):
        differences = direction * np.tile([1.0, 1, -1, 0], (judges, 100))
        differences[0, -1] = -direction * 3
        return panel_of(tmp_path, differences, (np.arange(judges) == 0)[:, None] & (np.arange(400) < emptied))

    few, many = report(8), report(200)
    assert (few.outcome, few.metrics["score"].dropped_unevenly) == (
        "better" if direction > 0 else "worse",
        True,
    )
    assert (many.outcome, many.metrics["score"].withheld) == ("unclear", True)
    assert "withheld" in many.summary


def test_a_judge_who_scored_only_one_arm_is_still_listed(tmp_path):
    report = panel_of(tmp_path, np.ones((2, 30)), np.array([[True], [False]]))
    assert (report.metrics["score"].difference, report.metrics["score"].dropped["treatment"]) == (1, 30)
    assert "0 n/a 0 0 0 30" in " ".join(render(report).split())


def test_copies_of_a_unit_s_input_add_no_precision(tmp_path):
    old, new = judged(60, 50, 90)
    once = compare_pairs(Pairs(old, new))
    path = table(
        tmp_path / "a.csv", old=np.tile(old, 9), new=np.tile(new, 9), user=np.tile(np.arange(200), 9)
    )
    result = compare_scores(path, "old", "new", unit="user").metrics["score"]
    assert (result.pairs, result.units, result.outcome) == (1800, 200, "unclear")
    assert result.interval == approx(once.interval, abs=0.011)
    assert result.needed_pairs == approx(9 * once.needed_pairs, abs=9)
    assert compare_scores(path, "old", "new").outcome == "better"


def test_dimensions_may_be_columns_or_rows(tmp_path):
    (a, b), (c, d) = judged(40, 5, 5), judged(5, 40, 5)
    wide = table(tmp_path / "wide.csv", old_tone=a, new_tone=b, old_fit=c, new_fit=d)
    long = table(tmp_path / "long.csv", old=[*a, *c], new=[*b, *d], aspect=["tone"] * 50 + ["fit"] * 50)
    report = compare_scores(wide, ["old_tone", "old_fit"], ["new_tone", "new_fit"])
    assert report == compare_scores(long, "old", "new", dimension="aspect")
    assert (report.outcome, report.summary) == ("mixed", "The treatment is better on tone, and worse on fit.")


def test_empty_scores_are_counted_by_arm_and_an_imbalance_is_flagged(tmp_path):
    path = text(tmp_path / "a.csv", "id,old,new\n1,1,2\n2,,1\n" + "3,1,\n" * 12)
    result = compare_scores(path, "old", "new").metrics["score"]
    assert (result.pairs, result.dropped) == (1, {"control": 1, "treatment": 12})
    assert "can bias the result" in result.remarks[-1]


def test_a_pre_treatment_column_selects_rows_and_firing_rates_are_paired(tmp_path):
    (old, new), (a, b) = judged(50, 10, 140), judged(30, 2, 168)
    eligible = np.arange(200) < 100
    path = table(tmp_path / "a.csv", old=old, new=new, long=eligible, a=a > 0, b=b > 0)
    report = compare_scores(path, "old", "new", pre_treatment={"long": "TRUE"}, fired=("a", "b"))
    assert report.metrics["score"].difference == approx(0.4)
    assert "declared pre-treatment" in report.notes[0]
    assert (report.firing.control, report.firing.treatment) == approx((0.7, 0.98))
    assert report.firing.interval == approx((0.18, 0.38), abs=0.015)
    assert "The rates differ" in " ".join(render(report).split())


def test_judges_are_averaged_by_input_and_their_agreement_is_krippendorff_s(tmp_path):
    votes = {"ann": [1, 1, 0, -1, 1], "bo": [1, 0, 0, -1, None], "cy": [1, 1, None, 1, None]}
    rows = [(n, judge, 3, "" if v is None else 3 + v) for judge in votes for n, v in enumerate(votes[judge])]
    path = text(tmp_path / "a.csv", "id,judge,old,new\n" + "".join("{},{},{},{}\n".format(*r) for r in rows))
    report = compare_scores(path, "old", "new", judge="judge", input_id="id")
    result = report.metrics["score"]
    # The rows' weights are the nearest to plain means that give each input a fifth and each judge a third.
    ids, judges, values = np.array(
        [(n, j, v) for j, each in enumerate(votes.values()) for n, v in enumerate(each) if v is not None]
    ).T
    margins = np.vstack([ids == np.arange(5)[:, None], judges == np.arange(3)[:, None]]) * 1.0
    plain = 1 / np.bincount(ids)[ids] / 5
    weights = plain + np.linalg.pinv(margins) @ ([1 / 5] * 5 + [1 / 3] * 3 - margins @ plain)
    assert (result.pairs, result.difference) == (5, approx(weights @ values))
    assert (result.wins, result.losses, result.ties) == (3, 1, 1)
    assert result.dropped == {"control": 0, "treatment": 3}
    # Of 11 votes (6 wins, 3 ties, 2 losses), the coincidences off the diagonal come to 4.
    assert result.agreement.alpha == approx(1 - 10 * 4 / (2 * (6 * 3 + 6 * 2 + 3 * 2)))
    assert (result.agreement.inputs, result.agreement.share) == (4, approx(7 / 11))
    assert result.agreement.judges["cy"].wins == 3
    assert "which is weak" in " ".join(render(report).split())


def test_a_row_of_totals_is_known_by_a_column_with_no_name(tmp_path):
    with pytest.raises(InvalidInput, match="row of totals"):
        compare_scores(text(tmp_path / "scores.csv", ",old,new\na,1,2\nb,2,3\nTotal,3,5\n"), "old", "new")


@pytest.mark.parametrize("last", ["c,2,4", "c,1,2", "total recall,3,1"])
def test_a_last_row_that_only_resembles_a_summary_is_an_input(tmp_path, last):
    table = text(tmp_path / "scores.csv", f"query,old,new\na,1,2\nb,1,2\n{last}\n")
    assert compare_scores(table, "old", "new").metrics["score"].pairs == 3


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("a,x,1,2,0\nb,x,good,2,0\n", {}, 'line 3: old is "good"'),
        ("a,x,1,2,0\n" * 9 + "Total,,9,18,\n", {}, "line 11: old is 9.*row of totals"),
        ("a,x,1,2,0\n" * 2 + "Grand Total,,2,4,\n", {}, "line 4: old is 2.*row of totals"),
        ("a,x,1,2,0\nb,x,0,,0\nc,x,0,1,0\nAverage:,,0.33,1.5,\n", {}, "line 5: old is.*row of means"),
        ("a,x,1,1e200,0\n", {}, "line 2: new is 1e"),
        ("a,x,1,,0\nb,x,,1,0\n", {}, "No input has a score in both arms"),
        ("a,x,1,2,0\n", {"judge": "who"}, "--judge needs --input"),
        ("a,x,1,2,0\na,x,1,3,0\n", {"judge": "who", "input_id": "id"}, 'line 3: id is "a". An earlier row'),
        ("a,x,1,2,0\na,y,1,3,1\n", {"judge": "who", "input_id": "id", "unit": "on"}, "line 3: on is"),
        ("a,x,1,1,2\n", {"fired": ("on", "old")}, "line 2: on is 2"),
        ("a,x,1,1,1\n", {"fired": ("on", "old"), "pre_treatment": {"On": "1"}}, "outcome of an arm"),
        ("a,x,1,2,0\n", {"pre_treatment": {"who": "z"}}, 'No row has "z"'),
        ("a,x,1,2,0\n", {"min_effect": 0}, "--min-effect is 0"),
    ],
)
def test_bad_input_is_named(tmp_path, rows, options, message):
    with pytest.raises(InvalidInput, match=message):
        compare_scores(text(tmp_path / "a.csv", "id,who,old,new,on\n" + rows), "old", "new", **options)
