"""Encodes an Arrow table of records as `Events`, replacing text with codes and hashes."""

from collections.abc import Callable, Iterable

import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.protocol import records
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.pipeline.rollup.events import CLICK, EXPOSURE, ID_MASK, UNIT_SHIFT, Events, Lists
from evenhand_service.pipeline.rollup.units import Units
from evenhand_service.pipeline.rollup.vocabulary import Vocabulary, unit_type_bits


def encode(table: pa.Table, vocabulary: Vocabulary, units: Units, arrival: int | Ints) -> Events:
    """The table's events, sorted."""
    unit_types = _distinct(table["unit_type"])
    hashes = _qualified_hashes(table["unit"], *unit_types)
    unit = units.numbers(hashes, _codes(*unit_types, vocabulary.unit_type_code), table["unit"])
    type_names, type_indices = _distinct(table["type"])
    types = _codes(type_names, type_indices, vocabulary.type_code)
    ids = np.zeros(len(table), dtype=np.int64)
    has_id = table["id"].is_valid().to_numpy()
    ids[has_id] = _qualified_hashes(table["id"].drop_null(), type_names, type_indices[has_id])
    request, items = _requests(table, types)
    return Events(
        key=unit << UNIT_SHIFT | ids & ID_MASK,
        check=(ids >> UNIT_SHIFT).astype(np.int32),
        time=table["time"].cast(pa.int64()).to_numpy(),
        type=types,
        value=np.where(types == EXPOSURE, 1.0, table["value"].fill_null(1.0).to_numpy()),
        counts=np.ones(len(table), dtype=bool),
        arrival=np.full(len(table), arrival, dtype=np.uint32),
        other_unit_types=_other_unit_types(table["other_unit_types"], vocabulary),
        shortfall=_shortfalls(table["lengths"]),
        request=request,
        items=items,
        labels=_labels(table, vocabulary),
        dimensions=_lists(table["dimensions"], vocabulary.value_code),
    ).sorted()


def number_units(names: list[str], unit_type: str, vocabulary: Vocabulary, units: Units) -> Ints:
    same = np.zeros(len(names), dtype=np.int64)
    ids = pa.chunked_array([names], pa.string())
    hashes = _qualified_hashes(ids, [unit_type], same)
    return units.numbers(hashes, same + vocabulary.unit_type_code(unit_type), ids)


def exposure_ids(events: Events, exposures: Ints) -> Ints:
    """Each one's id, hashed as `Events.request` would be. Zero where it has none."""
    qualified = events.check[exposures].astype(np.int64) << UNIT_SHIFT | events.key[exposures] & ID_MASK
    return np.where(qualified != 0, qualified ^ _kind_hashes([records.EXPOSURE])[0] | 1, 0)


def _labels(table: pa.Table, vocabulary: Vocabulary) -> Lists:
    """A table may leave out `linked_arms`, for a reader that has no use for them."""
    own = _lists(table["arms"], vocabulary.labels.code)
    if "linked_arms" not in table.column_names or table["linked_arms"].null_count == len(table):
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
    clicks = np.flatnonzero(named & (types == CLICK) & table["item"].is_valid().to_numpy())
    merges = np.flatnonzero(named & (types == EXPOSURE))
    request[named] = _text_hashes(table["request"].drop_null()) | 1
    pairs = table["pairs"].take(merges)
    lengths[clicks], lengths[merges] = 1, pc.list_value_length(pairs).fill_null(0).to_numpy()
    items = Lists.of(lengths, np.repeat(3 * request, lengths))
    for rows, texts in ((clicks, table["item"].take(clicks)), (merges, pc.list_flatten(pairs))):
        items.items[items.locate(rows)[1]] ^= _text_hashes(texts)
    return request, items


def _distinct(texts: pa.ChunkedArray) -> tuple[list[str], Ints]:
    encoded = texts.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _codes(names: list[str], indices: Ints, code: Callable[[str], int]) -> Ints:
    return np.array([code(name) for name in names], dtype=np.int32).take(indices)


def _lists(column: pa.ChunkedArray, code: Callable[[str], int]) -> Lists:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return Lists.of(lengths, _codes(*_distinct(pc.list_flatten(column)), code))


def _qualified_hashes(texts: pa.ChunkedArray, kinds: list[str], kind_indices: Ints) -> Ints:
    """64 bits for each (kind, text), odd so that the low half is never zero."""
    hashes: Ints = (_text_hashes(texts) ^ _kind_hashes(kinds)[kind_indices]) | 1
    return hashes


def _kind_hashes(kinds: list[str]) -> Ints:
    return _hashes(b"kind:" + kind.encode() for kind in kinds) * 3


def _text_hashes(texts: pa.ChunkedArray) -> Ints:
    return _hashes(texts.cast(pa.binary()).to_numpy().tolist())


def _hashes(texts: Iterable[bytes]) -> Ints:
    return np.frombuffer(b"".join(map(mmh3.mmh3_x64_128_digest, texts)), dtype="<i8")[::2]
