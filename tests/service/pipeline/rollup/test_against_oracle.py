"""Results depend only on the set of events and the config: not on order, batching or when the config came."""

import random

import pytest

from evenhand_service.pipeline.rollup import (
    Rollup,
    attribution,
    enrolment,
    event_index,
    incremental,
    members,
    outlier_ids,
    rollup,
    units,
)
from tests.service.pipeline.rollup import world
from tests.support.against_oracle import assert_breakdowns, assert_summary
from tests.support.oracle import Oracle


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Blocks and runs so small that a few hundred events take the paths that millions do."""
    for module in (attribution, enrolment, incremental, members, units):
        monkeypatch.setattr(module, "BLOCK_EVENTS", 24)
    for name, size in (("_SMALL_RUN", 4), ("_DISK_RUN", 32), ("_FINAL_RUN", 128)):
        monkeypatch.setattr(event_index, name, size)
    monkeypatch.setattr(outlier_ids, "_FILE_IDS", 8)
    monkeypatch.setattr(rollup, "_BREAKDOWN_PAUSE", 0)


def run(directory, rng, records, versions):
    """Two partitions, with batches, configs, refreshes, restarts and publications in a random order."""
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
            if rng.random() < 0.4 and under_test.refresh_due(now_ms):
                under_test.refresh(now_ms)
            if rng.random() < 0.1:
                under_test.save(saved := directory / f"saved-{partition}-{index}", None)
                under_test.close()
                under_test, _ = Rollup.load(saved, directory / f"loaded-{partition}-{index}")
            if rng.random() < 0.7:
                latest |= under_test.documents(whole=False)
        if under_test.refresh_due(world.NOW_MS):
            under_test.refresh(world.NOW_MS)
        published.append(latest | under_test.documents(whole=False))
    return published


@pytest.mark.parametrize("seed", range(24))
def test_the_rollup_equals_plain_sql_over_shuffled_duplicate_late_and_rebatched_events(tmp_path, seed):
    rng = random.Random(seed)
    records = world.records(rng, rng.choice([60, 300, 600]), units=rng.choice([4, 25, 80]))
    records += [record for record in rng.sample(records, 40) if record["id"]]
    # From wholly shuffled to nearly in order, which takes the quick paths.
    disorder_ms = rng.choice([1, 3, 1000]) * world.MINUTE_MS
    records.sort(key=lambda record: record["time"] + rng.random() * disorder_ms)
    versions = world.versions(
        world.INVALIDATING_EDITS[seed // 3 % len(world.INVALIDATING_EDITS)] if seed % 3 == 0 else None
    )
    published = run(tmp_path, rng, records, versions)

    version = versions[-1]
    oracle = Oracle(records, version.config.exclude_units)
    oracle.assigned_days = 1000
    for phase in version.phases:
        summary = world.summary_of(published, version, phase)
        named = version.metrics_of(phase)
        assert_summary(summary, oracle, phase, named)
        assert_breakdowns(summary.breakdowns, oracle, named["revenue"])
