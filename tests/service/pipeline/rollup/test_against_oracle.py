"""Results depend only on the set of events and the config: not on order, batching or when the config came."""

import random

import numpy as np
import pytest

from evenhand.protocol.records import unit_key
from evenhand_service.pipeline.archive.predictions import Predictions
from evenhand_service.pipeline.rollup import Rollup, event_index, incremental, members, runs, unit_history
from tests.service.pipeline.rollup import world
from tests.support.against_oracle import assert_summary
from tests.support.oracle import Oracle

ERASED, ERASED_UNTIL_MS = ("u0", "u3"), world.START_MS + 9 * world.MINUTE_MS


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Blocks and runs so small that a few hundred events take the paths that millions do."""
    for module in (incremental, members, unit_history):
        monkeypatch.setattr(module, "BLOCK_EVENTS", 24)
    monkeypatch.setattr(event_index, "_SMALL_RUN", 2)
    monkeypatch.setattr(event_index, "_FULL_RUN", 16)
    monkeypatch.setattr(runs, "_DISK_EVENTS", 12)
    monkeypatch.setattr(runs, "_SAMPLES", 5)
    monkeypatch.setattr(unit_history, "_PARTS_AT_ONCE", 2)


def is_erased(record):
    return record["unit_type"] == "user" and record["unit"] in ERASED and record["time"] <= ERASED_UNTIL_MS


def arbitrary_covariates(key):
    return key % 300, key % 17 / 4 - 2, key % 3 // 2


def arbitrary_fit(spec, shift=0):
    """Every unit's covariates but for each fifth's, and a cap on `clicks`."""
    keys = np.sort([unit_key(spec.unit_type, f"u{number}") for number in range(80) if number % 5])
    columns = list(arbitrary_covariates(keys + shift))
    caps = {key: 2.0 + shift for key in spec.live if key.startswith("count:click")}
    return Predictions(keys, dict.fromkeys(spec.live, columns)), caps


def given_arbitrarily(metric, oracle):
    units = (f"u{number}" for number in range(80) if number % 5)
    covariates = {unit: arbitrary_covariates(unit_key(oracle.phase.unit_type, unit)) for unit in units}
    return 2.0 if metric.count else None, covariates


def run(directory, rng, records, versions, erasing, fit=arbitrary_fit):
    """Two partitions, with batches, configs, fits, refreshes, restarts and publications in a random order.

    Some outcomes come after the last `fit`.
    """
    published = []
    for partition in range(2):
        own = [record for record in records if int(record["unit"][1:]) % 2 == partition]
        last = [each for each in own[-len(own) // 3 :] if each["type"] != "exposure"]
        own, steps, running = [each for each in own if not any(each is late for late in last)], [], []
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
        erased_at = rng.randrange(len(steps)) if erasing else len(steps)
        under_test, latest, folded = Rollup(directory / str(partition)), {}, []
        for index, step in enumerate(steps):
            if index == erased_at:
                under_test.erase(np.array([unit_key("user", unit) for unit in ERASED]), ERASED_UNTIL_MS)
                folded = [record for record in folded if not is_erased(record)]
            if isinstance(step, list):
                folded += (kept := [each for each in step if index < erased_at or not is_erased(each)])
                under_test.fold(world.keyed(kept))
            else:
                under_test.configure(running := world.running(step))
            now_ms = world.START_MS + (world.NOW_MS - world.START_MS) * index // len(steps)
            if under_test.lacks_measures and (rng.random() < 0.3 or index == len(steps) - 1):
                under_test = Rollup(directory / f"rebuilt-{partition}-{index}")
                under_test.fold(world.keyed(folded))
                under_test.configure(running)
            if running and rng.random() < 0.2:
                spec = rng.choice(running)
                under_test.adjust(spec.key, index, *rng.choice([arbitrary_fit(spec, index + 1), (None, {})]))
            if rng.random() < 0.2:
                under_test.purge()
            for _ in range(rng.randrange(4)):
                under_test.merge()
            if rng.random() < 0.4 and under_test.refresh_due(now_ms):
                under_test.refresh(now_ms)
            if rng.random() < 0.1:
                under_test.save(saved := directory / f"saved-{partition}-{index}", None)
                under_test.close()
                under_test, _ = Rollup.load(saved, directory / f"loaded-{partition}-{index}")
            if rng.random() < 0.7:
                latest |= under_test.documents(whole=False)
        for spec in running:
            under_test.adjust(spec.key, "last", *fit(spec))
        under_test.fold(world.keyed([each for each in last if not (erasing and is_erased(each))]))
        if under_test.refresh_due(world.NOW_MS):
            under_test.refresh(world.NOW_MS)
        published.append(latest | under_test.documents(whole=False))
    return published


@pytest.mark.parametrize("seed", range(24))
def test_the_rollup_equals_plain_sql_over_shuffled_duplicate_late_and_rebatched_events(tmp_path, seed):
    rng, erasing = random.Random(seed), seed % 4 == 1
    records = world.records(rng, rng.choice([60, 300, 600]), units=rng.choice([4, 25, 80]))
    records += [record for record in rng.sample(records, 40) if record["id"]]
    # A repeat that has been dropped does not come back when its original is erased.
    records = [each | {"id": None} if erasing and each["unit"] in ERASED else each for each in records]
    # From wholly shuffled to nearly in order, which takes the quick paths.
    disorder_ms = rng.choice([1, 3, 1000]) * world.MINUTE_MS
    records.sort(key=lambda record: record["time"] + rng.random() * disorder_ms)
    if seed % 3:
        versions = world.versions()[: rng.randint(2, 7)]
    else:
        versions = world.versions(world.INVALIDATING_EDITS[seed // 3 % len(world.INVALIDATING_EDITS)])
    published = run(tmp_path, rng, records, versions, erasing)

    version = versions[-1]
    kept = [record for record in records if not (erasing and is_erased(record))]
    oracle = Oracle(kept, version.config.exclude_units, given_arbitrarily)
    for phase in version.running_phases:
        named, experiment = version.metrics_of(phase), phase.definition
        deciding = {name: named[name] for name in (experiment.primary, *experiment.guardrails)}
        assert_summary(world.summary_of(published, version, phase), oracle, phase, deciding)
