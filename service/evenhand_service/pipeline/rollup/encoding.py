"""Encodes an Arrow table of records as `Events`, replacing text with codes and hashes."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.archive.keys import text_keys
from evenhand_service.pipeline.rollup.events import (
    EXPOSURE,
    ID_MASK,
    SPREAD,
    UNIT_SHIFT,
    Events,
    Lists,
)
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary, unit_type_bits

COLUMNS = [
    *("unit_key", "id_key", "unit_type", "type", "time", "value", "request", "item"),
    *("arms", "pairs", "linked_arms", "other_unit_types", "lengths", "repeat"),
]
"""Those that are read. Only the archive's compacted files have the last."""


def encode(table: pa.Table, vocabulary: Vocabulary, units: Units, arrival: int) -> Events:
    """The table's events, sorted."""
    unit = units.numbers(table["unit_key"].to_numpy())
    if not table["unit_type"].null_count:
        units.put("unit_type", unit, _codes(table["unit_type"], vocabulary.unit_type_code))
    types = _codes(table["type"], vocabulary.type_code)
    ids = table["id_key"].fill_null(0).to_numpy()
    # An even offset for each type keeps the key odd, and leaves an exposure's as it is.
    ids = np.where(ids != 0, ids + 2 * types.astype(np.int64) * SPREAD, 0)
    repeats = table["repeat"].to_numpy() if "repeat" in table.column_names else np.zeros(len(table), bool)
    request, items = _requests(table, types)
    return Events(
        key=unit << UNIT_SHIFT | ids & ID_MASK,
        check=(ids >> UNIT_SHIFT).astype(np.int32),
        time=table["time"].cast(pa.int64()).to_numpy(),
        type=types,
        value=np.where(types == EXPOSURE, 1.0, table["value"].fill_null(1.0).to_numpy()),
        counts=~repeats,
        arrival=np.full(len(table), arrival, dtype=np.uint32),
        other_unit_types=_other_unit_types(table["other_unit_types"], vocabulary),
        shortfall=_shortfalls(table["lengths"]),
        request=request,
        items=items,
        labels=_labels(table, vocabulary),
    ).sorted()


def exposure_ids(events: Events, exposures: Ints) -> Ints:
    """Each one's id, hashed as `Events.request` would be. Zero where it has none."""
    return events.check[exposures].astype(np.int64) << UNIT_SHIFT | events.key[exposures] & ID_MASK


def _labels(table: pa.Table, vocabulary: Vocabulary) -> Lists:
    own = _lists(table["arms"], vocabulary.labels.code)
    if table["linked_arms"].null_count == len(table):
        return own
    linked = _lists(table["linked_arms"], vocabulary.linked_label_code)
    order = np.argsort(np.concatenate([own.owners, linked.owners]), kind="stable")
    return Lists(own.offsets + linked.offsets, np.concatenate([own.items, linked.items])[order])


def _other_unit_types(column: pa.ChunkedArray, vocabulary: Vocabulary) -> Ints:
    if column.null_count == len(column):
        return np.zeros(len(column), dtype=np.uint8)
    named, bits = _lists(column, vocabulary.unit_type_code), np.zeros(len(column), dtype=np.int64)
    np.bitwise_or.at(bits, named.owners, unit_type_bits(named.items))
    return bits.astype(np.min_scalar_type(bits.max()))


def _shortfalls(column: pa.ChunkedArray) -> Ints:
    shortfalls = np.zeros(len(column), dtype=np.uint8)
    if column.null_count < len(column):
        pages = np.flatnonzero(pc.list_value_length(column).fill_null(0).to_numpy() == 2)
        lengths = pc.list_flatten(column.take(pages)).fill_null(0).to_numpy().reshape(-1, 2)
        shortfalls[pages] = np.where(lengths == 0, 2, lengths < lengths[:, ::-1]) @ [1, 4]
    return shortfalls


def _requests(table: pa.Table, types: Ints) -> tuple[Ints, Lists]:
    request, lengths = np.zeros(len(table), dtype=np.int64), np.zeros(len(table), dtype=np.int64)
    if table["request"].null_count == len(table):
        return request, Lists.of(lengths, lengths[:0])
    named = table["request"].is_valid().to_numpy()
    clicks = np.flatnonzero(named & (types != EXPOSURE) & table["item"].is_valid().to_numpy())
    merges = np.flatnonzero(named & (types == EXPOSURE))
    request[named] = text_keys(table["request"].drop_null())
    pairs = table["pairs"].take(merges)
    lengths[clicks], lengths[merges] = 1, pc.list_value_length(pairs).fill_null(0).to_numpy()
    items = Lists.of(lengths, np.repeat(3 * request, lengths))
    for rows, texts in ((clicks, table["item"].take(clicks)), (merges, pc.list_flatten(pairs))):
        items.items[items.locate(rows)[1]] ^= text_keys(texts)
    return request, items


def _codes(texts: pa.ChunkedArray, code: Callable[[str], int]) -> Ints:
    encoded = texts.dictionary_encode().combine_chunks()
    codes: Ints = np.array([code(name) for name in encoded.dictionary.to_pylist()], dtype=np.int32)
    indices: Ints = encoded.indices.to_numpy()
    return codes.take(indices)


def _lists(column: pa.ChunkedArray, code: Callable[[str], int]) -> Lists:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return Lists.of(lengths, _codes(pc.list_flatten(column), code))
