"""Pickles a rollup into a checkpoint directory, which only the same code may read."""

import hashlib
import os
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import evenhand
import evenhand_analysis

_STATE = "state.pickle"


@cache
def code_digest() -> str:
    """Changes with any code whose objects a checkpoint may hold."""
    digest = hashlib.sha256(f"{sys.version_info[:2]} {np.__version__}".encode())
    for file in (evenhand.__file__, evenhand_analysis.__file__, Path(__file__).parents[1]):
        for source in sorted(Path(file).parent.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def save(state: object, scratch: Path, directory: Path) -> None:
    """The files in `scratch` never change, so hard links to them are as good as copies."""

    class Saver(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return str(value.relative_to(scratch)) if isinstance(value, Path) else None

    directory.mkdir(parents=True)
    for file in scratch.iterdir():
        os.link(file, directory / file.name)
    with (directory / _STATE).open("wb") as stream:
        Saver(stream, protocol=5).dump(state)


def load(directory: Path, scratch: Path) -> Any:
    class Loader(pickle.Unpickler):
        def persistent_load(self, name: str) -> Path:
            return scratch / name

    scratch.mkdir(parents=True)
    for file in directory.iterdir():
        if file.name != _STATE:
            os.link(file, scratch / file.name)
    with (directory / _STATE).open("rb") as stream:
        return Loader(stream).load()
