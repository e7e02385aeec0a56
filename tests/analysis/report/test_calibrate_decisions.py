"""Error rates of verdicts, halts and alarms that are watched continuously."""

import numpy as np
import pytest

from evenhand.config.metrics import Metric
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.report import sample_ratio
from evenhand_analysis.report.guardrails import relative_status
from evenhand_analysis.report.halting import evidence_of_harm, halt_alpha
from evenhand_analysis.report.plan import Limit, primary_boundary
from evenhand_analysis.sizing.sample_size import Baseline, Design, size_for_effect
from evenhand_analysis.stats.difference_test import SCALE
from evenhand_analysis.stats.samples import mean_pairs
from evenhand_analysis.stats.sequential import SRM_ALARM, mixture, srm_evidence
from tests.analysis.builders import (
    METRICS,
    arm,
    at_most,
    measured,
    phase_of,
    report_of,
    running_sums,
    within_error,
)
from tests.analysis.watching import binary_sums, first, first_decision, first_halt, pair_at, rough_z, share

pytestmark = [pytest.mark.calibrate, pytest.mark.timeout(900)]

ERROR_RATE = Metric(ratio=("error", "exposure"), better="lower")


def returning_users(rng, users, looks, cohort):
    """Exposures, clicks and errors so far, by look and user. Users differ in activity and in rates."""
    arrival = np.zeros(users) if cohort else rng.random(users)
    user = np.repeat(np.arange(users), 1 + rng.poisson(rng.lognormal(2, 1, users) * (1 - arrival)))
    later = np.diff(user, prepend=-1) == 0
    cell = (looks * (arrival[user] + later * rng.random(len(user)) * (1 - arrival[user]))).astype(
        int
    ) * users + user
    happened = [slice(None), *(rng.random(len(user)) < rng.beta(1, b, users)[user] for b in (19, 49))]
    return [
        np.bincount(cell[each], minlength=looks * users).reshape(looks, users).cumsum(0, float)
        for each in happened
    ]


def ratio_z(arms, event):
    values, variances = [], []
    for totals in arms:
        y, d = totals[event], totals[0]
        total = np.maximum(d.sum(1), 1)
        r = y.sum(1) / total
        yy, yd, dd = (np.einsum("ij,ij->i", a, b) for a, b in ((y, y), (y, d), (d, d)))
        values.append(r)
        variances.append((yy - 2 * r * yd + r**2 * dd) / total**2)
    return (values[1] - values[0]) / np.sqrt(sum(variances) + 1e-30)


@pytest.mark.parametrize("cohort", [False, True])
def test_watched_aa_runs_with_returning_users_rarely_win_or_halt(rng, show, cohort):
    runs, looks = 1000, 100
    phase = phase_of(
        primary="ctr", mde=0.3, min_duration="0s", guardrails={"rate": {"margin": 0, "halt_only": True}}
    )
    wins = decided = halts = naive = 0
    for _ in range(runs):
        arms = [returning_users(rng, 2000, looks, cohort) for _ in "ct"]
        clicks_z, errors_z = ratio_z(arms, 1), ratio_z(arms, 2)
        naive += (abs(clicks_z[9::10]) > 1.96).any()
        reports = []
        for look in np.flatnonzero((abs(clicks_z) > 2.3) | (errors_z > 2.5)):
            seen = [[each[look][totals[0][look] > 0] for each in totals] for totals in arms]
            summaries = [
                arm(len(d), measured(METRICS["ctr"], y, d), measured(ERROR_RATE, e, d)) for d, y, e in seen
            ]
            reports.append(report_of(summaries, phase, metrics={"rate": ERROR_RATE}))
        wins += any(report.verdict.decision == "ship" for report in reports)
        decided += any(
            r.metrics["ctr"].comparisons["treatment"].outcome in ("better", "worse") for r in reports
        )
        halts += any(report.halts for report in reports)
    show(
        f"A/A, fixed cohort={cohort}: ship {wins / runs:.1%}, better or worse {decided / runs:.1%}, "
        f"halt {halts / runs:.1%}; z-test at ten looks {naive / runs:.1%}"
    )
    assert wins > 0
    assert at_most(decided / runs, 0.05, runs)
    assert at_most(halts / runs, 0.01, runs)
    assert naive / runs > 0.12


