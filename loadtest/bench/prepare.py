"""Generates and settles the datasets, so that a later run with the same `--keep` only measures."""

from collections.abc import Iterator

from loadtest.bench.heavy.datasets import SMALL_EVENTS, four_weeks, generated, month, with_hot_id, year
from loadtest.bench.heavy.settling import settled
from loadtest.bench.rig import Bench, Row


def measure(bench: Bench) -> Iterator[Row]:
    for shape in (four_weeks, with_hot_id):
        generated(bench, shape(min(bench.events, SMALL_EVENTS)))
    for shape in (four_weeks, month, year):
        dataset = settled(bench, shape(bench.events))
        yield Row(dataset.shape.name, f"settled in {dataset.facts['settle_s']:.0f} s")
