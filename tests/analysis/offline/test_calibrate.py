"""Simulations with a known truth. Each bound allows about three standard errors of the simulation."""

from collections import Counter

import numpy as np
import pytest
from pytest import approx

from evenhand_analysis.offline.paired import Pairs, compare_pairs
from evenhand_analysis.offline.policy_report import policy_report
from evenhand_analysis.offline.policy_sums import Reduction, Rows
from tests.analysis.offline.simulated import GOOD, MISSING, PAYS, POOR, TRUTH, bandit

RUNS = 2000


def holds(interval, value):
    return interval[0] <= value <= interval[1]


def shares(logging):
    """How often each estimator's interval covers the truth, and each check fails."""
    rng, counts = np.random.default_rng(0), Counter()
    for _ in range(RUNS):
        log, reduction = bandit(rng, logging=logging), Reduction(1)
        targets, q = [log["target_propensity"]], [log["q_target"]]
        reduction.add(Rows(log["reward"], log["propensity"], targets, log["q_logged"], q))
        report = policy_report(reduction.sums(), ["new"], modelled=True)
        gain = TRUTH - (PAYS @ logging).mean()
        for name, estimate in report.estimates.items():
            counts[name] += holds(estimate.interval, TRUTH)
            counts[f"{name} difference"] += holds(estimate.difference_interval, gain)
        counts.update({f"{name} fails": check.status == "fail" for name, check in report.checks.items()})
        counts.update(reliable=report.reliable, ess=report.ess)
    print(found := {name: float(count / RUNS) for name, count in counts.items()})
    return found


def test_with_good_overlap_every_interval_covers():
    found = shares(GOOD)
    for name in ("ips", "clipped", "snips", "dr"):
        assert (found[name], found[f"{name} difference"]) == approx((0.95, 0.95), abs=0.015)
    assert found["reliable"] > 0.99


def test_with_poor_overlap_clipping_s_interval_allows_for_its_bias_and_no_run_is_called_reliable():
    found = shares(POOR)
    assert (found["reliable"], found["ess fails"]) == (0, 1)
    assert min(found["ips"], found["clipped"], found["snips"], found["dr"]) > 0.93


def test_a_missing_action_fools_every_estimator_and_the_ess_but_never_the_mean_weight():
    found = shares(MISSING)
    assert [found[name] for name in ("ips", "clipped", "snips", "dr")] == [0, 0, 0, 0]
    assert (found["ess fails"], found["support fails"]) == (0, 1)


def tied_pairs(rng, size):
    return Pairs(np.zeros(size), rng.choice([1.0, -1, 0], size, p=np.array([246, 219, 833]) / 1298))


@pytest.mark.calibrate
def test_the_bootstrap_covers_with_64_percent_ties():
    rng = np.random.default_rng(0)
    covered = [holds(compare_pairs(tied_pairs(rng, 1298), seed=n).interval, 27 / 1298) for n in range(RUNS)]
    print(np.mean(covered))
    assert np.mean(covered) == approx(0.95, abs=0.015)


def test_ties_do_not_stop_an_interval_from_shrinking():
    rng = np.random.default_rng(0)
    widths = [np.ptp(compare_pairs(tied_pairs(rng, size)).interval) for size in (1298, 6000)]
    assert widths == approx([0.065, 0.030], rel=0.06)


@pytest.mark.calibrate
def test_the_needed_pairs_give_80_percent_power_on_continuous_scores():
    rng = np.random.default_rng(0)
    samples = (Pairs(np.zeros(5964), rng.normal(0.023, 0.634, 5964)) for _ in range(1000))
    power = np.mean([compare_pairs(pairs, seed=n).outcome == "better" for n, pairs in enumerate(samples)])
    print(power)
    assert power == approx(0.8, abs=0.04)


@pytest.mark.calibrate
def test_the_bootstrap_covers_when_users_repeat_unevenly():
    rng, covered = np.random.default_rng(0), []
    for seed in range(RUNS):
        users = np.repeat(np.arange(300), rng.geometric(0.2, 300))
        differences = rng.normal(size=300)[users] + rng.normal(size=len(users))
        covered.append(
            holds(compare_pairs(Pairs(0 * differences, differences, users), seed=seed).interval, 0)
        )
    print(np.mean(covered))
    assert np.mean(covered) == approx(0.95, abs=0.015)


def test_keeping_pairs_where_both_arms_fired_finds_effects_that_are_not_there():
    """Both arms fire on 70% of inputs. The treatment gains where both do, and loses as much elsewhere."""
    rng, found = np.random.default_rng(0), Counter()
    for seed in range(100):
        fired = rng.random((2, 1000)) < 0.7
        both = fired.all(axis=0)
        scores = Pairs(np.zeros(1000), np.where(both, 0.51, -0.49) + rng.integers(-1, 2, 1000))
        selected = Pairs(scores.control[both], scores.treatment[both])
        for name, pairs in {"rates": Pairs(*fired * 1.0), "all": scores, "selected": selected}.items():
            found[name] += compare_pairs(pairs, seed=seed).outcome != "unclear"
    assert found["selected"] == 100
    assert max(found["rates"], found["all"]) <= 11
