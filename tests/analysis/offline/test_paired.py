"""Paired comparisons of arrays, with SciPy as the reference for the tests and the bootstrap."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from evenhand_analysis.offline.bootstrap import DRAWS, resampled_totals
from evenhand_analysis.offline.paired import Pairs, compare_pairs
from evenhand_analysis.offline.paired_report import paired_report
from evenhand_analysis.offline.sign_flips import sign_flip_test, sign_test
from tests.analysis.offline.simulated import judged


def with_moments(mean, sd, size):
    noise = np.random.default_rng(0).normal(size=size)
    return Pairs(np.zeros(size), mean + sd * stats.zscore(noise, ddof=1))


def test_a_difference_of_0_023_with_an_sd_of_0_634_needs_about_6000_pairs():
    result = paired_report({"score": with_moments(0.023, 0.634, 1298)}).metrics["score"]
    assert (result.needed_pairs, result.illustrative) == (5964, True)
    assert result.null.needed.startswith("About 6,000 pairs")


def test_a_worthwhile_effect_sizes_the_sample_and_can_be_ruled_out():
    def needed(effect):
        result = paired_report({"s": with_moments(0.023, 0.634, 1298)}, min_effect=effect).metrics["s"]
        assert not result.illustrative
        return result.needed_pairs, "already rules that gain out" in result.null.needed

    assert (needed(0.046), needed(0.1)) == ((1491, False), (316, True))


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


def test_firing_rates_are_compared_by_their_mean_where_units_repeat():
    users = np.repeat(np.arange(18), [1] * 15 + [30] * 3)
    fired = Pairs(1.0 * (users >= 15), 1.0 * (users < 15), users)
    assert (
        "No difference in rate" in paired_report({"s": Pairs(*judged(1, 1, 1))}, fired=fired).firing.summary
    )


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
