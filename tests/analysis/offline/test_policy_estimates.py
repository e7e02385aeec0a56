"""Off-policy estimates and the reward model, from arrays."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from evenhand_analysis.offline.policy_report import policy_report
from evenhand_analysis.offline.policy_sums import Reduction, Rows
from evenhand_analysis.offline.reward_model import FOLDS, RewardSums
from tests.analysis.offline.simulated import bandit


@pytest.fixture
def log():
    return bandit(np.random.default_rng(0))


def test_heavy_rows_with_no_reward_widen_the_interval_as_wilson_s_does():
    """All the weight is on 600 rows, and the log's only rewards are on others."""
    chosen, reduction = np.arange(60_000) < 600, Reduction(1)
    reduction.add(Rows(1.0 * (np.arange(60_000) >= 59_900), np.where(chosen, 0.01, 0.99), [1.0 * chosen]))
    estimate = policy_report(reduction.sums(), ["new"]).estimates["snips"]
    wilson = stats.binomtest(0, 600).proportion_ci(method="wilson")
    assert (estimate.se, estimate.interval) == (0, approx((wilson.low, wilson.high), rel=0.01))


def test_sums_of_shards_add_up_even_for_rewards_far_from_zero(log):
    def sums(rows, offset):
        reduction = Reduction(1)
        reward, logged, target = (log[name][rows] for name in ("reward", "propensity", "target_propensity"))
        reduction.add(Rows(reward + offset, logged, [target]))
        return reduction.sums()

    whole = policy_report(sums(slice(None), 0), ["new"])
    merged = policy_report(sums(slice(7), 1e4) + sums(slice(7, None), 1e4), ["new"])
    assert merged.estimates["snips"].se == approx(whole.estimates["snips"].se, rel=1e-4)
    assert merged.logging.se == approx(whole.logging.se)
    assert (merged.rows, merged.ess, merged.max_weight) == approx((5000, whole.ess, whole.max_weight))


def test_a_fold_s_predictions_owe_nothing_to_its_own_rewards(log):
    cells, folds = log["context"] * 4 + log["action"], np.arange(5000) % FOLDS

    def fit(reward):
        sums = RewardSums()
        sums.add(cells, folds, reward)
        return sums.fit(np.arange(8) // 4).cells

    before, after = fit(log["reward"]), fit(np.where(folds == 2, 9, log["reward"]))
    assert after[2] == approx(before[2])
    assert (after[0] > before[0] + 1).all()
