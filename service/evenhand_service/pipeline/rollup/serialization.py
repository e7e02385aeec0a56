"""Pickles a rollup into a checkpoint directory. Each file's name ends in its checksum."""

import io
import os
import pickle
import secrets
import zlib
from functools import partial
from pathlib import Path
from typing import Any

LAYOUT = 3
"""Raise it when what a checkpoint holds changes, which a test watches, or how events are counted."""
_STATE = ".pickle"
_READ_BYTES = 1 << 20


def write_checksummed(directory: Path, data: memoryview, suffix: str) -> Path:
    path = directory / f"{secrets.token_hex(8)}-{zlib.crc32(data):08x}{suffix}"
    path.write_bytes(data)
    return path


def save(state: object, scratch: Path, directory: Path) -> None:
    """The files in `scratch` never change, so hard links to them are as good as copies."""

    class Saver(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return str(value.relative_to(scratch)) if isinstance(value, Path) else None

    directory.mkdir(parents=True)
    for file in scratch.iterdir():
        os.link(file, directory / file.name)
    Saver(stream := io.BytesIO(), protocol=5).dump(state)
    write_checksummed(directory, stream.getbuffer(), _STATE)


def load(directory: Path, scratch: Path) -> Any:
    class Loader(pickle.Unpickler):
        def persistent_load(self, name: str) -> Path:
            return scratch / name

    scratch.mkdir(parents=True)
    for file in directory.iterdir():
        _verify(file)
        if file.suffix != _STATE:
            os.link(file, scratch / file.name)
    [state] = directory.glob(f"*{_STATE}")
    with state.open("rb") as stream:
        return Loader(stream).load()


def _verify(file: Path) -> None:
    checksum = 0
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, _READ_BYTES), b""):
            checksum = zlib.crc32(block, checksum)
    if not file.stem.endswith(f"-{checksum:08x}"):
        raise ValueError(f"{file.name} fails its checksum")
