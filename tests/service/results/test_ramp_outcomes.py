"""How often an unattended ramp ships a harmless change, and halts a harmful one."""

from collections import Counter

import pytest

from evenhand.durations import DAY_MS
from evenhand_analysis.sizing.duration import days_on_ramp
from evenhand_analysis.sizing.sample_size import Baseline, Design, size_for_no_harm
from tests.analysis.builders import METRICS, START_MS, at_most
from tests.service.results.ramped import ERROR_RATE, MARGINS, SHARES, Run, users

DAYS = len(SHARES)
LONG = [pytest.mark.calibrate, pytest.mark.timeout(1800)]


def sized_units_per_day(rng, power=0.8):
    """The layer's traffic at which the product's sizing has the ramp end on its schedule."""
    past = users(rng, 200_000).moments
    guardrails = {
        "ctr": (Baseline.of_moments(past[METRICS["ctr"].key]), -MARGINS["ctr"]),
        "error_rate": (Baseline.of_moments(past[ERROR_RATE.key]), MARGINS["error_rate"]),
    }
    units = size_for_no_harm(Design(guardrails=guardrails, power=power, ramped=True)).sequential_total
    assert days_on_ramp(sum(SHARES), SHARES, 1) == pytest.approx(DAYS)
    return units / sum(SHARES)


@pytest.mark.parametrize(
    ("runs", "power"), [(10, 0.8), pytest.param(500, 0.8, marks=LONG), pytest.param(500, 0.95, marks=LONG)]
)
def test_a_harmless_ramp_reaches_everyone_untouched(rng, show, runs, power):
    daily = sized_units_per_day(rng, power)
    phases = [Run.of().unattended(rng, daily, 2 * DAYS).phase for _ in range(runs)]
    days = [(phase.ship.time_ms - START_MS) / DAY_MS for phase in phases if phase.ship]
    by_day = {day: sum(each <= day for each in days) / runs for day in (DAYS, DAYS + 1, 2 * DAYS)}
    halted = sum(bool(phase.halt) for phase in phases)
    show(f"Harmless, power {power}, {daily:,.0f} units a day: shipped by day {by_day}, {halted} halted")
    assert by_day[2 * DAYS] >= 0.95
    assert min(days) == DAYS
    assert at_most(1 - by_day[DAYS], 1 - power, runs)


@pytest.mark.parametrize(
    ("runs", "sized"), [(20, 1), pytest.param(1000, 1, marks=LONG), pytest.param(300, 0.25, marks=LONG)]
)
def test_a_ramp_that_triples_errors_is_halted_before_its_third_step(rng, show, runs, sized):
    """The third step is the one to 50%. With too little traffic, it still never ships."""
    daily = sized * sized_units_per_day(rng)
    phases = [Run.of().unattended(rng, daily, 2 * DAYS, errors=3).phase for _ in range(runs)]
    halted_at = Counter(phase.share for phase in phases if phase.halt)
    show(f"Triple errors, {daily:,.0f} units a day, {runs} runs: halted at {sorted(halted_at.items())}")
    assert halted_at.total() == runs
    if sized == 1:
        assert halted_at[0.02] + halted_at[0.1] >= 0.99 * runs


@pytest.mark.calibrate
@pytest.mark.timeout(1800)
def test_harm_as_large_as_the_margin_rarely_ships(rng, show):
    runs, daily = 400, sized_units_per_day(rng)
    phases = [Run.of().unattended(rng, daily, 2 * DAYS, clicks=1 - MARGINS["ctr"]).phase for _ in range(runs)]
    shipped = sum(bool(phase.ship) for phase in phases) / runs
    show(f"Harm at the margin: shipped {shipped:.1%}")
    assert at_most(shipped, 0.025, runs)
