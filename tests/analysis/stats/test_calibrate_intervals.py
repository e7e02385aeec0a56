"""How often intervals hold the truth, when units differ and their events cluster."""

import math

import numpy as np
import pytest
from scipy.stats import norm

from evenhand_analysis.report.halting import evidence_of_harm
from evenhand_analysis.report.plan import Limit
from evenhand_analysis.stats import cuped
from evenhand_analysis.stats.estimates import Pair, diluted
from evenhand_analysis.stats.quantiles import QuantilePair, QuantileSample
from evenhand_analysis.stats.sequential import Boundary
from tests.analysis.builders import at_most, pair, quantile_sums, requests, sample, timed, within_error

pytestmark = [pytest.mark.calibrate, pytest.mark.timeout(900)]

RUNS = 1000


def covers(effect, truth):
    return abs(effect.estimate - truth) <= 1.96 * effect.se


@pytest.mark.parametrize(("mean", "sigma", "expected"), [(5, 1, 0.056), (20, 1, 0.053), (50, 1.5, 0.061)])
def test_the_unit_level_test_holds_where_the_impression_level_one_fails(rng, show, mean, sigma, expected):
    by_unit = by_impression = 0
    for _ in range(RUNS):
        shown = np.ceil(rng.lognormal(math.log(mean) - sigma**2 / 2, sigma, (2, 2000)))
        clicks = rng.binomial(shown.astype(int), rng.beta(1, 19, (2, 2000)))
        effect = Pair(*map(sample, clicks, shown)).absolute
        rate = clicks.sum() / shown.sum()
        by_unit += not covers(effect, 0)
        by_impression += abs(effect.estimate) > 1.96 * math.sqrt(rate * (1 - rate) * sum(1 / shown.sum(1)))
    show(
        f"{mean} impressions a user: false positives {by_unit / RUNS:.1%}, "
        f"by impression {by_impression / RUNS:.1%}"
    )
    assert within_error(by_unit / RUNS, expected, RUNS)
    assert by_impression > 1.5 * by_unit


@pytest.mark.parametrize("known", [1, 0.6])
@pytest.mark.parametrize("ratio", [False, True])
def test_cuped_covers_the_truth_with_less_variance(rng, show, ratio, known):
    def draw(lift, n=2000):
        activity, rate, has = rng.lognormal(2.7, 0.7, n), rng.beta(1, 19, n), 1.0 * (rng.random(n) < known)
        before, shown = 1 + rng.poisson(activity, (2, n))
        history = [has * rng.binomial(before, rate), has * before, has]
        return sample(rng.binomial(shown, np.minimum(1, rate * lift)), shown if ratio else None, history)

    pairs = [Pair(draw(1), draw(1.05)) for _ in range(RUNS)]
    adjusted = [cuped.adjust(each)[1] for each in pairs]
    coverage = np.mean([covers(effect, math.log(1.05)) for effect in adjusted])
    claimed = np.mean(
        [(effect.se / each.relative.se) ** 2 for effect, each in zip(adjusted, pairs, strict=True)]
    )
    actual = np.var([e.estimate for e in adjusted]) / np.var([each.relative.estimate for each in pairs])
    show(
        f"CUPED, ratio={ratio}, history {known:.0%}: coverage {coverage:.1%}, "
        f"variance ratio {claimed:.2f} (seen {actual:.2f})"
    )
    assert within_error(coverage, 0.95, RUNS)
    assert claimed < 0.9
    assert abs(actual - claimed) < 3 * 2 * claimed * math.sqrt((1 - claimed) / RUNS)


def latency_sums(units, values):
    return quantile_sums(timed(units, values))


