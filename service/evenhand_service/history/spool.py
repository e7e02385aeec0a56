"""Batches that wait for a second pass: in memory while they are few, and then in a file with no name."""

import tempfile
import weakref
from collections.abc import Iterator

import pyarrow as pa

IN_MEMORY_BYTES = 32 << 20
_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._sizes: list[int] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def append(self, batch: pa.RecordBatch) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as writer:
            writer.write_batch(batch)
        self._sizes.append(self._file.write(sink.getvalue()))

    def drain(self) -> Iterator[pa.RecordBatch]:
        """In order. Read it to its end before appending more."""
        sizes, self._sizes = self._sizes, []
        self._file.seek(0)
        for size in sizes:
            yield from pa.ipc.open_stream(self._file.read(size))
        self._file.seek(0)
