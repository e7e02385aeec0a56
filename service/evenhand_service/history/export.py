"""`evenhand export`: events, units, or logged choices with their rewards, from the queries behind reports."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.model import DEFAULT_UNIT_TYPE
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.measures import ANY_RECENT, Measure, PhaseSpec
from evenhand_analysis.aggregates.unit_variables import unit_variables
from evenhand_service.history import filters, property_cells, queries
from evenhand_service.history.adjustments import read_totals
from evenhand_service.history.cohorts import NEVER, VALUE, Cohort, enrol, only_triggered
from evenhand_service.history.decisions import Decisions
from evenhand_service.history.engine import Engine
from evenhand_service.history.member_sums import closed
from evenhand_service.history.sql import text
from evenhand_service.history.summaries import each_shard, phase_shards
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.snapshot import Snapshot

_CARRIED = (
    *("time", "unit_type", "unit", "id", "request", "item", "propensity", "arms", "propensities"),
    *filters.COLUMNS,
)
_EVENT_COLUMNS = ("time", "type", "unit_type", "unit", "value", "id", "request", "item", "propensity", "arms")
_CHOICE_COLUMNS = ("unit", "request", "item", "arm", "time", "propensity")
_DECISION_COLUMNS = ("unit", "request", "arm", "time", "propensity")
_TYPES = {"time": SCHEMA.field("time").type, "mixed": pa.bool_()} | dict.fromkeys(
    ("value", "propensity", "reward", "reward_value"), pa.float64()
)
"""The other columns are text, apart from the metrics."""


@dataclass(frozen=True)
class Request:
    shape: Literal["events", "units", "choices", "decisions"] = "events"
    """`decisions` are a bandit's."""
    phase: Phase | None = None
    """Required for an export of units."""
    triggered: bool = False
    since_ms: int = 0
    reward: str = "click"
    unit_type: str = DEFAULT_UNIT_TYPE
    """Selects the choices if there is no phase, since an event is logged once for each of its units."""


def tables(
    engine: Engine, snapshot: Snapshot, version: Version, request: Request, now_ms: int
) -> Generator[pa.Table, None, None]:
    """Yields at least one table, so that an export with no rows still has its columns."""
    spec = PhaseSpec.of(request.phase, version) if request.phase else None
    # A choice that was logged before `since_ms` hides its repeats, so only plain events can skip files.
    since_ms = request.since_ms if request.shape == "events" else 0

    decisions = Decisions(snapshot, spec, request.since_ms) if spec and request.shape == "decisions" else None

    def shards() -> Iterator[object]:
        if decisions:
            return each_shard(engine, decisions.shards())
        return each_shard(
            engine,
            phase_shards(snapshot, spec, covariates=False) if spec else snapshot.shards(since_ms, NEVER),
        )

    source = f"events where time_ms >= {request.since_ms:d}"
    if decisions:
        source = f"({decisions.query(['properties'])})"
    types = {} if request.shape == "units" else _property_types(engine, shards(), source)
    has_bandits = any(phase.draws_per_request for phase in version.phases)
    export = _Export(request, spec, tuple(version.config.dimensions), types, now_ms, has_bandits)
    yield export.schema.empty_table()
    for _ in shards():
        for table in export.rows(engine, decisions):
            yield table.filter(pc.greater_equal(table["time"].cast(pa.int64()), request.since_ms))


def _property_types(engine: Engine, shards: Iterator[object], source: str) -> dict[str, pa.DataType] | None:
    """By name, in order. None if there are too many names for each to have a column."""
    distinct = f"select distinct properties from {source}"
    query = f"""
        select name, array_to_string(array_agg(distinct kind), ',') as kinds
        from ({filters.entries(distinct)}) group by name limit {property_cells.MAX_COLUMNS + 1}"""
    kinds = defaultdict[str, set[str]](set)
    for _ in shards:
        for row in (row for batch in engine.batches(query) for row in batch.to_pylist()):
            kinds[row["name"]].update(row["kinds"].split(","))
    if len(kinds) > property_cells.MAX_COLUMNS:
        return None
    return {name: property_cells.column_type(kinds[name]) for name in sorted(kinds)}


