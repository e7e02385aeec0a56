"""Deletes the dates that are older than the config's `retention`, and that no phase still needs."""

import logging
import time
from datetime import UTC, datetime

from evenhand.durations import DAY_MS
from evenhand.versions.model import Version
from evenhand_service.history.stored_results import StoredResults
from evenhand_service.history.trusted_clock import TrustedClock
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import Store

log = logging.getLogger(__name__)

RECHECK_S = 15.0
"""While a phase holds the trim back. Each check reads the inbox."""


class Retention:
    def __init__(self, store: Store, config_sync: ConfigSync, archive: Archive) -> None:
        self._store, self._config_sync, self._archive = store, config_sync, archive
        self._checked: Version | None = None
        self._due_at = 0.0
        self._clock = TrustedClock(store)

    def step(self, writer: ArchiveWriter) -> None:
        version, time_ms = self._config_sync.current, self._clock.read(now_ms())
        if version is None or (retention_ms := version.config.retention_ms) is None:
            return
        trimmed_ms = self._archive.manifest().trimmed_before_ms
        before_ms = _midnight_ms(time_ms - retention_ms)
        if before_ms <= trimmed_ms or (version is self._checked and time.monotonic() < self._due_at):
            return
        self._checked, self._due_at = version, time.monotonic() + RECHECK_S
        needed_ms = StoredResults(self._archive).needed_since_ms(version, Snapshot(self._archive))
        if needed_ms is not None:
            before_ms = min(before_ms, _midnight_ms(needed_ms))
        if before_ms > trimmed_ms and self._is_latest(version):
            writer.trim(before_ms)
            log.info(
                "Deleted the events dated before %s", datetime.fromtimestamp(before_ms / 1000, UTC).date()
            )

    def _is_latest(self, version: Version) -> bool:
        """Asked last, since a later version may keep events longer. Raises if the store is down."""
        archived = self._archive.latest_version()
        # A store that was rewound may yet get later versions back, from a node or from the archive.
        if self._store.head().hold_s or (archived and archived.version > version.version):
            return False
        return self._config_sync.refresh() is version


def _midnight_ms(time_ms: int) -> int:
    return time_ms - time_ms % DAY_MS
