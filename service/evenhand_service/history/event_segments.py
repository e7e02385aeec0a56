"""Sums over units for segments of events: a date, a day since exposure, or a property's value.

The engine totals each unit's events in each segment, and then sums the totals' products. It does so by random
groups of units, whose totals give the correlations between segments.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from evenhand.durations import DAY_MS
from evenhand.protocol.records import EXPOSURE
from evenhand_analysis import formatting
from evenhand_analysis.aggregates.arrays import Floats, Ints
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec, Total
from evenhand_analysis.aggregates.moments import AFFECTED, CAPPED_SLOTS, NEGLIGIBLE, WIDTH, Moments
from evenhand_analysis.aggregates.segmenting import MAX_TESTED, RANDOM_GROUPS, By, correlations_of
from evenhand_analysis.aggregates.summary import ArmSummary, Breakdown, Correlations, Population
from evenhand_service.history import queries
from evenhand_service.history.cohorts import NEVER, Cohort
from evenhand_service.history.engine import Engine
from evenhand_service.history.sql import double

Part = int | str
"""A segment, as the engine names it."""
_PRODUCTS = ("y", "d", "yy", "yd", "dd", "yyy", "yyd", "ydd", "ddd")
"""In the order of CAPPED_SLOTS."""
_SLOTS = {"": 0, "affected": AFFECTED, "capped": WIDTH - 1} | dict(zip(_PRODUCTS, CAPPED_SLOTS, strict=True))
"""Where each sum stands in `Moments.sums`. The empty product counts units."""


class EventSegments:
    def __init__(
        self, spec: PhaseSpec, measures: Sequence[Measure], by: By, now_ms: int, latest_ms: int
    ) -> None:
        """`latest_ms` is the time of the archive's last event, which may be a little ahead of the clock."""
        self._spec, self._measures, self._by = spec, measures, by
        self._now_ms, self._latest_ms = now_ms, max(now_ms, latest_ms)
        arms = len(spec.labels)
        self._zeros = partial(np.zeros, (arms, RANDOM_GROUPS))
        self._present: dict[Part, Floats] = defaultdict(partial(np.zeros, arms))
        """The units that add to any of the metrics in each segment."""
        self._sums: dict[tuple[str, Part], dict[str, Floats]] = defaultdict(dict)
        """By measure, segment and product. Y and D are by arm and group, and the others by arm."""
        self._members: dict[tuple[int, int], dict[int, Floats]] = defaultdict(
            partial(defaultdict, self._zeros)
        )
        """By `_limits`, and then by the first date or the last day on which they count."""

    @property
    def last_ms(self) -> int:
        """The last instant at which any event counts."""
        return self._limits(None)[0]

    def add(self, engine: Engine, cohort: Cohort) -> None:
        """For dates and days. Metrics of rare events are queried apart, as they have far fewer rows."""
        families = defaultdict(list)
        for measure in self._measures:
            types = {name for total in measure.totals for name in total.term.types}
            families[EXPOSURE if EXPOSURE in types else frozenset(types)].append(measure)
        for family in families.values():
            self._add_sums(engine, f"({self.cells(cohort, family)}) as cells", family)
        self._add_members(engine, cohort)

    def add_stored(self, engine: Engine, cohort: Cohort, table: str) -> None:
        """`table` holds the `cells` of all the measures."""
        self._add_sums(engine, table, self._measures)
        self._add_members(engine, cohort)

    def cells(self, cohort: Cohort, measures: Sequence[Measure]) -> str:
        """A row for each unit and `part` in which it has events."""
        wanted = _totals(measures)
        time = {"date": "time_ms", "days_since_exposure": "(time_ms - since_ms)"}.get(self._by.kind)
        part = f", cast({time} // {DAY_MS} as int) as part" if time else ""
        keys = "unit_key, arm, part" + (", since_ms" if any(each.metric.window for each in measures) else "")
        return f"""
            select {keys}, {queries.aggregates(cohort, wanted)}
            from (select *{part} from {queries.rows(cohort, wanted)} where time_ms >= since_ms)
            group by {keys}"""

    def breakdown(self) -> Breakdown:
        arms, parts = sorted(self._spec.labels), sorted(part for part, n in self._present.items() if n.any())
        everyone = self._limits(None)
        units = {
            part: self._counting(everyone, part).sum(axis=1) if self._by.is_time else self._present[part]
            for part in parts
        }
        values = {
            self._name(part): Population(
                {arm: ArmSummary(round(n)) for arm, n in zip(arms, units[part], strict=True)}
            )
            for part in parts
        }
        correlations = {}
        for measure in self._measures:
            sums = {part: self._completed(measure, part) for part in parts}
            for part, own in sums.items():
                for arm, moments in zip(arms, _moments(own), strict=True):
                    if moments.units:
                        values[self._name(part)].arms[arm].moments[measure.key] = moments
            if tested := sorted(parts, key=lambda part: -sums[part]["affected"].sum())[:MAX_TESTED]:
                y, d = (np.stack([sums[part][name] for part in tested], axis=1) for name in "yd")
                places = {self._name(part): place for place, part in enumerate(tested)}
                correlations[measure.key] = Correlations(
                    places, dict(zip(arms, map(correlations_of, y, d), strict=True))
                )
        return Breakdown(values, correlations)

    def _name(self, part: Part) -> str:
        return f"{formatting.instant(int(part) * DAY_MS):%Y-%m-%d}" if self._by.kind == "date" else str(part)

    def _limits(self, measure: Measure | None) -> tuple[int, int]:
        """The last instant at which events count, and the last `since_ms` whose window has closed."""
        ended_ms, window = self._spec.ended_ms, measure.metric.window if measure else None
        grace_ms = max(
            (each.metric.grace_ms for each in ([measure] if measure else self._measures)), default=0
        )
        end_ms = NEVER if ended_ms is None else ended_ms + grace_ms
        last_ms = min(self._latest_ms, end_ms - 1)
        return last_ms, min(max(self._now_ms, ended_ms or 0), end_ms) - window.to_ms if window else last_ms

    def _add_members(self, engine: Engine, cohort: Cohort) -> None:
        for limits in {self._limits(each) for each in (None, *self._measures)}:
            last_ms, closed_ms = limits
            time = {"date": "since_ms", "days_since_exposure": f"({last_ms} - since_ms)"}.get(
                self._by.kind, "0"
            )
            query = f"""
                select part, arm, random_group, count(*) as units from (
                    select {time} // {DAY_MS} as part, arm, {_group()} from {cohort.members}
                    where since_ms <= {closed_ms})
                group by part, arm, random_group"""
            for part, cell, rows in _by_part(engine.batches(query)):
                self._members[limits][int(part)][cell] += rows["units"].to_numpy()

    def _counting(self, limits: tuple[int, int], part: Part) -> Floats:
        """The members that count in a segment, with or without events in it, by arm and group."""
        members = self._members[limits]
        if self._by.kind == "date":
            edges = [first for first in members if first <= int(part) <= limits[0] // DAY_MS]
        else:
            edges = [last for last in members if not self._by.is_time or last >= int(part)]
        return sum((members[edge] for edge in edges), self._zeros())

    def _add_sums(self, engine: Engine, cells: str, measures: Sequence[Measure]) -> None:
        wanted = _totals(measures)
        variables, present, sums = [], list[str](), dict[tuple[str, str], str]()
        for index, measure in enumerate(measures):
            y, d, capped = _variables(measure, wanted, self._limits(measure)[1])
            variables.append(f"{y} as y{index}, {d} as d{index}, {capped} as capped{index}")
            sums |= {(measure.key, name): each for name, each in _sums(measure, index).items()}
            present += [f"{name}{index} <> 0" for name in ("yd" if measure.metric.is_ratio else "y")]
        query = f"""
            select part, arm, random_group, {_count(" or ".join(present))} as units
                   {"".join(f", {each} as sum_{column}" for column, each in enumerate(sums.values()))}
            from (select {", ".join(["part", "arm", _group(), *variables])} from {cells})
            group by part, arm, random_group"""
        for part, cell, rows in _by_part(engine.batches(query)):
            by_arm = partial(np.bincount, cell[0], minlength=len(self._spec.labels))
            self._present[part] += by_arm(rows["units"].to_numpy())
            for column, (key, name) in enumerate(sums):
                own, found = self._sums[key, part], rows[f"sum_{column}"].to_numpy()
                if name in ("y", "d"):
                    own.setdefault(name, self._zeros())[cell] += found
                else:
                    own[name] = own.get(name, 0.0) + by_arm(found).astype(float)

    def _completed(self, measure: Measure, part: Part) -> dict[str, Floats]:
        """A mean's denominator is 1 for each member that counts. A ratio has only the units with events."""
        none = np.zeros(len(self._spec.labels))
        sums = (
            dict.fromkeys(_SLOTS, none)
            | {"y": self._zeros(), "d": self._zeros()}
            | self._sums[measure.key, part]
        )
        if measure.metric.is_ratio:
            return sums
        members = self._counting(self._limits(measure), part)
        sums |= {"": members.sum(axis=1)}
        return sums | {name: sums[name.strip("d")] for name in _PRODUCTS} | {"d": members}


def _group() -> str:
    return f"abs(unit_key % {RANDOM_GROUPS}) as random_group"


def _totals(measures: Iterable[Measure]) -> list[Total]:
    return list(dict.fromkeys(total for each in measures for total in each.totals))


def _variables(measure: Measure, wanted: list[Total], closed_ms: int) -> tuple[str, str, str]:
    """Y and D as `unit_variables` gives them, and whether the cap applies. An open window has zeros."""
    metric = measure.metric
    totals = [f"coalesce(cast(total_{wanted.index(total)} as double), 0e0)" for total in measure.totals]
    if metric.window:
        totals = [f"case when since_ms <= {closed_ms} then {each} else 0e0 end" for each in totals]
    y, d = (
        f"least({totals[0]}, 1e0)" if metric.is_share else totals[0],
        totals[1] if metric.is_ratio else "1e0",
    )
    if metric.limit is None:
        return y, d, "false"
    sizes = [f"abs({each})" for each in (y, d)[: len(totals)]]
    # In a ratio of a sum and a count, the cap is on the count.
    sizes = [size for size, total in zip(sizes, measure.totals, strict=True) if not total.of_values] or sizes
    limit = double(metric.limit)
    size = f"greatest({', '.join(sizes)}, {limit})"
    return (
        f"{y} * ({limit} / {size})",
        f"{d} * ({limit} / {size})" if metric.is_ratio else d,
        f"{size} > {limit}",
    )


def _sums(measure: Measure, index: int) -> dict[str, str]:
    """The aggregates that `_completed` needs, by the names in `_SLOTS`."""
    ratio = measure.metric.is_ratio
    names = [name for name in _PRODUCTS if ratio or "d" not in name]
    counts = {"affected": f"abs(y{index}) > {double(NEGLIGIBLE)}"}
    counts |= {"": f"y{index} <> 0 or d{index} <> 0"} if ratio else {}
    counts |= {"capped": f"capped{index}"} if measure.metric.limit else {}
    products = {name: f"sum({' * '.join(f'{factor}{index}' for factor in name)})" for name in names}
    return products | {name: _count(each) for name, each in counts.items()}


def _count(condition: str) -> str:
    return f"sum(case when {condition} then 1e0 else 0e0 end)"


def _by_part(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Part, tuple[Ints, Ints], pa.RecordBatch]]:
    """Each segment's rows of a batch, with their arms and groups."""
    for batch in batches:
        encoded = batch["part"].dictionary_encode()
        numbers = encoded.indices.to_numpy()
        batch, start = batch.take(np.argsort(numbers, kind="stable")), 0
        for part, length in zip(encoded.dictionary.to_pylist(), np.bincount(numbers).tolist(), strict=True):
            rows, start = batch.slice(start, length), start + length
            yield part, (rows["arm"].to_numpy(), rows["random_group"].to_numpy()), rows


def _moments(sums: dict[str, Floats]) -> Iterator[Moments]:
    """For each arm."""
    rows = np.zeros((len(sums[""]), WIDTH))
    for name, slot in _SLOTS.items():
        rows[:, slot] = sums[name].reshape(len(rows), -1).sum(axis=1)
    return map(Moments, rows)
