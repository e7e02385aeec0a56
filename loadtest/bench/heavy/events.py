"""Generates traffic as production has it, in arrays. Archives, imports and live requests all come from here.

A visit is an exposure with about one outcome. Regular units make most visits, some far more than others. The
other units arrive at a steady rate, and leave after a few days.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.bucketing import BUCKETS, arm_salt, bucket
from evenhand.protocol.records import unit_hash
from evenhand_service.pipeline.archive.schema import SCHEMA
from loadtest.bench.heavy.config import ARMS, DAY_MS, DIMENSIONS, Run, running_name
from loadtest.bench.rig import LAYERS

OUTCOMES = {
    "latency": 0.55,
    "click": 0.18,
    "view": 0.1,
    "dwell": 0.06,
    "cart": 0.04,
    "like": 0.03,
    "purchase": 0.02,
    "share": 0.01,
    "error": 0.01,
}
"""The chance that a visit has each."""
TYPES = ("exposure", *OUTCOMES)
WITH_ID, REPEATED, LATE, BY_REGULARS = 0.9, 0.01, 0.01, 0.6
"""Shares: of records, of those with an id, of visits, and of visits."""
LATEST_MS = 3 * DAY_MS
STAY_MS = 2 * DAY_MS
HOT_UNIT = 0
_VISIT_MS = 2_000
_CLICK = TYPES.index("click")
_VALUED = np.isin(TYPES, ("latency", "dwell", "purchase"))
_RECORDS_A_VISIT = (1 + sum(OUTCOMES.values())) * (1 + WITH_ID * REPEATED)
_HEX = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


class Records(NamedTuple):
    """In order of arrival. Units and ids are numbers, which `uuids` spells. An id of zero is none."""

    unit: np.ndarray
    type: np.ndarray
    time_ms: np.ndarray
    value: np.ndarray
    id: np.ndarray
    request: np.ndarray
    repeat: np.ndarray

    def take(self, rows: np.ndarray) -> "Records":
        return Records(*(column[rows] for column in self))

    def count_into(self, by_unit: np.ndarray) -> None:
        """Adds the records that are not repeats."""
        np.add.at(by_unit, self.unit[~self.repeat], 1)


class Population(NamedTuple):
    hashes: np.ndarray
    arms: np.ndarray
    """By layer and unit, the arm that the running experiment's own hash gives."""


