"""Finding the erasures that a restore must apply: in an archive, a backup, or a server's pending requests."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import orjson

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.history.backup_files import BackupFiles, Index, all_erasures
from evenhand_service.history.installation import Installation
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import Erasure
from evenhand_service.results.lasting_notes import LastingNotes
from evenhand_service.runtime.settings import Settings


class KnownErasure(NamedTuple):
    id: str
    keys: Ints
    requested_ms: int

    @classmethod
    def of(cls, erasure: Erasure, keys: Ints) -> Self:
        return cls(erasure.id, keys, erasure.until_ms)


def of_installation(installation: Installation) -> list[KnownErasure]:
    # The requests are read first, since one that is finished meanwhile is then in the manifest.
    pending = of_requests(installation.server.notes())
    return [*_of_archive(installation.archive), *pending]


def of_place(location: str, settings: Settings, namespace: str) -> list[KnownErasure]:
    """`location` is a backup's, an archive's, or an embedded server's data directory."""
    backup = BackupFiles(location)
    if index := backup.index():
        held = [
            KnownErasure.of(each, read_keys(backup, index, each)) for each in all_erasures(index.manifest)
        ]
        return [*held, *of_requests(index.notes)]
    for place in (location,) if "://" in location else (location, str(Path(location, "archive"))):
        archive = Archive(settings.model_copy(update={"archive": place, "namespace": namespace}))
        if archive.partitions():
            return _of_archive(archive)
    raise InvalidInput(
        f"--erasures-from is {backup.location}, which holds neither a complete backup nor an archive of the "
        f"namespace {namespace}."
    )


def of_requests(notes: LastingNotes) -> list[KnownErasure]:
    return [KnownErasure(each.id, np.unique(each.keys), each.requested_ms) for each in notes.erasure_requests]


def read_keys(backup: BackupFiles, index: Index, erasure: Erasure) -> Ints:
    return np.array(orjson.loads(backup.read(index.erased_keys[erasure.id])), np.int64)


def _of_archive(archive: Archive) -> list[KnownErasure]:
    return [KnownErasure.of(each, archive.erased_keys(each)) for each in all_erasures(archive.manifest())]
