"""Input files for the offline tests: small tables and the public data sets."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

PUBLIC = Path(__file__).parents[4] / "shared" / "data"


def public(name):
    """A data set's folder and its reference values."""
    if not (folder := PUBLIC / name).is_dir():
        pytest.skip(f"{name} is not at ../shared/data")
    return folder, json.loads((folder / "expected.json").read_text())


def table(path, **columns):
    data = pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
    (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(data, path)
    return path


def text(path, content):
    path.write_text(content)
    return path
