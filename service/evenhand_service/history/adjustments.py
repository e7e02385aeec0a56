"""Fits each measure's cap and regression on a phase's members, and gives the members their covariates."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.aggregates.measures import HISTORY_SPANS, Measure, Total
from evenhand_analysis.aggregates.moments import AutomaticCap
from evenhand_analysis.aggregates.unit_variables import earlier_numerator, unit_variables
from evenhand_analysis.stats.caps import automatic_cap
from evenhand_analysis.stats.regression import Covariates, Model, fit, linearised
from evenhand_service.history.cohorts import NEVER
from evenhand_service.pipeline.archive.keys import text_keys

SAMPLE_UNITS = 50_000
"""The model is fitted on the members with the least keys, which are a random sample."""


def read_totals(batch: pa.RecordBatch, wanted: Sequence[Total]) -> dict[Total, Floats]:
    return {
        total: batch[f"total_{index}"].fill_null(0).to_numpy().astype(float, copy=False)
        for index, total in enumerate(wanted)
    }


class Rows:
    """A batch of `queries.totals`."""

    def __init__(self, batch: pa.RecordBatch, wanted: Sequence[Total]) -> None:
        self.batch, self.totals = batch, read_totals(batch, wanted)

    def history(self, measure: Measure) -> Floats:
        return np.array([self.totals[each] for each in measure.covariates]).T

    def covariates(self, measure: Measure) -> Covariates:
        keys, exposed_ms = (self.batch[name].to_numpy() for name in ("unit_key", "exposed_ms"))
        return Covariates(keys, self.history(measure), exposed_ms, self._dimensions)

    @cached_property
    def _dimensions(self) -> dict[str, Ints]:
        lists = self.batch["first_dimensions"]
        pairs, owners = lists.flatten().dictionary_encode(), pc.list_parent_indices(lists).to_numpy()
        if not len(pairs):
            return {}
        names = pc.list_element(pc.split_pattern(pairs.dictionary, "=", max_splits=1), 0).dictionary_encode()
        codes, hashes = pairs.indices.to_numpy(), text_keys(pa.chunked_array([pairs.dictionary]))
        table = np.zeros((len(names.dictionary), len(lists)), np.int64)
        table[names.indices.to_numpy()[codes], owners] = hashes[codes]
        return dict(zip(names.dictionary.to_pylist(), table, strict=True))


class _Fitted(NamedTuple):
    cap: AutomaticCap | None
    model: Model | None


class Adjustments:
    """Add every member once, and only then read. The result does not depend on their order."""

    def __init__(
        self,
        measures: Iterable[Measure],
        wanted: Sequence[Total],
        clock_ms: int,
        closed: Callable[[Measure, pa.RecordBatch], Flags],
    ) -> None:
        """`closed` says which members' windows have closed by `clock_ms`."""
        self._measures = [each for each in measures if each.adjusted]
        self._wanted, self._clock_ms, self._closed = wanted, clock_ms, closed
        self._members = 0
        self._sample: list[pa.RecordBatch] = []
        self._last_key, self._first_ms = np.iinfo(np.int64).max, NEVER
        self._earlier_sums: dict[tuple[str, int], list[Floats]] = defaultdict(list)

    def add(self, batch: pa.RecordBatch) -> None:
        if not self._measures:
            return
        self._members += len(batch)
        self._first_ms = min(self._first_ms, pc.min(batch["exposed_ms"]).as_py())
        self._sample.append(batch.filter(pc.less_equal(batch["unit_key"], self._last_key)))
        if sum(map(len, self._sample)) > 2 * SAMPLE_UNITS:
            self._sample = [self._sampled()]
            self._last_key = self._sample[0]["unit_key"][-1].as_py()
        if capped := [each for each in self._measures if each.capped]:
            rows = Rows(batch, self._wanted)
            for measure in capped:
                sums = rows.history(measure)[:, : len(HISTORY_SPANS)].cumsum(axis=1)
                for (_, span_ms), own in zip(HISTORY_SPANS, sums.T, strict=True):
                    self._earlier_sums[measure.key, span_ms].append(own[own != 0])

    @property
    def caps(self) -> dict[str, AutomaticCap]:
        return {key: each.cap for key, each in self._fitted.items() if each.cap}

    def covariates(self, measure: Measure, rows: Rows) -> list[NDArray[Any]]:
        """The last three variables of `Moments`, in the narrow types in which the live tier holds them."""
        cap, model = self._fitted[measure.key]
        earlier = earlier_numerator(measure.metric, rows.totals[measure.recent_totals[0]], cap and cap.limit)
        if model:
            predicted, known = model.predict(rows.covariates(measure)), np.ones(len(earlier), bool)
        else:
            predicted, known = np.zeros(len(earlier)), rows.history(measure).any(axis=1) | (earlier != 0)
        earlier = earlier.astype(np.float32 if measure.recent_totals[0].of_values else np.uint32)
        return [earlier, predicted.astype(np.float16), known.astype(np.uint8)]

    def _sampled(self) -> pa.RecordBatch:
        batch = pa.concat_batches(self._sample)
        return batch.take(np.argsort(batch["unit_key"].to_numpy())[:SAMPLE_UNITS])

    @cached_property
    def _fitted(self) -> dict[str, _Fitted]:
        if not self._sample:
            return defaultdict(lambda: _Fitted(None, None))
        everyone = Rows(self._sampled(), self._wanted)
        return {each.key: self._fit(each, everyone) for each in self._measures}

    def _fit(self, measure: Measure, rows: Rows) -> _Fitted:
        if not (closed := self._closed(measure, rows.batch)).all():
            rows = Rows(rows.batch.filter(closed), self._wanted)
        totals, cap = [rows.totals[each] for each in measure.totals], None
        if measure.capped:
            elapsed_ms, window = self._clock_ms - self._first_ms, measure.metric.window
            earlier = {ms: np.concatenate(self._earlier_sums[measure.key, ms]) for _, ms in HISTORY_SPANS}
            length_ms = window.to_ms - window.from_ms if window else elapsed_ms
            cap = automatic_cap(earlier, self._members, length_ms, totals[0])
        y, d, *_ = unit_variables(measure.metric, totals, cap=cap and cap.limit).columns
        return _Fitted(cap, fit(rows.covariates(measure), linearised(y, d), rows.batch["arm"].to_numpy()))
