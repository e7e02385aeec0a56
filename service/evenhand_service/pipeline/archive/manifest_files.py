"""The stored manifests. Each is named by its writer's epoch and a sequence number, and the highest counts."""

import re

from pydantic import BaseModel

from evenhand_service.pipeline.archive.manifest import FORMAT, Manifest
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.sealed import read_sealed, write_sealed
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.runtime.format_versions import require_format

STAMP = r"\d{8}-[0-9a-f]{8}-\d{10}"
"""An epoch's number, its random suffix, and a sequence number. Stamps are ordered as text."""
FIRST_STAMP = "00000000-00000000-0000000000"
_MANIFEST = re.compile(rf"manifests/({STAMP})\.json(\.copy)?")
_ATTEMPTS = 10
_EMPTY = Manifest()


class _Versioned(BaseModel):
    format: int


def manifest_name(stamp: str) -> str:
    return f"manifests/{stamp}.json"


class Manifests:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._known = "", _EMPTY

    def latest(self) -> Manifest:
        # A listing made during a commit can name a manifest that is then deleted, or can miss both.
        for _ in range(_ATTEMPTS):
            found = (_MANIFEST.fullmatch(entry.name) for entry in self._storage.list("manifests"))
            if stamp := max((match[1] for match in found if match), default=""):
                try:
                    return self._read(stamp)
                except FileNotFoundError:
                    continue
            # A writer's first manifest precedes its first file.
            if not any(name.startswith("date=") for name in self._storage.directories("events")):
                return _EMPTY
        raise DamagedFile(
            f"The archive {self._storage.root} has compacted files, but its manifest is missing"
        )

    def write(self, manifest: Manifest, stamp: str = FIRST_STAMP) -> None:
        """Without a stamp, it begins a copy of an archive."""
        write_sealed(self._storage, manifest_name(stamp), manifest.model_dump_json().encode())
        self._known = stamp, manifest

    def _read(self, stamp: str) -> Manifest:
        known_stamp, manifest = self._known
        if stamp != known_stamp:
            content = read_sealed(self._storage, manifest_name(stamp))
            found = _Versioned.model_validate_json(content).format
            require_format(f"The archive {self._storage.root}", found, FORMAT)
            manifest = Manifest.model_validate_json(content)
            self._known = stamp, manifest
        return manifest
