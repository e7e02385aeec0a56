"""Follows the archive's manifest, so that a consumer learns of imports, erasures and trimming."""

import time
from contextlib import suppress
from typing import NamedTuple

from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import Manifest
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.state.partition_status import MANIFEST_CHANGED, REPAIRS
from evenhand_service.state.stores import Store, StoreUnavailable

READ_EVERY_S = 5.0


class Archived(NamedTuple):
    """A manifest, with the units of its erasures."""

    manifest: Manifest
    erased_keys: list[Ints]
    tombstones: Tombstones

    @classmethod
    def read(cls, archive: Archive, earlier: "Archived | None" = None) -> "Archived":
        manifest = archive.manifest()
        if earlier and earlier.manifest.erasures == manifest.erasures:
            return earlier if earlier.manifest is manifest else earlier._replace(manifest=manifest)
        keys = [archive.erased_keys(erasure) for erasure in manifest.erasures]
        return cls(manifest, keys, Tombstones.of(archive, manifest))


class ManifestWatch:
    """One thread calls `step`, and any may read the attributes."""

    def __init__(self, archive: Archive, store: Store) -> None:
        self._archive, self._store = archive, store
        self._note: bytes | None = None
        self._due_s = 0.0
        self.latest: Archived | None = None
        self.repairs: dict[str, bytes] = {}

    def step(self) -> None:
        note = self._note
        # The monitor and the publisher already log an unavailable store.
        with suppress(StoreUnavailable):
            note, self.repairs = self._store.note(*MANIFEST_CHANGED), self._store.notes(REPAIRS)
        if note != self._note or time.monotonic() >= self._due_s:
            self.latest = Archived.read(self._archive, self.latest)
            self._note, self._due_s = note, time.monotonic() + READ_EVERY_S
