"""Files on which `ope`, `offline compare` and `analyze` could find a gain that is not there.

Each family of cases draws its sizes, splits and effects from a seed, or with `fixed` uses its simplest case.
The treatment is never truly better.
"""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.offline.compare import compare_scores
from evenhand_service.offline.ope import evaluate_policies
from evenhand_service.tables.analyze import analyze
from tests.service.offline.given import table


def greedy_log(rng, folder, fixed, harmless=False):
    """An ε-greedy log's report, with the target's true reward and its true difference from logging."""
    rows, actions, epsilon, rate, differing, factor, flipped = 40_000, 40, 0.1, 0.005, 0.15, 1, False
    if not fixed:
        rows, actions = int(rng.integers(20_000, 80_000)), int(rng.integers(3, 50))
        epsilon, rate = rng.uniform(0.05, 0.3), 10 ** rng.uniform(-3, -1.3)
        differing, flipped = 10 ** rng.uniform(-1.7, -0.3), rng.random() < 0.5
        factor = 1 if harmless else rng.choice([0.2, 1, 3, 10])
    # Action 0 is the greedy one. The target takes action 1 in some contexts, paying `factor` times more.
    differs = rng.random(rows) < differing
    action = np.where(rng.random(rows) < epsilon, rng.integers(actions, size=rows), 0)
    reward = rng.random(rows) < rate * np.where(differs & (action == 1), factor, 1)
    path = table(
        folder / "log.parquet",
        reward=reward ^ flipped,
        propensity=epsilon / actions + (1 - epsilon) * (action == 0),
        action=action,
        choice=differs * 1,
    )
    report = evaluate_policies(path, target_actions=["choice"], action="action", context=["choice"])
    gain = differing * rate * (factor - 1)
    value, difference = rate + gain, gain * (1 - epsilon / actions)
    return (report, 1 - value, -difference) if flipped else (report, value, difference)


def rare_rewards(rng, folder, fixed):
    """Every action pays alike, so "less" is as wrong as "more"."""
    return greedy_log(rng, folder, fixed, harmless=True)[0].summary.startswith("This policy earns")


def small_wins(rng, folder, fixed):
    """Frequent small wins are paid for by rare large losses."""
    if fixed:
        differences = rng.permutation(np.repeat([0.01, -0.8, 0], [15, 3, 182]))
    else:
        size, losses, wins = int(rng.integers(100, 1000)), rng.uniform(3, 6), 10 ** rng.uniform(1, 1.8)
        sizes = [0.8 * losses / wins * rng.uniform(0.05, 1), -0.8, 0]
        differences = rng.choice(sizes, size, p=np.array([wins, losses, size - wins - losses]) / size)
        differences *= rng.uniform(0.5, 1.5, size)
    old = rng.random(len(differences))
    return (
        compare_scores(table(folder / "a.parquet", old=old, new=old + differences), "old", "new").outcome
        == "better"
    )


def empty_scores(rng, folder, fixed):
    """The judges' tastes cancel. The one who likes the treatment least leaves some of its scores empty."""
    size, judges, share, taste = 400, 2, 0.5, 0.5
    if not fixed:
        size, judges = int(rng.integers(50, 800)), int(rng.integers(2, 6))
        share, taste = rng.uniform(0.1, 0.9), rng.uniform(0, 1)
    old, new = (
        rng.normal(size=(2, 1, size)) + rng.normal(size=(judges, 1)) + rng.normal(size=(2, judges, size))
    )
    new += np.linspace(-taste, taste, judges)[:, None]
    lowest = rng.random() < 0.5
    empty = new[0] < np.quantile(new[0], share) if lowest else rng.random(size) < share
    new[0, empty] = np.nan
    if not (fixed or lowest) and rng.random() < 0.5:
        old[0, empty] = np.nan
    judge, inputs = np.indices(old.shape).reshape(2, -1)
    path = table(folder / "a.parquet", id=inputs, judge=judge, old=old.ravel(), new=new.ravel())
    report = compare_scores(path, "old", "new", judge="judge", input_id="id")
    assert report.metrics["score"].dropped["treatment"] == empty.sum()
    return report.outcome == "better"


def repeated_units(rng, folder, fixed):
    """Units were randomised and differ from each other, but the table has a row an event."""
    units, mean_rows, share, spread = 830, 25, 0.5, 1
    if not fixed:
        units, mean_rows = int(10 ** rng.uniform(1.7, 3.5)), 10 ** rng.uniform(0.1, 1.5)
        share, spread = rng.uniform(0.1, 0.9), rng.uniform(0.3, 5)
    unit = rng.permutation(np.repeat(np.arange(units), rng.geometric(1 / mean_rows, units)))
    arms = rng.permutation(np.where(np.arange(units) < share * units, "new", "old"))
    rows = {
        "post": unit,
        "arm": arms[unit],
        "y": rng.random(len(unit)) < rng.beta(spread, spread, units)[unit],
    }
    # The weights are the rows' own, so that the sample-ratio check does not hold the verdict by luck.
    weights = Counter(rows["arm"].tolist())
    try:
        report = analyze(pa.table(rows), arm="arm", control="old", metrics=["y"], weights=weights)
    except InvalidInput as error:
        assert 'Give --unit "post"' in str(error)
        return False
    return report.verdict.decision == "ship"


def lengths(short, long):
    return pytest.mark.parametrize("runs", [short, pytest.param(long, marks=pytest.mark.calibrate)])


@lengths(20, 500)
@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("family", [rare_rewards, small_wins, empty_scores, repeated_units])
def test_a_trap_seldom_ends_in_a_wrong_verdict(tmp_path, family, fixed, runs):
    wrong = sum(family(np.random.default_rng(seed), tmp_path, fixed) for seed in range(runs))
    print(
        f"{family.__name__}, {'fixed' if fixed else 'random'}: {wrong} of {runs} wrong ({wrong / runs:.1%})"
    )
    assert wrong <= (0 if fixed else 0.05 * runs)


@lengths(30, 1000)
@pytest.mark.parametrize("fixed", [True, False])
def test_every_estimator_covers_on_the_rare_rewards_that_are_called_reliable(tmp_path, fixed, runs):
    reliable, covered = 0, Counter()
    for seed in range(runs):
        report, value, difference = greedy_log(np.random.default_rng(seed), tmp_path, fixed)
        reliable += report.reliable
        for name, each in report.estimates.items() if report.reliable else ():
            covered[name] += each.interval[0] <= value <= each.interval[1]
            covered[f"{name} difference"] += (
                each.difference_interval[0] <= difference <= each.difference_interval[1]
            )
    print(f"{reliable} of {runs} reliable;", *(f"{name} {n / reliable:.1%}" for name, n in covered.items()))
    assert reliable > 0.7 * runs
    assert len(covered) == 8
    assert min(covered.values()) >= 0.93 * reliable
