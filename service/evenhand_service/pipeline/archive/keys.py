"""The 64-bit keys by which units and event ids are compared. They are frozen, as the archive stores them."""

import mmh3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand_analysis.aggregates.arrays import Ints


def with_keys(records: pa.Table) -> pa.Table:
    """Appends `unit_key`, which equals `records.unit_key`, and `id_key`, which is null without an id."""
    parts = (records[name].cast(pa.string()) for name in ("unit_type", "unit"))
    units = text_keys(pc.binary_join_element_wise(*parts, ":"))
    ids, has_id = np.zeros(len(records), np.int64), records["id"].is_valid().to_numpy()
    ids[has_id] = text_keys(records["id"].drop_null())
    return records.append_column("unit_key", [units]).append_column("id_key", pa.array(ids, mask=~has_id))


def text_keys(texts: pa.ChunkedArray) -> Ints:
    """The first half of each text's MurmurHash3 x64 128, made odd so that no key is zero."""
    digests = map(mmh3.mmh3_x64_128_digest, texts.cast(pa.binary()).to_numpy().tolist())
    keys: Ints = np.frombuffer(b"".join(digests), dtype="<i8")[::2] | 1
    return keys
