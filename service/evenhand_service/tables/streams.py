"""Opening a text file, whatever its compression and encoding."""

import io
from pathlib import Path

import pyarrow as pa

from evenhand_service.tables.options import ReadOptions, checked


def suffix(path: Path) -> str:
    """The suffix that names the format: `.csv` for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path, options: ReadOptions | None = None) -> pa.NativeFile:
    """The file's text as UTF-8. With no encoding its bytes are not checked, and any byte-order mark stays."""
    stream = pa.input_stream(path, buffer_size=1 << 16)
    return pa.transcoding_input_stream(stream, checked(options)["encoding"] or "utf-8", "utf-8")


def open_text(path: Path, options: ReadOptions | None = None) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 become lone surrogates, so that the caller can name their line."""
    return io.TextIOWrapper(open_bytes(path, options), "utf-8-sig", "surrogateescape", newline="")
