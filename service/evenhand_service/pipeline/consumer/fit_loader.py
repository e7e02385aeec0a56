"""Brings history's latest predictions and caps into the rollups. The store and the files are read aside."""

import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from evenhand_service.pipeline.archive import predictions
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.predictions import Predictions
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.pipeline.consumer.partition import Partition
from evenhand_service.runtime.threads import JobThread, RetryLog
from evenhand_service.state.fits import FITS_CHANGED, Fit, read_fits
from evenhand_service.state.stores import Store, StoreUnavailable

ROUND_S = 0.1
"""Of each round, so that results keep coming while many members are summed again."""
_READ_AT_ONCE = 4
_RETRY_S = 2.0


class FitLoader:
    def __init__(self, storage: Storage, store: Store) -> None:
        self._storage, self._store = storage, store
        self._thread, self._retry_log = JobThread("fit loader"), RetryLog("Reading predictions")
        self._note: bytes | None = None
        self._fits: dict[str, Fit] = {}
        self._reading: dict[str, Future[Predictions | None]] = {}
        self._failed_s: dict[str, float] = {}

    def watch(self) -> None:
        """Another thread calls it. While the store has no fit of a phase, the rollups keep what they have."""
        # The monitor and the publisher already log an unavailable store.
        with suppress(StoreUnavailable):
            if (note := self._store.note(*FITS_CHANGED)) != self._note:
                self._fits, self._note = read_fits(self._store), note

    def step(self, partitions: Collection[Partition], version: int) -> None:
        fits, now_s, deadline_s = self._fits, time.monotonic(), time.monotonic() + ROUND_S
        self._failed_s = {name: at_s for name, at_s in self._failed_s.items() if now_s < at_s + _RETRY_S}
        reading, self._reading = self._reading, {}
        for partition in partitions:
            behind = False
            for key, fit in _unloaded(partition, fits):
                name, found = fit.published.file_of(partition.number), None
                if not _suits(fit, partition, version) or name in self._failed_s:
                    behind = True
                    continue
                if name and (name in reading or len(reading) < _READ_AT_ONCE):
                    if name not in reading:
                        reading[name] = self._thread.submit(partial(self._read, name))
                    with suppress(TimeoutError):
                        if not (found := reading[name].result(max(0.0, deadline_s - time.monotonic()))):
                            self._failed_s[name] = now_s
                            continue
                if (found or not name) and time.monotonic() < deadline_s:
                    partition.rollup.adjust(key, _token(fit, partition), found, fit.published.caps)
                    continue
                behind = True
                if name in reading:
                    self._reading[name] = reading[name]
            if not behind:
                partition.fits_ms = max((fit.changed_ms for fit in fits.values()), default=0)

    def load_now(self, partition: Partition) -> None:
        """For a rollup that is being built, so that its first results are adjusted. It blocks."""
        self.watch()
        for key, fit in _unloaded(partition, self._fits):
            name = fit.published.file_of(partition.number)
            if name and fit.erasures == partition.coverage.erasures and (found := self._read(name)):
                # If it has yet to gain some of the fit's members, `step` loads the fit once more.
                token = _token(fit, partition) if _suits(fit, partition, fit.version) else None
                partition.rollup.adjust(key, token, found, fit.published.caps)

    def close(self) -> None:
        self._thread.stop(0)

    def _read(self, name: str) -> Predictions | None:
        try:
            found = predictions.read(self._storage, name)
        except FileNotFoundError:
            return None
        except (OSError, DamagedFile) as error:
            self._retry_log.failed(error)
            return None
        self._retry_log.succeeded()
        return found


def _token(fit: Fit, partition: Partition) -> object:
    name, caps = fit.published.file_of(partition.number), fit.published.caps
    return (name, caps) if name or caps else ()


def _unloaded(partition: Partition, fits: dict[str, Fit]) -> list[tuple[str, Fit]]:
    loaded = partition.rollup.fits.items()
    return [
        (key, fits[key]) for key, token in loaded if key in fits and token != _token(fits[key], partition)
    ]


def _suits(fit: Fit, partition: Partition, version: int) -> bool:
    """Whether the partition has every member of the fit, and the fit no unit that has been erased."""
    reached = partition.position >= sum(fit.positions[partition.number : partition.number + 1])
    return reached and version >= fit.version and fit.erasures == partition.coverage.erasures
