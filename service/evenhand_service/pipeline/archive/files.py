"""The archive's files, on a disk or in S3. Each appears whole or not at all, and never changes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive import dated
from evenhand_service.pipeline.archive.config_versions import ConfigVersions
from evenhand_service.pipeline.archive.inbox import EventFile, Inbox, VanishedFile, chain
from evenhand_service.pipeline.archive.local_copies import Held, LocalCopies
from evenhand_service.pipeline.archive.manifest import FORMAT, DatedFile, Erasure, Manifest
from evenhand_service.pipeline.archive.manifest_files import Manifests
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.sealed import read_sealed, write_sealed
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.runtime.settings import Settings

__all__ = ["Archive", "EventFile", "VanishedFile", "chain"]


class Archive(Inbox, ConfigVersions):
    """Every method blocks, and raises OSError when the storage fails."""

    def __init__(self, settings: Settings) -> None:
        self.storage = Storage(settings.archive_location, settings.namespace)
        self.manifests = Manifests(self.storage)
        self.copies = LocalCopies(self.storage, settings.data_dir)
        self._erased_keys: dict[str, Ints] = {}

    def manifest(self) -> Manifest:
        """The same object for as long as it is current. Raises DamagedFile rather than guess."""
        manifest = self.manifests.latest()
        self.copies.follow(manifest)
        return manifest

    def position(self, partition: int) -> int:
        """How far the archive holds the partition's log, or knows it to be lost."""
        # In this order, since compaction commits before it deletes.
        ends = [each.end for each in self.files(partition)] + [
            gap.end for gap in self.declared_gaps(partition)
        ]
        return max([self.manifest().compacted(partition).position, *ends])

    def read_dated(
        self, file: DatedFile, columns: Sequence[str] | None = None, *, coded: bool = False
    ) -> Iterator[pa.Table]:
        """A row group at a time, once the checksum is verified. Raises VanishedFile or DamagedFile."""
        try:
            source = dated.at_either_name(file.name, self.storage.open)
        except FileNotFoundError:
            raise self._absence(file) from None
        with source:
            dated.verify(source, file, self.storage.uri(file.name))
            yield from dated.row_groups(source, columns, coded=coded)

    def locate(self, files: Iterable[DatedFile], held: Held) -> dict[str, str]:
        """The paths of verified copies in `held`, by name. Raises VanishedFile or DamagedFile."""
        paths = {}
        for file in files:
            try:
                paths[file.name] = held.add(file)
            except FileNotFoundError:
                raise self._absence(file) from None
        return paths

    def _absence(self, file: DatedFile) -> VanishedFile | DamagedFile:
        """Why a file was not found."""
        manifest = self.manifest()
        if all(file.name != listed.name for listed in (*manifest.files, *manifest.repeats)):
            return VanishedFile(f"The archive file {file.name} has been replaced. Try again.")
        self.copies.damaged.add(file.name)
        return DamagedFile(f"The archive file {self.storage.uri(file.name)} is missing")

    def erased_keys(self, erasure: Erasure) -> Ints:
        """Sorted."""
        if erasure.id not in self._erased_keys:
            try:
                keys = json.loads(read_sealed(self.storage, _keys_name(erasure)))
            except FileNotFoundError:
                name = self.storage.uri(_keys_name(erasure))
                raise DamagedFile(f"The archive file {name} is missing") from None
            self._erased_keys[erasure.id] = np.array(keys, np.int64)
        return self._erased_keys[erasure.id]

    def write_erased_keys(self, erasure: Erasure, keys: Ints) -> None:
        write_sealed(self.storage, _keys_name(erasure), json.dumps(np.unique(keys).tolist()).encode())

    def pin(self, partitions: int) -> None:
        """Record the partition count, and refuse another: a unit's records would lie in two partitions.

        It also raises the archive's format, which keeps out the consumers that know no manifest.
        """
        marker = self._marker()
        if marker is None or (marker["format"] < FORMAT and marker["partitions"] == partitions):
            marker = {"format": FORMAT, "partitions": partitions}
            self.storage.write("archive.json", json.dumps(marker).encode())
        if (pinned := self.partitions()) != partitions:
            raise InvalidInput(
                f"The archive {self.storage.root} has {pinned} partitions, but the store has "
                f"{partitions}. Give --archive the archive that belongs to this store."
            )

    def partitions(self) -> int | None:
        """None until a consumer has used the archive."""
        return int(marker["partitions"]) if (marker := self._marker()) else None

    def _marker(self) -> dict[str, int] | None:
        if not any(entry.name == "archive.json" for entry in self.storage.list()):
            return None
        marker: dict[str, int] = json.loads(self.storage.read("archive.json"))
        require_format(f"The archive {self.storage.root}", marker["format"], FORMAT)
        if marker.get("restoring"):
            raise InvalidInput(
                f"The archive {self.storage.root} is half restored. Run `evenhand restore` again."
            )
        return marker


def _keys_name(erasure: Erasure) -> str:
    return f"erasures/{quote(erasure.id, safe='')}.json"
