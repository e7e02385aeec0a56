"""The writer's side of an import: adding staged rows to the archive, and keeping erased units out of them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress

import pyarrow as pa

from evenhand_service.history.staging import DamagedStaging, Marker, Outcome, Staging, stagings, sweep
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.manifest import Import
from evenhand_service.pipeline.archive.writer import ArchiveWriter, Fenced

log = logging.getLogger(__name__)


def apply_staged(writer: ArchiveWriter, archive: Archive) -> list[Import]:
    """Import whatever is wholly staged, oldest first, and sweep what was abandoned. Returns the imports."""
    entries = archive.storage.list(Staging.ROOT, recursive=True)
    sweep(archive, entries)
    applied = [apply(writer, staging) for staging in stagings(archive, entries)]
    return [each for each in applied if each]


def erase_staged(archive: Archive) -> None:
    """Remove the rows of erased units from every staging, complete or not, before an erasure is done."""
    for staging in stagings(archive, archive.storage.list(Staging.ROOT, recursive=True)):
        staging.delete_partial_files()
        staging.apply_erasures()


def apply(
    writer: ArchiveWriter, staging: Staging, show: Callable[[float], None] = lambda _: None
) -> Import | None:
    """Safe under kill -9: the staged files go only after the outcome is written."""
    staging.apply_erasures()
    if (marker := staging.marker()) is None:
        return None
    added = None
    if not staging.outcome().finished:
        try:
            added, rows = _add(writer, staging, marker, show)
        except (Fenced, OSError) as error:
            with suppress(OSError):
                staging.report(Outcome(error=str(error)))
            raise
        except Exception as error:
            # Trying again would fail in the same way, and keep every later import waiting.
            log.exception("The import %s failed", staging.id)
            staging.report(Outcome(finished=True, error=str(error) or type(error).__name__))
        else:
            log.info("The import %s added %d events", staging.id, added.records)
            staging.report(Outcome(finished=True, rows=rows, new=added.records))
    staging.remove()
    return added


def _add(
    writer: ArchiveWriter, staging: Staging, marker: Marker, show: Callable[[float], None]
) -> tuple[Import, int]:
    files = staging.files()
    if len(files) != marker.files:
        raise DamagedStaging(f"Only {len(files):,} of its {marker.files:,} staged files are in the archive.")
    rows, read = sum(file.rows for file in files), 0

    def tables(partition: int) -> Iterator[pa.Table]:
        nonlocal read
        staging.report(Outcome(share_done=read / max(1, rows)))
        for file in files:
            if file.partition == partition:
                yield staging.read(file)
                read += file.rows
                show(read / max(1, rows))

    partitions = sorted({file.partition for file in files})
    return writer.add_import(staging.id, {partition: tables(partition) for partition in partitions}), rows
