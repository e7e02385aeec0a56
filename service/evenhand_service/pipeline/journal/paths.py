"""Where a journal lives: a directory for each source, holding segments named by their first seq."""

import os
from contextlib import suppress
from pathlib import Path

from evenhand_service.runtime.format_versions import require_format

FORMAT = 1


def segment_path(source: Path, first_seq: int) -> Path:
    return source / f"{first_seq:020d}.v{FORMAT}"


def segments(source: Path) -> list[Path]:
    """Oldest first. Only the last can still grow."""
    found = sorted(source.glob("[0-9]" * 20 + ".v[0-9]*"))
    for path in found:
        require_format(f"the journal segment {path}", int(path.suffix[2:]), FORMAT)
    return found


def used_bytes(root: Path) -> int:
    total = 0
    for directory, _, names in os.walk(root):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(directory, name).stat().st_size
    return total
