"""The archive's copy of the config history."""

import re
from collections.abc import Iterable, Iterator

from evenhand.versions.model import Version
from evenhand_service.pipeline.archive.storage import Storage

_VERSION_FILE = re.compile(r"(\d+)-(\d+)\.json")


class ConfigVersions:
    """The part of `Archive` that keeps config versions."""

    storage: Storage

    def latest_version(self) -> Version | None:
        return next(map(self._read_version, self._version_files()), None)

    def history(self) -> Iterator[Version]:
        """The versions that led to the latest, oldest first."""
        return map(self._read_version, self._version_files()[::-1])

    def write_versions(self, history: Iterable[Version]) -> None:
        kept = {info.base_name for info in self.storage.list("config")}
        for version in history:
            # With its time, since a store that was emptied for good counts from 1 again.
            name = f"{version.version:08d}-{version.time_ms}.json"
            if name not in kept:
                self.storage.write(f"config/{name}", version.model_dump_json().encode())

    def _version_files(self) -> list[str]:
        """The latest first. Of two with one number, take the later one that predates the next version."""
        found = (_VERSION_FILE.fullmatch(info.base_name) for info in self.storage.list("config"))
        lineage: list[tuple[int, int, str]] = []
        for each in sorted(((int(m[1]), int(m[2]), m[0]) for m in found if m), reverse=True):
            if not lineage or (each[0] < lineage[-1][0] and each[1] <= lineage[-1][1]):
                lineage.append(each)
        return [name for _, _, name in lineage]

    def _read_version(self, name: str) -> Version:
        return Version.model_validate_json(self.storage.read(f"config/{name}"))
