"""Files as people save them give the same records as a clean one, or a message that names the cause."""

import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.config.loading import load_file
from evenhand.errors import InvalidInput, InvalidMessage
from evenhand.protocol.messages import EVENT, Arrival
from evenhand.versions.apply_file import apply_file
from evenhand_service.history.export_files import write_file
from evenhand_service.history.import_rows import event_tables

NOW_MS = 1_800_000_000_000
AT = datetime(2026, 12, 13, 15, 4, 5, tzinfo=UTC)
AT_MS = int(AT.timestamp()) * 1000
CONFIG = """
dimensions: [country, paying]
metrics: {revenue: {sum: purchase}}
layers:
  ranking: {experiments: {tower: {traffic: 1, arms: [{name: old}, {name: new}]}}}
  page: {unit_type: device, experiments: {grid: {traffic: 1, arms: [{name: a}, {name: b}]}}}
"""
VERSION = apply_file(None, load_file(CONFIG), lambda *_: iter(()), author="test", now_ms=AT_MS).version


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", version=VERSION, ignored=(), **options):
        path = tmp_path / name
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path := path.with_suffix(".parquet"))
        elif content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            {name: value for name, value in row.items() if value is not None}
            for part in event_tables(path, version, ignored, options)
            for table in part.records(NOW_MS)
            for row in table.to_pylist()
        ]

    return read


def test_every_format_gives_the_same_records(read):
    header = ["time", "type", "unit", "value", "id", "arms", "dimension:paying", "dimension:country"]
    rows = [
        [AT_MS, "exposure", "007", None, None, "tower:1:old", "true", "DE"],
        [AT_MS, "purchase", "u2", 2.5, "7", None, None, "NA"],
    ]
    common = {"unit_type": "user", "time": AT}
    expected = [
        common
        | {"type": "exposure", "unit": "007", "arms": ["tower:1:old"]}
        | {"dimensions": ["country=DE", "paying=true"]},
        common | {"type": "purchase", "unit": "u2", "value": 2.5, "id": "7", "dimensions": ["country=NA"]},
    ]
    text = "\n".join(",".join(str(cell or "") for cell in row) for row in [header, *rows])
    columns = {name: list(cells) for name, *cells in zip(header, *rows, strict=True)}
    native = columns | {"arms": [["tower:1:old"], []], "id": [None, 7.0], "dimension:paying": [True, None]}
    lines = "\n".join(
        json.dumps(dict(zip(native, row, strict=True))) for row in zip(*native.values(), strict=True)
    )
    spreadsheet = (
        "\ufeffDecember\r\n\r\n;Time;TYPE;Unit;Value;Id;Arms;Dimension:Paying;Dimension: Country\r\n"
        "0;13.12.2026 15:04:05;exposure;007;;;['tower:1:old'];TRUE;DE\r\n;;;;;;;;\r\n"
        "1;13.12.2026 15:04:05;purchase; u2 ;2,5;7,0;;;NA\r\n"
    )
    assert read(text) == read(columns) == read(native) == read(lines, "a.jsonl") == expected
    assert read(gzip.compress(text.encode()), "a.csv.gz") == read(spreadsheet) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("2026-12-13T15:04:05Z", "2026-12-13 15:04:05", "2026-12-13 15:04:05.000000 UTC"),
        *("2026-12-13 16:04:05+01", "2026-12-13t10:04:05 -0500", "2026/12/13 15:04:05", "20261213T15:04:05"),
        *("12/13/2026 3:04:05 PM", "13/12/2026 15:04:05", "13-Dec-2026 15:04:05"),
        *("Sun, 13 Dec 2026 15:04:05 GMT", "December 13, 2026, 3:04:05 pm"),
        *(f"{AT_MS // 1000}{more}" for more in ("", ".0", "000", "000.0", "000000", "000000000")),
    ],
)
def test_spellings_of_one_time(read, text):
    assert [row["time"] for row in read(f'type,unit,time\nclick,u,"{text}"\n')] == [AT]


