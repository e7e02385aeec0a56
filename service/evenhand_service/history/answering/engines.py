"""An engine that is open only while it has work, and that threads may share by taking turns at shards."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from evenhand_service.history.engine import Engine, open_engine
from evenhand_service.pipeline.archive.snapshot import Shard
from evenhand_service.pipeline.archive.sql import DATABASE_LIFE_S
from evenhand_service.runtime.settings import Settings

_SPARK_IDLE_S = 60.0


class OnDemand:
    def __init__(self, settings: Settings, *, in_pairs: bool = False) -> None:
        """`in_pairs` lets it query two shards at once, which is quicker and takes more of the cores."""
        self._settings, self._in_pairs = settings, in_pairs
        self.is_shared = bool(settings.engine)
        """A process has only one Spark session, so all its runners take turns at it."""
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._engine: Engine | None = None
        self._users = 0
        self._opened_s = self._close_s = 0.0

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                self._engine = _InTurns(
                    self._stack.enter_context(open_engine(self._settings)), self._in_pairs
                )
                self._opened_s = time.monotonic()
            engine, self._users = self._engine, self._users + 1
        close_s = 0.0
        try:
            yield engine
            close_s = time.monotonic() + _SPARK_IDLE_S if self.is_shared else self._opened_s + DATABASE_LIFE_S
        finally:
            with self._lock:
                self._users, self._close_s = self._users - 1, close_s
            self.rest()

    def interrupt(self) -> None:
        with self._lock:
            if self._engine:
                self._engine.interrupt()

    def rest(self) -> None:
        """Closes a DuckDB that is old, a Spark session that has long been idle, or one that may be broken."""
        with self._lock:
            if not self._users and time.monotonic() >= self._close_s:
                self._engine = None
                self._stack.close()


class _InTurns:
    def __init__(self, engine: Engine, in_pairs: bool) -> None:
        self._engine, self._turn, self._in_pairs = engine, threading.Lock(), in_pairs

    @contextmanager
    def reading(self, shard: Shard) -> Iterator[None]:
        with self._turn, self._engine.reading(shard):
            yield

    def store(self, table: str, query: str) -> int:
        return self._engine.store(table, query)

    def batches(self, query: str, *, large: bool = False) -> Iterator[pa.RecordBatch]:
        return self._engine.batches(query, large=large)

    def interrupt(self) -> None:
        self._engine.interrupt()

    def sibling(self) -> Engine | None:
        return self._engine.sibling() if self._in_pairs else None

    def close(self) -> None:
        self._engine.close()
