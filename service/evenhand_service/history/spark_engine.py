"""The optional engine: Spark, which runs the same queries once sqlglot has transpiled them."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import sqlglot
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from evenhand.errors import InvalidInput
from evenhand_service.pipeline.archive.schema import DATED
from evenhand_service.pipeline.archive.snapshot import Shard

BATCH_ROWS = 1 << 16
PIECE_ROWS = 500_000
"""How much of a large result is fetched at a time."""
CONNECT_RETRIES = 4
"""They take about five seconds."""
_SESSION = {
    "spark.sql.session.timeZone": "UTC",
    # Otherwise Spark would expand `${...}`, even within a literal.
    "spark.sql.variable.substitute": "false",
}


@lru_cache(maxsize=256)
def transpile(query: str) -> str:
    [found] = sqlglot.transpile(query, "duckdb", "spark", unsupported_level=sqlglot.ErrorLevel.RAISE)
    return found


class SparkEngine:
    def __init__(self, url: str, spill: Path) -> None:
        """`url` is a Spark master's, or a Spark Connect server's. Raises `InvalidInput`."""
        self._local = url.startswith("local")
        self._tables: set[str] = set()
        try:
            self._spark = _connect(url) if url.startswith("sc://") else _launch(url, spill)
            for name, value in _SESSION.items():
                self._spark.conf.set(name, value)
        except (PySparkException, Py4JError) as error:
            raise InvalidInput(f"Spark did not start at {url.partition(';')[0]}: {_cause(error)}") from None

    @contextmanager
    def reading(self, shard: Shard) -> Iterator[None]:
        try:
            self._define("events", self._events(shard).selectExpr("*", "unix_millis(time) as time_ms"))
            yield
        except (PySparkException, Py4JError) as error:
            raise OSError(f"A query on Spark failed: {_cause(error)}") from error
        finally:
            while self._tables:
                self._spark.catalog.dropTempView(self._tables.pop())

    def store(self, table: str, query: str) -> int:
        self._spark.catalog.dropTempView(table)
        self._define(table, result := self._spark.sql(transpile(query)).cache())
        return result.count()

    def batches(self, query: str, *, large: bool = False) -> Iterator[pa.RecordBatch]:
        if not large:
            yield from _fetch(self._spark.sql(transpile(query)))
            return
        pieces = -(-self.store("result", f"select *, random() as lot from ({query})") // PIECE_ROWS)
        for piece in range(pieces):
            yield from _fetch(
                self._spark.table("result").where(f"floor(lot * {pieces}) = {piece}").drop("lot")
            )

    def interrupt(self) -> None:
        """Runners take turns at a Spark session, so none has a statement running beside another's."""

    def sibling(self) -> None:
        return None

    def close(self) -> None:
        self._spark.stop()

    def _events(self, shard: Shard) -> DataFrame:
        tail = self._frame(shard.tail)
        # Only a Spark on this machine can read the local copies.
        if not (places := shard.paths if self._local else shard.uris):
            return tail
        # Hadoop calls its S3 client `s3a`, and by default it reads a path as a pattern.
        reader = self._spark.read.schema(from_arrow_schema(DATED)).option("__globPaths__", False)
        files = reader.parquet(*(re.sub("^s3://", "s3a://", place) for place in places))
        if len(shard.superseded):
            files = files.join(self._frame(shard.superseded), ["source", "seq"], "left_anti")
        return files.unionByName(tail)

    def _frame(self, rows: pa.Table) -> DataFrame:
        return self._spark.createDataFrame(rows if len(rows) else [], from_arrow_schema(rows.schema))

    def _define(self, table: str, rows: DataFrame) -> None:
        self._tables.add(table)
        rows.createOrReplaceTempView(table)


def _connect(url: str) -> SparkSession:
    from pyspark.sql.connect.client.retries import DefaultPolicy

    session = SparkSession.builder.remote(url).create()
    # By default it would retry a server that is down for ten minutes, and say nothing.
    session.client.set_retry_policies([DefaultPolicy(max_retries=CONNECT_RETRIES)])
    return session


def _launch(master: str, spill: Path) -> SparkSession:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(Path(home, "bin", "java") if home else "java"):
        raise InvalidInput(
            f"The engine {master} needs Java 17 or later, and none was found. Install it or set JAVA_HOME, "
            "or name a Spark Connect server, as in sc://HOST:15002."
        )
    options = {
        "spark.local.dir": str(spill),
        "spark.sql.warehouse.dir": (spill.absolute() / "warehouse").as_uri(),
        # The web interface would show the queries to anyone who can reach this machine.
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    if master.startswith("local"):
        options |= {"spark.driver.bindAddress": "127.0.0.1", "spark.driver.host": "127.0.0.1"}
    return SparkSession.builder.master(master).appName("evenhand").config(map=dict(options)).getOrCreate()


def _cause(error: Exception) -> str:
    """Without Java's stack trace."""
    return str(error).partition("\n\tat ")[0].replace("\n", " ")


def _fetch(rows: DataFrame) -> Iterator[pa.RecordBatch]:
    yield from filter(len, rows.toArrow().to_batches(BATCH_ROWS))