def test_the_gate_stops_false_halts_on_a_rare_event(rng, show):
    runs, limit = 2000, Limit(0, higher_is_better=True)
    gated, ungated = [], []
    for _ in range(runs):
        arms = binary_sums(rng, 0.002, 900, 500), binary_sums(rng, 0.002, 100, 500)
        gated.append(first_halt(*arms, limit))

        def crosses(look, arms=arms):
            pair = pair_at(*arms, look)
            excess = pair.excess_harm(0, True)
            return excess.z > mixture(excess.se, SCALE * pair.scale, halt_alpha(limit))

        ungated.append(first(rough_z(*arms) < -3, crosses))
    show(f"0.2% event, 90/10: false halts {share(gated):.1%} gated, {share(ungated):.1%} ungated")
    assert within_error(share(gated), 0.012, runs)
    assert share(ungated) > 0.1


def test_the_gate_stops_false_halts_on_a_heavy_tail(rng, show):
    runs, looks, limit = 1000, 100, Limit(0, higher_is_better=True)
    halts = []
    for _ in range(runs):
        values = [rng.lognormal(0, 1.5, step * looks) for step in (900, 100)]
        arms = [running_sums(each, looks=looks) for each in values]

        def halted(look, values=values):
            so_far = [each[: len(each) // looks * (look + 1)] for each in values]
            summaries = {name: measured(METRICS["revenue"], y) for name, y in zip("ct", so_far, strict=True)}
            return evidence_of_harm(mean_pairs(summaries, METRICS["revenue"].key)["t"], limit).decisive

        halts.append(first(rough_z(*arms) < -2.3, halted))
    show(f"Lognormal 1.5, 90/10: false halts {share(halts):.1%}")
    assert within_error(share(halts), 0.009, runs)


@pytest.mark.parametrize(
    ("margin", "higher", "count"), [(0, True, 4), (0.1, True, 1), (0.1, False, 1), (0.5, False, 1)]
)
def test_harm_exactly_at_the_margin_rarely_halts(rng, show, margin, higher, count):
    runs, limit = 3000, Limit(margin, higher, guardrails=count)
    rates = (0.05, 0.05 * (1 + limit.tolerated_lift))
    halts = [
        min(first_halt(*(binary_sums(rng, rate, 200, 1000) for rate in rates), limit) for _ in range(count))
        for _ in range(runs)
    ]
    show(f"{count} guardrails at a margin of {limit.tolerated_lift:+.0%}: false halts {share(halts):.2%}")
    assert at_most(share(halts), 0.01, runs)


@pytest.mark.parametrize(("rate", "median"), [(0.04, 11_000), (0, 300)])
def test_real_harm_halts_soon(rng, show, rate, median):
    runs, step, limit = 500, 100, Limit(0, higher_is_better=True, guardrails=4)
    units = [
        step * first_halt(*(binary_sums(rng, r, step, 500) for r in (0.05, rate)), limit) for _ in range(runs)
    ]
    show(f"5% falling to {rate:.0%}: halts at a median of {np.median(units):,.0f} units an arm")
    assert at_most(share(units, median - 1), 0.5, runs)
    assert at_most(1 - share(units, median), 0.5, runs)


def test_three_null_arms_share_the_error_rate(rng, show):
    runs, boundary = 2000, primary_boundary(0.06, 3)
    looks = []
    for _ in range(runs):
        control, *others = (binary_sums(rng, 0.05, 340, 500) for _ in range(4))
        looks.append(min(first_decision(control, other, boundary) for other in others))
    show(f"Three null arms: family error {share(looks):.1%}")
    assert within_error(share(looks), 0.035, runs)


def passes(arms, look, limit):
    pair = pair_at(*arms, look)
    return pair.gate_open and relative_status(pair.relative, limit) == "pass"


def test_a_guardrail_at_its_margin_rarely_passes(rng, show):
    runs, limit = 2000, Limit(0.05, higher_is_better=True)
    looks = []
    for _ in range(runs):
        arms = [binary_sums(rng, rate, 400, 500) for rate in (0.05, 0.0475)]
        looks.append(first(rough_z(*arms, 0.95) > 2.4, lambda look, arms=arms: passes(arms, look, limit)))
    show(f"Guardrail at its margin: passes {share(looks):.1%}")
    assert within_error(share(looks), 0.019, runs)


@pytest.mark.parametrize("allowed_for", [False, True])
def test_guardrails_cost_power_unless_they_are_sized_for(rng, show, allowed_for):
    runs, looks, limit, boundary = 500, 100, Limit(0.06, higher_is_better=False), primary_boundary(0.06, 1)
    guardrails = dict.fromkeys("abc" * allowed_for, (Baseline(0.05), 0.06))
    step = size_for_effect(Baseline(0.05), 0.06, Design(guardrails=guardrails)).sequential_per_arm // looks
    shipped = []
    for _ in range(runs):
        primary = [binary_sums(rng, rate, step, looks) for rate in (0.05, 0.053)]
        guarded = [[binary_sums(rng, 0.05, step, looks) for _ in "ct"] for _ in range(3)]

        def ships(look, primary=primary, guarded=guarded):
            effect = pair_at(*primary, look).relative
            return effect.z > boundary.multiplier(effect.se) and all(
                passes(each, look, limit) for each in guarded
            )

        near = np.all([rough_z(*each, 1.06) < -2.4 for each in guarded], axis=0)
        shipped.append(first(near & (rough_z(*primary) > 2.4), ships))
    show(f"Three harmless guardrails, sized for={allowed_for}: ships {share(shipped):.0%}")
    assert at_most(1 - share(shipped), 0.2, runs) if allowed_for else within_error(share(shipped), 0.36, runs)


def first_alarm(rng, rate, step, looks):
    n = step * np.arange(1, looks + 1)
    left = rng.binomial(step, rate, looks).cumsum()
    z = abs(2 * left - n) / np.sqrt(n)
    return first(z > 3.5, lambda i: srm_evidence([left[i], n[i] - left[i]], [0.5, 0.5]) >= SRM_ALARM)


def test_the_sample_ratio_test_is_quiet_until_there_is_a_mismatch(rng, show):
    false = share([first_alarm(rng, 0.5, 200, 1000) for _ in range(20_000)])
    units = [200 * first_alarm(rng, 0.49, 200, 1000) for _ in range(1000)]
    show(f"Sample ratio: false alarms {false:.2%}; 49/51 caught at a median of {np.median(units):,.0f} units")
    assert within_error(false, 0.0005, 20_000)
    assert within_error(share(units, 42_000), 0.5, 1000)


def test_the_trigger_check_is_quiet_until_the_rates_differ(rng, show):
    def alarm(factor, step=500, looks=200):
        n = step * np.arange(1, looks + 1)
        c, t = (rng.binomial(step, rate, looks).cumsum() for rate in (0.086, 0.086 * factor))

        def fails(i):
            exposed, triggered = ({"c": ArmSummary(a[i]), "t": ArmSummary(b[i])} for a, b in ((n, n), (c, t)))
            return sample_ratio.trigger_balance(exposed, triggered).status == "fail"

        return first(abs(t - c) > 3.3 * np.sqrt(c + t), fails)

    false, caught = share([alarm(1) for _ in range(10_000)]), share([alarm(1.1) for _ in range(1000)])
    show(f"Trigger balance: false alarms {false:.2%}; a 10% imbalance caught {caught:.1%}")
    assert within_error(false, 0.0002, 10_000)
    assert within_error(caught, 0.996, 1000)
