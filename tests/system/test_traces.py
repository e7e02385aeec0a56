"""The search that vouches for erasures finds an id wherever it could hide."""

import gzip
import json
import sqlite3
import zlib
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.redis import RedisServer
from tests.support.traces import traces

UNIT = "zoë-" + "ab" * 40


def test_an_id_is_found_in_compressed_files_free_pages_names_and_redis(tmp_path):
    files = tmp_path / "files"
    files.mkdir()
    table = pa.table({"arms": [["other"], [UNIT]]})
    pq.write_table(table, files / "parquet", compression="zstd", write_statistics=False)
    for name, new in (("arrow", pa.ipc.new_file), ("stream", pa.ipc.new_stream)):
        with new(files / name, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write(table)
    (files / "gzip").write_bytes(gzip.compress(UNIT.encode()))
    (files / "zstd").write_bytes(pa.compress(UNIT.encode(), "zstd", asbytes=True))
    (files / "escaped").write_text(json.dumps(UNIT))
    (files / UNIT).touch()
    with closing(sqlite3.connect(files / "sqlite", isolation_level=None)) as db:
        db.executescript(f"PRAGMA secure_delete = 0; CREATE TABLE t AS SELECT '{UNIT}'; DROP TABLE t")
    hiding = sorted(map(str, files.iterdir()))
    pq.write_table(table.slice(0, 1), files / "clean")

    with RedisServer(tmp_path / "redis") as redis:
        redis.call("HSET", "notes", "report", zlib.compress(UNIT.encode()))
        redis.call("SET", "clean", "other")
        assert traces(UNIT, files, redis_url=redis.url) == [*hiding, "redis:notes"]
