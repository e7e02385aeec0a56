"""Removes repeats: the events that a caller sent again with the same id.

A row with an id makes one claim as an event, and one for each phase that it names. A claim loses if the
previous one with its unit, type, id and scope is at most REPEAT_MS older, whether that one won or lost. More
rows can thus only turn winners into losers. So the compacted files keep the claims that have won, the files
of repeats keep the times of those that have lost, and no order of arrival changes the outcome.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.durations import DAY_MS
from evenhand_analysis.aggregates.arrays import Flags, Ints
from evenhand_analysis.aggregates.measures import REPEAT_MS
from evenhand_service.pipeline.archive import sql
from evenhand_service.pipeline.archive.dated import completed, open_coded, times_ms
from evenhand_service.pipeline.archive.keys import KeySet
from evenhand_service.pipeline.archive.manifest import DatedFile
from evenhand_service.pipeline.archive.schema import DATED, REPEATS

JUDGED_RECORDS = 8_192
"""About this many rows are judged at once, since each may make dozens of claims."""

_STORED_REPEATS = """
select type, unit_key, time, id_key, scope
from read_parquet($paths, hive_partitioning = false) semi join new using (unit_key, id_key)
"""

# Of claims at one instant, the content decides. Of exact copies, the one that is stored already stays.
_CLAIMS = f"""
create temporary table judged as
with ranked as materialized (
    select n, type, unit_key, id_key, epoch_ms(time) as time_ms, repeat, arms, linked_arms,
    row_number() over (
        partition by unit_key, id_key
        order by coalesce(value, 1), imported, dimensions, request, item, propensity, pairs, other_unit_types,
                 lengths, properties, is_new, arms, linked_arms, propensities, source, seq
    ) as rank
    from rivals
), made as (
    select * exclude (arms, linked_arms), '' as field, null as label from ranked where not repeat
    union all select * exclude (arms, linked_arms), 'arms', unnest(arms) from ranked
    union all select * exclude (arms, linked_arms), 'linked_arms', unnest(linked_arms) from ranked
), claims as (
    select *, coalesce(field || ':' || regexp_extract(label, '(.*):', 1), '') as scope from made
    union all by name select * exclude (time), epoch_ms(time) as time_ms from earlier_losers
)
select n, field, label, type, unit_key, id_key, scope, time_ms, time_ms - lag(time_ms) over (
    partition by unit_key, id_key, type, scope order by time_ms, n is null, label, rank
) as after_ms, coalesce(after_ms <= {REPEAT_MS}, false) as lost
from claims
"""

_LOSERS = """
select n, not bool_and(lost) as stays, not bool_or(field = '' and not lost) as repeat,
       list_sort(list(label) filter (field = 'arms' and not lost)) as arms,
       list_sort(list(label) filter (field = 'linked_arms' and not lost)) as linked_arms
from judged where n in (select n from judged where lost) group by n
"""

# An imported copy would lose every claim to its original. This finds that out much faster.
_COPIES = """
select new.n from new semi join stored
on new.unit_key = stored.unit_key and new.id_key = stored.id_key and new.time = stored.time
and new.type = stored.type and coalesce(new.value, 1) = coalesce(stored.value, 1) and not stored.repeat
and (new.arms is null or new.arms = stored.arms)
and (new.linked_arms is null or new.linked_arms = stored.linked_arms)
"""

# Whatever comes later on a date loses to its first loser, and the next date needs only its last.
_LOST_CLAIMS = f"""
select type, unit_key, unnest(list_distinct([min(time_ms), max(time_ms)])) as time, id_key, scope
from (select * from judged where lost and after_ms > 0 and n is not null
      and (type, unit_key, id_key, scope, time_ms) not in (
          select (type, unit_key, id_key, scope, time_ms) from judged where n is null))
