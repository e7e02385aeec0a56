"""`evenhand restore`: making an archive and a store from a backup, less what has been erased since."""

import json
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evenhand.errors import InvalidInput
from evenhand_service.history.backup_files import BackupFiles, Index, all_erasures, in_parallel
from evenhand_service.history.catch_up import POLL_S
from evenhand_service.history.erasure_sources import KnownErasure, of_requests, read_keys
from evenhand_service.history.installation import Show
from evenhand_service.history.repair import take_back
from evenhand_service.pipeline.archive.config_versions import file_name
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import FORMAT
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.partition_status import statuses
from evenhand_service.state.stores import Store, open_store

_MARKER = "archive.json"
_UNFINISHED = json.dumps({"format": FORMAT, "partitions": 0, "restoring": True}).encode()
"""No consumer takes an archive with this marker, so nothing is counted from half of one."""
_NOT_DATA = ("serve.lock", "admin-token")
_ACTIVE_MS = 10_000
"""A running consumer publishes more often than this."""


@dataclass(frozen=True)
class Restored:
    backup_begun_ms: int
    files: int
    size_bytes: int
    erasures_applied: int
    """Those that the backup predates."""
    records_erased: int


class _Unfinished(Archive):
    def __init__(self, settings: Settings, partitions: int) -> None:
        super().__init__(settings)
        self._partitions = partitions

    def partitions(self) -> int:
        return self._partitions


def read_index(backup: BackupFiles) -> Index:
    try:
        if index := backup.index():
            return index
    except DamagedFile as error:
        raise InvalidInput(f"The backup in {backup.location} cannot be used. {error}.") from None
    raise InvalidInput(
        f"There is no complete backup in {backup.location}. Give the DIR of `evenhand backup`."
    )


def restore(
    backup: BackupFiles, index: Index, settings: Settings, later: Iterable[KnownErasure], show: Show
) -> Restored:
    """The caller holds the data directory's lock. Killed at any point, this can be run again."""
    archive = _Unfinished(settings, index.partitions)
    if not (resuming := _is_unfinished(archive)):
        _require_empty(archive, backup, settings)
    _verify(backup, index, show)
    with _opening(settings, index) as (store, config_sync):
        if settings.cluster:
            _require_idle(store, config_sync, index)
        archive.storage.write(_MARKER, _UNFINISHED)
        for entry in archive.storage.list(recursive=True) if resuming else ():
            if entry.name != _MARKER:
                archive.storage.delete(entry.name)
        # The config goes first, so that a server that is started too early at least gives the right arms.
        names = index.archive_files().keys()
        config = {name for name in names if name.startswith("config/")}
        _copy(backup, index, config, archive, partial(show, "Restoring the config"))
        _restore_store(index, archive, store, config_sync)
    _copy(backup, index, names - config, archive, partial(show, "Restoring files"))
    for erasure in all_erasures(index.manifest):
        archive.write_erased_keys(erasure, read_keys(backup, index, erasure))
    archive.manifests.write(index.manifest)
    take_back(archive, index.files)
    applied = _erase(archive, index, backup, later, show)
    archive.storage.write(_MARKER, json.dumps({"format": FORMAT, "partitions": index.partitions}).encode())
    contents = index.contents()
    return Restored(
        index.begun_ms, len(contents), sum(each.size_bytes for each in contents), len(applied), sum(applied)
    )


def _is_unfinished(archive: Archive) -> bool:
    try:
        return archive.storage.read(_MARKER) == _UNFINISHED
    except FileNotFoundError:
        return False


def _require_empty(archive: Archive, backup: BackupFiles, settings: Settings) -> None:
    if any(not entry.name.endswith(".partial") for entry in archive.storage.list(recursive=True)):
        raise InvalidInput(
            f"The archive {archive.storage.root} is not empty. Restore to a new place, or give --repair to "
            "put back only its damaged files."
        )
    for path in () if settings.cluster else settings.data_dir.rglob("*"):
        ours = path.absolute().is_relative_to(backup.storage.root) or path.suffix == ".partial"
        if path.is_file() and path.name not in _NOT_DATA and not ours:
            raise InvalidInput(
                f"The data directory {settings.data_dir} is not empty: it holds "
                f"{path.relative_to(settings.data_dir)}. Give a new --data-dir."
            )


