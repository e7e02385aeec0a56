"""`evenhand backup`: a consistent copy of a live archive, and of the store's lasting notes."""

import gzip
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import orjson

from evenhand.errors import InvalidInput
from evenhand_service.history.backup_files import (
    INDEX,
    BackupFiles,
    Content,
    Index,
    all_erasures,
    dated_files,
    in_parallel,
)
from evenhand_service.history.installation import Installation, Show
from evenhand_service.history.location import TOKEN_FILE
from evenhand_service.history.staging import Staging
from evenhand_service.pipeline.archive.dated import at_either_name
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import DatedFile, Manifest
from evenhand_service.pipeline.archive.parquet import Contents, DamagedFile
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.disk import Claim

_NOT_LOOSE = (
    *("archive.json", TOKEN_FILE, f"{Staging.ROOT}/"),
    *("manifests/", "replaced/", "events/date=", "repeats/", "erasures/", "predictions/"),
)
"""What is copied by way of the manifest, or matters only to running processes. All else is copied."""


@dataclass(frozen=True)
class BackedUp:
    begun_ms: int
    files: int
    size_bytes: int
    copied_files: int
    copied_bytes: int
    damaged_files: list[str]
    """The archive's damaged files of which no earlier backup here had a sound copy."""
    repairable_files: list[str]
    """Those of which one had."""


def back_up(
    installation: Installation, target: BackupFiles, wait_s: float, show: Show, *, verify: bool = False
) -> BackedUp:
    """With `verify`, an earlier backup's files are read again even if they seem unchanged."""
    begun_ms, root = now_ms(), installation.archive.storage.uri("")
    if target.storage.uri("").startswith(root):
        raise InvalidInput(f"{target.location} is inside the archive. Give a place outside {root}.")
    with _locked(target):
        earlier = None
        with suppress(DamagedFile):
            earlier = target.index()
        installation.catch_up(wait_s, show)
        if earlier:
            _require_same_service(installation, earlier, target)
        notes = installation.server.notes()
        copier = _Copier(installation.archive, target, earlier, verify, show)
        manifest, files = copier.copy_archive()
        keys = {
            erasure.id: copier.keep(
                "keys.json", orjson.dumps(installation.archive.erased_keys(erasure).tolist())
            )
            for erasure in all_erasures(manifest)
        }
        index = Index(
            namespace=installation.settings.namespace,
            cluster=installation.cluster,
            partitions=installation.partitions,
            begun_ms=begun_ms,
            manifest=manifest,
            files=files,
            erased_keys=keys,
            notes=notes,
        )
        _complete(target, index)
    contents, held = index.contents(), index.archive_files()
    damaged = copier.damaged & {*copier.loose, *(file.name for file in dated_files(manifest))}
    return BackedUp(
        begun_ms,
        len(contents),
        sum(content.size_bytes for content in contents),
        len(copier.copied),
        sum(content.size_bytes for content in copier.copied),
        sorted(damaged - held.keys()),
        sorted(damaged & held.keys()),
    )


def is_sound(name: str, data: bytes) -> bool:
    """Checks a file that the manifest does not list, as far as its format allows."""
    try:
        if name.endswith(".parquet"):
            deque(Contents(name, data).tables(coded=True), maxlen=0)
        elif name.endswith(".gz"):
            gzip.decompress(data)
        elif name.endswith(".json"):
            orjson.loads(data)
    except (DamagedFile, gzip.BadGzipFile, EOFError, zlib.error, orjson.JSONDecodeError):
        return False
    return True


