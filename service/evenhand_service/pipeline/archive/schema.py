"""The columns of a record, as the archive stores them and the rollup takes them."""

import pyarrow as pa

SCHEMA = pa.schema(
    [
        ("source", pa.string()),
        ("seq", pa.int64()),
        ("type", pa.string()),
        ("unit_type", pa.string()),
        ("unit", pa.string()),
        ("time", pa.timestamp("ms", "UTC")),
        ("value", pa.float64()),
        ("id", pa.string()),
        ("request", pa.string()),
        ("item", pa.string()),
        ("propensity", pa.float64()),
        ("arms", pa.list_(pa.string())),
        ("dimensions", pa.list_(pa.string())),
        ("pairs", pa.list_(pa.string())),
        ("linked_arms", pa.list_(pa.string())),
        ("other_unit_types", pa.list_(pa.string())),
        ("lengths", pa.list_(pa.int32())),
        ("properties", pa.string()),
        ("propensities", pa.list_(pa.string())),
    ]
)
"""What a record leaves out is null; the first six never are. `properties` is a JSON object, as
`records.properties` writes it."""

COLUMNS_BY_FORMAT = {number: SCHEMA.names[:count] for number, count in ((1, 14), (2, 17), (3, 18), (4, 19))}
"""Each format appends columns."""

KEYED = SCHEMA.append(pa.field("unit_key", pa.int64())).append(pa.field("id_key", pa.int64()))
"""With the hashes of `keys.with_keys`."""

DATED = KEYED.append(pa.field("repeat", pa.bool_()))
"""The columns of the compacted files. A `repeat` is an exposure whose id an earlier one has. It is kept only
for the phases that the earlier one lacks, so its `arms` and `linked_arms` hold only those."""

REPEATS = pa.schema(
    [*map(KEYED.field, ("type", "unit_key", "time", "id_key")), pa.field("scope", pa.string())]
)
"""When the repeats that were removed occurred, since each makes a repeat of the next in turn. The `scope` is
empty for an event, and `arms:PHASE` or `linked_arms:PHASE` for an exposure in one phase."""
