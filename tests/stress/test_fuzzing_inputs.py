"""Fuzzing of properties, filters, tried metrics, imported files and the rewriting of config files."""

import gzip
import io
import json
from contextlib import closing

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from evenhand.config.fields import canonical
from evenhand.config.loading import ConfigFile, decode, from_tree, load_config, load_file
from evenhand.config.metrics import Metric
from evenhand.config.round_trip import rewrite
from evenhand.config.targeting import compile_rules
from evenhand.errors import InvalidConfig, InvalidInput, InvalidMessage
from evenhand.protocol import properties
from evenhand.protocol.messages import EVENT, Arrival
from evenhand_service.history import filters, terms
from evenhand_service.history.duckdb_engine import DuckDBEngine
from evenhand_service.history.import_rows import event_tables
from evenhand_service.results.tried_metrics import parse_tried
from tests.service.dashboard.test_forms import METRICS
from tests.service.history import test_filters
from tests.service.history.test_import_rows import AT_MS, NOW_MS, VERSION
from tests.stress.mutation import SYNTAX, TEXTS, mutated
from tests.stress.test_fuzzing import EXAMPLE

THOROUGH = settings(max_examples=3 * settings().max_examples)
FEW = settings(max_examples=settings().max_examples // 5)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with closing(DuckDBEngine(tmp_path_factory.mktemp("spill"))) as engine:
        yield engine


def check_stored(text):
    found = json.loads(text)
    assert 0 < len(found) <= properties.MAX_PROPERTIES
    for name, value in found.items():
        assert 0 < len(name.encode()) <= properties.MAX_BYTES and min(name) >= " "
        assert isinstance(value, int | float) or len(value.encode()) <= properties.MAX_BYTES
    return found


PROPERTIES = rb'{"a":"x,\"y\":","n":2.0,"big":18446744073709551615,"f":true,"no":null,"\u00e9":"%s"}' % (
    b"z" * 250
)


@THOROUGH
@given(mutated(PROPERTIES, [*SYNTAX, b'"b":[1],', b'"c":{},', b'"":1,', rb"\u0000", b"e30", b".0"]))
def test_mutated_properties_are_refused_or_stored_as_they_were_sent(data):
    try:
        event = EVENT.parse(b'{"type":"click","unit":"u","properties":%s}' % data, Arrival(NOW_MS, VERSION))
    except InvalidMessage as error:
        assert str(error).isprintable()
    else:
        sent = {name: value for name, value in (json.loads(data) or {}).items() if value is not None}
        assert (check_stored(event["properties"]) if event.get("properties") else {}) == sent


NAMES = TEXTS.map(lambda text: "".join(each for each in text[:50] if each >= " ")).filter(bool)
NUMBERS = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False)
SCALARS = st.sampled_from(test_filters.VALUES) | NUMBERS | NUMBERS.map(str) | TEXTS.map(lambda x: x[:50])


@FEW
@given(
    st.lists(NAMES, min_size=2, max_size=2, unique=True), st.lists(SCALARS, min_size=8, max_size=12), NUMBERS
)
def test_any_filter_passes_in_sql_what_it_passes_in_python(engine, names, values, bound):
    name, other = names
    rows = [{"properties": properties.stored({other: values[0], name: each})} for each in values]
    rules = [values[0], values[::2], {"not_in": values[1::2]}, {"gte": bound}]
    wheres = [Metric(count="click", where={name: rule}).where for rule in rules]
    expected = [[compile_rules(where)[0](json.loads(row["properties"])) for row in rows] for where in wheres]
    assert test_filters.select(engine, rows, map(filters.matches, wheres)) == expected