@cache
def population(units: int) -> Population:
    ids = uuids(np.arange(units)).to_pylist()
    salts = [arm_salt(running_name(layer), 1) for layer in range(LAYERS)]
    buckets = [np.fromiter((bucket(salt + each) for each in ids), np.int16, units) for salt in salts]
    return Population(np.fromiter(map(unit_hash, ids), np.uint32, units), np.array(buckets) >= BUCKETS // 2)


@dataclass(frozen=True)
class Generator:
    units: int
    turnover_ms: int
    """All the units that are not regulars arrive within this time."""
    layers: list[list[Run]]
    end_ms: int
    hot_share: float = 0

    def records(self, begin_ms: int, end_ms: int, count: float) -> Records:
        """About `count` records that arrive in this period. The same period gives the same records."""
        rng = np.random.default_rng([abs(begin_ms - self.end_ms), begin_ms < self.end_ms])
        visits = int(count / _RECORDS_A_VISIT + rng.random())
        arrived_ms = np.sort(rng.integers(begin_ms, end_ms, visits))
        late_ms = np.where(rng.random(visits) < LATE, rng.integers(LATEST_MS, size=visits), 0)
        visited_ms = np.maximum(arrived_ms - 2 * _VISIT_MS - late_ms, self.layers[0][0].started_ms)
        units = self._units(rng, visited_ms)

        chances = np.array([1, *OUTCOMES.values()], np.float32)
        visit, kind = np.nonzero(rng.random((visits, len(TYPES)), np.float32) < chances)
        size, exposed = len(visit), kind == 0
        ids = rng.integers(1, 2**63, size)
        records = Records(
            unit=units[visit],
            type=kind,
            time_ms=visited_ms[visit] + rng.integers(1, _VISIT_MS, size) * ~exposed,
            value=rng.lognormal(3.5, 0.4, size).round(2),
            id=ids * (rng.random(size) < WITH_ID),
            request=ids[exposed][visit] * (kind == _CLICK),
            repeat=np.zeros(size, bool),
        )
        again = np.flatnonzero((rng.random(size) < REPEATED) & (records.id != 0))
        places = np.minimum(again + rng.integers(1, 20_000, len(again)), size)
        rows = np.insert(np.arange(size), places, again)
        return records.take(rows)._replace(repeat=np.insert(records.repeat, places, True))

    def table(self, records: Records, source: str, seq: np.ndarray) -> pa.Table:
        """As a consumer would archive them."""
        exposed = records.type == 0
        units = records.unit[exposed]
        columns = {
            "source": pa.repeat(source, len(seq)),
            "seq": seq,
            "type": pa.array(TYPES).take(records.type),
            "unit_type": pa.repeat("user", len(seq)),
            "unit": uuids(records.unit),
            "time": records.time_ms,
            "value": pa.array(records.value, mask=~_VALUED[records.type]),
            "id": _ids(records.id),
            "request": _ids(records.request),
            "arms": _lists(exposed, *self._arms(units, records.time_ms[exposed])),
            "dimensions": _lists(exposed, *_dimensions(units)),
        }
        return pa.table({f.name: columns.get(f.name, pa.nulls(len(seq), f.type)) for f in SCHEMA}).cast(
            SCHEMA
        )

    def _units(self, rng: np.random.Generator, times_ms: np.ndarray) -> np.ndarray:
        regulars, size = self.units // 2, len(times_ms)
        others, draw = self.units - regulars, rng.random(size)
        # The busiest regular has a hundred times the mean's visits, and a tenth of them make nearly half.
        regular = regulars * (draw**3 + 0.01 * draw) / 1.01
        arrived_ms = times_ms - self.end_ms - rng.exponential(STAY_MS, size)
        other = regulars + np.floor(arrived_ms / self.turnover_ms * others) % others
        units = np.where(rng.random(size) < BY_REGULARS, regular, other).astype(np.int64)
        return np.where(rng.random(size) < self.hot_share, HOT_UNIT, units)

    def _arms(self, units: np.ndarray, times_ms: np.ndarray) -> tuple[list[str], np.ndarray]:
        """No request is ever decided for an ended run, so a quicker hash gives its arms."""
        labels: list[str] = []
        chosen = np.empty((len(units), LAYERS), np.int32)
        for layer, runs in enumerate(self.layers):
            run = np.searchsorted([each.started_ms for each in runs], times_ms, side="right") - 1
            arm = population(self.units).arms[layer, units]
            if len(runs) > 1:
                arm = np.where(run == len(runs) - 1, arm, _mix(units + ((len(labels) + run) << 32)) >> 63 > 0)
            chosen[:, layer] = len(labels) + 2 * run + arm
            labels += [each.label(name) for each in runs for name in ARMS]
        return labels, chosen


def uuids(numbers: np.ndarray) -> pa.Array:
    """Different numbers give different ids, which are as incompressible as random ones."""
    first = _mix(numbers)
    digits = _HEX[np.column_stack([first, _mix(first)]).view(np.uint8)].view(np.uint8)
    text = np.full((len(numbers), 36), ord("-"), np.uint8)
    for dashes, (start, stop) in enumerate([(0, 8), (8, 12), (12, 16), (16, 20), (20, 32)]):
        text[:, start + dashes : stop + dashes] = digits[:, start:stop]
    offsets = np.arange(len(numbers) + 1, dtype=np.int32) * 36
    return pa.StringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(text))


def _ids(numbers: np.ndarray) -> pa.Array:
    given = numbers != 0
    return uuids(numbers[given]).take(pa.array(np.cumsum(given) - 1, mask=~given))


def _dimensions(units: np.ndarray) -> tuple[list[str], np.ndarray]:
    texts: list[str] = []
    chosen = np.empty((len(units), len(DIMENSIONS)), np.int32)
    draws = _mix(~units).view(np.uint8).reshape(-1, 8) / 256
    for column, (name, values) in enumerate(DIMENSIONS.items()):
        chosen[:, column] = len(texts) + values * draws[:, column] ** 2
        texts += [f"{name}={name[0]}{value}" for value in range(values)]
    return texts, chosen


def _lists(present: np.ndarray, texts: list[str], chosen: np.ndarray) -> pa.Array:
    """A row of `chosen` for each record that is `present`, and null for the rest."""
    offsets = (np.append(0, np.cumsum(present)) * chosen.shape[1]).astype(np.int32)
    items = pc.take(pa.array(texts), chosen.ravel(), boundscheck=False)
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array(~present))


def _mix(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64, which is a bijection."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31
