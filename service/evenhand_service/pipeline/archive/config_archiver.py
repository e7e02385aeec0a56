"""Keeps the archive's config history and the store's in step, at a cost that does not grow with them."""

import logging
import time
from contextlib import suppress
from itertools import takewhile

from evenhand.errors import NotFound
from evenhand.versions.model import Version
from evenhand_service.pipeline.archive.config_versions import ConfigVersions, file_name, number_of
from evenhand_service.state.config_sync.phase_delta import FIRST_FORMAT, base_number
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync

log = logging.getLogger(__name__)

CHECK_EVERY_S = 600


class ConfigArchiver:
    def __init__(self, archive: ConfigVersions, config_sync: ConfigSync) -> None:
        self._archive, self._config_sync = archive, config_sync
        self._files: set[str] = set()
        self._archived: Version | None = None
        self._check_due = time.monotonic() + CHECK_EVERY_S

    def step(self) -> None:
        """Archives new versions. The first step restores the config, if the archive has later ones."""
        checking = time.monotonic() >= self._check_due
        if listing := checking or self._archived is None:
            self._files = self._archive.version_files()
        if self._archived is None:
            self._recover()
        if (current := self._config_sync.current) is None or (current is self._archived and not checking):
            return
        new = takewhile(lambda each: file_name(each) not in self._files, self._config_sync.revisions())
        numbers = {each.version for each in new}
        if listing:
            numbers |= set(range(1, current.version)) - set(map(number_of, self._files))
        for number in sorted(numbers):
            self._write(number)
        self._archived = current
        if checking:
            self._repair(current)
            self._check_due = time.monotonic() + CHECK_EVERY_S

    def _recover(self) -> None:
        if latest := max(map(number_of, self._files), default=0):
            current = self._config_sync.refresh()
            if current is None or current.version < latest:
                log.warning("Restoring the config from the archive, at version %d", latest)
                self._config_sync.recover(self._archive.history())

    def _repair(self, current: Version) -> None:
        """Damage to one file would spoil every version that is rebuilt from it."""
        with suppress(FileNotFoundError, ValueError):
            if self._archive.read_version(file_name(current)) == current:
                return
        log.warning("The archive's copy of config version %d is damaged: writing it again", current.version)
        numbers = [current.version]
        while base := base_number(numbers[-1]):
            numbers.append(base)
        for number in reversed(numbers):
            self._write(number)

    def _write(self, number: int) -> None:
        if (version := self._version(number)) is None:
            return
        base = self._version(base_number(number)) if version.format >= FIRST_FORMAT else None
        self._archive.write_version(version, base if base and file_name(base) in self._files else None)
        self._files.add(file_name(version))

    def _version(self, number: int) -> Version | None:
        with suppress(NotFound):
            return self._config_sync.version(number)
        return None
