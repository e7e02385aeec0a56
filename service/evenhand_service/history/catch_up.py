"""Waiting until the archive, which normally lags by minutes, holds every event acknowledged so far."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from evenhand.errors import InvalidInput
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.runtime.disk import claimable
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.archive_location import ServerState, read_server_state, request_flush
from evenhand_service.state.stores import StoreUnavailable, open_store

POLL_S = 0.1
_STARTING_S = 20
_CONFIG_MS = 300
"""How long a consumer takes to learn of a new config."""
_BACKLOG_MS = 2500
"""How long a cluster's node takes to ship the events that it has acknowledged, or to report a backlog."""
AS_IS = "Or give --wait 0 to read the archive as it is."


def count_partitions(settings: Settings, archive: Archive, wait_s: float) -> int:
    """Waits briefly for the archive, in case the server has only just started."""
    expected = settings.cluster or settings.journal_root.is_dir()
    deadline = time.monotonic() + min(wait_s, _STARTING_S) * expected
    while (partitions := archive.partitions()) is None:
        if time.monotonic() >= deadline:
            raise InvalidInput(
                f"There is no archive for the namespace {settings.namespace} here. "
                "Give the server's --data-dir, or the consumers' --archive and --namespace."
            )
        time.sleep(POLL_S)
    return partitions


def catch_up(settings: Settings, archive: Archive, partitions: int, wait_s: float) -> None:
    if not settings.cluster:
        if not (journal := settings.journal_root).is_dir():
            raise InvalidInput(
                f"No server has used {settings.data_dir}, so what the archive lacks is unknown. "
                f"Give its --data-dir, or a cluster's --redis and --kafka. {AS_IS}"
            )
        # Journal sources are deleted once archived, so a server that stopped cleanly leaves none.
        if not any(claimable(journal)):
            return
    with closing(open_store(settings)) as store:
        state = partial(read_server_state, store, settings.namespace, settings.cluster, partitions)
        try:
            wait_until_archived(archive, state, partial(request_flush, store), wait_s)
        except StoreUnavailable as error:
            raise InvalidInput(f"{error} {AS_IS}") from None


def wait_until_archived(
    archive: Archive, state: Callable[[], ServerState], flush: Callable[[], object], wait_s: float
) -> None:
    """Until it holds every event that was acknowledged so far, and the latest config."""
    deadline = time.monotonic() + wait_s
    for awaited in _pending(archive, state, flush):
        if time.monotonic() > deadline:
            raise InvalidInput(
                f"After {wait_s:g} s {awaited}. Start the server, or see `evenhand status`. {AS_IS}"
            )
        time.sleep(POLL_S)


def _pending(
    archive: Archive, state: Callable[[], ServerState], flush: Callable[[], object]
) -> Iterator[str]:
    """Yields what is still awaited, until nothing is."""
    first = state()
    target_ms = first.now_ms + (_BACKLOG_MS if first.cluster else _CONFIG_MS)
    while ((found := state()).as_of_ms or 0) < target_ms:
        yield "the consumers have not read every acknowledged event"
    flush()
    partitions = list(filter(None, found.partitions))
    for number, partition in enumerate(partitions):
        while archive.position(number) < partition.position:
            state()
            yield f"the archive lacks the latest events of partition {number}: check --archive"
    newest = max(partition.version for partition in partitions)
    while (version := archive.latest_version()) is None or version.version < newest:
        yield f"the archive lacks version {newest} of the config"