def test_times_keep_their_milliseconds_and_types(read):
    def times(cells):
        return [
            row["time"] for row in read({"type": ["a"] * len(cells), "unit": [1] * len(cells), "time": cells})
        ]

    later = AT.replace(microsecond=123_000)
    assert times([AT_MS / 1000 + 0.123]) == times([f"{AT_MS // 1000}.1239"]) == [later]
    assert times([AT_MS // 1000, AT_MS + 123]) == times([AT.isoformat(), str(AT_MS + 123)]) == [AT, later]
    assert times(pa.array([AT_MS * 10**6 + 999], pa.timestamp("ns", "Asia/Tokyo"))) == [AT]
    assert times([Decimal(AT_MS)]) == times([AT.replace(tzinfo=None)]) == [AT]
    assert times([date(2026, 12, 13)]) == times(["2026-12-13"]) == [datetime(2026, 12, 13, tzinfo=UTC)]


def test_a_row_far_below_settles_the_order_of_days_and_the_type_of_ids(read):
    filler = "click,7.0,01/02/2026\n" * 150_000
    first = read(f"type,unit,time\n{filler}click,8.0,13/02/2026\n")[0]
    assert (first["unit"], first["time"].month) == ("7", 2)
    first = read(f"type,unit,time\n{filler}click,7.1,02/13/2026\n")[0]
    assert (first["unit"], first["time"].month) == ("7.0", 1)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_an_export_is_read_back_exactly(tmp_path, read, name):
    ids = ["=1+1", "'=x", "'", "''a", " -1", "\tx", " u ", "NULL", "1.5E+17", 'a"b,\nc', "@é"]
    count = len(ids)
    columns = {"time": pa.array([AT] * count, pa.timestamp("ms", "UTC")), "type": ["click"] * count}
    columns |= {"unit_type": ["user"] * count, "unit": ids, "value": [-1.5] * count, "id": ["1.0"] * count}
    columns |= {"request": ids, "item": ids, "propensity": [0.25] * count}
    table = pa.table(columns | {"arms": pa.nulls(count, pa.string()), "dimension:country": ids})
    write_file(iter([table.add_column(0, "arm", [["old"] * count])]), tmp_path / name)
    rows = pa.table(columns).to_pylist()
    assert read(None, name) == [row | {"dimensions": [f"country={row['unit']}"]} for row in rows]


def test_an_apostrophe_that_export_cannot_have_added_stays(read):
    assert read(f"type,unit,time\nclick,'tis,{AT_MS}\n")[0]["unit"] == "'tis"
    assert read({"type": ["click"], "unit": ["'=1"], "time": [AT_MS]})[0]["unit"] == "'=1"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"unit": ""}, "unit is empty"),
        ({"time": ""}, "time is empty"),
        ({"time": "01/02/2026"}, "whether the day or the month"),
        ({"time": "2026-02-30"}, "day is out of range"),
        ({"time": "1/2/26"}, "only two digits"),
        ({"time": "46369.5"}, "not a time"),
        ({"time": "1.79717E+12"}, "lost digits"),
        ({"time": "1969-01-01"}, "before 1970"),
        ({"time": NOW_MS + 300_001}, "in the future"),
        ({"unit": "1.23457E+17"}, "lost digits"),
        ({"id": "NULL"}, "missing value"),
        ({"value": "12%"}, "not a number"),
        ({"type": "exposure", "arms": "tower:2:old"}, '"tower:2:old" is not'),
    ],
)
def test_a_bad_row_is_named(read, cells, message):
    good = {"type": "click", "unit": "u", "time": AT_MS, "id": "", "value": "", "arms": ""}
    text = "\n".join(",".join(map(str, row)) for row in (good, good.values(), (), (good | cells).values()))
    with pytest.raises(InvalidInput, match=f"a.csv, line 4: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("fields", "taken"),
    [
        *(({"type": "a" * size}, size == 128) for size in (128, 129)),
        *(
            ({name: "é" * size}, size == 128)
            for size in (128, 129)
            for name in ("unit", "id", "request", "item")
        ),
        *(({"value": value}, abs(value) == 1e15) for value in (1e15, -1e15, 1.1e15, -1.1e15)),
        *(({"propensity": p, "request": "r", "item": "i"}, 0 < p <= 1) for p in (0.0, 0.5, 1.0, 1.1)),
        ({"propensity": 0.5, "request": "r"}, False),
        ({"type": "add to cart"}, False),
        ({"type": "purchase"}, False),
        ({"type": "purchase", "value": 0.0}, True),
        ({"arms": ["tower:1:old"]}, False),
        ({"type": "exposure", "arms": ["tower:1:old"]}, True),
        ({"type": "exposure", "arms": ["tower:1:old", "tower:1:new"]}, False),
        ({"type": "exposure", "arms": ["grid:1:a"]}, False),
        ({"type": "exposure", "arms": ["tower:1:other"]}, False),
        ({"time": NOW_MS + 300_000}, True),
        *(({"properties": {f"p{n}": n for n in range(size)}}, size == 20) for size in (20, 21)),
        *(({"properties": {"p": "é" * size}}, size == 128) for size in (128, 129)),
        *(({"properties": {"é" * size: 1}}, size == 128) for size in (128, 129)),
        *(({"properties": bad}, False) for bad in ({"p": [1]}, {"p": {"q": 1}}, {"": 1}, "text", [1], 7)),
    ],
)
def test_a_row_is_taken_exactly_when_the_api_takes_it(read, fields, taken):
    event = {"type": "click", "unit": "u", "time": NOW_MS} | fields
    line = json.dumps(event)
    if taken:
        EVENT.parse(line.encode(), Arrival(NOW_MS, VERSION))
        assert len(read(line, "a.jsonl")) == 1
    else:
        with pytest.raises(InvalidMessage):
            EVENT.parse(line.encode(), Arrival(NOW_MS, VERSION))
        with pytest.raises(InvalidInput, match=r"a\.jsonl, line 1: "):
            read(line, "a.jsonl")


