"""Keeps erased units from entering again, by a replayed topic, an adopted journal or a repeated import."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import numpy as np
import orjson
import pyarrow as pa

from evenhand.config.model import DEFAULT_UNIT_TYPE
from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.arrays import Flags, Ints
from evenhand_service.pipeline.archive.dated import times_ms
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.keys import KeySet
from evenhand_service.pipeline.archive.manifest import Manifest

_UNIT, _UNIT_TYPE = (
    re.compile(rb'"%b"\s*:\s*(?:("(?:[^"\\]|\\.)*")|(-?\d+))' % name) for name in (b"unit", b"unit_type")
)
_TIME = re.compile(rb'"time"\s*:\s*(\d{1,18})\s*[,}]')


class Tombstones:
    """Unit keys, each with the time up to which its records are refused."""

    def __init__(self, erased: Iterable[tuple[Ints, int]] = ()) -> None:
        parts = [(np.zeros(0, np.int64), 0), *erased]
        keys = np.concatenate([keys for keys, _ in parts])
        until_ms = np.concatenate([np.full(len(keys), until_ms) for keys, until_ms in parts])
        # A search finds the first of equal keys, which is then the latest.
        self._keys, self._until_ms = KeySet(keys), until_ms[np.lexsort((-until_ms, keys))]

    @classmethod
    def of(cls, archive: Archive, manifest: Manifest) -> Self:
        return cls((archive.erased_keys(erasure), erasure.until_ms) for erasure in manifest.erasures)

    def __bool__(self) -> bool:
        return bool(len(self._until_ms))

    def covers(self, keys: Ints, times: Ints) -> Flags:
        covered = np.zeros(len(keys), bool)
        rows, at = self._keys.find(keys)
        covered[rows] = times[rows] <= self._until_ms[at]
        return covered

    def filter(self, keyed: pa.Table) -> pa.Table:
        """The rows that may stay. The table has `unit_key` and `time`."""
        if not self or not len(keyed):
            return keyed
        covered = self.covers(keyed["unit_key"].to_numpy(), times_ms(keyed))
        return keyed.filter(~covered) if covered.any() else keyed

    def holds(self, raw_line: bytes) -> bool:
        """Whether a message, which need not be a valid record or even whole JSON, is an erased unit's."""
        return bool(self.units_in(raw_line))

    def units_in(self, raw_line: bytes) -> list[str]:
        """The erased units that a message names. Without a readable time, it counts as old."""
        if not self or not (units := _texts(_UNIT, raw_line)):
            return []
        time_ms = min(map(int, _TIME.findall(raw_line)), default=0)
        kinds = _texts(_UNIT_TYPE, raw_line) or {DEFAULT_UNIT_TYPE}
        pairs = [(kind, unit) for kind in kinds for unit in units]
        covered = self.covers(np.array([unit_key(*pair) for pair in pairs]), np.full(len(pairs), time_ms))
        return [unit for (_, unit), erased in zip(pairs, covered, strict=True) if erased]


def _texts(field: re.Pattern[bytes], line: bytes) -> set[str]:
    found = set()
    for quoted, number in field.findall(line):
        with suppress(orjson.JSONDecodeError):
            found.add(orjson.loads(quoted) if quoted else number.decode())
    return found
