import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.verdicts import position_bias
from evenhand_service.offline.compare import compare_scores
from tests.service.offline.given import table, text
from tests.support.evenhand import evenhand


def test_verdicts_are_compared_as_they_are(tmp_path):
    winners = ["treatment"] * 30 + ["Control"] * 10 + ["tie"] * 8 + [None] * 2
    path = table(tmp_path / "a.csv", q=range(50), winner=winners)
    result = json.loads(evenhand("offline", "compare", path, "--json").stdout)["metrics"]["wins"]
    assert (result["outcome"], result["wins"], result["losses"], result["ties"]) == ("better", 30, 10, 8)
    assert (result["treatment"], result["difference"]) == approx((34 / 48, 20 / 48))
    assert result["sign_p_value"] == approx(stats.binomtest(30, 40).pvalue)
    assert result["dropped"] == {"control": 2, "treatment": 2}


@pytest.mark.parametrize("rows", ["q0,new\n", "q0,new\nq1,old\nq2,new\n"])
def test_a_verdict_is_not_taken_for_the_header(tmp_path, rows):
    path = text(tmp_path / "a.csv", "q,winner\n" + rows)
    with pytest.raises(InvalidInput, match=r'Its header names "q", "winner"\..*add --winner winner'):
        compare_scores(path, "old", "new")
    assert compare_scores(path, "old", "new", winner="winner").metrics["wins"].wins == rows.count("new")


def test_several_judges_verdicts_are_pooled_by_input(tmp_path):
    rows = "".join(f"q{i},{judge},{'A' if i < 2 else 'B'}\n" for i in range(8) for judge in "xy")
    arguments = ("--winner", "best", "--control", "A", "--treatment", "B", "--judge", "who", "--input", "q")
    done = evenhand(
        "offline", "compare", text(tmp_path / "a.csv", "q,who,best\n" + rows), *arguments, "--json"
    )
    result = json.loads(done.stdout)["metrics"]["wins"]
    assert (result["wins"], result["losses"], result["agreement"]["share"]) == (6, 2, 1)


def test_probabilities_share_a_win_unless_the_winner_was_corrected(tmp_path):
    rows = "winner,control_first,treatment_first\ntreatment,0.5,0.9\ncontrol,0.8,0.8\ntie,,\n,0.9,\n"
    path = text(tmp_path / "a.csv", rows)
    result = compare_scores(path).metrics["wins"]
    assert (result.pairs, result.treatment) == (3, approx((0.7 + 0 + 0.5) / 3))
    swapped = compare_scores(path, "treatment", "control", winner="winner").metrics["wins"]
    assert swapped.difference == approx(-result.difference)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("winner\ncontrol\nnew\n", {}, 'line 3: winner is "new". Give "control", "treatment" or "tie"'),
        ("winner\ntie\n", {"pre_treatment": {"Winner": "tie"}}, "is an outcome of an arm"),
        ("winner\na\n", {"winner": "winner", "control": "a", "treatment": "A"}, "Give two names"),
        ("winner\na\n", {"winner": "winner", "control": ["a", "b"]}, "give one --control"),
        ("winner,control_first,treatment_first\ntie,50,50\n", {}, "Give a probability"),
        ("q,winner\n1,\n", {}, "nothing can be paired"),
    ],
)
def test_bad_verdicts_are_refused(tmp_path, rows, options, message):
    with pytest.raises(InvalidInput, match=message):
        compare_scores(text(tmp_path / "a.csv", rows), **options)


@pytest.mark.parametrize("bias", [0, 0.2])
def test_the_interval_covers_the_position_bias_whichever_arm_is_better(rng, bias):
    covered = 0
    for _ in range(400):
        quality = rng.uniform(0.5, 0.8, 60)
        orders = ((rng.random(60) < quality + shift).astype(float) for shift in (-bias, bias))
        low, high = position_bias(*orders).interval
        covered += low <= 0.5 + bias <= high
    assert 0.92 <= covered / 400 <= 0.99
    assert position_bias(np.array([np.nan]), np.array([1.0])) is None