def _verify(backup: BackupFiles, index: Index, show: Show) -> None:
    contents = sorted(index.contents(), key=lambda content: content.name)
    sound = list(in_parallel(backup.is_sound, contents, partial(show, "Verifying the backup")))
    if bad := [content for content, is_sound in zip(contents, sound, strict=True) if not is_sound]:
        names = {content: name for name, content in index.archive_files().items()}
        more = f", as are {len(bad) - 1:,} more" if bad[1:] else ""
        raise InvalidInput(
            f"Nothing was restored: {backup.storage.uri(bad[0].name)}, the copy of "
            f"{names.get(bad[0], 'the keys of an erasure')}, is damaged or missing{more}. Use another backup."
        )


@contextmanager
def _opening(settings: Settings, index: Index) -> Iterator[tuple[Store, ConfigSync]]:
    """A cluster's nodes have data directories of their own, so this one's cache of the config is not kept."""
    with tempfile.TemporaryDirectory(prefix="evenhand-") as unused:
        data_dir = Path(unused) if settings.cluster else settings.data_dir
        settings = settings.model_copy(update={"partitions": index.partitions, "data_dir": data_dir})
        with closing(open_store(settings)) as store:
            yield store, ConfigSync(settings, store)


def _require_idle(store: Store, config_sync: ConfigSync, index: Index) -> None:
    """Redis may have outlived the archive, but must be this service's, with no consumer running."""
    other = config_sync.refresh() and f"config/{file_name(config_sync.version(1))}" != index.first_version
    if other or config_sync.partitions() != index.partitions:
        raise InvalidInput("Redis holds another service under this namespace. Give a new --namespace.")
    before = statuses(store, index.partitions)
    # A consumer that is behind does not advance its time, so it is watched for the whole span.
    latest_ms = max((now_ms() if each.lag else each.as_of_ms or 0 for each in before if each), default=0)
    while now_ms() < latest_ms + _ACTIVE_MS:
        time.sleep(POLL_S)
        if statuses(store, index.partitions) != before:
            raise InvalidInput("This namespace is in use. Stop its consumers, and run this again.")


def _copy(
    backup: BackupFiles, index: Index, names: Iterable[str], archive: Archive, show: Callable[[float], None]
) -> None:
    contents = index.archive_files()

    def copy(name: str) -> None:
        archive.storage.write(name, backup.read(contents[name]))

    deque(in_parallel(copy, sorted(names), show), maxlen=0)


def _restore_store(index: Index, archive: Archive, store: Store, config_sync: ConfigSync) -> None:
    config_sync.partitions()
    latest, current = archive.latest_version(), config_sync.refresh()
    if latest and (current is None or current.version < latest.version):
        config_sync.recover(archive.history())
    index.notes.restore(store)


def _erase(
    archive: Archive, index: Index, backup: BackupFiles, later: Iterable[KnownErasure], show: Show
) -> list[int]:
    """Returns how many records each erasure removed. Those that were under way are finished too."""
    halted = [
        KnownErasure.of(each, read_keys(backup, index, each)) for each in index.manifest.unfinished_erasures
    ]
    done = {erasure.id for erasure in index.manifest.erasures}
    due = {each.id: each for each in (*halted, *later, *of_requests(index.notes)) if each.id not in done}
    if not due:
        return []
    writer, removed = ArchiveWriter(archive), []
    for number, erasure in enumerate(due.values()):
        show("Applying erasures", number / len(due))
        removed.append(writer.erase(erasure.id, erasure.keys, erasure.requested_ms).records)
    return removed
