"""Assertions that a summary holds what the oracle counts. Both tiers are checked with them."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest

from evenhand_analysis.aggregates.histogram import BUCKETS, bucket_of
from evenhand_analysis.aggregates.outliers import size_band, unit_band
from evenhand_analysis.aggregates.summary import NO_VALUE
from evenhand_analysis.aggregates.unit_variables import observation_rate, warm_key
from evenhand_analysis.stats.estimates import NO_UNITS
from evenhand_analysis.stats.quantiles import NO_OBSERVATIONS
from tests.service.pipeline.rollup import world


def assert_summary(summary, oracle, phase, named):
    """Checks every count and population, for the metrics in `named`. It leaves the breakdowns."""
    metrics = (
        [*named.values(), observation_rate(named["latency_p95"])]
        if "latency_p95" in named
        else named.values()
    )
    assert (summary.events, summary.unmatched_events) == oracle.select(phase).traffic()
    assert {
        kind: (n, summary.lacking_unassigned[kind]) for kind, n in summary.lacking.items()
    } == oracle.lacking()
    assert summary.shared_events == oracle.shared_events()
    if phase.definition.kind == "interleaving":
        assert_preference(summary.preference, oracle)
    assert_early(summary.early, oracle.select(phase, "early"), metrics)
    populations = [
        "linked",
        "exposed",
        *(["untriggered", "triggered"] if phase.definition.trigger else []),
    ]
    for name in populations:
        if name != "linked" and (warmup_ms := phase.definition.warmup_ms):
            oracle.select(phase, name, after_ms=phase.started_ms + warmup_ms)
            guarded = [named[each] for each in phase.definition.guardrails]
            assert_metrics(getattr(summary, name), oracle, guarded, warmup_ms)
        assert_population(getattr(summary, name), oracle.select(phase, name), metrics)


def assert_early(population, oracle, metrics):
    for name, counts in oracle.arms().items():
        found = {kind: tally.count for kind, tally in population.arms[name].events.items()}
        assert found == {kind: count for kind, (count, _) in counts["events"].items()}
    plain = [metric for metric in metrics if not metric.window]
    assert_metrics(population, oracle, [metric for metric in plain if metric.quantile])
    for metric in (each for each in plain if not each.quantile):
        rows = oracle.units(metric, world.NOW_MS)
        for name, arm in population.arms.items():
            y = np.array([row[2] for row in rows if row[0] == name])
            products = arm.moments.get(metric.key, NO_UNITS).products
            np.testing.assert_allclose(products[:2, 1], [y.sum(), y @ y], atol=1e-7, err_msg=metric.key)


def assert_population(population, oracle, metrics):
    expected = oracle.arms()
    assert {name for name, arm in population.arms.items() if arm.units} == set(expected)
    latencies = oracle.values("latency")
    for name, counts in expected.items():
        arm = population.arms[name]
        assert (arm.units, arm.mixed_units) == (counts["units"], counts["mixed_units"])
        assert {kind: (tally.count, tally.sum) for kind, tally in arm.events.items()} == {
            kind: (count, pytest.approx(total, abs=1e-6)) for kind, (count, total) in counts["events"].items()
        }
        buckets = bucket_of(np.array([value for own, _, value in latencies if own == name]))
        assert arm.latency.dense().tolist() == np.bincount(buckets, minlength=BUCKETS).tolist()
    assert_metrics(population, oracle, metrics)


def assert_metrics(population, oracle, metrics, warmup_ms=0):
    for metric in metrics:
        quantile = metric.kind == "quantile"
        rows = (
            oracle.values("latency", metric.window, world.NOW_MS)
            if quantile
            else oracle.units(metric, world.NOW_MS)
        )
        for name in population.arms:
            check = assert_quantiles if quantile else assert_moments
            check(
                population.arms[name],
                metric,
                warm_key(metric, warmup_ms),
                [row for row in rows if row[0] == name],
            )


def assert_moments(arm, metric, key, rows):
    variables = np.array([(1, *row[2:7]) for row in rows], dtype=float).reshape(-1, 6)
    if (moments := arm.moments.get(key)) is None:
        assert not rows
        return
    y, d = variables[:, 1], variables[:, 2]
    np.testing.assert_allclose(moments.products, variables.T @ variables, atol=1e-7, err_msg=metric.key)
    np.testing.assert_allclose(moments.cubes, [sum(y ** (3 - k) * d**k) for k in range(4)], atol=1e-6)
    assert moments.affected_units == np.count_nonzero(abs(y) > 1e-9)
    raw = np.array([(1, *row[7:]) for row in rows], dtype=float).reshape(-1, 3)
    np.testing.assert_allclose(moments.uncapped().products[:3, :3], raw.T @ raw, atol=1e-3, err_msg=key)
    by_size, bands = arm.moments_by_size[key], unit_band(raw[:, 1], raw[:, 2], counts=not metric.sums_values)
    assert Counter(np.repeat(by_size.bands, by_size.sums[:, 0].astype(int)).tolist()) == Counter(
        bands.tolist()
    )


def assert_quantiles(arm, metric, key, rows):
    by_unit = defaultdict(list)
    for _, unit, value in rows:
        by_unit[unit].append(value)
    expected = np.zeros((4, BUCKETS))
    for values in by_unit.values():
        weight = min(1, metric.limit / len(values))
        below = weight * np.cumsum(np.bincount(bucket_of(np.array(values)), minlength=BUCKETS))
        expected += [below, below**2, below * below[-1], below == below[-1]]
    sums = sum(arm.quantiles.get(key, {}).values(), NO_OBSERVATIONS)
    found = [each.dense().cumsum() for each in (sums.observations, sums.squares, sums.products, sums.maxima)]
    np.testing.assert_allclose(found, expected, atol=1e-7, err_msg=metric.key)
    assert sums.uncapped().observations.total == pytest.approx(len(rows))
    bands = Counter(size_band(np.array([len(values) for values in by_unit.values()]), counts=True).tolist())
    assert {int(band): each.maxima.total for band, each in arm.quantiles.get(key, {}).items()} == bands
    assert sums.capped_units == sum(len(values) > metric.limit for values in by_unit.values())


def assert_preference(preference, oracle):
    control, treatment = np.array(oracle.credits()).reshape(-1, 2).T
    assert preference.clicks == (control.sum(), treatment.sum())
    assert preference.preferring == ((control > treatment).sum(), (treatment > control).sum())
    assert preference.coins == (oracle.coins().get("z", 0), oracle.coins().get("a", 0))
    short = oracle.short_lists()
    assert (preference.empty_lists, preference.short_lists) == tuple(zip(short["z"], short["a"], strict=True))
    assert preference.moments.units == len(control)
    assert preference.moments.products[1, 1] == ((treatment - control) ** 2).sum()


def assert_breakdowns(breakdowns, oracle, metric):
    for dimension, breakdown in breakdowns.items():
        counts, sums = Counter(), Counter()
        for arm, pairs, y, *_ in oracle.units(metric, world.NOW_MS):
            value = dict(pair.split("=", 1) for pair in pairs or ()).get(dimension, NO_VALUE)
            counts[value, arm] += 1
            sums[value, arm] += y
        found = {
            (value, name): arm for value, each in breakdown.values.items() for name, arm in each.arms.items()
        }
        assert {key: arm.units for key, arm in found.items()} == counts
        for key, arm in found.items():
            assert math.isclose(arm.moments[metric.key].products[0, 1], sums[key], abs_tol=1e-7)
