"""The default engine: DuckDB, in this process and within a memory limit."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import pyarrow as pa

from evenhand_service.history.sql import text
from evenhand_service.pipeline.archive import sql
from evenhand_service.pipeline.archive.schema import DATED
from evenhand_service.pipeline.archive.snapshot import Shard
from evenhand_service.runtime import memory

MEMORY_LIMIT = "1GB"
MAX_THREADS = 8
"""Each thread needs a share of the memory limit that it cannot spill."""
BATCH_ROWS = 1 << 16


def return_freed_memory() -> None:
    """Call it often. DuckDB has one allocator for the process, and closing any database undoes this setting.

    Without it, what a query has freed is returned only when the same thread allocates again.
    """
    sql.run(setup="set allocator_background_threads = true")
    memory.return_freed_memory()


class Interrupted(Exception):
    """A statement was stopped before it gave anything, so it can be run again."""


class DuckDBEngine:
    def __init__(self, spill: Path) -> None:
        self._db = duckdb.connect(
            config={
                "memory_limit": MEMORY_LIMIT,
                "threads": min(pa.cpu_count(), MAX_THREADS),
                "temp_directory": str(spill),
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "preserve_insertion_order": False,
                "enable_external_file_cache": False,
                # Every query has the smaller side of a join on the right. Estimates would only spoil that.
                "disabled_optimizers": "join_order,build_side_probe_side",
            }
        )
        self._begin()
        # With a schema, the columns that an earlier format lacks read as null.
        columns = (
            f"'{name}': {{name: '{name}', type: '{kind}', default_value: null}}"
            for name, kind in zip(DATED.names, self._db.from_arrow(DATED.empty_table()).types, strict=True)
        )
        self._schema = f"map {{{', '.join(columns)}}}"

    def _begin(self) -> None:
        self._db.execute("set enable_progress_bar = false")
        self._tables: set[str] = set()
        self._result: pa.RecordBatchReader | None = None
        self._sibling: DuckDBEngine | None = None
        self._interrupting = threading.Lock()
        self._may_interrupt = self._was_interrupted = False

    @contextmanager
    def reading(self, shard: Shard) -> Iterator[None]:
        columns = ", ".join(f'"{name}"' for name in DATED.names)
        parts = [f"select {columns} from tail"] if len(shard.tail) or not shard.paths else []
        if shard.paths:
            # DuckDB tries a path as a pattern first. Each has a random part, so it matches no other file.
            paths = ", ".join(map(text, shard.paths))
            current = "anti join superseded using (source, seq)" if len(shard.superseded) else ""
            files = f"read_parquet([{paths}], hive_partitioning = false, schema = {self._schema})"
            parts.append(f"select {columns} from {files} {current}")
        self._was_interrupted = False
        self._db.register("tail", shard.tail)
        self._db.register("superseded", shard.superseded)
        try:
            self._db.execute(
                f"create temp view events as select *, epoch_ms(time) as time_ms"
                f" from ({' union all '.join(parts)})"
            )
            yield
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise OSError(f"A query of the archive failed: {str(error).splitlines()[0]}") from error
        finally:
            # A query that was abandoned part way holds its memory, and blocks every other statement.
            self._close_result()
            self._db.execute("drop view if exists events")
            while self._tables:
                self._db.execute(f"drop table if exists {self._tables.pop()}")
            self._db.unregister("tail")
            self._db.unregister("superseded")

    def store(self, table: str, query: str) -> int:
        self._tables.add(table)
        [(rows,)] = self._db.execute(f"create or replace temp table {table} as {query}").fetchall()
        return int(rows)

    def batches(self, query: str, *, large: bool = False) -> Iterator[pa.RecordBatch]:
        bound = self._db.sql(query)
        with self._interruptible():
            self._result = bound.to_arrow_reader(BATCH_ROWS)
        yield from filter(len, self._result)
        self._close_result()

    def interrupt(self) -> None:
        with self._interrupting:
            if self._may_interrupt and not self._was_interrupted:
                self._may_interrupt, self._was_interrupted = False, True
                self._db.interrupt()
        if self._sibling:
            self._sibling.interrupt()

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """An interruption that comes just too late would still break the result, so that is discarded too."""
        self._may_interrupt = True
        try:
            with suppress(duckdb.InterruptException):
                yield
        finally:
            with self._interrupting:
                interrupted, self._may_interrupt = not self._may_interrupt, False
        if interrupted:
            self._close_result()
            raise Interrupted

    def _close_result(self) -> None:
        if self._result is not None:
            self._result.close()
            self._result = None

    def sibling(self) -> "DuckDBEngine":
        if self._sibling is None:
            # Each connection has its own temporary tables and views.
            self._sibling = copy.copy(self)
            self._sibling._db = self._db.cursor()
            self._sibling._begin()
        return self._sibling

    def close(self) -> None:
        if self._sibling:
            self._sibling.close()
        self._db.close()
