"""Rebuilds a partition by replaying the archive, with one file in memory at a time."""

import logging
from collections.abc import Callable
from itertools import pairwise

from evenhand_service.pipeline.archive.files import Archive, EventFile, VanishedFile, chain
from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.consumer.feed import Feed
from evenhand_service.pipeline.consumer.partition import Partition

log = logging.getLogger(__name__)


def rebuild(partition: Partition, archive: Archive, feed: Feed, pace: Callable[[], None]) -> None:
    """Replay the files in order, asking the feed for what lies between them. `pace` runs between steps."""
    while files := _remaining(partition, archive):
        for file in files:
            pace()
            try:
                with archive.reading(file) as contents:
                    if file.start > partition.position:
                        for _ in feed.refill(partition, file, contents.cursor):
                            pace()
                        partition.flush()
                        partition.skip_to(file.start, contents.cursor.opened_ms)
                    partition.replay(file, contents)
            except VanishedFile:
                break
            except DamagedFile as error:
                log.error("%s. It has been set aside", error)
                break


def _remaining(partition: Partition, archive: Archive) -> list[EventFile]:
    def listing() -> list[EventFile]:
        return chain(archive.files(partition.number), partition.position)

    files = listing()
    done = EventFile(partition.number, 0, partition.position)
    # A listing made during a compaction can miss both the merged file and its parts.
    return listing() if any(b.start > a.end for a, b in pairwise([done, *files])) else files
