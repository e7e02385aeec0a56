"""What one unit's long history costs when it has to be read whole."""

import tracemalloc

from tests.service.pipeline.rollup import world
from tests.service.pipeline.rollup.test_rollup import Run, event, exposure

BATCH, BATCHES = 50_000, 20


def test_reading_a_bots_history_takes_under_150_bytes_an_event(tmp_path):
    run = Run(tmp_path / "rollup")
    run.send(exposure(5))
    flood = world.table([event("click", 6), event("latency", 6, value=1.0)] * (BATCH // 2))
    for _ in range(BATCHES):
        run.rollup.fold(flood)
    tracemalloc.start()
    try:
        run.rollup.refresh(world.NOW_MS)
        run.send(exposure(1))  # An earlier first exposure has the whole history counted again.
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert run.arm().events["click"].count == BATCH * BATCHES // 2
    assert peak_bytes / (BATCH * BATCHES) < 150
