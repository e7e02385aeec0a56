"""The three shapes of an export: events, units, and logged choices with their rewards."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand_analysis.aggregates.arrays import Flags, Floats, Ints
from evenhand_analysis.aggregates.unit_variables import unit_variables
from evenhand_service.history.shard import Shard, View
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.rollup.enrolment import dimension_values
from evenhand_service.pipeline.rollup.events import Events
from evenhand_service.pipeline.rollup.layout import ANY_EARLIER, OTHER_ARMS, Measure

_TIME = SCHEMA.field("time").type
_COPIED = ["time", "type", "unit_type", "unit", "id", "request", "item", "propensity"]


def event_rows(shard: Shard, view: View | None) -> pa.Table:
    """Every event that counts; with a view, those that count for one of its arms."""
    if view is None:
        return _events(shard, shard.events, np.arange(len(shard.events)))
    nothing = np.zeros(0, np.int64)
    return pa.concat_tables(
        _events(shard, events, event).add_column(0, "arm", view.arms(row))
        for events, row, event in view.credited or [(shard.events, nothing, nothing)]
    )


def unit_rows(shard: Shard, view: View) -> pa.Table:
    members, rows, events = view.members, view.rows, shard.events
    columns = {
        "unit": shard.records(events, np.searchsorted(events.unit, members.unit[rows]), ["unit"])["unit"],
        "arm": view.arms(rows),
        "time": pa.array(members.since[rows], _TIME),
        "mixed": view.total(OTHER_ARMS) > 0,
    }
    for dimension, codes in zip(shard.version.config.dimensions, members.values, strict=True):
        columns[f"dimension:{dimension}"] = _values(shard).take(codes[rows])
    for name, metric in view.cells.phase.metrics.items():
        if metric.kind != "quantile":
            columns |= _metric(name, view.cells.measures[metric.key], view)
    return pa.table(columns)


def choice_rows(events: pa.Table, unit_type: str, reward: str) -> pa.Table:
    """Takes the result of `event_rows`. A choice logged twice counts once, and so does its reward."""
    events = events.filter(
        (pc.field("unit_type") == unit_type) & pc.field("request").is_valid() & pc.field("item").is_valid()
    ).sort_by([("time", "ascending"), ("propensity", "ascending")])
    events = events.append_column(
        "reward", pc.if_else(pc.equal(events["type"], reward), events["value"], 0.0)
    )
    keys, chosen = ["unit", "request", "item"], events["propensity"].is_valid()
    described = [name for name in events.column_names if name in ("arm", "time", "propensity") or ":" in name]
    # A group's `first` skips nulls, so blanking the reward events' cells selects those of the choice.
    table = pa.table(
        {name: events[name] for name in (*keys, "reward")}
        | {name: pc.if_else(chosen, events[name], None) for name in described}
    )
    merges = [*((name, "first") for name in described), ("reward", "sum")]
    merged = table.group_by(keys, use_threads=False).aggregate(merges)
    choices = merged.select([*keys, *map("_".join, merges)]).rename_columns([*keys, *described, "reward"])
    return choices.filter(pc.field("propensity").is_valid())


def _events(shard: Shard, events: Events, chosen: Ints) -> pa.Table:
    table = shard.records(events, chosen, _COPIED).add_column(4, "value", pa.array(events.value[chosen]))
    labels = events.labels.take(chosen)
    names = pa.array(shard.vocabulary.labels.names, pa.string()).take(labels.items)
    arms = pa.ListArray.from_arrays(
        labels.offsets.astype(np.int32), names, mask=pa.array(np.diff(labels.offsets) == 0)
    )
    table = table.append_column("arms", pc.binary_join(arms, " "))
    for dimension, codes in zip(shard.layout.dimensions, dimension_values(events, shard.layout), strict=True):
        table = table.append_column(f"dimension:{dimension}", _values(shard).take(codes[chosen]))
    return table


def _values(shard: Shard) -> pa.Array:
    """The values of dimensions, indexed by their code plus 1. Index 0 is null."""
    return pa.array([None, *(pair.partition("=")[2] for pair in shard.vocabulary.values.names)], pa.string())


def _metric(name: str, measure: Measure, view: View) -> dict[str, pa.Array]:
    has_history = view.total(ANY_EARLIER) > 0
    now, earlier = (
        [view.total(total) for total in each] for each in (measure.totals, measure.earlier_totals)
    )
    y, d, earlier_y, earlier_d, _ = unit_variables(measure.metric, now, earlier, has_history).columns
    closed: Flags = np.ones(len(y), bool)
    if window := measure.metric.window:
        closed = view.scope.closed(view.members.since[view.rows], view.members.view[view.rows], window.to_ms)
    parts: dict[str, tuple[Floats, Floats]] = {"metric": (y, earlier_y)}
    if measure.metric.kind == "ratio":
        parts = {"numerator": (y, earlier_y), "denominator": (d, earlier_d)}
    return {f"{part}:{name}": pa.array(values, mask=~closed) for part, (values, _) in parts.items()} | {
        f"earlier_{part}:{name}": pa.array(values, mask=~has_history) for part, (_, values) in parts.items()
    }
