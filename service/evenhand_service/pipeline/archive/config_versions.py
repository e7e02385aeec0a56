"""The archive's copy of the config history.

A file holds a whole version, unless it names a `base` file. Its `phases` are then a delta against that one's.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from evenhand.versions.model import FORMAT, Phase, Version
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.state.config_sync.phase_delta import FIRST_FORMAT, SPAN, PhaseDelta, base_number
from evenhand_service.state.config_sync.version_chain import Revision

_VERSION_FILE = re.compile(r"(\d+)-(\d+)\.json")

_Bases = dict[str, list[Phase]]
"""The phases of each file that a version is rebuilt from, by name. Each is the base of the next."""


class _Header(BaseModel):
    format: int
    base: str | None = None


class _Delta(BaseModel):
    phases: PhaseDelta


class _BasedVersion(Version):
    base: str
    phases: PhaseDelta  # type: ignore[assignment]


def file_name(version: Version | Revision) -> str:
    """With its time, since a store that was emptied for good counts from 1 again."""
    return f"{version.version:08d}-{version.time_ms}.json"


def number_of(name: str) -> int:
    return int(name.partition("-")[0])


class ConfigVersions:
    """The part of `Archive` that keeps config versions."""

    storage: Storage
    _last_read: _Bases | None = None

    def latest_version(self) -> Version | None:
        """Reads only the files that the last call did not."""
        for name in _lineage(self.version_files())[-1:]:
            version, self._last_read = self._read_version(name, self._last_read or {})
            return version
        return None

    def history(self) -> Iterator[Version]:
        """The versions that led to the latest, oldest first."""
        bases: _Bases = {}
        for name in _lineage(self.version_files()):
            version, bases = self._read_version(name, bases)
            yield version

    def version_files(self) -> set[str]:
        names = (entry.base_name for entry in self.storage.list("config"))
        return set(filter(_VERSION_FILE.fullmatch, names))

    def read_version(self, name: str) -> Version:
        """Reads each of its files afresh. Raises ValueError if one is damaged."""
        return self._read_version(name, {})[0]

    def write_versions(self, history: Iterable[Version]) -> None:
        """Those that are not here yet. `history` is oldest first."""
        kept, bases = self.version_files(), dict[int, Version]()
        for version in history:
            if file_name(version) not in kept:
                self.write_version(version, bases.get(base_number(version.version)))
            bases = {number: base for number, base in bases.items() if number % SPAN == 0}
            bases[version.version] = version

    def write_version(self, version: Version, base: Version | None) -> None:
        """`base` must be here already."""
        stored = version
        if base and version.format >= FIRST_FORMAT:
            delta = PhaseDelta.between(base.phases, version.phases)
            stored = _BasedVersion(**_fields(version) | {"base": file_name(base), "phases": delta})
        self.storage.write(f"config/{file_name(version)}", stored.model_dump_json().encode())

    def _read_version(self, name: str, known: _Bases) -> tuple[Version, _Bases]:
        data, base = self._read_file(name)
        if base is None:
            version = Version.model_validate_json(data)
            return version, {name: version.phases}
        stored, bases = _BasedVersion.model_validate_json(data), self._read_bases(base, known)
        version = Version(**_fields(stored) | {"phases": stored.phases.applied_to(bases[base])})
        return version, bases | {name: version.phases}

    def _read_bases(self, name: str, known: _Bases) -> _Bases:
        deltas: list[tuple[str, PhaseDelta]] = []
        while name not in known:
            data, base = self._read_file(name)
            if base is None:
                known = {name: Version.model_validate_json(data).phases}
            else:
                deltas.append((name, _Delta.model_validate_json(data).phases))
                name = base
        bases = {each: phases for each, phases in known.items() if each <= name}
        phases = bases[name]
        for each, delta in reversed(deltas):
            bases[each] = phases = delta.applied_to(phases)
        return bases

    def _read_file(self, name: str) -> tuple[bytes, str | None]:
        """Its bytes, and the name of its base."""
        header = _Header.model_validate_json(data := self.storage.read(f"config/{name}"))
        require_format(f"The archive's config/{name}", header.format, FORMAT)
        base = header.base
        if base is not None and not (_VERSION_FILE.fullmatch(base) and number_of(base) < number_of(name)):
            raise ValueError(f"The archive's config/{name} is damaged: its base is not an earlier version.")
        return data, base


def _fields(version: Version) -> dict[str, Any]:
    return {name: getattr(version, name) for name in Version.model_fields}


def _lineage(names: Iterable[str]) -> list[str]:
    """Oldest first. Of two with one number, take the later one that predates the next version."""
    found = (_VERSION_FILE.fullmatch(name) for name in names)
    lineage: list[tuple[int, int, str]] = []
    for each in sorted(((int(m[1]), int(m[2]), m[0]) for m in found if m), reverse=True):
        if not lineage or (each[0] < lineage[-1][0] and each[1] <= lineage[-1][1]):
            lineage.append(each)
    return [name for _, _, name in reversed(lineage)]
