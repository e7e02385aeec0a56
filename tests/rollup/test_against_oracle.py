"""Results depend only on the set of events and the config: not on order, batching or when the config came."""

import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from evenhand_analysis.histogram import BUCKETS, bucket_of
from evenhand_analysis.moments import Moments
from evenhand_analysis.summary import NO_VALUE
from evenhand_service.rollup import Rollup, attribution, enrolment, fold, history, members, rollup, units
from tests.rollup import world
from tests.support.oracle import Oracle


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Blocks and runs so small that a few hundred events take the paths that millions do."""
    for module in (attribution, enrolment, fold, members, units):
        monkeypatch.setattr(module, "BLOCK_EVENTS", 24)
    for name, size in (("_SMALL_RUN", 4), ("_DISK_RUN", 32), ("_FINAL_RUN", 128)):
        monkeypatch.setattr(history, name, size)
    monkeypatch.setattr(rollup, "_BREAKDOWN_REST", 0)


def run(directory, rng, records, versions):
    """Two partitions, with batches, config versions, surveys, restarts and publications in a random order."""
    published = []
    for partition in range(2):
        own = [record for record in records if int(record["unit"][1:]) % 2 == partition]
        steps = []
        while own:
            size = rng.choice([1, 3, 20, 60])
            steps.append(own[:size])
            own = own[size:]
        # A consumer reads only the newest version, so it may never see some.
        seen = [version for version in versions if version is versions[-1] or rng.random() < 0.7]
        for index, version in zip(
            sorted(rng.choices(range(len(steps)), k=len(seen)), reverse=True), seen[::-1], strict=True
        ):
            steps.insert(index, version)
        under_test, latest = Rollup(directory / str(partition)), {}
        for index, step in enumerate(steps):
            under_test.fold(world.table(step)) if isinstance(step, list) else under_test.configure(step)
            now_ms = world.START_MS + (world.NOW_MS - world.START_MS) * index // len(steps)
            if rng.random() < 0.4 and under_test.survey_due(now_ms):
                under_test.survey(now_ms)
            if rng.random() < 0.1:
                under_test.save(saved := directory / f"saved-{partition}-{index}", None)
                under_test.close()
                under_test, _ = Rollup.load(saved, directory / f"loaded-{partition}-{index}")
            if rng.random() < 0.7:
                latest |= under_test.documents(whole=False)
        if under_test.survey_due(world.NOW_MS):
            under_test.survey(world.NOW_MS)
        published.append(latest | under_test.documents(whole=False))
    return published


@pytest.mark.parametrize("seed", range(24))
def test_the_rollup_equals_plain_sql_over_shuffled_repeated_late_and_rebatched_events(tmp_path, seed):
    rng = random.Random(seed)
    records = world.records(rng, rng.choice([60, 300, 600]), units=rng.choice([4, 25, 80]))
    records += [record for record in rng.sample(records, 40) if record["id"]]
    # From wholly shuffled to nearly in order, which takes the quick paths.
    disorder_ms = rng.choice([1, 3, 1000]) * world.MINUTE_MS
    records.sort(key=lambda record: record["time"] + rng.random() * disorder_ms)
    versions = world.versions(world.TWISTS[seed // 3 % len(world.TWISTS)] if seed % 3 == 0 else None)
    published = run(tmp_path, rng, records, versions)

    oracle, version = Oracle(records), versions[-1]
    for phase in version.phases:
        summary = world.summary_of(published, version, phase)
        metrics = version.metrics_of(phase).values()
        assert (summary.events, summary.unmatched_events) == oracle.select(phase).traffic()
        assert_population(summary.exposed, oracle, metrics)
        if phase.definition.kind == "interleaving":
            assert_preference(summary.preference, oracle)
        if phase.definition.trigger:
            assert_population(summary.triggered, oracle.select(phase, triggered=True), metrics)
        assert_breakdowns(summary.breakdowns, oracle, version.metrics_of(phase)["revenue"])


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
    for metric in metrics:
        quantile = metric.kind == "quantile"
        rows = (
            oracle.values("latency", metric.window, world.NOW_MS)
            if quantile
            else oracle.units(metric, world.NOW_MS)
        )
        for name in population.arms:
            check = assert_quantiles if quantile else assert_moments
            check(population.arms[name], metric, [row for row in rows if row[0] == name])


def assert_moments(arm, metric, rows):
    variables = np.array([(1, *row[2:]) for row in rows], dtype=float).reshape(-1, 6)
    if (moments := arm.moments.get(metric.key)) is None:
        assert not rows
        return
    y, d = variables[:, 1], variables[:, 2]
    np.testing.assert_allclose(moments.products, variables.T @ variables, atol=1e-7, err_msg=metric.key)
    np.testing.assert_allclose(moments.cubes, [sum(y ** (3 - k) * d**k) for k in range(4)], atol=1e-6)
    if heaviest := arm.heaviest.get(metric.key):
        assert all(np.isclose(variables[:, 1:3], row[:2]).all(axis=1).any() for row in heaviest.rows)
        whole = Moments(heaviest.rest + heaviest.rows[:, 2:].sum(axis=0))
        np.testing.assert_allclose(whole.products[:3, :3], moments.products[:3, :3], atol=1e-7)


def assert_quantiles(arm, metric, rows):
    by_unit = defaultdict(list)
    for _, unit, value in rows:
        by_unit[unit].append(value)
    expected = np.zeros((4, BUCKETS))
    for values in by_unit.values():
        weight = min(1, metric.limit / len(values))
        below = weight * np.cumsum(np.bincount(bucket_of(np.array(values)), minlength=BUCKETS))
        expected += [below, below**2, below * below[-1], below == below[-1]]
    sums = arm.quantiles[metric.key]
    found = [each.dense().cumsum() for each in (sums.observations, sums.squares, sums.products, sums.maxima)]
    np.testing.assert_allclose(found, expected, atol=1e-7, err_msg=metric.key)
    assert sums.capped_units == sum(len(values) > metric.limit for values in by_unit.values())


def assert_preference(preference, oracle):
    control, treatment = np.array(oracle.credits()).reshape(-1, 2).T
    assert preference.clicks == (control.sum(), treatment.sum())
    assert preference.preferring == ((control > treatment).sum(), (treatment > control).sum())
    assert preference.coins == (oracle.coins().get("z", 0), oracle.coins().get("a", 0))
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
