"""A node's own copy of the config history and the partition count.

A file is written once and named by its content, so the node's processes share the directory without a lock.
"""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from evenhand_service.runtime.disk import write_atomically
from evenhand_service.state.config_sync.version_chain import compressed, decompressed, digest_of

log = logging.getLogger(__name__)

_NAME = re.compile(r"([0-9]+)-([0-9a-f]+)\.json")


class LocalCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def numbers(self) -> dict[str, int]:
        """Of every version here, by digest. This lists the whole directory."""
        try:
            names = os.listdir(self._directory)  # noqa: PTH208 (making a Path of each takes ten times as long)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {match[2]: int(match[1]) for match in map(_NAME.fullmatch, names) if match}

    def path(self, number: int, digest: str) -> Path:
        return self._directory / f"{number:08}-{digest}.json"

    def read(self, number: int, digest: str) -> bytes | None:
        """None if the file is gone or damaged. A damaged one is removed, so that it is fetched again."""
        path = self.path(number, digest)
        try:
            data = decompressed(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        if digest_of(data) == digest:
            return data
        log.warning("Removing %s: it is damaged", path)
        path.unlink(missing_ok=True)
        return None

    def write(self, number: int, data: bytes) -> None:
        if not (path := self.path(number, digest_of(data))).exists():
            write_atomically(path, compressed(data))

    def partitions(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self._directory / "partitions").read_bytes())
        return None

    def write_partitions(self, count: int) -> None:
        write_atomically(self._directory / "partitions", b"%d" % count)

    def applied_file(self) -> bytes | None:
        """The digest of the config file that this node last started with."""
        with suppress(FileNotFoundError):
            return (self._directory / "applied-file").read_bytes()
        return None

    def write_applied_file(self, digest: bytes) -> None:
        write_atomically(self._directory / "applied-file", digest)
