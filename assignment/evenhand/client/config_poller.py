"""Polls the server for the config snapshot that a local client decides from, and for bandits' weights."""

import threading
from contextlib import closing
from time import monotonic

from pydantic import ValidationError

from evenhand.assign.engine import Snapshot
from evenhand.assign.weights import NO_WEIGHTS, Weights, newest
from evenhand.client.error_counts import ErrorCount
from evenhand.client.http import Connection, Endpoint
from evenhand.errors import Unavailable
from evenhand.formatting import show
from evenhand.versions import public_snapshot
from evenhand.versions.model import Version


class Poller:
    """Keeps the last good snapshot and weights when a poll fails."""

    def __init__(self, endpoint: Endpoint, interval_s: float, parent: "Poller | None") -> None:
        self.snapshot: Snapshot | None = parent.snapshot if parent else None
        self.confirmed_at: float | None = parent.confirmed_at if parent else None
        self.ready = threading.Event()
        if self.snapshot:
            self.ready.set()
        self._weights: Weights = parent._weights if parent else NO_WEIGHTS
        self._etag: str | None = None
        self._weights_etag: str | None = None
        self._connection = Connection(endpoint)
        self._interval_s = interval_s
        self._failures = ErrorCount("failed to refresh its config")
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="evenhand-config", daemon=True)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        with closing(self._connection):
            while not self._closed.is_set():
                try:
                    self._poll()
                except Exception as error:  # if the thread ended, no halt would ever arrive
                    self._failures.add(error)
                self._closed.wait(self._interval_s)

    def _poll(self) -> None:
        headers = {"If-None-Match": self._etag} if self._etag else None
        reply = self._connection.request("GET", "/v1/snapshot", headers=headers)
        if reply.status == 200:
            version = _read(reply.body)
            if self.snapshot and _is_older(version, self.snapshot.version):
                return
            self.snapshot, self._etag = Snapshot(version, self._weights), reply.etag
            self._weights_etag = None
        elif reply.status != 304 or not self._etag:
            raise reply.error()
        self.confirmed_at = monotonic()
        try:
            if self.snapshot and self.snapshot.bandits:
                self._poll_weights(self.snapshot)
        finally:
            self.ready.set()

    def _poll_weights(self, snapshot: Snapshot) -> None:
        headers = {"If-None-Match": self._weights_etag} if self._weights_etag else None
        reply = self._connection.request("GET", "/v1/weights", headers=headers)
        if reply.status == 200:
            sent = Weights.model_validate_json(reply.body)
            self._weights = newest(snapshot.version, (self._weights.phases, sent.phases))
            snapshot.reweigh(self._weights)
            self._weights_etag = reply.etag
        elif reply.status != 304:
            raise reply.error()


def _read(body: bytes) -> Version:
    try:
        return public_snapshot.read(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise Unavailable(
            f"the snapshot cannot be read ({first['msg']}, at {show(first['loc'])}). "
            "Check the url, and that this client is as new as the server."
        ) from None


def _is_older(version: Version, current: Version) -> bool:
    """Keeps a lagging node from undoing a halt. A server that was reset has later times, so is not older."""
    return version.version < current.version and version.time_ms <= current.time_ms