@pytest.mark.parametrize(
    ("ids", "message"), [([1.0, 2.0**53], "lost digits"), ([1.0, 1.5], "not a whole number")]
)
def test_a_float_that_is_no_exact_id_is_refused(read, ids, message):
    with pytest.raises(InvalidInput, match=f"row 2: unit .*{message}"):
        read({"type": ["a", "a"], "unit": ids, "time": [AT, AT]})


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("surface", "Choose from.*property:NAME"),
        ("vlaue", 'Did you mean "value"'),
        ("dimension:city", "no such dimension"),
        ("arm", 'Did you mean "arms"'),
    ],
)
def test_no_column_is_dropped_unless_asked(read, column, message):
    text = f"type,unit,time,{column}\nclick,u,{AT_MS},x\n"
    with pytest.raises(InvalidInput, match=f'"{column}".*{message}'):
        read(text)
    assert read(text, ignored=[column.upper()]) == [
        {"type": "click", "unit_type": "user", "unit": "u", "time": AT}
    ]


def test_a_key_that_first_appears_late_in_json_lines_is_read(read):
    event = {"type": "click", "unit": "u", "time": AT_MS}
    lines = f"{json.dumps(event)}\n" * 20_001 + json.dumps(event | {"value": 3})
    assert read(lines, "a.jsonl")[-1]["value"] == 3


def test_a_file_with_no_rows_and_a_server_with_no_config(read):
    assert read("type,unit,time\n") == []
    with pytest.raises(InvalidInput, match='no column "time"'):
        read("type,unit\n")
    (row,) = read(f"type,unit,time,DIMENSION:CITY\npurchase,u,{AT_MS},{'x' * 70}\n", version=None)
    assert row["dimensions"] == [f"city={'x' * 64}"]


