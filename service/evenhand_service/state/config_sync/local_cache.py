"""A node's own copy of the config history and the partition count.

A file is written once and named by its content, so the node's processes share the directory without a lock.
"""

import logging
from contextlib import suppress
from pathlib import Path

from evenhand_service.runtime.disk import write_atomically
from evenhand_service.state.config_sync.version_chain import ChainedVersion, digest_of

log = logging.getLogger(__name__)


class LocalCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def paths(self) -> dict[str, Path]:
        """By digest, the highest version first."""
        paths = sorted(self._directory.glob("[0-9]*-*.json"), reverse=True)
        return {path.stem.partition("-")[2]: path for path in paths}

    def read(self, path: Path) -> bytes | None:
        """None if the file is gone or damaged. A damaged one is removed, so that it is fetched again."""
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        if path.stem.endswith(digest_of(data)):
            return data
        log.warning("Removing %s: it is damaged", path)
        path.unlink(missing_ok=True)
        return None

    def write(self, chained: ChainedVersion) -> None:
        path = self._directory / f"{chained.version.version:08}-{chained.digest}.json"
        if not path.exists():
            write_atomically(path, chained.data)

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
