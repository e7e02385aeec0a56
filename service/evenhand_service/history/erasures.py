"""Carries out the requested erasures, and publishes what each is waiting for.

Every step is safe to repeat, so after any failure the steps start again from the stored requests.
"""

import logging
import secrets
import time
from collections.abc import Callable, Generator, Iterable, Iterator

import numpy as np

from evenhand_service.history.config_mentions import ConfigMentions
from evenhand_service.history.imports import erase_staged
from evenhand_service.pipeline.archive import predictions
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.writer import ArchiveWriter, Fenced
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state import erasures
from evenhand_service.state.archive_location import request_flush
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.erasures import ErasureProgress, ErasureRequest, Node
from evenhand_service.state.history_status import read_heartbeat
from evenhand_service.state.partition_status import MANIFEST_CHANGED, Status, statuses
from evenhand_service.state.store_purge import purge_sqlite
from evenhand_service.state.stores import Store

log = logging.getLogger(__name__)

KEEP_MS = 30 * 86_400_000
"""How long the answer to a finished erasure is kept."""
CLOCK_SKEW_MS = 1_000
"""By how much another consumer's clock may be ahead of this one's."""
_FLUSH_EVERY_S = 0.7

Waiting = Iterator[str]
"""Yields what is still awaited, until nothing is."""