def properties_of(rows):
    return [json.loads(row.get("properties", "{}")) for row in rows]


def typed(objects):
    """Since in Python 1 == True."""
    return [{name: (type(value), value) for name, value in each.items()} for each in objects]


def test_properties_keep_their_types_in_every_format(read):
    sent = [{"zip": "007", "rank": 2, "paid": True, "price": 2.5}, {"zip": "7", "rank": 1}, {}]
    common = {"type": "click", "unit": "u", "time": AT_MS}
    table = {name: [value] * 3 for name, value in common.items()}
    columns = {f"property:{name}": [each.get(name) for each in sent] for name in sent[0]}
    flat = [common | {f"property:{name}": value for name, value in each.items()} for each in sent]
    cells = ["007, 2 ,TRUE,2.5", '"""7""",1.0,,', ",,,"]
    header = "TYPE,UNIT,TIME,PROPERTY:ZIP, property: rank,Property:Paid,property:price"
    for rows in (
        read(table | columns),
        read(table | {"properties": sent}),
        read("\n".join(map(json.dumps, flat)), "a.jsonl"),
        read("\n".join(json.dumps(common | {"properties": each}) for each in sent), "a.jsonl"),
        read("\n".join([header, *(f"click,u,{AT_MS},{each}" for each in cells)])),
    ):
        assert typed(properties_of(rows)) == typed(sent)
    as_map = pa.array([{"zip": "7"}] * 3, pa.map_(pa.string(), pa.string()))
    assert properties_of(read(table | {"properties": as_map})) == [{"zip": "7"}] * 3


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("property:a", "x" * 257, "line 2: property:a must be at most 256 bytes"),
        ("property:a", "2,5", 'line 2: property:a is "2,5". It could be text'),
        ("property:a", "1.234", 'line 2: property:a is "1.234". It could be text'),
        ("property:a", "1,234.5", 'line 2: property:a is "1,234.5". It could be text'),
        ("property:", "x", "line 2: the properties must have names"),
        ("property:a;PROPERTY:A", "x;y", 'two columns for "property:a"'),
        ("properties", "x", "line 2: the properties must be a JSON object"),
    ],
)
def test_a_bad_property_is_named(read, columns, cells, message):
    with pytest.raises(InvalidInput, match=message):
        read(f"type;unit;time;{columns}\nclick;u;{AT_MS};{cells}\n")


def test_a_column_that_cannot_be_a_property_is_refused(read):
    table = {"type": ["a"], "unit": ["u"], "time": [AT]}
    with pytest.raises(InvalidInput, match="row 1: property:a must be text, a finite number or a boolean"):
        read(table | {"property:a": [[1]]})
    with pytest.raises(InvalidInput, match="properties that are not text"):
        read(table | {"property:a": [b"\xff"]})


def test_a_bandits_propensities_are_read_and_checked(read):
    config = load_file(CONFIG.replace("tower: {", "tower: {kind: bandit, "))
    version = apply_file(None, config, lambda *_: iter(()), author="test", now_ms=AT_MS).version

    def exposure(entry, id="r1", **options):
        text = f"time,type,unit,id,arms,propensities\n{AT_MS},click,u1,,,\n"
        text += f"{AT_MS},exposure,u1,{id},tower:1:new,{entry}"
        return read(text, version=version, **options)[1]

    assert exposure("tower:1:new=0.125")["propensities"] == ["tower:1:new=0.125"]
    assert "propensities" not in exposure("tower:1:new=0.125", ignored=["arms"])
    for entry in ("tower:1:new=0", "tower:1:new=1.5", "tower:1:new=x", "0.5", "grid:1:a=0.5"):
        with pytest.raises(InvalidInput, match=r"line 3.*experiment:phase:arm=chance"):
            exposure(entry)
    with pytest.raises(InvalidInput, match="needs an id"):
        exposure("tower:1:new=1", id="")
