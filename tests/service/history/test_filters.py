import json
import random

import pyarrow as pa
import pytest
from pydantic import TypeAdapter

from evenhand.config.targeting import Rule, compile_rules
from evenhand.protocol import records
from evenhand_service.history import filters
from evenhand_service.history.duckdb_engine import DuckDBEngine
from evenhand_service.pipeline.archive.schema import DATED
from evenhand_service.pipeline.archive.snapshot import Shard

NAMES = ["a", "b.c", 'x"a', ":", ",", "}", "it's", "a=b", "\\", "${é}\n", "\0"]
NUMBERS = [0, 1, -1, 2.0, 2.5, -0.0, 1e-7, 1e16, 1e300, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 + 1, 2**63 + 2]
VERSIONS = ["1", "1.0", "v1.10", "1.2.0", "1.2-rc.1", "1.2-rc.10", "1.2-rc.a", "1.2-rc", "1.2-2+b", "0", "10"]
TIMES = [
    "2027-01-02",
    "2027-01-03",
    "2027-01-02T23:59:59.9999Z",
    "2027-01-03T01:00+02:00",
    "1969-12-31 10:00",
]
TIMES += ["2027-01-01T20:00:00.5-0400"]
TEXTS = [
    *("2027-02-30", "2027-01-02T24:00", "2027-1-2", *TIMES),
    *("", "true", "search", '","a":1,"', '"', "\\", '":":', "é\n\0", "1\n", '"1"', "'; --", "1e999", "inf"),
    *("+1", "01", "2.50", "1e0", " 1", "0" * 64 + "1", str(2**53 + 1), f"{2**53 + 1}.0", *VERSIONS),
]
VALUES = [True, False, *NUMBERS, *TEXTS]


def rules(rng):
    yield from VALUES
    for _ in range(10):
        yield rng.sample(VALUES, 3)
        yield {"not_in": rng.sample(VALUES, rng.randrange(4))}
    for number in NUMBERS:
        yield {rng.choice(["gt", "lte"]): number}
        yield {rng.choice(["gte", "lt"]): number}
    for version in VERSIONS:
        yield {rng.choice(["version_gte", "version_lt"]): version}
    for time in TIMES:
        yield from ({kind: time} for kind in rng.sample(["gt", "gte", "lt", "lte"], 3))
    yield TEXTS
    yield {"gt": 0, "lt": 3, "not_in": [1]}


def select(engine, rows, expressions):
    rows = [row | {"seq": seq} for seq, row in enumerate(rows)]
    tail = pa.Table.from_pylist(rows, DATED)
    listed = ", ".join(f"{each} as column_{index}" for index, each in enumerate(expressions))
    with engine.reading(Shard([], [], tail, tail[:0].select(["source", "seq"]))):
        found = pa.Table.from_batches(engine.batches(f"select {listed} from events order by seq"))
    return [column.to_pylist() for column in found.columns]


def check_rules(engine, every=1):
    rng = random.Random(1)
    events = [
        dict(rng.sample([(name, rng.choice(VALUES)) for name in NAMES], rng.randrange(4))) | {name: value}
        for value in VALUES
        for name in NAMES
    ]
    rows = [{"properties": records.properties(each)} for each in events]
    events = [json.loads(row["properties"]) for row in rows]
    wheres = [{name: rule} for rule in rules(rng) for name in ("a", rng.choice(NAMES[1:]))][::every]
    wheres += [{}, {"a": {"gte": 0}, "b.c": {"not_in": [1]}}]
    wheres = TypeAdapter(list[dict[str, Rule]]).validate_python(wheres)
    for where, found in zip(wheres, select(engine, [*rows, {}], map(filters.matches, wheres)), strict=True):
        tests = compile_rules(where)
        expected = [all(test(each) for test in tests) for each in [*events, {}]]
        assert [e for e, a, b in zip([*events, {}], found, expected, strict=True) if a is not b] == [], where


def check_values(engine):
    rows = [
        {"properties": records.properties({"a": 'say "é"\n', "n": 2.0, "f": True}), "dimensions": ["a=DE"]},
        {"properties": records.properties({"n": "2.5"}), "dimensions": ["a=DE", "f=true"]},
        {"properties": records.properties({"a": "", "n": "many"}), "dimensions": ["n=7"]},
        {"dimensions": ["n=7", "a=b=c"]},
        {},
    ]
    texts = [filters.text_of(name) for name in ("a", "n", "f", "a=b")]
    conditions = [{"a": "DE"}, {"f": True}, {"n": 7}]
    assert select(engine, rows, [*texts, filters.number_of("n"), *map(filters.matches, conditions)]) == [
        ['say "é"\n', "DE", "", "b=c", None],
        ["2", "2.5", "many", "7", None],
        ["true", "true", None, None, None],
        [None] * 5,
        [2, 2.5, None, 7, None],
        [False, True, False, False, False],
        [True, True, False, False, False],
        [False, False, False, True, False],
    ]


@pytest.fixture
def engine(tmp_path):
    engine = DuckDBEngine(tmp_path)
    yield engine
    engine.close()


def test_a_filter_in_sql_passes_the_events_that_targeting_would(engine):
    check_rules(engine)


def test_a_property_wins_over_a_dimension_which_is_read_in_its_absence(engine):
    check_values(engine)
