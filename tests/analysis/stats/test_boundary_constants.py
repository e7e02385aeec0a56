import numpy as np
import pytest
from pytest import approx
from scipy import stats

from evenhand_analysis.stats.sequential import _EARLY_CROSSINGS, _HEIGHTS, ALPHA, POWER
from tests.analysis.stats.boundary_constants import (
    UNTIL_PLAN_ENDS,
    crossing_probability,
    derive_early_crossings,
    derive_height,
    power,
)


@pytest.mark.parametrize("drift", [0, 2])
def test_the_integration_gives_the_reflection_principle_s_answer_for_a_level_boundary(drift):
    """In the score, the boundary is at ±2.5 throughout. Paths that cross both sides are under 1e-9."""
    expected = sum(stats.norm.sf(2.5 - m) + np.exp(5 * m) * stats.norm.sf(2.5 + m) for m in (drift, -drift))
    progress = UNTIL_PLAN_ENDS[UNTIL_PLAN_ENDS > 0.05]
    assert crossing_probability(progress, 2.5 / np.sqrt(progress), drift) == approx(expected, rel=1e-4)


@pytest.mark.parametrize("alpha", _HEIGHTS)
def test_each_height_is_the_derived_one_to_about_two_decimals_and_errs_high(alpha):
    assert -0.0005 < _HEIGHTS[alpha] - derive_height(alpha) < 0.011


def test_the_early_crossings_are_those_derived_at_the_default_alpha():
    assert round(derive_early_crossings(_HEIGHTS[ALPHA]), 2) == _EARLY_CROSSINGS


def test_using_them_at_every_alpha_keeps_power_within_three_points():
    assert [power(height, _EARLY_CROSSINGS) for height in _HEIGHTS.values()] == approx([POWER] * 6, abs=0.03)
