"""A bandit's error rates, with a look after every update of its weights."""

import numpy as np
import pytest

from tests.analysis.bandits import Week, watch

pytestmark = [pytest.mark.calibrate, pytest.mark.timeout(1800)]
GUARDRAILS = {"errors": 0.2, "latency_p95": 0.1}


def shares(runs, rates, **options):
    found = [watch(Week([len(rates), seed], rates, **options)) for seed in range(runs)]
    best = f"arm{np.argmax(rates)}"
    seen = {name: np.mean([each[name] for each in found]) for name in found[0] if name != "shipped"}
    seen["ships_best"] = np.mean([each["shipped"] == best for each in found])
    seen["ships_other"] = np.mean([each["shipped"] not in (None, best) for each in found])
    print(
        f"\n{runs} runs of {rates} {options}:", ", ".join(f"{name} {each:.1%}" for name, each in seen.items())
    )
    return seen


@pytest.mark.parametrize(
    ("runs", "arms", "options"),
    [(400, 2, {}), (200, 3, {}), (200, 8, {}), (100, 2, {"updates": 168, "floor": 0.005})],
)
def test_equal_arms_seldom_have_a_winner(runs, arms, options):
    seen = shares(runs, [0.05] * arms, **options)
    assert max(seen[name] for name in ("winner", "behind", "missed", "missed_gain")) <= 0.05
    assert seen["alarm"] <= 0.01


def test_the_best_of_unequal_arms_is_found_and_the_intervals_hold():
    seen = shares(100, [0.02, 0.03, 0.04], requests=200_000, updates=14)
    assert seen["ships_best"] >= 0.5 and not seen["ships_other"]
    assert max(seen["missed"], seen["missed_gain"]) <= 0.05


def test_arms_at_their_margins_are_seldom_removed():
    harm = {"errors": [1, 1.2, 1.2], "slowdown": [1, 1.1, 1.1]}
    assert shares(200, [0.04, 0.06, 0.04], updates=21, guardrails=GUARDRAILS, **harm)["removal"] <= 0.02


@pytest.mark.parametrize("harm", [{"errors": [1, 1, 3]}, {"slowdown": [1, 1, 1.5]}])
def test_a_harmful_arm_is_removed(harm):
    assert (
        shares(50, [0.05] * 3, requests=60_000, updates=14, guardrails=GUARDRAILS, **harm)["removal"] >= 0.8
    )
