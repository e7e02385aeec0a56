"""Planning faults from a seed, and injecting them alone or together.

The seed fixes the faults, their targets and their lengths. How they overlap also depends on the machine.
"""

import logging
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.chaos.faults import FAULTS
from tests.chaos.topic import Topic

log = logging.getLogger(__name__)

BURST = 8
"""So many faults fall due together."""


class PlannedFault(NamedTuple):
    name: str
    targets: tuple
    seed: float
    due: float
    """The progress at which it may begin."""


class Injector:
    def __init__(self, fleet, seed, *, kafka=None, redis=None):
        self.fleet = fleet
        self.topic = Topic(fleet.settings)
        self.injected = []
        self.at_once, self.overlapping = 1, 0
        self.in_compactions = 0
        """Faults that met the history process in the middle of a compaction."""
        self.takeovers = 0
        """Times that a second process wrote the manifest while the first was frozen."""
        self.crashes = []
        """Processes that ended although no fault had told them to."""
        self.excused = set()
        self._rng = random.Random(seed)
        self._targets = {
            "node": fleet.nodes,
            "embedded": [] if fleet.settings.cluster else fleet.nodes,
            "consumer": fleet.consumers,
            "history": ["whichever consumer runs it"],
            "kafka": [kafka] if kafka else [],
            "redis": [redis] if redis else [],
        }
        self._busy = set()
        self._changed = threading.Condition()

    def possible(self, without=()):
        """The names of the faults that this fleet has the targets for."""
        return [
            name
            for name, fault in FAULTS.items()
            if name not in without and all(self._targets[kind] for kind in fault.targets)
        ]

    def draw(self, names, count):
        return self._rng.choices(names, [FAULTS[name].weight for name in names], k=count) if count else []

    def run(self, names, *, at_once, rest_s, progress=lambda: 1):
        """Inject each of `names` in a random order, spread over `progress` from 0 to 1.

        Faults that overlap never share a target.
        """
        self.at_once = at_once
        shuffled = self._rng.sample(names, len(names))
        schedule = [self._plan(name, (n - n % BURST) / len(names)) for n, name in enumerate(shuffled)]
        with ThreadPoolExecutor(at_once) as pool:
            threads = [pool.submit(self._inject_from, schedule, rest_s, progress) for _ in range(at_once)]
            try:
                for thread in threads:
                    thread.result()
            finally:
                with self._changed:
                    schedule.clear()
        self._revive(*self.fleet.nodes, *self.fleet.consumers)

    def _plan(self, name, due):
        shuffled = {kind: self._rng.sample(each, len(each)) for kind, each in self._targets.items()}
        targets = tuple(shuffled[kind].pop() for kind in FAULTS[name].targets)
        return PlannedFault(name, targets, self._rng.random(), due)

    def _inject_from(self, schedule, rest_s, progress):
        while planned := self._take(schedule, progress):
            try:
                self._revive(*planned.targets)
                log.info("%s %s", planned.name, " ".join(_names(planned.targets)))
                rng = random.Random(planned.seed)
                FAULTS[planned.name].inject(self, rng, *planned.targets)
                self.injected.append(planned.name)
                # The target gets back to work, so that its next fault meets it at some other point.
                time.sleep(rng.uniform(0, 2 * rest_s))
            except BaseException as error:
                with self._changed:
                    schedule.clear()
                error.add_note(f"While injecting {planned.name}")
                raise
            finally:
                with self._changed:
                    self._busy -= set(planned.targets)
                    self._changed.notify_all()

    def _take(self, schedule, progress):
        with self._changed:
            while schedule:
                free = (planned for planned in schedule if self._busy.isdisjoint(planned.targets))
                if (planned := next(free, None)) and planned.due <= progress():
                    schedule.remove(planned)
                    self.overlapping += bool(self._busy)
                    self._busy.update(planned.targets)
                    return planned
                self._changed.wait(0.2)
        return None

    def _revive(self, *targets):
        for process in targets:
            if process in (*self.fleet.nodes, *self.fleet.consumers) and not process.running:
                if process.pid not in self.excused:
                    self.crashes.append(f"{process.data_dir.name}: {process.log.splitlines()[-1][:200]}")
                process.start()


def _names(targets):
    return [target.data_dir.name for target in targets if hasattr(target, "data_dir")]
