"""Waiting until the archive, which normally lags by minutes, holds every event acknowledged so far."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing

from evenhand.errors import InvalidInput
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.disk import claimable
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.loss_log import read_missing
from evenhand_service.state.partition_status import FLUSH_REQUEST, assess, statuses
from evenhand_service.state.stores import Store, StoreUnavailable, open_store

_POLL_S = 0.1
_STARTING_S = 20
_CONFIG_MS = 300
"""How long a consumer takes to learn of a new config."""
_BACKLOG_MS = 2500
"""How long a cluster's node takes to ship the events that it has acknowledged, or to report a backlog."""
_AS_IS = "Or give --wait 0 to read the archive as it is."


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
        time.sleep(_POLL_S)
    return partitions


def catch_up(settings: Settings, archive: Archive, partitions: int, wait_s: float) -> None:
    if not settings.cluster:
        if not (journal := settings.journal_root).is_dir():
            raise InvalidInput(
                f"No server has used {settings.data_dir}, so what the archive lacks is unknown. "
                f"Give its --data-dir, or a cluster's --redis and --kafka. {_AS_IS}"
            )
        # Journal sources are deleted once archived, so a server that stopped cleanly leaves none.
        if not any(claimable(journal)):
            return
    deadline = time.monotonic() + wait_s
    with closing(open_store(settings)) as store:
        try:
            for awaited in _pending(
                store, archive, partitions, _BACKLOG_MS if settings.cluster else _CONFIG_MS
            ):
                if time.monotonic() > deadline:
                    raise InvalidInput(
                        f"After {wait_s:g} s {awaited}. Start the server, or see `evenhand status`. {_AS_IS}"
                    )
                time.sleep(_POLL_S)
        except StoreUnavailable as error:
            raise InvalidInput(f"{error} {_AS_IS}") from None


def _pending(store: Store, archive: Archive, partitions: int, margin_ms: int) -> Iterator[str]:
    """Yields what is still awaited, until nothing is."""
    target_ms = now_ms() + margin_ms
    while True:
        found = statuses(store, partitions)
        if (assess(found, read_missing(store).values(), None, now_ms()).as_of_ms or 0) >= target_ms:
            break
        yield "the consumers have not read every acknowledged event"
    store.put_note(*FLUSH_REQUEST, secrets.token_bytes(8))
    for partition, status in enumerate(found):
        assert status is not None
        while archive.position(partition) < status.position:
            yield f"the archive lacks the latest events of partition {partition}: check --archive"
    newest = max(status.version for status in found if status)
    while (version := archive.latest_version()) is None or version.version < newest:
        yield f"the archive lacks version {newest} of the config"
