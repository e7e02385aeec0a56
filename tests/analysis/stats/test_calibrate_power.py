"""The planned boundary beside the real gbstats package, on the same simulated traffic."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from evenhand_analysis.aggregates.moments import ONE, PRE_Y, SLOTS, Moments, Y
from evenhand_analysis.report.plan import primary_boundary
from evenhand_analysis.sizing.sample_size import Baseline, Design, size_for_effect
from evenhand_analysis.stats.estimates import Sample
from evenhand_analysis.stats.sequential import Boundary, mixture
from tests.analysis.builders import at_most, running_sums, within_error
from tests.analysis.watching import binary_sums, first, first_decision, pair_at, rough_z, share

pytestmark = [pytest.mark.calibrate, pytest.mark.timeout(900)]

RUNS, LOOKS_PER_N, LOOKS = 2000, 250, 1000


@pytest.fixture(scope="module")
def gbstats(tmp_path_factory):
    """It pins older numpy and pandas than ours, so it gets an environment of its own."""
    folder = tmp_path_factory.mktemp("gbstats")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "gbstats==0.8.0"]
    subprocess.run(install, check=True)

    def looks_needed(step, runs, two_sided):
        np.savez(folder / "in.npz", step=step, runs=runs, two_sided=two_sided)
        script = Path(__file__).with_name("gbstats_peer.py")
        subprocess.run([python, "-P", script, folder / "in.npz", folder / "out.npy"], check=True)
        return np.load(folder / "out.npy")

    return looks_needed


def with_their_boundary(control, treatment, two_sided):
    """gbstats' default boundary on our statistic and gate, which tells the boundaries' part from the rest."""

    def crosses(look):
        pair = pair_at(control, treatment, look)
        x = (pair.control.units + pair.treatment.units) * 7.936 / 5000
        return pair.gate_open and abs(pair.relative.z) > mixture(1, math.sqrt(x), 0.05)

    z = rough_z(control, treatment)
    return first((abs(z) if two_sided else z) > 2.9, crosses)


def race(rng, gbstats, mde, lift, *, draw=binary_sums, theta=0.0, planned=True, runs=RUNS):
    """Ours, gbstats and its boundary alone: the units that each run needed, in fixed-horizon sizes."""
    step = round(size_for_effect(Baseline(0.05), mde, Design()).fixed_horizon_per_arm / LOOKS_PER_N)
    boundary = primary_boundary(mde, 1) if planned else Boundary()
    ours, alike, successes = [], [], []
    for _ in range(runs):
        arms = [draw(rng, rate, step, LOOKS) for rate in (0.05, 0.05 * (1 + lift))]
        ours.append(first_decision(*arms, boundary, two_sided=not lift, theta=theta))
        alike.append(with_their_boundary(*arms, not lift))
        successes.append([arm[:, SLOTS[ONE, Y]].copy() for arm in arms])
    return np.array([ours, gbstats(step, successes, not lift), alike]) / LOOKS_PER_N


def ratios(statistic, ours, theirs, alike):
    mine = statistic(ours)
    return f"{mine / statistic(theirs):.2f} of gbstats, {mine / statistic(alike):.2f} of its boundary"


def for_80(units):
    return np.quantile(units, 0.8, method="higher")


def mean(units):
    return np.minimum(units, LOOKS / LOOKS_PER_N).mean()


def near(statistic, expected, ours, theirs):
    """Whether a ratio is within three bootstrap standard errors of a figure given to two places."""
    draws = np.random.default_rng(0).integers(len(ours), size=(200, len(ours)))
    se = np.std([statistic(ours[each]) / statistic(theirs[each]) for each in draws])
    return abs(statistic(ours) / statistic(theirs) - expected) <= 3 * se + 0.01


@pytest.mark.parametrize(("planned", "by_n", "by_4n"), [(True, 0.028, 0.044), (False, 0.025, 0.034)])
def test_false_positives_stay_under_five_percent(rng, gbstats, show, planned, by_n, by_4n):
    ours, theirs, alike = race(rng, gbstats, 0.06, 0, planned=planned)
    show(f"A/A, planned={planned}: {share(ours, 1):.1%} by N, {share(ours):.1%} by 4N")
    show(f"  by 4N: gbstats {share(theirs):.1%}, its boundary {share(alike):.1%}")
    assert within_error(share(ours, 1), by_n, RUNS)
    assert within_error(share(ours), by_4n, RUNS)
    assert within_error(share(alike), 0.031, RUNS)


@pytest.mark.parametrize(
    ("mde", "ratio", "mean_ratio"), [(0.18, 0.73, 0.88), (0.06, 0.61, 0.73), (0.018, 0.5, 0.59)]
)
def test_the_plan_needs_fewer_units_at_the_mde(rng, gbstats, show, mde, ratio, mean_ratio):
    ours, theirs, alike = units = race(rng, gbstats, mde, mde)
    show(f"MDE {mde:.1%}: power at N {share(ours, 1):.0%}; 80% at {for_80(ours):.2f} N")
    show(f"  for 80%: {ratios(for_80, *units)}; mean: {ratios(mean, *units)}")
    assert near(for_80, ratio, ours, alike)
    assert near(mean, mean_ratio, ours, alike)
    if mde == 0.06:
        assert for_80(ours) / for_80(theirs) <= 0.65
        assert within_error(share(ours, 1), 0.67, RUNS)


@pytest.mark.parametrize(
    ("mde", "times", "ratio"), [(0.18, 2, 1.07), (0.06, 2, 1.0), (0.018, 2, 0.82), (0.06, 4, 1.4)]
)
def test_effects_far_above_the_mde_lose_the_saving(rng, gbstats, show, mde, times, ratio):
    ours, _, alike = units = race(rng, gbstats, mde, times * mde, runs=500)
    show(f"MDE {mde:.1%}, effect {times}x: mean units {ratios(mean, *units)}")
    assert near(mean, ratio, ours, alike)


def test_without_a_plan_the_mixture_still_has_power(rng, gbstats, show):
    units = race(rng, gbstats, 0.06, 0.06, planned=False, runs=500)
    show(f"No plan: power at N {share(units[0], 1):.0%}; 80% at {ratios(for_80, *units)}")
    assert within_error(share(units[0], 1), 0.54, 500)


_CELLS = [(earlier, y) for earlier in range(4) for y in (0, 1)]
_CELL_SUMS = np.array(
    [running_sums([y], history=[np.full(1, x) for x in (e, 0.0, 1.0)])[0] for e, y in _CELLS]
)


def with_history(rng, rate, step, looks):
    """One user in twenty is a regular. History is the conversions of three earlier periods."""
    sizes, rates = np.array([0.95, 0.05]), np.array([0.015, 0.715])
    chances = [sizes @ (binom.pmf(e, 3, rates) * binom.pmf(y, 1, rates * rate / 0.05)) for e, y in _CELLS]
    return rng.multinomial(step, chances, looks).cumsum(0) @ _CELL_SUMS


def slope():
    covariance = Sample(Moments(with_history(np.random.default_rng(0), 0.05, 10**9, 1)[0])).covariance
    theta = covariance[Y, PRE_Y] / covariance[PRE_Y, PRE_Y]
    return theta, theta * covariance[Y, PRE_Y] / covariance[Y, Y]


def test_cuped_halves_the_units_for_users_with_history(rng, gbstats, show):
    theta, removed = slope()
    ours, theirs, _ = race(rng, gbstats, 0.06, 0.06, draw=with_history, theta=theta, runs=500)
    show(f"CUPED removing {removed:.0%}: units ratio for 80% power {for_80(ours) / for_80(theirs):.2f}")
    assert for_80(ours) / for_80(theirs) <= 0.5


def test_cuped_keeps_its_error_rate_under_continuous_monitoring(rng, show):
    boundary, (theta, _) = primary_boundary(0.06, 1), slope()
    looks = [
        first_decision(*(with_history(rng, 0.05, 340, LOOKS) for _ in "ct"), boundary, theta=theta)
        for _ in range(RUNS)
    ]
    show(f"CUPED A/A, {LOOKS} looks: {share(looks):.1%} false positives")
    assert at_most(share(looks), 0.05, RUNS)


@pytest.mark.parametrize("power", [0.8, 0.95])
def test_the_sized_sample_has_its_power(rng, show, power):
    step = math.ceil(size_for_effect(Baseline(0.05), 0.06, Design(power=power)).sequential_per_arm / 300)
    runs = ([binary_sums(rng, rate, step, 300) for rate in (0.05, 0.053)] for _ in range(1000))
    found = share([first_decision(*arms, primary_boundary(0.06, 1), two_sided=False) for arms in runs])
    show(f"Sized for {power:.0%}: {found:.1%}")
    assert within_error(found, power, 1000)