class Erasures:
    """The requests that are waiting go through the steps together. Any that arrive meanwhile go next."""

    def __init__(self, settings: Settings, store: Store, config_sync: ConfigSync, archive: Archive) -> None:
        self._settings, self._store, self._config_sync, self._archive = settings, store, config_sync, archive
        self._mentions = ConfigMentions()
        self._writer: ArchiveWriter | None = None
        self._steps: Waiting | None = None
        self._batch: dict[str, ErasureProgress] = {}
        self._step = 0
        self._queued: dict[str, ErasureProgress] = {}
        self._flush_due_at = 0.0

    def advance(self, writer: ArchiveWriter) -> None:
        """Goes on until there is something to wait for."""
        try:
            if writer is not self._writer:
                self._start_with(writer)
            steps, self._steps = self._steps or self._erase(writer), None
            if (awaited := next(steps, None)) is not None:
                self._steps = steps
                self._publish(awaited)
        except Fenced:
            raise
        except Exception as error:
            self._publish(f"a step that failed, and will be tried again: {error}")
            raise

    def expire(self) -> None:
        requested = self._store.note_keys(erasures.REQUESTS)
        for id, note in self._store.notes(erasures.PROGRESS).items():
            if (
                id not in requested
                and ErasureProgress.model_validate_json(note).requested_ms < now_ms() - KEEP_MS
            ):
                self._store.drop_note(erasures.PROGRESS, id)

    def _start_with(self, writer: ArchiveWriter) -> None:
        """Finishes any rewrite that was cut short, even if its request has been lost with its node."""
        for each in self._archive.manifest().unfinished_erasures:
            writer.erase(each.id, self._archive.erased_keys(each), each.until_ms)
        self._writer, self._steps = writer, None

    def _erase(self, writer: ArchiveWriter) -> Waiting:
        requests = self._read_requests(self._store.note_keys(erasures.REQUESTS))
        self._batch, self._queued = {each.id: ErasureProgress.of(each) for each in requests}, {}
        if not requests:
            return
        self._step = 0
        if not (yield from self._journals_cleared()):
            return

        self._step = 1
        read_ms = now_ms() + CLOCK_SKEW_MS * self._settings.cluster
        yield from self._archived(lambda status: (status.as_of_ms or 0) > read_ms, "read the latest events")

        self._step = 2
        self._publish("the archive's files to be rewritten")
        for request in requests:
            erasure = writer.erase(request.id, np.unique(request.keys), request.requested_ms)
            self._update(request.id, records=erasure.records)
        self._store.put_note(*MANIFEST_CHANGED, secrets.token_bytes(8))
        erase_staged(self._archive)

        self._step = 3
        count = len(self._archive.manifest().erasures)
        yield from self._archived(lambda status: status.erasures >= count, "apply the erasure")
        self._publish("the archive's newest files to be compacted")
        writer.compact(force=True)

        self._step = 4
        while read_heartbeat(self._store).released_erasures < count:
            yield "the history process to end its queries and drop its cached results"
        predictions.delete_before(self._archive.storage, count)
        while not (self._settings.cluster or purge_sqlite(self._settings.data_dir / "store.sqlite")):
            yield "a reader of the SQLite store to finish"
        self._finish(requests)

    def _read_requests(self, ids: Iterable[str]) -> list[ErasureRequest]:
        found = []
        for id in ids:
            if erasures.is_done(self._store, id):
                self._store.drop_note(erasures.REQUESTS, id)
            elif request := erasures.read_request(self._store, id):
                found.append(request)
        return sorted(found, key=lambda request: request.requested_ms)

    def _journals_cleared(self) -> Generator[str, None, bool]:
        """False if the store has lost the requests, and so the nodes too. Any node will restore both."""
        while True:
            before = self._store.head()
            if self._batch.keys() - self._store.note_keys(erasures.REQUESTS):
                return False
            nodes = erasures.read_nodes(self._store)
            behind = {name: node for name, node in nodes.items() if self._batch.keys() - node.cleared}
            if before.hold_s or self._store.head().epoch != before.epoch:
                yield "the nodes to restore what the store has lost"
            elif not behind:
                return True
            else:
                # An embedded consumer deletes journal segments when it flushes.
                if not self._settings.cluster and time.monotonic() >= self._flush_due_at:
                    self._request_flush()
                yield self._describe(behind)

    def _describe(self, behind: dict[str, Node]) -> str:
        if not self._settings.cluster:
            return "the consumer to archive the journal"
        name, node = min(behind.items(), key=lambda pair: (_is_up(pair[1]), pair[0]))
        which = f"node {name} on {node.host}" + (f" (and {len(behind) - 1} more)" if len(behind) > 1 else "")
        if _is_up(node):
            return f"{which} to deliver its journal to Kafka"
        return (
            f"{which}, which is down. Start it, or if its disk is gone for good, "
            f"run `evenhand erase --forget-node {name}`"
        )

    def _archived(self, has: Callable[[Status], bool], doing: str) -> Waiting:
        """Until every partition's status passes, and the archive holds all that it had read by then."""
        # Before the first config no event is accepted, and consumers publish no status.
        if self._config_sync.refresh() is None and self._archive.latest_version() is None:
            return
        positions = yield from self._positions(has, doing)
        self._request_flush()
        while late := [n for n, position in enumerate(positions) if self._archive.position(n) < position]:
            # A consumer that took over meanwhile has read the same records again, and holds them in memory.
            if time.monotonic() >= self._flush_due_at:
                self._request_flush()
            yield f"{_consumers_of(late)} to write the latest events to the archive"

    def _positions(self, has: Callable[[Status], bool], doing: str) -> Generator[str, None, list[int]]:
        while True:
            found = statuses(self._store, self._config_sync.partitions())
            if not (late := [n for n, status in enumerate(found) if not (status and has(status))]):
                return [status.position for status in found if status]
            yield f"{_consumers_of(late)} to {doing}"

    def _request_flush(self) -> None:
        request_flush(self._store)
        self._flush_due_at = time.monotonic() + _FLUSH_EVERY_S

    def _finish(self, requests: list[ErasureRequest]) -> None:
        self._mentions.add(self._config_sync.history(self._mentions.next_version))
        for request in requests:
            mentions = self._mentions.of(request)
            self._update(request.id, done=True, step=erasures.STEPS, waiting_for=None, in_config=mentions)
            self._store.drop_note(erasures.REQUESTS, request.id)
            done = self._batch.pop(request.id)
            log.info("Erasure %s is done: %d units, %d records", done.id, done.units, done.records)

    def _publish(self, awaited: str) -> None:
        for id in self._batch:
            self._update(id, step=self._step, waiting_for=awaited)
        later = self._store.note_keys(erasures.REQUESTS) - self._batch.keys() - self._queued.keys()
        self._queued |= {request.id: ErasureProgress.of(request) for request in self._read_requests(later)}
        for progress in self._queued.values():
            self._put(
                progress.model_copy(update={"waiting_for": f"an earlier erasure, which awaits {awaited}"})
            )

    def _update(self, id: str, **fields: object) -> None:
        self._batch[id] = self._batch[id].model_copy(update=fields)
        self._put(self._batch[id])

    def _put(self, progress: ErasureProgress) -> None:
        stored = erasures.read_progress(self._store, progress.id)
        # A former leader's process may still be at work, and must not take back an answer.
        if stored != progress and not (stored and stored.done):
            self._store.put_note(erasures.PROGRESS, progress.id, progress.model_dump_json().encode())


def _is_up(node: Node) -> bool:
    return now_ms() - node.seen_ms < erasures.SILENT_MS


def _consumers_of(partitions: list[int]) -> str:
    if len(partitions) == 1:
        return f"the consumer of partition {partitions[0]}"
    more = f" and {len(partitions) - 12} more" if partitions[12:] else ""
    return f"the consumers of partitions {', '.join(map(str, partitions[:12]))}{more}"
