"""A phase's metrics in segments: of its units, or of their events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from evenhand.errors import NotFound
from evenhand.formatting import show
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.segmenting import By
from evenhand_analysis.aggregates.summary import NO_VALUE, OTHER, ArmSummary, Breakdown, Population
from evenhand_service.history import filters
from evenhand_service.history.cohorts import Cohort, only_triggered, split_by
from evenhand_service.history.engine import Engine
from evenhand_service.history.event_segments import EventSegments
from evenhand_service.history.member_cache import MemberCache
from evenhand_service.history.member_sums import MemberSums
from evenhand_service.history.other_arms import other_arms
from evenhand_service.history.shard_pairs import in_pairs
from evenhand_service.history.sql import one_of, text
from evenhand_service.history.stored_members import enrolled
from evenhand_service.history.summaries import add_members, phase_shards
from evenhand_service.history.timed_exposures import each_cohort
from evenhand_service.pipeline.archive.horizon import first_ms, history_horizon_ms
from evenhand_service.pipeline.archive.snapshot import Shard, Snapshot

LISTED_VALUES = 250


def breakdown(
    engine: Engine,
    snapshot: Snapshot,
    spec: PhaseSpec,
    measures: dict[str, Measure],
    now_ms: int,
    by: str,
    *,
    other: PhaseSpec | None = None,
    dimensions: Sequence[str],
    members: MemberCache | None = None,
) -> Breakdown:
    """`other` is the phase that `experiment:NAME` names. Quantiles and early events are left out."""
    means = [each for each in measures.values() if not (each.early or each.metric.quantile)]
    phase, parsed = _Phase(engine, snapshot, spec, means, now_ms, members), By.parse(by, dimensions)
    if parsed is None or (parsed.kind == "experiment" and other is None):
        raise NotFound(f"There is no breakdown by {show(by)}.")
    if parsed.kind == "experiment" and other:
        return phase.by_experiment(other)
    if parsed.kind == "dimension":
        return phase.by_dimension(parsed.name)
    if not means:
        return Breakdown()
    return phase.by_time(parsed) if parsed.is_time else phase.by_property(parsed, parsed.name in dimensions)


class _Values:
    """Counts each value's units. A breakdown with few values is done in the pass that counts them."""

    def __init__(self) -> None:
        self._units = pa.schema({"value": pa.string(), "units": pa.int64()}).empty_table()

    @property
    def are_few(self) -> bool:
        return len(self._units) <= LISTED_VALUES

    def add(self, engine: Engine, table: str, column: str) -> None:
        counts = f"""select {column} as value, count(*) as units from {table}
                     where not ({one_of(column, [NO_VALUE, OTHER])}) group by {column}"""
        found = [pa.Table.from_batches([each]).cast(self._units.schema) for each in engine.batches(counts)]
        units = pa.concat_tables([self._units, *found]).group_by("value").aggregate([("units", "sum")])
        self._units = units.rename_columns({"units_sum": "units"})

    def pooled(self, value: str) -> str:
        """The expression, with all but the values that have the most units as OTHER."""
        top = self._units.sort_by([("units", "descending"), ("value", "ascending")])[:LISTED_VALUES]
        listed = one_of(value, [NO_VALUE, *top["value"].to_pylist()])
        return f"case when {listed} then {value} else {text(OTHER)} end"