def test_quantile_intervals_respect_clustering(rng, show):
    clustered, independent = {0.95: [], 0.99: []}, {0.95: [], 0.99: []}
    for _ in range(RUNS):
        arms = [latency_sums(*requests(rng, 3000, slowdown)) for slowdown in (1, 1.05)]
        for p in clustered:
            samples = [QuantileSample(sums, p) for sums in arms]
            effect = QuantilePair(*samples).relative
            clustered[p].append(covers(effect, math.log(1.05)))
            naive_se = (
                math.hypot(0.4, 0.35)
                / norm.pdf(norm.ppf(p))
                * math.sqrt(2 * p * (1 - p) / samples[0].observations)
            )
            independent[p].append(abs(effect.estimate - math.log(1.05)) < 1.96 * naive_se)
    for p, expected in ((0.95, 0.944), (0.99, 0.94)):
        show(
            f"Quantile {p}: coverage {np.mean(clustered[p]):.1%}, "
            f"ignoring clustering {np.mean(independent[p]):.1%}"
        )
        assert within_error(np.mean(clustered[p]), expected, RUNS)
        assert np.mean(independent[p]) < 0.85


def watched_quantiles(rng, slowdown, rounding=lambda values: values, looks=30):
    totals = [latency_sums(np.zeros(1, int), [40.0])] * 2
    for _ in range(looks):
        batches = (requests(rng, 200, each) for each in (1, slowdown))
        totals = [sums + latency_sums(u, rounding(v)) for sums, (u, v) in zip(totals, batches, strict=True)]
        yield totals


def test_watched_quantiles_rarely_differ_or_halt_by_chance(rng, show):
    runs, limit, wrong, halts = 500, Limit(0.1, higher_is_better=False), {0.95: 0, 0.99: 0}, 0
    for _ in range(runs):
        looks = list(watched_quantiles(rng, 1.1))
        pairs = {
            p: [QuantilePair(*(QuantileSample(s, p) for s in totals)) for totals in looks] for p in wrong
        }
        for p in wrong:
            effects = filter(None, (each.relative for each in pairs[p]))
            wrong[p] += any(
                abs(e.estimate - math.log(1.1)) > e.se * Boundary().multiplier(e.se) for e in effects
            )
        halts += any(evidence_of_harm(each, limit).decisive for each in pairs[0.95])
    show(
        f"Watched p95 and p99: wrong {wrong[0.95] / runs:.1%} and {wrong[0.99] / runs:.1%}; "
        f"halts at the margin {halts / runs:.1%}"
    )
    assert within_error(wrong[0.95] / runs, 0.035, runs)
    assert within_error(wrong[0.99] / runs, 0.025, runs)
    assert at_most(halts / runs, 0.01, runs)


def test_coarse_timings_do_not_halt_by_chance(rng, show):
    """The clock's tick is the true p95, so each arm's p95 jumps between one tick and two."""
    runs, limit, tick = 300, Limit(0.1, higher_is_better=False), 40 * math.exp(1.645 * math.hypot(0.4, 0.35))
    halts = sum(
        any(
            evidence_of_harm(QuantilePair(*(QuantileSample(sums, 0.95) for sums in totals)), limit).decisive
            for totals in watched_quantiles(rng, 1, lambda values: tick * np.ceil(values / tick))
        )
        for _ in range(runs)
    )
    show(f"Coarse timings: false halts {halts / runs:.1%}")
    assert at_most(halts / runs, 0.01, runs)


def test_a_diluted_effect_covers_the_truth_with_less_variance(rng, show):
    n, rate, covered, gains = 10_000, 0.086, [], []
    for _ in range(RUNS):
        fired = rng.random((2, n)) < rate
        y = rng.random((2, n)) < 0.2 + 0.03 * fired * [[0], [1]]
        everyone = pair(*y)
        effect = diluted(pair(y[0][fired[0]], y[1][fired[1]]), everyone.control, fired.mean(), 2 * n)
        covered.append(covers(effect, 0.03 * rate))
        gains.append((everyone.absolute.se / effect.se) ** 2)
    show(f"Dilution: coverage {np.mean(covered):.1%}, variance {np.mean(gains):.1f} times lower")
    assert within_error(np.mean(covered), 0.947, RUNS)
    assert np.mean(gains) == pytest.approx(10.7, rel=0.05)
