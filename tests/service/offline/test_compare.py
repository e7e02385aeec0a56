import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.bootstrap import DRAWS, resampled_totals
from evenhand_analysis.offline.paired import Pairs, compare_pairs
from evenhand_analysis.offline.paired_report import paired_report
from evenhand_analysis.offline.sign_flips import sign_flip_test, sign_test
from evenhand_analysis.offline.terminal import render
from evenhand_service.offline.compare import compare_runs, compare_scores
from tests.service.offline.given import judged, public, table, text
from tests.support.evenhand import evenhand


def with_moments(mean, sd, size):
    noise = np.random.default_rng(0).normal(size=size)
    return Pairs(np.zeros(size), mean + sd * stats.zscore(noise, ddof=1))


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


def test_a_difference_of_0_023_with_a_deviation_of_0_634_needs_about_6000_pairs():
    result = paired_report({"score": with_moments(0.023, 0.634, 1298)}).metrics["score"]
    assert (result.needed_pairs, result.illustrative) == (5964, True)
    assert result.null.needed.startswith("About 6,000 pairs")


def test_a_worthwhile_effect_sizes_the_sample_and_can_be_ruled_out():
    def needed(effect):
        result = paired_report({"s": with_moments(0.023, 0.634, 1298)}, min_effect=effect).metrics["s"]
        assert not result.illustrative
        return result.needed_pairs, "already rules that gain out" in result.null.needed

    assert (needed(0.046), needed(0.1)) == ((1491, False), (316, True))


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


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (1, 0), (3, 3), (2, 17), (50_400, 49_600)])
def test_the_sign_test_is_scipy_s(wins, losses):
    expected = stats.binomtest(wins, wins + losses).pvalue if wins else 1
    assert sign_test(wins, losses) == approx(expected, rel=1e-8)


@pytest.mark.parametrize(("size", "tied"), [(3, 0), (256, 0), (257, 0), (1500, 0), (700, 443), (64, 64)])
def test_the_bootstrap_draws_as_plain_resampling_does(size, tied):
    rng = np.random.default_rng(size)
    values = np.append(rng.lognormal(size=size - tied), np.full(tied, 2.0))
    totals = resampled_totals(values + 1j, seed=1)
    assert (totals.imag == size).all()
    plain = rng.choice(values, (DRAWS, size)).sum(axis=1)
    assert stats.ks_2samp(totals.real.round(9), plain.round(9)).pvalue > 0.001
    assert totals.real.std() == approx(values.std() * np.sqrt(size), rel=0.05)
    assert (resampled_totals(rng.permutation(values) + 1j, seed=1) == totals).all()


def test_under_20_non_ties_the_exact_test_decides_and_there_is_no_interval():
    few, clear, enough = (compare_pairs(Pairs(*judged(*n))) for n in [(4, 0, 900), (1, 18, 9), (1, 19, 9)])
    assert (few.outcome, few.interval, few.needed_pairs, few.sign_p_value) == (
        "unclear",
        None,
        None,
        approx(1 / 8),
    )
    assert (clear.outcome, clear.interval) == ("worse", None)
    assert enough.interval[1] < 0


@pytest.mark.parametrize(("size", "decimals"), [(2, 1), (9, 1), (14, 1), (25, 1), (300, 0), (2000, 9)])
def test_the_sign_flip_test_is_scipy_s(size, decimals):
    differences = np.random.default_rng(size).normal(1.5 / size**0.5, 1, size).round(decimals)
    exact = size < 20
    expected = stats.permutation_test(
        (differences,), np.sum, permutation_type="samples", n_resamples=np.inf if exact else 9999, rng=0
    ).pvalue
    error = 1e-12 if exact else 4 * np.sqrt(expected / DRAWS)
    assert sign_flip_test(differences[differences != 0], seed=0) == approx(expected, abs=error)


def test_many_small_wins_do_not_outvote_a_few_large_losses():
    old, new = np.repeat([[0.8, 0.9, 0.5], [0.81, 0.1, 0.5]], [15, 3, 182], axis=1)
    report = paired_report({"score": Pairs(old, new)})
    result = report.metrics["score"]
    assert (report.outcome, result.difference) == ("unclear", approx(-0.01125))
    # Only the flips that give all three losses one sign are as extreme.
    assert (result.p_value, result.sign_p_value) == approx((0.25, 0.00754), abs=1e-5)


def test_a_bootstrap_interval_that_the_sign_flip_test_does_not_confirm_is_no_verdict():
    differences = np.array([1.0] * 4 + [0.001, -0.001] * 10)
    result = paired_report({"score": Pairs(0 * differences, differences)}).metrics["score"]
    assert (result.outcome, result.interval[0] > 0) == ("unclear", True)
    assert "does not confirm" in result.summary


def test_firing_rates_are_judged_by_their_mean_where_units_repeat():
    users = np.repeat(np.arange(18), [1] * 15 + [30] * 3)
    fired = Pairs(1.0 * (users >= 15), 1.0 * (users < 15), users)
    assert (
        "No difference in rate" in paired_report({"s": Pairs(*judged(1, 1, 1))}, fired=fired).firing.summary
    )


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


def test_pairing_s_gain_is_the_ratio_of_variances_and_the_square_of_the_widths():
    rng = np.random.default_rng(0)
    control, treatment = rng.normal(size=2000) + rng.normal(size=(2, 2000))
    result = compare_pairs(Pairs(control, treatment))
    assert result.pairing_gain == approx((control.var() + treatment.var()) / (treatment - control).var())
    assert (np.ptp(result.unpaired_interval) / np.ptp(result.interval)) ** 2 == approx(
        result.pairing_gain, rel=0.1
    )


def test_identical_or_evenly_shifted_scores_give_a_report_without_infinities():
    scores = np.random.default_rng(0).random(50)
    report = paired_report({"same": Pairs(scores, scores + 1e-10), "up": Pairs(scores, scores + 0.1)})
    assert report.metrics["same"].tie_rate == 1
    assert report.metrics["up"].pairing_gain is None
    assert report.summary == "The treatment is better on up. No difference is shown on 1 other metric."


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


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("a,x,1,2,0\nb,x,good,2,0\n", {}, 'line 3: old is "good"'),
        ("a,x,1,2,0\n" * 9 + "Total,,9,18,\n", {}, "line 11: old is 9.*row of totals"),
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