class _Export:
    def __init__(
        self,
        request: Request,
        spec: PhaseSpec | None,
        dimensions: tuple[str, ...],
        properties: dict[str, pa.DataType] | None,
        now_ms: int,
        has_bandits: bool,
    ) -> None:
        self._request, self._spec, self._now_ms = request, spec, now_ms
        self._properties = properties
        self._dimensions = {f"dimension_{index}": name for index, name in enumerate(dimensions)}
        """By their names in the queries. Spark would not tell two apart that differ only in case."""
        self._measures = {
            name: Measure.all_for(metric)[metric.key]
            for name, metric in (spec.metrics.items() if spec and request.shape == "units" else ())
            if not metric.quantile
        }
        own = (total for each in self._measures.values() for total in (*each.totals, *each.recent_totals))
        self._totals = list(dict.fromkeys([*own, ANY_RECENT])) if self._measures else []
        columns = {
            "events": ("arm", *_EVENT_COLUMNS, *["propensities"] * has_bandits, *self._dimensions),
            "units": ("unit", "arm", "time", "mixed", *self._dimensions),
            "choices": (*_CHOICE_COLUMNS, *self._dimensions, "reward"),
            "decisions": (*_DECISION_COLUMNS, *self._dimensions, "reward", "reward_value"),
        }[request.shape]
        self._columns = [name for name in columns if spec or name != "arm"]
        titles = {column: f"dimension:{name}" for column, name in self._dimensions.items()}
        fields = [(titles.get(name, name), _TYPES.get(name, pa.string())) for name in self._columns]
        fields += [
            (f"{when}{part}:{name}", pa.float64())
            for name, measure in self._measures.items()
            for when in ("", "earlier_")
            for part in (("numerator", "denominator") if measure.metric.is_ratio else ("metric",))
        ]
        if properties is None:
            fields.append((property_cells.WHOLE, pa.json_()))
        else:
            fields += [(property_cells.PREFIX + name, kind) for name, kind in properties.items()]
        self.schema = pa.schema(fields)

    def rows(self, engine: Engine, decisions: Decisions | None) -> Iterator[pa.Table]:
        """Those of the shard that the engine is reading."""
        request, cohort = self._request, None
        if decisions:
            engine.store("decisions", decisions.query(("unit", "time", *filters.COLUMNS)))
        elif self._spec:
            carried = ("unit", "dimensions") if request.shape == "units" else _CARRIED
            cohort = queries.reading(Cohort.of(self._spec, columns=carried), self._measures.values())
            if not (cohort := enrol(engine, cohort)):
                return
            cohort = only_triggered(engine, cohort) if request.triggered else cohort
        if decisions:
            query = f"select *{self._dimension_columns} from {decisions.rewarded(request.reward)}"
        elif cohort and request.shape == "units":
            query = self._units(cohort)
        else:
            query = self._choices(cohort) if request.shape == "choices" else self._events(cohort)
        for batch in engine.batches(query, large=True):
            columns = {name: batch[name] for name in self._columns}
            if self._spec:
                columns["arm"] = pa.array(sorted(self._spec.labels)).take(batch["arm"])
            arrays = [*columns.values(), *self._metrics(batch)]
            if self._properties is None:
                arrays.append(batch["properties"])
            elif self._properties:
                arrays += property_cells.to_columns(batch["properties"], self._properties)
            yield pa.table(arrays, names=self.schema.names).cast(self.schema)

    def _events(self, cohort: Cohort | None) -> str:
        """Every event that counts; with a cohort, those that count for one of its arms."""
        columns = f"""time, type, unit_type, unit, id, request, item, propensity, properties,
            nullif(array_to_string(propensities, ' '), '') as propensities,
            nullif(array_to_string(arms, ' '), '') as arms{self._dimension_columns}"""
        if cohort:
            return f"select arm, value, {columns} from {cohort.timeline} where {queries.SPANS['counted']}"
        return f"select {VALUE} as value, {columns} from events where not repeat or array_length(arms) > 0"

    def _choices(self, cohort: Cohort | None) -> str:
        """A choice logged twice counts once, and so does its reward."""
        unit_type = cohort.spec.unit_type if cohort else self._request.unit_type
        reward, same = text(self._request.reward), "partition by unit, request, item"
        return f"""
            select {", ".join(self._columns)}, properties from (
                select *, sum(case when type = {reward} then value else 0e0 end) over ({same}) as reward,
                       row_number() over ({same} order by propensity is null, time, propensity) as place
                from ({self._events(cohort)})
                where unit_type = {text(unit_type)} and request is not null and item is not null
                  and (propensity is not null or type = {reward}))
            where place = 1 and propensity is not null"""

    def _units(self, cohort: Cohort) -> str:
        return f"""
            select members.*, since_ms as time, unit{self._dimension_columns}
            from ({queries.totals(cohort, self._totals)}) as members
            join {cohort.first_exposures} as firsts on members.unit_key = firsts.unit_key"""

    @property
    def _dimension_columns(self) -> str:
        return "".join(
            f", {filters.dimension(name)} as {column}" for column, name in self._dimensions.items()
        )

    def _metrics(self, batch: pa.RecordBatch) -> Iterator[pa.Array]:
        """In the order of the schema."""
        totals = read_totals(batch, self._totals)
        for measure in self._measures.values():
            assert self._spec
            (y, d, *_), (earlier_y, earlier_d, *_) = (
                unit_variables(measure.metric, [totals[each] for each in own]).columns
                for own in (measure.totals, measure.recent_totals)
            )
            is_open = ~closed(measure, batch, self._spec.ended_ms, self._now_ms)
            for parts, null in (((y, d), is_open), ((earlier_y, earlier_d), totals[ANY_RECENT] == 0)):
                yield from (
                    pa.array(part, mask=null) for part in parts[: 2 if measure.metric.is_ratio else 1]
                )
