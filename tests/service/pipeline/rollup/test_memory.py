"""What one unit's long history costs when it has to be read whole."""

import tracemalloc

import pyarrow as pa

from evenhand_service.pipeline.rollup import Rollup
from tests.service.pipeline.rollup import world
from tests.service.pipeline.rollup.test_rollup import event, exposure

BATCH = 50_000


def peak_bytes(directory, batches):
    rollup, version = Rollup(directory), world.versions()[0]
    rollup.fold(world.keyed([exposure(5) | {"arms": ["triggered:1:a"]}]))
    flood = world.keyed([event("click", 6), event("latency", 6, value=1.0)] * (BATCH // 2))
    column = flood.schema.get_field_index("id_key")
    for batch in range(batches):
        keys = [(batch * BATCH + n) * 0x9E3779B1 | 1 if n % 4 == 0 else None for n in range(BATCH)]
        rollup.fold(flood.set_column(column, "id_key", pa.array(keys, pa.int64())))
    rollup.configure(world.running(version))
    tracemalloc.start()
    try:
        rollup.refresh(world.NOW_MS)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    summary = world.summary_of([rollup.documents(whole=True)], version, version.phase("triggered"))
    assert summary.exposed.arms["a"].events["click"].count == BATCH * batches // 2
    return peak


def test_counting_a_bot_takes_no_more_memory_when_it_has_five_times_the_events(tmp_path):
    assert peak_bytes(tmp_path / "large", 20) < 1.25 * peak_bytes(tmp_path / "small", 4)
