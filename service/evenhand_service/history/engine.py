"""The query engine: what the queries need of one, and how it is opened."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from evenhand.errors import InvalidInput
from evenhand_service.history.duckdb_engine import DuckDBEngine, Interrupted
from evenhand_service.history.spill import spill_directory
from evenhand_service.pipeline.archive.snapshot import Shard
from evenhand_service.runtime.settings import Settings


class Engine(Protocol):
    """Runs queries that are written in DuckDB's dialect, for one thread and on one shard at a time."""

    def reading(self, shard: Shard) -> AbstractContextManager[None]:
        """Defines the view `events`, with the columns of DATED and `time_ms`, and then drops all tables.

        If a query within fails for want of a file, memory or a cluster, it raises OSError.
        """

    def store(self, table: str, query: str) -> int:
        """Keeps a query's result as a table, in place of any of that name. Returns its number of rows."""

    def batches(self, query: str, *, large: bool = False) -> Iterator[pa.RecordBatch]:
        """A query's result, in batches that are never empty. Read it to its end before the next query.

        A `large` result may not fit in memory, and its rows may come in any order.
        """

    def interrupt(self) -> None:
        """From any thread. `batches`, here or in the sibling, may then raise `Interrupted` at its start.

        That happens at most once for each shard, so that every query ends.
        """

    def sibling(self) -> "Engine | None":
        """One for a second thread, within the same memory limit, if that is of use. It closes with this."""

    def close(self) -> None: ...


class Wrapped:
    """An engine that does each step of a query within `around`, and repeats one that is interrupted."""

    def __init__(self, engine: Engine, around: Callable[[], AbstractContextManager[object]]) -> None:
        self._engine, self._around = engine, around

    @contextmanager
    def reading(self, shard: Shard) -> Iterator[None]:
        with ExitStack() as stack:
            with self._around():
                stack.enter_context(self._engine.reading(shard))
            yield

    def store(self, table: str, query: str) -> int:
        with self._around():
            return self._engine.store(table, query)

    def batches(self, query: str, *, large: bool = False) -> Iterator[pa.RecordBatch]:
        batches = self._engine.batches(query, large=large)

        def following() -> pa.RecordBatch | None:
            nonlocal batches
            while True:
                with self._around(), suppress(Interrupted):
                    return next(batches, None)
                batches = self._engine.batches(query, large=large)

        while (batch := following()) is not None:
            yield batch

    def interrupt(self) -> None:
        self._engine.interrupt()

    def sibling(self) -> Engine | None:
        return (sibling := self._engine.sibling()) and Wrapped(sibling, self._around)

    def close(self) -> None:
        self._engine.close()


@contextmanager
def open_engine(settings: Settings, scratch: Path | None = None) -> Iterator[Engine]:
    """DuckDB, or the Spark that the settings name. Raises `InvalidInput`.

    What does not fit in memory spills to a directory in `scratch`, by default the data directory's.
    """
    with ExitStack() as stack:
        spill = spill_directory(scratch or settings.data_dir / "scratch")
        stack.callback(spill.remove)
        engine = _spark(settings.engine, spill.path) if settings.engine else DuckDBEngine(spill.path)
        stack.callback(engine.close)
        yield engine


def _spark(url: str, spill: Path) -> Engine:
    try:
        from evenhand_service.history.spark_engine import SparkEngine
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"--engine (EVENHAND_ENGINE) names Spark, but {error.name} is not installed. "
            "Run `pip install 'evenhand[spark]'`, or leave the option out to use DuckDB."
        ) from None
    return SparkEngine(url, spill)
