"""A search for a unit's id in everything that Evenhand keeps, with compressed data decoded first."""

import gzip
import json
import zlib
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import redis

_ZSTD, _LZ4, _GZIP = b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"\x1f\x8b"
_REDIS_READS = {
    b"string": lambda client, key: [client.get(key) or b""],
    b"hash": lambda client, key: [part for pair in client.hgetall(key).items() for part in pair],
    b"list": lambda client, key: client.lrange(key, 0, -1),
    b"set": lambda client, key: client.smembers(key),
    b"zset": lambda client, key: client.zrange(key, 0, -1),
    b"none": lambda client, key: [],
}


def traces(unit, *directories, redis_url=None):
    """The files under these directories, and the Redis keys, that hold the id in their name or contents.

    Raw bytes are searched too, so logs, journals, and SQLite's free pages and WAL all count. The id should be
    too long to occur by chance. Servers may be running: a file that vanishes holds nothing.
    """
    needles = {unit.encode(), json.dumps(unit)[1:-1].encode()}
    needles |= {json.dumps(unit, ensure_ascii=False)[1:-1].encode()}

    def holds(*values):
        return any(needle in data for value in values for data in _decoded(value) for needle in needles)

    found = []
    for directory in map(Path, directories):
        assert directory.is_dir(), f"there is no {directory} to search"
        for path in _files(directory):
            with suppress(FileNotFoundError):
                if holds(bytes(path.relative_to(directory)), path.read_bytes()):
                    found.append(str(path))
    if redis_url:
        with redis.Redis.from_url(redis_url, socket_timeout=10) as client:
            for key in client.scan_iter():
                if holds(key, *_REDIS_READS[client.type(key)](client, key)):
                    found.append(f"redis:{key.decode()}")
    return sorted(found)


def _files(directory):
    with suppress(FileNotFoundError):
        for path in list(directory.iterdir()):
            yield from _files(path) if path.is_dir() else [path]


def _decoded(data):
    """The bytes, and then what they decode to. A file that is torn or damaged is searched as it stands."""
    yield data
    with suppress(pa.ArrowException, OSError, EOFError, zlib.error):
        if data.startswith(b"PAR1"):
            yield from _buffers(pq.ParquetFile(pa.BufferReader(data)).read())
        elif data.startswith(b"ARROW1"):
            yield from _buffers(pa.ipc.open_file(data).read_all())
        elif data.startswith(b"\xff\xff\xff\xff"):
            yield from _buffers(pa.ipc.open_stream(data).read_all())
        elif data.startswith((_ZSTD, _LZ4)):
            codec = "zstd" if data.startswith(_ZSTD) else "lz4"
            yield from _decoded(pa.input_stream(pa.BufferReader(data), codec).read())
        elif data.startswith(_GZIP):
            yield from _decoded(gzip.decompress(data))
        elif data.startswith(b"\x78"):
            yield from _decoded(zlib.decompress(data))


def _buffers(table):
    """Whole buffers, so that a dictionary's unused values are searched as well."""
    arrays = [chunk for column in table.columns for chunk in column.chunks]
    arrays += [array.dictionary for array in arrays if pa.types.is_dictionary(array.type)]
    return [buffer.to_pybytes() for array in arrays for buffer in array.buffers() if buffer]
