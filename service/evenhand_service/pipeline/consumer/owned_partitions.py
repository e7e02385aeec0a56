"""The partitions that a consumer owns: built in the background when gained, closed when lost."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import cycle

from evenhand_service.pipeline.consumer.builder import Builder
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.runtime.threads import JobThread

MAX_BUILDERS = 3
"""Arrow and numpy release the GIL for most of a rebuild, but not for all of it."""
_STOP_S = 1.0


class OwnedPartitions:
    def __init__(self, builder: Builder, fences: Callable[[], list[int]]) -> None:
        self.ready: dict[int, Partition] = {}
        self._builder, self._fences = builder, fences
        self._threads = [JobThread("builder") for _ in range(min(MAX_BUILDERS, os.cpu_count() or 1))]
        self._opening: dict[int, tuple[Future[Partition], threading.Event]] = {}

    def update(self, owned: frozenset[int]) -> None:
        """Open and close partitions to match `owned`. A partition that stays is not touched."""
        for number in self.ready.keys() - owned:
            self.ready.pop(number).close()
        for number, (opening, abandoned) in list(self._opening.items()):
            if number not in owned:
                abandoned.set()
                del self._opening[number]
                opening.add_done_callback(close_if_built)
            elif opening.done():
                self.ready[number] = opening.result()
                del self._opening[number]
        if gained := sorted(owned - self.ready.keys() - self._opening.keys()):
            fences = self._threads[0].submit(self._fences)
            for number, thread in zip(gained, cycle(self._threads)):
                abandoned = threading.Event()
                job = partial(self._open, number, fences, abandoned)
                self._opening[number] = thread.submit(job), abandoned

    def close(self) -> None:
        self.update(frozenset())
        for thread in self._threads:
            thread.stop(_STOP_S / len(self._threads))

    def _open(self, number: int, fences: Future[list[int]], abandoned: threading.Event) -> Partition:
        partition = self._builder.build(number, abandoned, resume=True)
        partition.fence = fences.result()[number]
        return partition


def close_if_built(building: Future[Partition]) -> None:
    if building.exception() is None:
        building.result().close()
