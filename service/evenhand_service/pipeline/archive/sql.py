"""The DuckDB database in which compaction and snapshots compare rows. It stores nothing."""

import functools
import time
from collections.abc import Sequence

import duckdb
import pyarrow as pa

DATABASE_LIFE_S = 60.0
"""DuckDB's eviction queues keep a little of every query's buffers until the database closes."""


def run(*queries: str, setup: str = "", paths: Sequence[str] = (), **tables: pa.Table) -> list[pa.Table]:
    """Each query's result. They can name the tables, and the local files as `$paths`."""
    database = _database(time.monotonic() // DATABASE_LIFE_S)
    with database.cursor() as cursor:
        for name, table in tables.items():
            cursor.register(name, table)
        if setup:
            cursor.execute(setup)
        params = {"paths": list(paths)} if paths else None
        return [cursor.sql(query, params=params).to_arrow_table() for query in queries]


@functools.lru_cache(maxsize=1)
def _database(period: float) -> duckdb.DuckDBPyConnection:
    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,
            "temp_directory": "",
            "threads": 1,
        }
    )
