"""Sums over members, by segment and arm, from the batches that the queries yield."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints, run_lengths, run_starts
from evenhand_analysis.aggregates.histogram import BUCKETS, QUANTILE_STEPS, QuantileSums, quantile_steps
from evenhand_analysis.aggregates.measures import Measure, Total, early_key
from evenhand_analysis.aggregates.moments import NEGLIGIBLE, NO_CAP, WIDTH, AutomaticCap, Moments, sum_moments
from evenhand_analysis.aggregates.outliers import BANDS, NAMING_FENCE, MomentsBySize, size_band, unit_band
from evenhand_analysis.aggregates.summary import ArmSummary, Population
from evenhand_analysis.aggregates.unit_variables import Variables, early_variables, unit_variables
from evenhand_service.history.adjustments import Adjustments, Rows, read_totals
from evenhand_service.history.spool import Spool

_EXAMPLES_PER_BAND = 5


def inputs(measures: Iterable[Measure]) -> list[Total]:
    return list(dict.fromkeys(total for each in measures for total in each.inputs))


def closed(measure: Measure, batch: pa.RecordBatch, ended_ms: int | None, now_ms: int) -> Flags:
    """Which members' windows for the measure have closed. None does after the phase's end and its grace."""
    window, grace_ms = measure.metric.window, measure.metric.grace_ms
    clock_ms = now_ms if ended_ms is None else min(max(now_ms, ended_ms), ended_ms + grace_ms)
    flags: Flags = (
        batch["since_ms"].to_numpy() <= clock_ms - window.to_ms if window else np.ones(len(batch), bool)
    )
    return flags


class MemberSums:
    """A cell is one arm of one segment. Every sum is kept by measure, cell and band of size.

    The regressions and caps are fitted on all the members, so add them all before reading any sums.
    """

    def __init__(
        self,
        arms: Sequence[str],
        measures: Iterable[Measure],
        now_ms: int,
        ended_ms: int | None = None,
        fitted_by: "MemberSums | None" = None,
    ) -> None:
        """With `fitted_by`, these members are among that one's, and take its regressions and caps."""
        self._arms, self._closed = arms, partial(closed, ended_ms=ended_ms, now_ms=now_ms)
        self._means = [each for each in measures if not each.metric.quantile]
        self._quantiles = [each for each in measures if each.metric.quantile]
        self.totals = inputs(self._means)
        self.observed = list(dict.fromkeys(each.totals[0] for each in self._quantiles))
        """The totals that `add_members` and `add_observations` expect."""
        own = Adjustments(self._means, self.totals, ended_ms or now_ms, self._closed)
        self._adjustments: Adjustments = fitted_by._adjustments if fitted_by else own
        self._fits, self._waiting = not fitted_by, Spool()
        self.segments: dict[str, int] = {}
        self._units: Counter[int] = Counter()
        self._mixed: Counter[int] = Counter()
        self._moments: dict[tuple[str, int], dict[int, Floats]] = defaultdict(
            partial(defaultdict, partial(np.zeros, WIDTH))
        )
        self._steps: dict[tuple[str, int], dict[int, Floats]] = defaultdict(
            partial(defaultdict, partial(np.zeros, (QUANTILE_STEPS, BUCKETS)))
        )
        self._examples: dict[tuple[str, int, int], list[int]] = defaultdict(list)

    def add_members(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            cells = self._cells(batch)
            self._units.update(_counts(cells))
            self._mixed.update(_counts(cells[batch["mixed"].to_numpy(zero_copy_only=False)]))
            if not any(each.adjusted for each in self._means):
                self._sum(batch)
                continue
            self._waiting.append(batch)
            if self._fits:
                self._adjustments.add(batch)

    def add_observations(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in _whole_units(batches):
            cells, keys, buckets = (
                self._cells(batch),
                batch["unit_key"].to_numpy(),
                batch["bucket"].to_numpy(),
            )
            totals = read_totals(batch, self.observed)
            for measure in self._quantiles:
                counts = totals[measure.totals[0]].astype(np.int64)
                if len(rows := np.flatnonzero((counts > 0) & self._closed(measure, batch))):
                    self._add_steps(measure, cells[rows], keys[rows], buckets[rows], counts[rows])

    def population(self, segment: str, *, early: bool = False) -> Population:
        """The segment's arms that have units. With `early`, only the sums of their early events."""
        for batch in self._waiting.drain():
            self._sum(batch)
        first = self.segments.get(segment, len(self.segments)) * len(self._arms)
        cells = {name: cell for cell, name in enumerate(self._arms, first) if self._units[cell]}
        return Population({name: self._arm(cell, early) for name, cell in cells.items()})

    def with_examples(self, segment: str) -> Population:
        """As `population`, with the keys of a few units that may be outliers."""
        population = self.population(segment)
        for key in (each.key for each in self._means):
            parts = {
                name: own for name, arm in population.arms.items() if (own := arm.moments_by_size.get(key))
            }
            bands = sum(parts.values(), MomentsBySize()).outlying_bands(uncapped=True, fence=NAMING_FENCE)
            for name, own in parts.items():
                cell = self.segments[segment] * len(self._arms) + self._arms.index(name)
                own.examples.update({str(k): band for band in bands for k in self._examples[key, cell, band]})
        return population

    def _sum(self, batch: pa.RecordBatch) -> None:
        cells, keys, rows = self._cells(batch), batch["unit_key"].to_numpy(), Rows(batch, self.totals)
        for measure in self._means:
            covered, totals = self._closed(measure, batch), [rows.totals[each] for each in measure.totals]
            if measure.early:
                # Few members have early events, so only those that do are in an early measure's sums.
                covered &= np.any(np.abs(totals) > NEGLIGIBLE, axis=0)
                found = early_variables(measure.metric, totals)
            else:
                narrow = self._adjustments.covariates(measure, rows) if measure.adjusted else []
                covariates = [each.astype(float) for each in narrow]
                found = unit_variables(measure.metric, totals, covariates, self._cap(measure).limit or None)
            self._add_moments(measure, found, np.flatnonzero(covered), cells, keys)

    def _cap(self, measure: Measure) -> AutomaticCap:
        return self._adjustments.caps.get(measure.key, NO_CAP) if measure.capped else NO_CAP

    def _cells(self, batch: pa.RecordBatch) -> Ints:
        encoded = batch["segment"].dictionary_encode()
        numbers = [
            self.segments.setdefault(name, len(self.segments)) for name in encoded.dictionary.to_pylist()
        ]
        cells: Ints = (
            np.array(numbers)[encoded.indices.to_numpy()] * len(self._arms) + batch["arm"].to_numpy()
        )
        return cells

    def _add_moments(self, measure: Measure, found: Variables, rows: Ints, cells: Ints, keys: Ints) -> None:
        slots = cells * BANDS + unit_band(*found.uncapped, counts=not measure.metric.sums_values)
        rows = rows[np.argsort(slots[rows], kind="stable")]
        starts = run_starts(slots[rows])
        lengths = run_lengths(starts, len(rows))
        sums = sum_moments(np.repeat(np.arange(len(starts)), lengths), len(starts), *found.take(rows))
        for start, length, row in zip(starts.tolist(), lengths.tolist(), sums, strict=True):
            cell, band = divmod(int(slots[rows[start]]), BANDS)
            self._moments[measure.key, cell][band] += row
            if band:
                # The least keys, so that the choice depends on neither the engine nor the batches.
                examples = self._examples[measure.key, cell, band]
                least = np.sort(keys[rows[start : start + length]])[:_EXAMPLES_PER_BAND].tolist()
                examples[:] = sorted(examples + least)[:_EXAMPLES_PER_BAND]

    def _add_steps(self, measure: Measure, cells: Ints, keys: Ints, buckets: Ints, counts: Ints) -> None:
        starts = run_starts(keys)
        bands = size_band(np.add.reduceat(counts, starts), counts=True)
        slots, groups = np.unique(cells[starts] * BANDS + bands, return_inverse=True)
        places = np.repeat(groups, run_lengths(starts, len(keys))) * BUCKETS + buckets
        steps = quantile_steps(keys, counts, measure.metric.limit or np.inf)
        sums = np.stack([np.bincount(places, step, len(slots) * BUCKETS) for step in steps])
        for slot, own in zip(slots.tolist(), np.split(sums, len(slots), axis=1), strict=True):
            self._steps[measure.key, slot // BANDS][slot % BANDS] += own

    def _arm(self, cell: int, early: bool) -> ArmSummary:
        arm = ArmSummary() if early else ArmSummary(self._units[cell], self._mixed[cell])
        for measure in (each for each in (*self._means, *self._quantiles) if each.early == early):
            key = measure.key.removeprefix(early_key(""))
            if measure.metric.quantile:
                steps = sorted(self._steps[measure.key, cell].items())
                arm.quantiles[key] = {str(band): QuantileSums.of(each) for band, each in steps}
            elif by_band := self._moments[measure.key, cell]:
                bands = sorted(by_band)
                sums = np.array([by_band[band] for band in bands])
                arm.moments[key] = Moments(sums.sum(axis=0), 0.0, *self._cap(measure))
                arm.moments_by_size[key] = MomentsBySize(np.array(bands, float), sums)
        return arm


def _counts(cells: Ints) -> dict[int, int]:
    return dict(enumerate(np.bincount(cells).tolist()))


def _whole_units(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cuts batches that are sorted by unit again, so that no unit lies in two."""
    held: list[pa.RecordBatch] = []
    for batch in batches:
        batch = pa.concat_batches([*held, batch])
        last = int(run_starts(batch["unit_key"].to_numpy())[-1])
        held = [batch.slice(last)]
        if last:
            yield batch.slice(0, last)
    yield from held
