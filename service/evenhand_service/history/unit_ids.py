"""Turning units' keys back into their ids, which only the archive holds."""

from collections.abc import Iterable

from evenhand_service.history.cohorts import NEVER
from evenhand_service.history.engine import Engine
from evenhand_service.history.sql import one_of
from evenhand_service.pipeline.archive.snapshot import Snapshot


def look_up(
    engine: Engine, snapshot: Snapshot, keys: Iterable[int], since_ms: int = 0, until_ms: int = NEVER
) -> dict[int, str]:
    """A unit with no events, such as an erased one, is left out. A span of time makes the search shorter."""
    wanted, found = set(keys), dict[int, str]()
    for shard in snapshot.shards(since_ms, until_ms) if wanted else ():
        with engine.reading(shard):
            query = f"select distinct unit_key, unit from events where {one_of('unit_key', wanted)}"
            for batch in engine.batches(query):
                found.update(zip(batch["unit_key"].to_pylist(), batch["unit"].to_pylist(), strict=True))
        if not (wanted := wanted - found.keys()):
            break
    return found
