"""`evenhand restore --repair`: putting back an archive's damaged or missing files from a backup."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from evenhand.errors import InvalidInput
from evenhand_service.history.backup import is_sound
from evenhand_service.history.backup_files import (
    BackupFiles,
    Content,
    Index,
    all_erasures,
    dated_files,
    in_parallel,
)
from evenhand_service.history.catch_up import POLL_S
from evenhand_service.history.erasure_sources import read_keys
from evenhand_service.history.installation import Installation, Show
from evenhand_service.pipeline.archive import parquet
from evenhand_service.pipeline.archive.backlog import allowed, put_back
from evenhand_service.pipeline.archive.files import Archive, EventFile
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.manifest import DatedFile
from evenhand_service.pipeline.archive.parquet import Contents, DamagedFile
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.tombstones import Tombstones
from evenhand_service.pipeline.archive.writer import ArchiveWriter

_INBOX_FILE = re.compile(r"(events|inbox)/partition=(\d+)/(\d+)-(\d+)\.parquet")
_TAKING_BACK_S = 60
_PERMANENT = ("config/", "results/")
"""Nothing deletes these files, so one that is absent has been lost."""


@dataclass
class Repairs:
    repaired: list[str] = field(default_factory=list)
    not_in_backup: list[str] = field(default_factory=list)
    """Damaged or missing files that were written after the backup, or whose copy there is damaged too."""


def repair(installation: Installation, backup: BackupFiles, index: Index, show: Show) -> Repairs:
    """Only what the archive needs now is written, so nothing that was erased or trimmed comes back."""
    archive, repairs = installation.archive, Repairs()
    versions = {f"config/{name}" for name in archive.version_files()}
    foreign = versions and index.first_version and versions.isdisjoint(index.files)
    if foreign or index.partitions != installation.partitions:
        raise InvalidInput(f"{backup.location} holds a backup of another service, so nothing was changed.")
    try:
        manifest = archive.manifest()
    except DamagedFile as error:
        raise InvalidInput(
            f"{error}. An older manifest cannot stand in for it: restore to a new place."
        ) from None

    def record(name: str, repaired: bool | None) -> None:
        if repaired is not None:
            (repairs.repaired if repaired else repairs.not_in_backup).append(name)

    for erasure in all_erasures(manifest):
        try:
            archive.erased_keys(erasure)
        except DamagedFile:
            if held := erasure.id in index.erased_keys:
                archive.write_erased_keys(erasure, read_keys(backup, index, erasure))
            record(f"the keys of erasure {erasure.id}", held)
    listed = dated_files(manifest)
    found = in_parallel(
        partial(_repair_listed, archive, backup), listed, partial(show, "Checking the archive")
    )
    for file, repaired in zip(listed, found, strict=True):
        record(file.name, repaired)
    for name, content in index.files.items():
        if match := _INBOX_FILE.fullmatch(name):
            inbox_file = EventFile(int(match[2]), int(match[3]), int(match[4]), legacy=match[1] == "events")
            record(name, _repair_inbox(archive, backup, inbox_file, content))
        elif name.startswith(_PERMANENT) and not _is_sound(archive, name):
            record(name, _put_back(archive, backup, name, content))
    if not installation.running:
        take_back(archive, repairs.repaired)
    deadline = time.monotonic() + _TAKING_BACK_S
    while _marked_damaged(archive, repairs.repaired) and time.monotonic() < deadline:
        show("Waiting for the server to take the files back", None)
        time.sleep(POLL_S)
    return repairs


def take_back(archive: Archive, names: Collection[str]) -> None:
    """Has files that are marked as damaged, and are sound again, rewritten without what was erased since."""
    if _marked_damaged(archive, names):
        writer = ArchiveWriter(archive)
        while writer.scrub() and _marked_damaged(archive, names):
            pass


def _marked_damaged(archive: Archive, names: Collection[str]) -> bool:
    return any(file.damaged and file.name in names for file in dated_files(archive.manifest()))


def _repair_listed(archive: Archive, backup: BackupFiles, file: DatedFile) -> bool | None:
    """None if there is nothing to repair."""

    def is_listed() -> bool:
        return any(each.name == file.name for each in dated_files(archive.manifest()))

    content = Content.listed(file)
    with suppress(FileNotFoundError):
        if Content.of(file.name, archive.storage.read(file.name)) == content:
            return None
    if not is_listed():
        return None
    repaired = _put_back(archive, backup, file.name, content)
    if not is_listed():  # It was replaced meanwhile, and may hold an erased unit.
        archive.storage.delete(file.name)
    return repaired


def _repair_inbox(archive: Archive, backup: BackupFiles, file: EventFile, content: Content) -> bool | None:
    covering = (
        each for each in archive.files(file.partition) if each.start <= file.start < file.end <= each.end
    )
    if any(_is_sound(archive, each.name) for each in covering):
        return None
    manifest = archive.manifest()
    compacted = manifest.compacted(file.partition)
    if file.end <= compacted.position and not put_back(compacted, [file]):
        return None
    try:
        contents, tombstones = Contents(file.name, backup.read(content)), Tombstones.of(archive, manifest)
    except DamagedFile:
        return False
    kept = (allowed(with_keys(table), tombstones, manifest.trimmed_before_ms) for table in contents.tables())
    archive.write(file, parquet.encode((table.select(SCHEMA.names) for table in kept), contents.cursor))
    return True


def _is_sound(archive: Archive, name: str) -> bool:
    try:
        return is_sound(name, archive.storage.read(name))
    except FileNotFoundError:
        return False


def _put_back(archive: Archive, backup: BackupFiles, name: str, content: Content) -> bool:
    try:
        archive.storage.write(name, backup.read(content))
    except DamagedFile:
        return False
    return True
