"""Small files that unpack into a gigabyte, or into a vast table, are refused under a memory cap."""

import gzip
import json
import subprocess
import sys

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.stress.capped import HEADROOM_BYTES, MIB

READER = f"""
import sys, pathlib, duckdb, psutil
from evenhand.errors import InvalidInput
from evenhand_service.history.import_rows import event_tables

def read(path):
    try:
        [table] = event_tables(pathlib.Path(path), None)
        return f"{{sum(map(len, table.records(2**41)))}} rows"
    except InvalidInput as error:
        return error

# Libraries reserve address space as they start, so the cap starts from what is reserved.
print(read(sys.argv[1]), read(sys.argv[2]))
process = psutil.Process()
process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + {HEADROOM_BYTES},) * 2)
for path in sys.argv[3:]:
    print(read(path))
"""
HEADER, ROW = "type,unit,time", "click,u,2026-01-01"
EVENT = {"type": "click", "unit": "u", "time": "2026-01-01"}


def bomb(start, filler, end=""):
    return (
        gzip.compress(start.encode())
        + gzip.compress(filler.encode() * MIB) * 1024
        + gzip.compress(end.encode())
    )


def wide(count):
    return HEADER + "".join(f",property:p{n}" for n in range(count)) + f"\n{ROW}{',' * count}\n"


def lines(events):
    return "\n".join(map(json.dumps, events))


def parquet(**columns):
    pq.write_table(
        pa.Table.from_pylist([EVENT | columns]), sink := pa.BufferOutputStream(), compression="zstd"
    )
    return sink.getvalue().to_pybytes()


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can limit a running process")
def test_an_import_past_a_limit_is_refused_in_a_short_message(tmp_path):
    files = {
        "plain.csv": (f"{HEADER}\n{ROW}", None),
        "plain.jsonl": (lines([EVENT]), None),
        "widest.csv": (wide(200), "1 rows"),
        "wide.csv": (wide(20_000), "over 200 columns"),
        "sparse.jsonl": (lines(EVENT | {f"property:p{n}": 1} for n in range(50_000)), "over 200 columns"),
        "cell.csv.gz": (bomb(f"{HEADER}\n{ROW}\nclick,", "x"), "line 3 is over 4 MB"),
        "cells.csv.gz": (bomb(f"{HEADER}\n{ROW}\nclick,", ","), "line 3 is over 4 MB"),
        "quote.csv.gz": (bomb(f'{HEADER}\n{ROW}\nclick,"', "\n"), "line 3: a quoted cell does not close"),
        "text.jsonl.gz": (bomb(lines([EVENT]) + '\n{"unit": "', "x", '"}'), "over 16 MB"),
        "deep.jsonl": (lines([EVENT])[:-1] + ', "properties": ' + "[" * MIB + "]" * MIB + "}", "nested"),
        "id.parquet": (parquet(id="x" * 16 * MIB), "at most 256 bytes"),
        "text.parquet": (parquet(properties={"a": "x" * 16 * MIB}), "at most 256 bytes"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    done = subprocess.run(
        [sys.executable, "-c", READER, *files], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    expected = ["1 rows 1 rows", *(words for _, words in files.values() if words)]
    for said, words in zip(done.stdout.splitlines(), expected, strict=True):
        assert words in said and len(said) < 400, done.stdout
