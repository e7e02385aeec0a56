"""A node's part in erasures: it keeps the requests on disk, and says when its journal has moved past each.

No clocks are compared. On learning of a request, the node lists the segments that hold records, has their
writers close them, and acknowledges the request once all have been delivered and deleted.
"""

import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from evenhand_service.pipeline.journal.paths import request_seal, withdraw_seal_requests, written_segments
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.disk import Claim, write_atomically
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.erasures import NODES, REQUESTS, ErasureRequest, Node, is_done, read_nodes
from evenhand_service.state.stores import Store, StoreUnavailable

POLL_S = 0.2
HEARTBEAT_S = 1.0
"""Shorter than the hold after the store is emptied, so the list of nodes is back before it is trusted."""


class _KnownNodes(BaseModel):
    """A copy of the list of nodes, so that an emptied store does not forget one that is down."""

    epoch: str = ""
    nodes: dict[str, Node] = {}


class ErasureAgent:
    """Every worker has one. Only the one that holds the node's lock does anything in `step`."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._directory = settings.data_dir / "erasures" / settings.namespace
        self._lock = threading.Lock()
        self._claim: Claim | None = None
        self._closed = False
        self._awaited: dict[str, list[Path]] = {}
        """By request, the segments written before it that remain."""
        self._due_at = 0.0

    def submit(self, request: ErasureRequest) -> None:
        data = request.model_dump_json().encode()
        write_atomically(self._request_path(request.id), data)
        self._store.put_note(REQUESTS, request.id, data)

    def kept(self, id: str) -> ErasureRequest | None:
        """This node's copy of a request that is under way."""
        with suppress(FileNotFoundError):
            return ErasureRequest.model_validate_json(self._request_path(id).read_bytes())
        return None

    def step(self) -> None:
        # The config's refresher already logs an unavailable store.
        with self._lock, suppress(StoreUnavailable):
            if self._closed or not self._lead():
                return
            requested = self._store.note_keys(REQUESTS)
            if requested or self._awaited or time.monotonic() >= self._due_at:
                self._due_at = time.monotonic() + HEARTBEAT_S - POLL_S
                self._acknowledge(requested)
                self._sync_nodes()
                self._sync_requests(requested)

    def close(self) -> None:
        """Call it after the journal is closed. Erasures need not wait for a node that leaves none behind."""
        with self._lock:
            self._closed = True
            with suppress(OSError, StoreUnavailable):
                if (name := self._name()) and not written_segments(self._settings.journal_root):
                    self._store.drop_note(NODES, name)
            if self._claim is not None:
                withdraw_seal_requests(self._settings.journal_root)
                self._claim.release()

    def _lead(self) -> bool:
        if self._claim is None:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._claim = Claim.attempt(self._directory)
        return self._claim is not None

    def _name(self) -> str | None:
        """It goes with the data directory, since a container's host name changes while its journal stays."""
        if not self._settings.cluster:
            return "embedded"
        with suppress(FileNotFoundError):
            return (self._directory / "node").read_text("ascii")
        return None

    def _acknowledge(self, requested: set[str]) -> None:
        root = self._settings.journal_root
        if new := requested - self._awaited.keys():
            written = written_segments(root)
            request_seal(root)
            self._awaited |= dict.fromkeys(new, written)
        remaining = set(filter(Path.exists, set().union(*self._awaited.values())))
        self._awaited = {id: [path for path in self._awaited[id] if path in remaining] for id in requested}
        if not remaining:
            withdraw_seal_requests(root)
        if (name := self._name()) is None:
            write_atomically(self._directory / "node", (name := secrets.token_hex(6)).encode())
        cleared = frozenset(id for id, segments in self._awaited.items() if not segments)
        node = Node(host=socket.gethostname(), seen_ms=now_ms(), cleared=cleared)
        self._store.put_note(NODES, name, node.model_dump_json().encode())

    def _sync_nodes(self) -> None:
        path, known = self._directory / "nodes.json", _KnownNodes()
        with suppress(FileNotFoundError, ValidationError):
            known = _KnownNodes.model_validate_json(path.read_bytes())
        names, epoch = self._store.note_keys(NODES), self._store.head().epoch
        if epoch == known.epoch and names == set(known.nodes):
            return
        if epoch != known.epoch:
            for name in known.nodes.keys() - self._store.note_keys(NODES):
                self._store.put_note(NODES, name, known.nodes[name].model_dump_json().encode())
        # If the store was emptied again meanwhile, what it lists now must not replace the copy.
        nodes = read_nodes(self._store)
        if self._store.head().epoch == epoch:
            write_atomically(path, _KnownNodes(epoch=epoch, nodes=nodes).model_dump_json().encode())

    def _sync_requests(self, requested: set[str]) -> None:
        kept = {path.stem for path in self._directory.glob("*.request")}
        for id in kept - requested:
            if is_done(self._store, id):
                self._request_path(id).unlink()
            else:
                self._store.put_note(REQUESTS, id, self._request_path(id).read_bytes())
        for id in requested - kept:
            if data := self._store.note(REQUESTS, id):
                write_atomically(self._request_path(id), data)

    def _request_path(self, id: str) -> Path:
        return self._directory / f"{id}.request"
