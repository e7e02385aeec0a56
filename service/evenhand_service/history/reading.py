"""Opening the archive for a command. It only reads, so consumers may keep running."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from evenhand.errors import InvalidInput
from evenhand.versions.model import Version
from evenhand_service.history.catch_up import catch_up, count_partitions
from evenhand_service.history.cohorts import NEVER
from evenhand_service.history.engine import Engine, open_engine
from evenhand_service.pipeline.archive.files import Archive, VanishedFile
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot
from evenhand_service.runtime.settings import Settings


class Reading(NamedTuple):
    engine: Engine
    snapshot: Snapshot
    version: Version


@contextmanager
def read_archive(settings: Settings, wait_s: float, progress: Callable[[float], None]) -> Iterator[Reading]:
    """With a `wait_s` above zero, it first waits for every event that has been acknowledged."""
    archive = Archive(settings)
    partitions = count_partitions(settings, archive, wait_s)
    if wait_s:
        catch_up(settings, archive, partitions, wait_s)
    if (version := archive.latest_version()) is None:
        raise InvalidInput("The archive has no config yet, and so no events. Apply one, and send some.")
    try:
        with open_engine(settings, Path(tempfile.gettempdir())) as engine:
            yield Reading(engine, _WithProgress(archive, progress), version)
    except DamagedFile as error:
        raise InvalidInput(f"{error}. Restore it, or let the server find it and count it as lost.") from None
    except VanishedFile:
        raise InvalidInput("An erasure changed the archive while it was being read. Try again.") from None


class _WithProgress(Snapshot):
    def __init__(self, archive: Archive, progress: Callable[[float], None]) -> None:
        super().__init__(archive)
        self._progress = progress

    def shards(self, since_ms: int = 0, until_ms: int = NEVER) -> Iterator[Shard]:
        done, files = 0, sum(file.overlaps(since_ms, until_ms) for file in self.manifest.files)
        for shard in super().shards(since_ms, until_ms):
            yield shard
            done += len(shard.paths)
            self._progress(done / max(files, 1))
