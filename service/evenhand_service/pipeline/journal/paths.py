"""Where a journal lives: a directory for each source, holding segments named by their first seq."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from evenhand_service.runtime.disk import claimable
from evenhand_service.runtime.format_versions import require_format

FORMAT = 1
_SEGMENT = "[0-9]" * 20 + ".v[0-9]*"


def segment_path(source: Path, first_seq: int) -> Path:
    return source / f"{first_seq:020d}.v{FORMAT}"


def segments(source: Path) -> list[Path]:
    """Oldest first. Only the last can still grow."""
    found = sorted(source.glob(_SEGMENT))
    for path in found:
        require_format(f"the journal segment {path}", int(path.suffix[2:]), FORMAT)
    return found


def written_segments(root: Path) -> list[Path]:
    """Those of all sources that hold any record."""
    found = []
    for source in claimable(root):
        for path in source.glob(_SEGMENT):
            with suppress(FileNotFoundError):
                if path.stat().st_size:
                    found.append(path)
    return found


def request_seal(root: Path) -> None:
    """Ask every writer to close its active segment. The request is an empty file, which a full disk takes."""
    root.mkdir(parents=True, exist_ok=True)
    (root / f".seal-{secrets.token_hex(8)}").touch()


def seal_requests(root: Path) -> set[Path]:
    return set(root.glob(".seal-*"))


def withdraw_seal_requests(root: Path) -> None:
    for path in seal_requests(root):
        path.unlink(missing_ok=True)


def used_bytes(root: Path) -> int:
    total = 0
    for directory, _, names in os.walk(root):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(directory, name).stat().st_size
    return total