group by type, unit_key, id_key, scope, time_ms // {DAY_MS}
"""


class Resolved(NamedTuple):
    rows: pa.Table
    """The new rows that stay, and what remains of the superseded ones."""
    superseded: pa.Table
    """The stored rows that have lost a claim, with the `name` of the file and their `row` in it."""
    repeats: pa.Table
    """The claims that have lost, as REPEATS."""


_PLACED = DATED.append(pa.field("name", pa.string())).append(pa.field("row", pa.int64()))
_VERDICTS = pa.schema(
    [("n", pa.int64()), ("stays", pa.bool_()), *map(DATED.field, ("repeat", "arms", "linked_arms"))]
)
_NO_ROWS, _NO_REPEATS = _PLACED.empty_table(), REPEATS.empty_table()

Locate = Callable[[list[DatedFile]], dict[str, str]]
"""Gives the verified local paths of files, by name."""


def as_dated(keyed: pa.Table) -> pa.Table:
    return keyed.append_column("repeat", pa.repeat(False, len(keyed)))


def remove_repeats(
    new: pa.Table,
    files: Sequence[DatedFile],
    repeats: Sequence[DatedFile],
    locate: Locate,
    *,
    imported: bool = False,
) -> Resolved:
    """`new` has DATED's columns, and the files are those of its partitions. An imported row loses a tie."""
    with_id = np.flatnonzero(new["id_key"].is_valid().to_numpy()) if len(new) else np.zeros(0, np.int64)
    if not len(with_id):
        return Resolved(new, _NO_ROWS, _NO_REPEATS)
    keys = new.select(["unit_key", "id_key", "time"]).take(with_id)
    times = times_ms(keys)

    def within_reach(listed: Iterable[DatedFile]) -> dict[str, str]:
        reach = int(times.min()) - REPEAT_MS, int(times.max()) + REPEAT_MS
        return locate([file for file in listed if file.has_ids and file.overlaps(*reach)])

    stored = _stored_rivals(keys, within_reach(files))
    losers = _stored_repeats(keys, list(within_reach(repeats).values()))
    contested = with_id[_contested(_pairs(keys), np.append(_pairs(stored), _pairs(losers)))]
    if not len(contested):
        return Resolved(new, _NO_ROWS, _NO_REPEATS)
    untouched = np.ones(len(new), bool)
    if imported and len(stored):
        untouched[sql.run(_COPIES, new=_numbered(new), stored=stored)[0]["n"].to_numpy()] = False
        contested = contested[untouched[contested]]
    rivals = pa.concat_tables([new.take(contested).cast(DATED), stored.select(DATED.names)])
    verdicts, lost_claims = _judge(rivals, len(contested), losers, imported)
    lost = verdicts["n"].to_numpy()
    remainders = rivals.take(lost)
    for field in map(DATED.field, ("arms", "linked_arms", "repeat")):
        remainders = remainders.set_column(DATED.get_field_index(field.name), field, verdicts[field.name])
    untouched[contested[lost[lost < len(contested)]]] = False
    rows, remainders = new.filter(untouched), remainders.filter(verdicts["stays"])
    return Resolved(
        pa.concat_tables([rows, remainders.cast(new.schema)]) if len(remainders) else rows,
        stored.take(lost[lost >= len(contested)] - len(contested)),
        lost_claims,
    )


def _stored_rivals(keys: pa.Table, paths: dict[str, str]) -> pa.Table:
    """The stored rows with these units and ids. Other columns are read only where something matches."""
    ids, pairs, parts = KeySet(keys["id_key"].to_numpy()), KeySet(_pairs(keys)), [_NO_ROWS]
    for name, path in paths.items():
        with open_coded(path) as file:
            start = 0
            for group in range(file.num_row_groups):
                read = partial(file.read_row_group, group, use_threads=False)
                # No key is zero.
                stored_ids = read(["id_key"])["id_key"].fill_null(0).to_numpy()
                if len(rows := ids.find(stored_ids)[0]):
                    rows = rows[pairs.find(_pairs(read(["unit_key", "id_key"]).take(rows)))[0]]
                if len(rows):
                    table = completed(read().take(rows)).cast(DATED)
                    table = table.append_column("name", pa.repeat(name, len(rows)))
                    parts.append(table.append_column("row", pa.array(start + rows)))
                start += len(stored_ids)
    return pa.concat_tables(parts)


def _stored_repeats(keys: pa.Table, paths: list[str]) -> pa.Table:
    if not paths:
        return _NO_REPEATS
    return sql.run(_STORED_REPEATS, paths=paths, new=keys)[0].cast(REPEATS)


def _pairs(table: pa.Table) -> Ints:
    """A hash of the unit and the id. A collision only sends two more rows to be judged."""
    pairs: Ints = table["unit_key"].to_numpy() * 31 + table["id_key"].to_numpy()
    return pairs


def _contested(new: Ints, stored: Ints) -> Flags:
    ordered = np.sort(new)
    shared = np.append(ordered[1:][ordered[1:] == ordered[:-1]], stored)
    contested: Flags = pc.is_in(new, pa.array(shared)).to_numpy(zero_copy_only=False)
    return contested


def _judge(rivals: pa.Table, new: int, losers: pa.Table, imported: bool) -> tuple[pa.Table, pa.Table]:
    """What is left of each rival that loses a claim, and the claims lost. The `new` rivals come first."""
    is_new = np.arange(len(rivals)) < new
    rivals = (
        _numbered(rivals).append_column("is_new", [is_new]).append_column("imported", [is_new & imported])
    )
    pairs = _pairs(rivals)
    at_stake = np.isin(pairs, pairs[:new])
    batches = -(-int(at_stake.sum()) // JUDGED_RECORDS)
    verdicts, lost_claims = [_VERDICTS.empty_table()], [_NO_REPEATS]
    for batch in range(batches):
        # Every pair is even, as both keys are odd.
        own = rivals.filter(at_stake & (pairs // 2 % batches == batch))
        earlier = losers.filter(_pairs(losers) // 2 % batches == batch)
        found = sql.run(_LOSERS, _LOST_CLAIMS, setup=_CLAIMS, rivals=own, earlier_losers=earlier)
        verdicts.append(found[0].cast(_VERDICTS))
        lost_claims.append(found[1].cast(REPEATS))
    return pa.concat_tables(verdicts), pa.concat_tables(lost_claims)


def _numbered(rows: pa.Table) -> pa.Table:
    return rows.append_column("n", [np.arange(len(rows))])
