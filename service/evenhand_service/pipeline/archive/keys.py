"""The 64-bit keys by which units and event ids are compared. They are frozen, as the archive stores them."""

import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand_analysis.aggregates.arrays import Flags, Ints


def with_keys(records: pa.Table) -> pa.Table:
    """Appends `unit_key`, which equals `records.unit_key`, and `id_key`, which is null without an id."""
    parts = (records[name].cast(pa.string()) for name in ("unit_type", "unit"))
    # Finding a unit's other rows is several times as fast as hashing them.
    named = pc.binary_join_element_wise(*parts, ":").combine_chunks().dictionary_encode()
    units = text_keys(named.dictionary)[named.indices.to_numpy()]
    ids, has_id = np.zeros(len(records), np.int64), records["id"].is_valid().to_numpy()
    ids[has_id] = text_keys(records["id"].drop_null())
    return records.append_column("unit_key", [units]).append_column("id_key", pa.array(ids, mask=~has_id))


def text_keys(texts: pa.Array | pa.ChunkedArray) -> Ints:
    """The first half of each text's MurmurHash3 x64 128, made odd so that no key is zero."""
    digests = map(mmh3.mmh3_x64_128_digest, texts.cast(pa.binary()).to_numpy(zero_copy_only=False).tolist())
    keys: Ints = np.frombuffer(b"".join(digests), dtype="<i8")[::2] | 1
    return keys


class KeySet:
    """Made once and searched often. A bitmap of the keys' leading bits turns most others away."""

    def __init__(self, keys: Ints) -> None:
        self._keys = np.sort(keys)
        bits = min(len(keys).bit_length() + 6, 23)
        self._shift, self._bitmap = 64 - bits, np.zeros(1 << bits, bool)
        self._bitmap[keys >> self._shift] = True

    def find(self, keys: Ints) -> tuple[Ints, Ints]:
        """The positions of the keys that it has, and the first place of each among its own when sorted."""
        rows = np.flatnonzero(self._bitmap[keys >> self._shift])
        at = np.searchsorted(self._keys, keys[rows]).clip(max=len(self._keys) - 1)
        found: Flags = self._keys[at] == keys[rows]
        return rows[found], at[found]
