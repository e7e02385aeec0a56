"""The maintenance thread, which is the manifest's one writer: erasures, imports, compaction and retention."""

import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from evenhand_service.history.erasures import Erasures
from evenhand_service.history.imports import apply_staged
from evenhand_service.history.location import publish_location
from evenhand_service.history.retention import Retention
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.writer import ArchiveWriter, Fenced
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import PeriodicTask, RetryLog
from evenhand_service.state import archive_status
from evenhand_service.state.archive_status import ArchiveStatus
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.partition_status import MANIFEST_CHANGED, REPAIRS
from evenhand_service.state.stores import Store, StoreUnavailable

log = logging.getLogger(__name__)

STEP_S = 0.1
HEARTBEAT_S = 0.5
RETRY_S = 2.0
REPAIR_AGAIN_S = 300.0
"""A repair rereads a whole partition, so one that is under way is given time."""


@dataclass
class _Task:
    name: str
    every_s: float
    run: Callable[[ArchiveWriter], bool | None]
    """Returns True if more is due at once."""
    due_at: float = 0.0


class Maintenance:
    """One thread calls `step`, every STEP_S. The heartbeat has its own, as a task can take minutes."""

    def __init__(self, settings: Settings, store: Store, config_sync: ConfigSync, archive: Archive) -> None:
        self._settings, self._store, self._archive = settings, store, archive
        self._config_sync = config_sync
        self._erasures = Erasures(settings, store, config_sync, archive)
        self._writer: ArchiveWriter | None = None
        self._rival: tuple[bytes | None, float] | None = None
        """Since this process was fenced: the last heartbeat of another, and when that was first seen."""
        self._repairs: dict[int, tuple[int, float]] = {}
        self._announced: object = None
        self._errors: dict[str, str] = {}
        self._tasks = [
            _Task("Checking the clock", 0, self._check_clock),
            _Task("Erasing units", 0, self._erasures.advance),
            _Task("Importing events", 0.5, self._import),
            _Task("Announcing the manifest's changes", 0.5, self._announce_changes),
            _Task("Compacting the archive", 2, lambda writer: writer.compact()),
            _Task("Requesting repairs", 2, self._request_repairs),
            _Task("Trimming the archive", 1, Retention(store, config_sync, archive).step),
            _Task("Scrubbing the archive", 10, lambda writer: writer.scrub()),
            _Task("Expiring finished erasures", 3600, lambda _: self._erasures.expire()),
            _Task("Publishing the archive's status", 2, self._publish_status),
        ]
        self._retry_logs = {task.name: RetryLog(task.name) for task in self._tasks}
        self._heartbeat = PeriodicTask("Announcing the archive's writer", HEARTBEAT_S, self._beat)

    def step(self) -> None:
        """Runs the tasks that are due, the most urgent first. One that fails does not hold up the others."""
        try:
            if self._writer is None and self._may_claim():
                self._writer = ArchiveWriter(self._archive)
            for task in self._tasks:
                if self._writer is not None and time.monotonic() >= task.due_at:
                    self._run(task, self._writer)
        except Fenced as error:
            log.warning("%s. This one waits for as long as that one runs.", error)
            self._writer, self._rival = None, (None, time.monotonic())

    def close(self) -> None:
        self._heartbeat.stop(HEARTBEAT_S)

    def _may_claim(self) -> bool:
        """A consumer that is cut off from Kafka cannot tell that it has lost partition 0.

        Its history process goes on, so one that was fenced claims again only once its rival falls silent.
        """
        if self._rival is None:
            return True
        try:
            beat = self._store.note(*archive_status.HEARTBEAT)
        except StoreUnavailable:
            self._rival = None, time.monotonic()
            return False
        if beat != self._rival[0]:
            self._rival = beat, time.monotonic()
        return time.monotonic() - self._rival[1] > archive_status.SILENT_MS / 1000

    def _beat(self) -> None:
        # The config's refresher already logs an unavailable store.
        with suppress(StoreUnavailable):
            if self._writer is not None:
                self._store.put_note(*archive_status.HEARTBEAT, b"%d" % now_ms())
                publish_location(self._settings, self._store, self._archive)

    def _run(self, task: _Task, writer: ArchiveWriter) -> None:
        try:
            pause_s = 0 if task.run(writer) else task.every_s
        except Fenced:
            raise
        except StoreUnavailable:
            pause_s = min(task.every_s, RETRY_S)
        except Exception as error:
            self._retry_logs[task.name].failed(error)
            self._errors[task.name], pause_s = str(error) or type(error).__name__, RETRY_S
            if self._archive.storage.is_full(error):
                writer.make_room()
        else:
            self._retry_logs[task.name].succeeded()
            self._errors.pop(task.name, None)
        task.due_at = time.monotonic() + pause_s

    def _check_clock(self, writer: ArchiveWriter) -> None:
        """After a trim by a clock that ran ahead, compaction would drop every event until that date came."""
        # A clock that is behind the config is the wrong one.
        if (version := self._config_sync.current) and (time_ms := now_ms()) >= version.time_ms:
            writer.admit_from(time_ms)

    def _import(self, writer: ArchiveWriter) -> None:
        apply_staged(writer, self._archive)

    def _announce_changes(self, _: ArchiveWriter) -> None:
        manifest = self._archive.manifest()
        damaged = [file.name for file in manifest.files if file.damaged]
        state = len(manifest.erasures), len(manifest.imports), manifest.trimmed_before_ms, damaged
        if state != self._announced:
            self._store.put_note(*MANIFEST_CHANGED, secrets.token_bytes(8))
            self._announced = state

    def _request_repairs(self, writer: ArchiveWriter) -> None:
        self._repairs = {key: asked for key, asked in self._repairs.items() if key in writer.needs_repair}
        for partition, position in writer.needs_repair.items():
            asked_position, asked_at = self._repairs.get(partition, (None, -math.inf))
            if position != asked_position or time.monotonic() > asked_at + REPAIR_AGAIN_S:
                log.warning(
                    "The archive lacks partition %d from position %d: repairing it", partition, position
                )
                self._store.put_note(REPAIRS, str(partition), secrets.token_bytes(8))
                self._repairs[partition] = position, time.monotonic()

    def _publish_status(self, _: ArchiveWriter) -> None:
        inbox = [file for files in self._archive.all_files().values() for file in files]
        manifest = self._archive.manifest()
        sound = [file for file in manifest.files if not file.damaged]
        status = ArchiveStatus(
            as_of_ms=now_ms(),
            events=sum(file.records for file in sound),
            size_bytes=sum(file.size_bytes for file in sound),
            first_ms=min((file.first_ms for file in sound), default=None),
            last_ms=max((file.last_ms for file in sound), default=None),
            uncompacted_files=len(inbox),
            uncompacted_bytes=sum(file.size_bytes for file in inbox),
            damaged_files=tuple(file.name for file in (*manifest.files, *manifest.repeats) if file.damaged),
            trimmed_before_ms=manifest.trimmed_before_ms or None,
            errors=self._errors,
        )
        self._store.put_note(*archive_status.NOTE, status.model_dump_json().encode())
