"""Finding the programs that tests need."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"


def missing(what, remedy):
    """Skip the test, except in CI, where a skip would hide that it never runs."""
    message = f"{what} is missing: {remedy}"
    if os.environ.get("CI") == "true":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def program(name, remedy="install it, or install micromamba and run `make test`"):
    path = shutil.which(name, path=f"{CACHE}/tools/bin:{CACHE}/bin") or shutil.which(name)
    return path or missing(name, remedy)