@dataclass(frozen=True)
class _Phase:
    engine: Engine
    snapshot: Snapshot
    spec: PhaseSpec
    measures: list[Measure]
    now_ms: int
    members: MemberCache | None

    def by_dimension(self, name: str) -> Breakdown:
        value = f"coalesce({filters.dimension(name)}, {text(NO_VALUE)})"
        sums, values = self._member_sums(), _Values()

        def add(engine: Engine, cohort: Cohort, counting: bool = False) -> None:
            if counting:
                values.add(engine, cohort.members, "segment")
            if values.are_few or not counting:
                add_members(engine, cohort, sums)

        self._by_first_exposure(partial(add, counting=True), value)
        if not values.are_few:
            sums = self._member_sums()
            self._by_first_exposure(add, values.pooled(value))
        return _of_members(sums)

    def by_experiment(self, other: PhaseSpec) -> Breakdown:
        engine, snapshot, spec, sums = self.engine, self.snapshot, self.spec, self._member_sums()
        since_ms = first_ms(other.started_ms, snapshot.first_exposure_ms(other.key))
        shards, members = phase_shards(snapshot, spec), self.members
        if since_ms < history_horizon_ms(spec.started_ms, snapshot.first_exposure_ms(spec.key)):
            # These shards have other files than the phase's own, and would displace its stored members.
            shards, members = (
                phase_shards(snapshot, spec._replace(started_ms=since_ms), covariates=False),
                None,
            )
        arms = " ".join(f"when {index} then {text(name)}" for index, name in enumerate(sorted(other.labels)))
        segment = f"case other_0 {arms} else {text(NO_VALUE)} end"

        def add(engine: Engine, shard: Shard) -> None:
            with enrolled(
                engine, members, snapshot.manifest, shard, spec, self.measures, self.now_ms
            ) as cohort:
                if cohort:
                    cohort = only_triggered(engine, cohort) if spec.trigger else cohort
                    engine.store(
                        "by_other_arm",
                        f"""select members.* exclude (segment), {segment} as segment
                            from {cohort.members} as members
                            left join {other_arms(cohort, [other], since_ms)} using (unit_key)""",
                    )
                    add_members(engine, replace(cohort, members="by_other_arm"), sums)

        in_pairs(engine, shards, add)
        return _of_members(sums)

    def by_time(self, by: By) -> Breakdown:
        sums = self._event_segments(by)
        self._each_cohort(sums.add)
        return sums.breakdown()

    def by_property(self, by: By, is_dimension: bool) -> Breakdown:
        found = filters.text_of(by.name) if is_dimension else filters.property_text(by.name)
        value = f"coalesce({found}, {text(NO_VALUE)})"
        sums, values = self._event_segments(by), _Values()

        def add(engine: Engine, cohort: Cohort, counting: bool = False) -> None:
            engine.store("cells", sums.cells(cohort, self.measures))
            if counting:
                values.add(engine, "cells", "part")
            if values.are_few or not counting:
                sums.add_stored(engine, cohort, "cells")

        self._each_cohort(partial(add, counting=True), value)
        if not values.are_few:
            sums = self._event_segments(by)
            self._each_cohort(add, values.pooled(value))
        return sums.breakdown()

    def _member_sums(self) -> MemberSums:
        return MemberSums(sorted(self.spec.labels), self.measures, self.now_ms, self.spec.ended_ms)

    def _event_segments(self, by: By) -> EventSegments:
        return EventSegments(self.spec, self.measures, by, self.now_ms, self.snapshot.latest_ms)

    def _by_first_exposure(self, add: Callable[[Engine, Cohort], None], segment: str) -> None:
        spec, manifest = self.spec, self.snapshot.manifest

        def work(engine: Engine, shard: Shard) -> None:
            with enrolled(
                engine, self.members, manifest, shard, spec, self.measures, self.now_ms, with_dimensions=True
            ) as cohort:
                if cohort:
                    cohort = only_triggered(engine, cohort) if spec.trigger else cohort
                    add(engine, split_by(engine, cohort, segment))

        in_pairs(self.engine, phase_shards(self.snapshot, spec), work)

    def _each_cohort(self, add: Callable[[Engine, Cohort], None], part: str | None = None) -> None:
        each_cohort(
            self.engine, self.members, self.snapshot, self.spec, self.measures, self.now_ms, add, part
        )


def _of_members(sums: MemberSums) -> Breakdown:
    populations = {name: sums.population(name) for name in sorted(sums.segments)}
    return Breakdown(
        {
            name: Population(
                {arm: ArmSummary(each.units, moments=each.moments) for arm, each in population.arms.items()}
            )
            for name, population in populations.items()
        }
    )
