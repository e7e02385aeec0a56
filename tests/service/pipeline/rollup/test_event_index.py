"""Merging keeps every event, in runs of bounded size, and leaves few runs that can hold a key."""

import numpy as np

from evenhand_service.pipeline.rollup import encoding, event_index, runs
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary
from tests.service.pipeline.rollup import world
from tests.service.pipeline.rollup.test_rollup import event


def test_levels_merge_into_bounded_runs_even_when_one_unit_has_a_third_of_the_events(tmp_path, monkeypatch):
    monkeypatch.setattr(event_index, "_SMALL_RUN", 16)
    monkeypatch.setattr(event_index, "_FULL_RUN", 256)
    monkeypatch.setattr(runs, "_DISK_EVENTS", 1)
    index, vocabulary, units, rng = (
        event_index.EventIndex(tmp_path),
        Vocabulary(),
        Units(),
        np.random.default_rng(0),
    )
    for batch in range(100):
        names = [f"u{rng.integers(2000)}" if n % 3 else "bot" for n in range(256)]
        table = world.keyed([event("click", batch * 256 + n, name) for n, name in enumerate(names)])
        index.append(encoding.encode(table, vocabulary, units, batch))
        while index.merge():
            pass
    found = index.of_units(np.arange(units.size))
    assert sorted((found.time - world.START_MS) // 1000) == list(range(25_600))
    held = list(index._runs())
    assert len(list(tmp_path.iterdir())) == len(held)
    assert max(len(run.events) for run in held) <= 256
    key = int(np.median(found.key))
    assert sum(run.events.key[0] <= key <= run.events.key[-1] for run in held) <= 9