@THOROUGH
@given(st.sampled_from(METRICS).flatmap(lambda text: mutated(f"m: {text}".encode(), SYNTAX)))
@example(b"\xef\xbb\xbfm: {count: click}")
@example(b"--- {m: {count: click}}")
@example(b'{"m": {"count": "click", "where": {"a": "\\ud83d\\ude00"}}}')
@example("m: {count: click, where: {a: 'x\u2028y'}}".encode())
def test_a_mutated_tried_metric_is_refused_or_gives_sql_that_runs(engine, data):
    try:
        tried = parse_tried([data.decode(errors="replace")])
    except InvalidInput as error:
        assert str(error).isprintable()
        return
    for metric in tried.values():
        assert Metric.model_validate_json(metric.model_dump_json()).key == metric.key
        parts = [part for term in metric.terms for part in (term, *term.steps)]
        expressions = [*map(terms.selects, parts), *(terms.field(part) for part in parts if part.argument)]
        if any(part.filters or part.argument not in ("", "item") for part in parts):
            assert not any(any(column) for column in test_filters.select(engine, [{}], expressions))


ROWS = [
    {"time": AT_MS, "type": "exposure", "unit": "007", "value": None, "id": "a", "arms": "tower:1:old"}
    | {"dimension:country": "DE", "property:n": 2, "properties": '{"a": "=b"}'},
    {"time": AT_MS, "type": "purchase", "unit": "u2", "value": 2.5, "id": "7", "arms": None}
    | {"dimension:country": None, "property:n": None, "properties": None},
]
CELLS = [
    *b', ; " "" \' { } [ ] : null NaN inf 1e999 -1 2,5 \\ud800 \\u0000'.split(),
    *(b"property:", b"dimension:", b"13/02/2026"),
    *(b"\n", b"\r", b"\t", b"\0", b"\xff", b"9" * 30, b"x" * 300, "\ufeff".encode(), b"[" * 300 + b"]" * 300),
]


def saved(write):
    write(pa.Table.from_pylist(ROWS), sink := io.BytesIO())
    return sink.getvalue()


FILES = {
    "a.csv": saved(pa.csv.write_csv),
    "a.csv.gz": gzip.compress(saved(pa.csv.write_csv), mtime=0),
    "a.jsonl": b"\n".join(map(orjson.dumps, ROWS)),
    "a.parquet": saved(lambda *both: pq.write_table(*both, compression="none", store_schema=False)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_import_is_refused_by_its_name_or_gives_events_that_the_api_would_take(tmp_path, name):
    path = tmp_path / name

    @given(mutated(FILES[name], CELLS))
    @example(FILES[name])
    def check(data):
        path.write_bytes(data)
        try:
            [file] = event_tables(path, VERSION)
            rows = [row for table in file.records(NOW_MS) for row in table.to_pylist()]
        except InvalidInput as error:
            assert name in str(error) and data != FILES[name]
            return
        for row in rows:
            event = {key: row[key] for key in ("type", "unit", "value", "id") if row.get(key) is not None}
            event |= {"properties": check_stored(row["properties"])} if row.get("properties") else {}
            event |= {"arms": row.get("arms") or []} if row["type"] == "exposure" else {}
            EVENT.parse(orjson.dumps(event), Arrival(NOW_MS, VERSION))

    check()


VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@FEW
@given(st.just(EXAMPLE) | mutated(EXAMPLE, [b"\n", b" # a\n", b"\r\n", b"&a ", b"\t"]), NAMES, TEXTS, VALUES)
def test_any_edit_is_written_into_a_config_file_so_that_it_reads_back(data, name, prose, value):
    try:
        tree = load_file(text := decode(data)).config.model_dump()
    except InvalidConfig:
        tree = load_config(text := decode(EXAMPLE)).model_dump()
    assume(layers := [each for each in tree["layers"].values() if each["experiments"]])
    layers[0]["defaults"][name] = value
    for experiment in layers[-1]["experiments"].values():
        experiment |= {"description": prose, "conclusion": prose, "tags": [name]}
    wanted = from_tree(tree)
    [written] = rewrite({"a.yaml": text}, ConfigFile(wanted), split=False).values()
    assert canonical(load_file(written, checked=False).config) == canonical(wanted)
