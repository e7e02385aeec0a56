"""Rebuilds outdated rollups in the background, one at a time, while the old ones go on giving results.

A rollup is outdated when a running phase has gained a deciding metric, when events have reached the archive
other than through the log, or when many of its events are older than anything needs.
"""

import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from evenhand_service.pipeline.archive.files import VanishedFile
from evenhand_service.pipeline.archive.manifest import Manifest
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.consumer.builder import Builder
from evenhand_service.pipeline.consumer.coverage import live_horizon_ms
from evenhand_service.pipeline.consumer.owned_partitions import close_if_built
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.threads import JobThread

OBSOLETE_SHARE = 0.15
PAUSE, MIN_PAUSE_S = 9, 1.0
"""After a rebuild, one that no result waits for waits this many times as long."""
SMALL_EVENTS = 200_000
"""Rollups are rebuilt together while they hold no more than this between them."""


@dataclass
class _Rebuild:
    old: Partition
    new: Future[Partition]
    abandoned: threading.Event
    erasures: int
    began_s: float = field(default_factory=time.monotonic)


class Rebuilds:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._thread = JobThread("rebuilder")
        self._under_way: dict[int, _Rebuild] = {}
        self._repairs_seen: dict[int, bytes | None] = {}
        self._rebuilt_at: dict[int, int] = {}
        """The position at which each partition was last rebuilt."""
        self._adopted_s: dict[int, float] = {}
        self._checked: dict[Partition, tuple[Manifest, int, object]] = {}
        self._lacking: set[Partition] = set()
        self._idle_until_s = 0.0

    def step(
        self, partitions: Mapping[int, Partition], manifest: Manifest, repairs: Mapping[str, bytes]
    ) -> None:
        for number, rebuild in list(self._under_way.items()):
            if partitions.get(number) is not rebuild.old or rebuild.erasures != len(manifest.erasures):
                self._abandon(number)
            elif rebuild.new.done():
                self._finish(rebuild)
        horizon_ms = live_horizon_ms(self._builder.running or [], manifest, now_ms())
        self._check_coverage(partitions, manifest, horizon_ms)
        urgent = [
            each
            for number, each in partitions.items()
            if each in self._lacking
            or each.rollup.lacks_measures
            or each.rollup.counts_erased
            or repairs.get(str(number)) not in (None, self._repairs_seen.get(number))
        ]
        rested = time.monotonic() >= self._idle_until_s
        due = urgent or [
            each for each in partitions.values() if rested and self._worn(each, manifest, horizon_ms)
        ]
        # The longest without one goes first, so that neither a bot nor frequent imports leave any behind.
        for partition in sorted(due, key=lambda each: self._adopted_s.get(each.number, 0.0)):
            together = [partition, *(each.old for each in self._under_way.values())]
            events = sum(each.rollup.events_before(math.inf) for each in together)
            if partition.number not in self._under_way and (len(together) == 1 or events <= SMALL_EVENTS):
                self._repairs_seen[partition.number] = repairs.get(str(partition.number))
                self._start(partition, len(manifest.erasures))

    def close(self) -> None:
        for number in list(self._under_way):
            self._abandon(number)
        self._thread.stop(0.5)

    def _check_coverage(
        self, partitions: Mapping[int, Partition], manifest: Manifest, horizon_ms: int
    ) -> None:
        """This reads the whole manifest, so it is done only when something has changed."""
        checked, self._checked = self._checked, {}
        self._lacking &= set(partitions.values())
        for number, each in partitions.items():
            last = checked.get(each)
            if not last or last[0] is not manifest or last[1:] != (horizon_ms, each.coverage):
                # A manifest that is older than the rollup lacks the files that the rollup passed over.
                if manifest.compacted(number).position >= each.compacted_position:
                    each.coverage = each.coverage.advanced(manifest, number, horizon_ms)
                lacks = each.coverage.lacks_events(manifest, number, horizon_ms)
                (self._lacking.add if lacks else self._lacking.discard)(each)
            self._checked[each] = manifest, horizon_ms, each.coverage

    def _worn(self, partition: Partition, manifest: Manifest, horizon_ms: int) -> bool:
        rollup, number = partition.rollup, partition.number
        if rollup.worn or partition.coverage.may_be_repaired(manifest):
            return True
        # A rebuild reads the whole inbox, however old, so it would gain nothing until that is compacted.
        if manifest.compacted(number).position < self._rebuilt_at.setdefault(number, partition.position):
            return False
        obsolete = rollup.events_before(horizon_ms) > OBSOLETE_SHARE * rollup.events_before(math.inf)
        return obsolete or rollup.events_before(manifest.trimmed_before_ms) > 0

    def _start(self, partition: Partition, erasures: int) -> None:
        abandoned = threading.Event()
        new = self._thread.submit(partial(self._builder.build, partition.number, abandoned, resume=False))
        self._under_way[partition.number] = _Rebuild(partition, new, abandoned, erasures)

    def _finish(self, rebuild: _Rebuild) -> None:
        old = rebuild.old
        try:
            new = rebuild.new.result()
        except (OSError, DamagedFile, VanishedFile):
            del self._under_way[old.number]
            self._start(old, rebuild.erasures)
            return
        if new.position < old.flushed_position:
            old.flush()
            job = partial(self._builder.catch_up, new, old.position, old.cursor, rebuild.abandoned)
            rebuild.new = self._thread.submit(job)
        elif new.position <= old.position and new.coverage.erasures == old.coverage.erasures:
            old.adopt(new)
            del self._under_way[old.number]
            self._rebuilt_at[old.number] = old.position
            now_s = self._adopted_s[old.number] = time.monotonic()
            self._idle_until_s = now_s + max(MIN_PAUSE_S, PAUSE * (now_s - rebuild.began_s))

    def _abandon(self, number: int) -> None:
        rebuild = self._under_way.pop(number)
        rebuild.abandoned.set()
        rebuild.new.add_done_callback(close_if_built)
        self._repairs_seen.pop(number, None)
