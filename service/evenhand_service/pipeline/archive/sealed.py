"""JSON files that the archive cannot do without. Each holds its own checksum, and is stored twice."""

import hashlib

from evenhand_service.pipeline.archive.parquet import DamagedFile
from evenhand_service.pipeline.archive.storage import Storage

COPY = ".copy"
_OPENING = b'{"sha256":"%b","content":'
_OPENING_BYTES = len(_OPENING % (b"0" * 64))


def write_sealed(storage: Storage, name: str, content: bytes) -> None:
    data = _seal(content)
    storage.write(name, data)
    storage.write(name + COPY, data)


def read_sealed(storage: Storage, name: str) -> bytes:
    """The content of whichever copy is intact. Raises FileNotFoundError if neither exists."""
    absent = 0
    for each in (name, name + COPY):
        try:
            if (content := _unseal(storage.read(each))) is not None:
                return content
        except FileNotFoundError:
            absent += 1
    if absent == 2:
        raise FileNotFoundError(storage.uri(name))
    raise DamagedFile(f"The archive file {storage.uri(name)} fails its checksum, and has no intact copy")


def is_intact(storage: Storage, name: str) -> bool:
    """Whether both copies are."""
    try:
        return all(_unseal(storage.read(each)) is not None for each in (name, name + COPY))
    except FileNotFoundError:
        return False


def _seal(content: bytes) -> bytes:
    return b"".join((_OPENING % hashlib.sha256(content).hexdigest().encode(), content, b"}"))


def _unseal(data: bytes) -> bytes | None:
    content = data[_OPENING_BYTES:-1]
    return content if _seal(content) == data else None
