"""One subscriber's outbox, which delivers each notification at least once.

It is kept in the archive, which every consumer shares, and which outlives an emptied Redis.
"""

import logging
from typing import Protocol

import orjson
from pydantic import BaseModel, Field, ValidationError

from evenhand.durations import DAY_MS
from evenhand.errors import Unavailable
from evenhand.versions.model import Version
from evenhand_service.results.notifications.messages import Notification, of_changes, of_results
from evenhand_service.results.notifications.posting import Rejected, post
from evenhand_service.results.overview import DIGESTS, ResultDigest
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.format_versions import require_format
from evenhand_service.runtime.subscribers import Subscriber
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import Store

log = logging.getLogger(__name__)

FORMAT = 1
MAX_AGE_MS = 7 * DAY_MS
_LONGEST_WAIT_MS = 60_000
_POSTS_A_STEP = 20


class Files(Protocol):
    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None: ...


class _State(BaseModel):
    format: int = FORMAT
    version: int
    """The config's changes up to this version have been queued."""
    announced: dict[str, list[str] | None] = Field(default_factory=dict)
    """By running phase, the ids of its results that have been queued. None for a phase that is older than
    the subscription, until its results are first seen."""
    pending: list[Notification] = Field(default_factory=list)


class Outbox:
    """Each has its own thread, so a slow receiver delays nothing else."""

    def __init__(
        self,
        subscriber: Subscriber,
        store: Store,
        config_sync: ConfigSync,
        files: Files,
        public_url: str | None = None,
    ) -> None:
        self._subscriber, self._store, self._config_sync, self._files = subscriber, store, config_sync, files
        self._name = f"webhooks/{subscriber.name}.json"
        self._public_url = public_url
        self._subscribed_ms = now_ms()
        self._state: _State | None = None
        self._saved = b""
        self._retry_ms = self._wait_ms = 0
        self._failure = ""

    def step(self, *, leading: bool) -> None:
        if not leading:
            self._state = None  # Another consumer is changing it.
        elif version := self._config_sync.current:
            state = self._state = self._state or self._load(version)
            # An outage of the store or of the archive is raised only after what can be sent has been.
            try:
                self._queue_changes(state, version)
                self._queue_results(state, version)
                self._save(state)
            finally:
                self._deliver(state)
                self._save(state)
            if self._failure:
                raise Unavailable(self._failure)

    def _load(self, version: Version) -> _State:
        try:
            self._saved = self._files.read(self._name)
            require_format(f"The archive's {self._name}", orjson.loads(self._saved)["format"], FORMAT)
            return _State.model_validate_json(self._saved)
        except FileNotFoundError:
            pass
        except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError):
            log.error("The archive's %s is damaged, so what it had not delivered is lost", self._name)
        earlier = (each for each in self._config_sync.revisions() if each.time_ms < self._subscribed_ms)
        last = next((each.version for each in earlier), 0)
        older = (phase.key for phase in version.running_phases if phase.changes[0].version <= last)
        return _State(version=last, announced=dict.fromkeys(older))

    def _save(self, state: _State) -> None:
        if (data := state.model_dump_json().encode()) != self._saved:
            self._files.write(self._name, data)
            self._saved = data

    def _queue_changes(self, state: _State, version: Version) -> None:
        if version.version > state.version:
            found = of_changes(version, self._config_sync.revisions(), state.version)
            state.pending += [each for each in found if each.kind in self._subscriber.kinds]
            state.version = version.version

    def _queue_results(self, state: _State, version: Version) -> None:
        # A consumer that has just started may hold an older version than the last one did.
        if version.version < state.version:
            return
        digests, now = self._store.notes(DIGESTS), now_ms()
        state.announced = {each.key: state.announced.get(each.key, []) for each in version.running_phases}
        for phase in (each for each in version.running_phases if each.key in digests):
            digest = ResultDigest.model_validate_json(digests[phase.key])
            if digest.failed_checks is None:
                continue
            seen = state.announced[phase.key]
            new = [each for each in of_results(phase, digest, now) if each.id not in (seen or ())]
            state.announced[phase.key] = [*(seen or ()), *(each.id for each in new)]
            if seen is not None:
                state.pending += [each for each in new if each.kind in self._subscriber.kinds]

    def _deliver(self, state: _State) -> None:
        """In order, except that a body which the receiver rejects goes to the back, so it blocks no other."""
        if now_ms() < self._retry_ms:
            return
        self._failure = ""
        for notification in self._due(state):
            try:
                post(self._subscriber.url, self._subscriber.secret, notification.linked(self._public_url))
            except Unavailable as error:
                self._failure = str(error)
                if not isinstance(error, Rejected):
                    break
                state.pending.append(notification)
            state.pending.remove(notification)
        self._wait_ms = min(max(2 * self._wait_ms, 1000), _LONGEST_WAIT_MS) if self._failure else 0
        self._retry_ms = now_ms() + self._wait_ms

    def _due(self, state: _State) -> list[Notification]:
        recent = [each for each in state.pending if each.time_ms > now_ms() - MAX_AGE_MS]
        if expired := len(state.pending) - len(recent):
            log.error("Gave up on %d week-old notifications for %s", expired, self._subscriber.name)
        state.pending = recent
        return recent[:_POSTS_A_STEP]
