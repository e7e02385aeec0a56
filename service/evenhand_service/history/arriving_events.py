"""Counting the event types, properties and values of a recent span.

Each shard gives only its most common types, names and values, so a flood of any of them takes bounded memory.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import orjson

from evenhand.config.fields import duration_ms
from evenhand.protocol.records import EXPOSURE
from evenhand.versions.model import Version
from evenhand_service.history import filters
from evenhand_service.history.cohorts import NEVER
from evenhand_service.history.engine import Engine
from evenhand_service.history.sql import double, one_of, text
from evenhand_service.history.summaries import each_shard
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.state.arriving_events import (
    BINS,
    MAX_PROPERTIES,
    MAX_TYPES,
    MAX_VALUES,
    CommonValue,
    EventType,
    Listing,
    Property,
    Span,
)

SAMPLE_EVENTS = 20_000
"""The properties of about this many events of each type are read."""
_SPARE = 4
"""A shard gives this many times what is listed, since its most common may not be the whole archive's."""


@dataclass
class _Property:
    types: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    """By their JSON, which tells 1 from true."""
    numbers: list[float] = field(default_factory=list)


@dataclass
class _Type:
    volumes: Counter[int] = field(default_factory=Counter)
    with_value: int = 0
    last_ms: int = 0
    properties: defaultdict[tuple[bool, str], _Property] = field(
        default_factory=lambda: defaultdict(_Property)
    )


def arriving_events(
    engine: Engine, snapshot: Snapshot, version: Version, span: Span, now_ms: int, as_of_ms: int
) -> Listing:
    readers = defaultdict[str, list[str]](list)
    for name, metric in version.config.metrics.items():
        for kind in dict.fromkeys(metric.events):
            readers[kind].append(name)
    since_ms, bins = now_ms - duration_ms(span), BINS[span]
    recent = f"events where time_ms >= {since_ms:d} and not repeat"
    place = f"least({bins - 1}, cast(floor((time_ms - {since_ms:d}) / {duration_ms(span) // bins}) as int))"
    found, total = defaultdict[str, _Type](_Type), 0
    for _ in each_shard(engine, snapshot.shards(since_ms, NEVER)):
        total += _count_types(engine, recent, place, list(readers), found)

    by_volume = sorted({*found, *readers}, key=lambda kind: (-found[kind].volumes.total(), kind))
    common = {EXPOSURE, *readers, *by_volume[:MAX_TYPES]}
    counts = {kind: found[kind].volumes.total() for kind in by_volume if kind in common}
    weights = {kind: max(1.0, count / SAMPLE_EVENTS) for kind, count in counts.items() if count}
    for _ in each_shard(engine, snapshot.shards(since_ms, NEVER) if weights else iter(())):
        _count_properties(engine, recent, weights, found)
    return Listing(
        since=_instant(since_ms),
        until=_instant(now_ms),
        as_of=_instant(as_of_ms),
        config_version=version.version,
        events=total,
        types=[_listed(kind, found[kind], bins, readers[kind]) for kind in counts],
        unlisted_events=total - sum(counts.values()),
    )


def _rows(engine: Engine, query: str) -> Iterator[dict[str, Any]]:
    return (row for batch in engine.batches(query) for row in batch.to_pylist())


def _count_types(engine: Engine, recent: str, place: str, read: list[str], found: dict[str, _Type]) -> int:
    engine.store(
        "volumes",
        f"""select type, {place} as place, count(*) as volume, count(value) as with_value,
                   max(time_ms) as last_ms
            from {recent} group by type, {place}""",
    )
    common = (
        f"select type from volumes group by type order by sum(volume) desc, type limit {_SPARE * MAX_TYPES}"
    )
    for row in _rows(engine, f"select * from volumes where {one_of('type', read)} or type in ({common})"):
        own = found[row["type"]]
        own.volumes[row["place"]] += row["volume"]
        own.with_value += row["with_value"]
        own.last_ms = max(own.last_ms, row["last_ms"])
    [total] = _rows(engine, "select cast(coalesce(sum(volume), 0) as bigint) as volume from volumes")
    return int(total["volume"])


def _count_properties(
    engine: Engine, recent: str, weights: dict[str, float], found: dict[str, _Type]
) -> None:
    weight = " ".join(f"when {text(kind)} then {double(each)}" for kind, each in weights.items())
    engine.store(
        "sampled",
        f"""select type, properties, dimensions from {recent} and {one_of("type", weights)}
            and random() * case type {weight} end < 1""",
    )
    distinct = "select type, properties, count(*) as volume from sampled group by type, properties"
    engine.store(
        "counted",
        f"""select type, false as dimension, name, token, sum(volume) as volume,
                   case when kind in ('text', 'boolean') then kind else 'number' end as category
            from ({filters.entries(distinct)}) group by type, name, token, kind
            union all
            select type, true, substring(pair, 1, instr(pair, '=') - 1),
                   substring(pair, instr(pair, '=') + 1), count(*), 'text'
            from (select type, unnest(dimensions) as pair from sampled) group by type, pair""",
    )
    same = "partition by type, dimension, name"
    query = f"""
        select * from (
            select *,
                   dense_rank() over (partition by type order by carried desc, dimension, name) as name_rank
            from (
                select *, sum(volume) over ({same}) as carried,
                       sum(volume) over ({same}, category) as of_category,
                       min(try_cast(token as double)) over ({same}, category) as lowest,
                       max(try_cast(token as double)) over ({same}, category) as highest,
                       row_number() over ({same}, category order by volume desc, token) as value_rank
                from counted)
            where value_rank <= {_SPARE * MAX_VALUES})
        where name_rank <= {_SPARE * MAX_PROPERTIES}"""
    for row in _rows(engine, query):
        own, scale = found[row["type"]].properties[row["dimension"], row["name"]], weights[row["type"]]
        token = orjson.dumps(row["token"]).decode() if row["dimension"] else row["token"]
        own.values[token] += round(int(row["volume"]) * scale)
        if row["value_rank"] == 1:
            own.types[row["category"]] += round(int(row["of_category"]) * scale)
            own.numbers += [row["lowest"], row["highest"]] if row["category"] == "number" else []


def _listed(kind: str, own: _Type, bins: int, metrics: list[str]) -> EventType:
    events = own.volumes.total()
    ranked = sorted(own.properties.items(), key=lambda pair: (-pair[1].types.total(), pair[0]))
    properties = [
        Property(
            name=name,
            dimension=dimension,
            events=min(events, each.types.total()),
            types=dict(each.types.most_common()),
            values=[
                CommonValue(value=orjson.loads(token), events=count)
                for token, count in sorted(each.values.items(), key=lambda pair: (-pair[1], pair[0]))[
                    :MAX_VALUES
                ]
            ],
            more_values=len(each.values) > MAX_VALUES,
            range=(min(each.numbers), max(each.numbers)) if each.numbers else None,
        )
        for (dimension, name), each in ranked[:MAX_PROPERTIES]
    ]
    return EventType(
        type=kind,
        events=events,
        with_value=own.with_value,
        last=_instant(own.last_ms) if events else None,
        volumes=[own.volumes[place] for place in range(bins)],
        metrics=metrics,
        properties=properties,
        more_properties=len(ranked) > MAX_PROPERTIES,
        sampled=events > SAMPLE_EVENTS,
    )


def _instant(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms / 1000, UTC)
