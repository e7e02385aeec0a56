"""Checking an output's path before any call is paid for."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from evenhand.errors import InvalidInput
from evenhand_service.offline.trec import File
from evenhand_service.tables.reader import Files, expand


def output_path(output: File, inputs: Sequence[Files], is_model_labelled: Callable[[Path], bool]) -> Path:
    """Only a model's labels may be replaced, since the cache can give them again."""
    path = Path(output)
    nearest = next(each for each in path.absolute().parents if each.exists()) if path.name else path
    if (path.exists() and not path.is_file()) or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidInput(f"{path} cannot be written. Give --output a file in a directory that can.")
    if not path.exists():
        return path
    if any(path.samefile(each) for files in inputs for each in expand(files)):
        raise InvalidInput(f"{path} is both an input and the output. Give another --output.")
    with suppress(InvalidInput):
        if not path.stat().st_size or is_model_labelled(path):
            return path
    raise InvalidInput(f"{path} exists, and is not a judge's output. Delete it, or give another --output.")
