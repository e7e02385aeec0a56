"""Sizing, as a function and as a command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from statsmodels.stats.power import NormalIndPower
from statsmodels.stats.proportion import samplesize_proportions_2indep_onetail
from typer.testing import CliRunner

from evenhand.errors import InvalidInput
from evenhand_analysis.sizing.sample_size import (
    Baseline,
    Design,
    days_needed,
    size_for_effect,
    size_for_units,
)
from evenhand_service.cli.main import app
from tests.analysis.builders import METRICS, phase_of, sample


def test_the_command_gives_the_textbook_size():
    command = [
        Path(sys.executable).with_name("evenhand"),
        "size",
        "--baseline",
        "0.05",
        "--mde",
        "0.06",
        "--json",
    ]
    size = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert size["fixed_horizon_per_arm"] == 85_199
    assert size["sequential_per_arm"] / 85_199 == approx(1.23, abs=0.01)


def test_unequal_arms_match_statsmodels():
    design = Design(weights=(9, 1))
    proportion = samplesize_proportions_2indep_onetail(0.003, 0.05, 0.8, ratio=9)
    mean = NormalIndPower().solve_power(0.02, alpha=0.05, power=0.8, ratio=9)
    assert size_for_effect(Baseline(0.05), 0.06, design).fixed_horizon_total == approx(
        10 * proportion, rel=1e-4
    )
    assert size_for_effect(Baseline(10, 25**2), 0.05, design).fixed_horizon_total == approx(
        10 * mean, rel=1e-4
    )


@pytest.mark.parametrize("baseline", [Baseline(0.05), Baseline(10, 400)])
@pytest.mark.parametrize("design", [Design(), Design((8, 1, 1), trigger_rate=0.1, power=0.9)])
def test_the_two_directions_agree(baseline, design):
    size = size_for_effect(baseline, 0.04, design)
    assert size_for_units(baseline, size.sequential_total, design).mde == approx(0.04, rel=1e-3)
    assert size_for_units(baseline, size.fixed_horizon_total, design).fixed_horizon_mde == approx(
        0.04, rel=1e-3
    )


def test_a_ratio_from_its_parts_matches_its_moments(rng):
    shown = rng.integers(1, 40, 3000)
    clicks = rng.binomial(shown, rng.beta(1, 9, 3000))
    parts = clicks.std(ddof=1), shown.mean(), shown.std(ddof=1), np.corrcoef(clicks, shown)[0, 1]
    expected = Baseline.of_moments(sample(clicks, shown).moments)
    assert Baseline.of_ratio(expected.value, *parts).variance == approx(expected.variance)


def test_days_follow_traffic_the_trigger_and_the_tightest_guardrail():
    past = sample(np.arange(10_000) < 500).moments
    plain = days_needed(phase_of(mde=0.06).definition, past, 10_000)
    assert plain.days == approx(21.7, abs=0.1)
    assert days_needed(phase_of(mde=0.06).definition, past, 10_000, trigger_rate=0.1).days == approx(
        217, abs=1
    )
    guarded = phase_of(mde=0.06, guardrails={"errors": 0.02}).definition
    assert days_needed(guarded, past, 10_000, {"errors": (METRICS["errors"], past)}).limited_by == "errors"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--baseline 0.05", "either --mde"),
        ("--baseline nan --mde 0.1", "--baseline is nan"),
        ("--baseline 12 --mde 0.1", "A mean needs --sd"),
        ("--baseline 0.9 --mde 0.5", "cannot rise by 50%"),
        ("--baseline 0.05 --mde 0", "--mde is 0"),
        ("--baseline 0.05 --units 10", "too few"),
        ("--baseline 0.05 --mde 0.1 --weights 50", "--weights is '50'"),
        ("--baseline 0.05 --mde 0.1 --guardrail 0.3,-1", "margin of -1"),
        ("--baseline 0.05 --mde 0.1 --denominator 1,1,0", "needs --sd"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InvalidInput, match=message):
        CliRunner().invoke(app, ["size", *options.split()], catch_exceptions=False)
