"""Counts of events by type, from the batches that the queries yield: each arm's, and all traffic's."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from evenhand_analysis.aggregates.arrays import Floats
from evenhand_analysis.aggregates.histogram import BUCKETS, Histogram
from evenhand_analysis.aggregates.summary import OTHER, ArmSummary, EventTotals, Population, Summary

LISTED_TYPES = 200
_NONE = EventTotals(0, 0.0)


def commonest(counts: Mapping[str, int], limit: int) -> set[str]:
    """Of two with equal counts, the name that sorts first."""
    return set(sorted(counts, key=lambda name: (-counts[name], name))[:limit])


class ArmEvents:
    """Adds up the results of `queries.event_totals`."""

    def __init__(self, arms: list[str], always_listed: Collection[str]) -> None:
        self._arms, self._always_listed = arms, always_listed
        self._totals: dict[tuple[str, str, bool], dict[str, EventTotals]] = defaultdict(dict)
        self._latency: dict[tuple[str, str, bool], Floats] = defaultdict(partial(np.zeros, BUCKETS))

    def add(self, batches: Iterable[pa.RecordBatch]) -> None:
        for row in _rows(batches):
            cell = row["segment"], self._arms[row["arm"]], row["early"]
            found = EventTotals(row["events"], 0.0 if row["early"] else row["total"])
            self._totals[cell][row["type"]] = self._totals[cell].get(row["type"], _NONE) + found
            if row["bucket"] is not None and not row["early"]:
                self._latency[cell][row["bucket"]] += row["events"]

    def added_to(self, population: Population, segment: str, *, early: bool = False) -> Population:
        """Every arm, with its events. All arms list the same types."""
        counts: Counter[str] = Counter()
        for name in self._arms:
            counts.update({kind: each.count for kind, each in self._totals[segment, name, early].items()})
        listed, arms = commonest(counts, LISTED_TYPES).union(self._always_listed), {}
        for name in self._arms:
            events: dict[str, EventTotals] = {}
            for kind, totals in sorted(self._totals[segment, name, early].items()):
                shown = kind if kind in listed else OTHER
                events[shown] = events.get(shown, _NONE) + totals
            if OTHER in events:
                # A zero says that none of the type is hidden in OTHER.
                events = dict.fromkeys(self._always_listed, _NONE) | events
            latency = Histogram.of(self._latency[segment, name, early])
            arms[name] = replace(population.arms.get(name, ArmSummary()), events=events, latency=latency)
        return Population(arms)


class Traffic:
    """Adds up the results of `queries.traffic`."""

    def __init__(self, always_listed: Collection[str]) -> None:
        self._always_listed = always_listed
        self._events: dict[str, Counter[str]] = defaultdict(Counter)
        self._unassigned: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, batches: Iterable[pa.RecordBatch]) -> None:
        for row in _rows(batches):
            self._events[row["relation"]][row["type"]] += row["events"]
            self._unassigned[row["relation"]][row["type"]] += row["unassigned"]

    def summary(self) -> Summary:
        listed = commonest(self._events["lacking"], LISTED_TYPES).union(self._always_listed)

        def by_type(counts: Counter[str]) -> dict[str, int]:
            found: Counter[str] = Counter()
            for kind, count in sorted(counts.items()):
                found[kind if kind in listed else OTHER] += count
            return dict(found)

        return Summary(
            events=self._events["own"].total(),
            unmatched_events=self._unassigned["own"].total(),
            shared_events=self._events["shared"].total(),
            lacking=by_type(self._events["lacking"]),
            lacking_unassigned=by_type(self._unassigned["lacking"]),
        )


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    return (row for batch in batches for row in batch.to_pylist())