class _Copier:
    def __init__(
        self, archive: Archive, target: BackupFiles, earlier: Index | None, verify: bool, show: Show
    ) -> None:
        self._archive, self._target, self._show = archive, target, show
        self._earlier_files = earlier.files if earlier else {}
        self._present = {entry.name: entry for entry in target.storage.list("files")}
        verified_ns = earlier.verified_ns if earlier and not verify else {}
        self._sound = {
            name for name, entry in self._present.items() if verified_ns.get(name) == entry.mtime_ns
        }
        self.copied: set[Content] = set()
        self.damaged: set[str] = set()
        self.loose: list[str] = []

    def copy_archive(self) -> tuple[Manifest, dict[str, Content]]:
        """Each round copies only what the last did not, so the last is short, however large the archive.

        The manifest that counts is read after the inbox, and so lists whatever left the inbox meanwhile.
        """
        while True:
            self._copy_dated(self._archive.manifest())
            before = self._archive.manifest()
            files = self._copy_loose()
            after = self._archive.manifest()
            # An erasure rewrites loose files too, and a trim relies on the results stored before it.
            if _deletions(before) == _deletions(after) and self._copy_dated(after):
                return self._as_held(after, files)

    def keep(self, name: str, data: bytes) -> Content:
        if not self._holds(content := Content.of(name, data)):
            self._write(content, data)
        return content

    def _copy_dated(self, manifest: Manifest) -> bool:
        """False if a file was replaced before it was copied. The newest go first."""
        files = sorted(dated_files(manifest), key=lambda file: -file.last_ms)
        found = list(in_parallel(self._copy_listed, files, partial(self._show, "Copying events")))
        absent = {file.name for file, there in zip(files, found, strict=True) if not there}
        missing = absent & {file.name for file in dated_files(self._archive.manifest())}
        self.damaged |= missing
        return absent == missing

    def _copy_listed(self, file: DatedFile) -> bool:
        if file.damaged:
            self.damaged.add(file.name)
        if not self._holds(content := Content.listed(file)):
            try:
                data = at_either_name(file.name, self._archive.storage.read)
            except FileNotFoundError:
                return False
            if Content.of(file.name, data) == content:
                self._write(content, data)
            else:
                self.damaged.add(file.name)
        return True

    def _copy_loose(self) -> dict[str, Content]:
        names = (entry.name for entry in self._archive.storage.list(recursive=True))
        self.loose = [
            name for name in names if not name.startswith(_NOT_LOOSE) and not name.endswith(".partial")
        ]
        found = in_parallel(self._copy_unlisted, self.loose, partial(self._show, "Copying other files"))
        return {name: content for name, content in zip(self.loose, found, strict=True) if content}

    def _copy_unlisted(self, name: str) -> Content | None:
        try:
            data = self._archive.storage.read(name)
        except FileNotFoundError:
            return None
        if self._holds(content := Content.of(name, data)):
            return content
        if is_sound(name, data):
            self._write(content, data)
            return content
        self.damaged.add(name)
        earlier = self._earlier_files.get(name)
        return earlier if earlier and self._holds(earlier) else None

    def _as_held(self, manifest: Manifest, files: dict[str, Content]) -> tuple[Manifest, dict[str, Content]]:
        """Marks as damaged what the backup lacks.

        A file that is marked already stays so, even with a sound copy, since erasures have passed it by.
        """

        def marked(file: DatedFile) -> DatedFile:
            return file if self._holds(Content.listed(file)) else file.model_copy(update={"damaged": True})

        sound_copies = {
            file.name: content
            for file in dated_files(manifest)
            if file.damaged and self._holds(content := Content.listed(file))
        }
        listed = {
            "files": tuple(map(marked, manifest.files)),
            "repeats": tuple(map(marked, manifest.repeats)),
        }
        return manifest.model_copy(update=listed), files | sound_copies

    def _holds(self, content: Content) -> bool:
        if (
            content.name not in self._sound
            and content.name in self._present
            and self._target.is_sound(content)
        ):
            self._sound.add(content.name)
        return content.name in self._sound

    def _write(self, content: Content, data: bytes) -> None:
        self._target.storage.write(content.name, data)
        self._sound.add(content.name)
        self.copied.add(content)


def _deletions(manifest: Manifest) -> object:
    return manifest.erasures, manifest.unfinished_erasures, manifest.trimmed_before_ms


def _complete(target: BackupFiles, index: Index) -> None:
    """Write the index, and only then delete what the earlier backup alone needed."""
    present = {entry.name: entry for entry in target.storage.list(recursive=True)}
    needed = {content.name: content for content in index.contents()}
    for name, content in needed.items():
        if name not in present or present[name].size_bytes != content.size_bytes:
            raise InvalidInput(
                f"{target.storage.uri(name)} changed during the backup, so the earlier backup stands. "
                "Run one backup at a time to this place."
            )
    verified_ns = {name: present[name].mtime_ns for name in needed}
    target.write_index(index.model_copy(update={"verified_ns": verified_ns}))
    for name in present.keys() - needed.keys():
        if not name.startswith(INDEX):
            target.storage.delete(name)


def _require_same_service(installation: Installation, earlier: Index, target: BackupFiles) -> None:
    """Otherwise an emptied server's nightly backup would replace the one that it needs."""
    if earlier.first_version:
        same = earlier.first_version.removeprefix("config/") in installation.archive.version_files()
    else:
        same = set(earlier.manifest.imports) <= set(installation.archive.manifest().imports)
    if not same:
        raise InvalidInput(
            f"{target.location} holds a backup of another service, with the namespace {earlier.namespace}: "
            "this archive does not continue its history. Give another place, or delete that backup."
        )


@contextmanager
def _locked(target: BackupFiles) -> Iterator[None]:
    """S3 has no locks. There, `_complete` notices what another backup has deleted."""
    if not target.storage.is_local:
        yield
        return
    (root := Path(target.storage.root)).mkdir(parents=True, exist_ok=True)
    if (claim := Claim.attempt(root)) is None:
        raise InvalidInput(f"Another backup to {target.location} is under way. Wait for it.")
    try:
        yield
    finally:
        claim.release()
