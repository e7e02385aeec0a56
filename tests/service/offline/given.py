"""What the offline tests start from: small tables, simulated logs, the public data sets and the command."""

import json
from pathlib import Path

import numpy as np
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


PAYS = np.array([[0.1, 0.2, 0.3, 0.7], [0.3, 0.1, 0.2, 0.5]])
"""The chance of a reward, by context and action."""
TARGET = np.array([[0.1, 0.1, 0.2, 0.6], [0.3, 0.1, 0.1, 0.5]])
TRUTH = (PAYS * TARGET).sum(axis=1).mean()
GOOD = np.array([0.4, 0.25, 0.2, 0.15])
POOR = np.array([0.5, 0.3, 0.195, 0.005])
MISSING = np.array([0.4, 0.3, 0.3, 0])


def bandit(rng, rows=5000, logging=GOOD):
    """A log's columns. Its reward model is right where the log can teach it, and ignorant elsewhere."""
    context, action = rng.integers(2, size=rows), rng.choice(4, rows, p=logging)
    q = np.where(logging > 0, PAYS, 0.2)
    return {
        "context": context,
        "action": action,
        "reward": (rng.random(rows) < PAYS[context, action]).astype(float),
        "propensity": logging[action],
        "target_propensity": TARGET[context, action],
        "q_logged": q[context, action],
        "q_target": (q * TARGET).sum(axis=1)[context],
    }


def judged(wins, losses, ties):
    """Control and treatment scores of 0 or 1."""
    counts = [wins, losses, ties]
    return np.repeat([0.0, 1, 1], counts), np.repeat([1.0, 0, 1], counts)
