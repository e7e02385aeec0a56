"""Workbooks, JSON, zip archives and the options that say how a file is written."""

import bz2
import gzip
import json
import tempfile
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.history.import_rows import event_tables
from evenhand_service.offline.ope import evaluate_policies
from evenhand_service.tables import streams, workbooks
from evenhand_service.tables.reader import Table
from evenhand_service.tables.unit_list import read_units

ROWS = [["arm", "y"], ["é", 1], ["é", 3.5], ["b", 1234.5]]
CLEAN = [tuple(row) for row in ROWS[1:]]
CSV = "arm,y\né,1\né,3.5\nb,1234.5\n"
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


def read(path, **options):
    batches = Table(path, ["arm", "y"], options).batches(texts=["arm"], numbers=["y"])
    return [row for b in batches for row in zip(b.texts["arm"].to_pylist(), b.numbers["y"], strict=True)]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def workbook(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("t.json", json.dumps(RECORDS), {}),
        ("it's [1].JSON", "\ufeff" + json.dumps(RECORDS, indent=2), {}),
        ("t.json", "\n".join(json.dumps(each, indent=2) for each in RECORDS), {}),
        ("t.jsonl", "\r".join(map(json.dumps, RECORDS)), {}),
        ("t.json.gz", gzip.compress(json.dumps(RECORDS).encode(), mtime=0), {}),
        ("t.json.bz2", bz2.compress(json.dumps(RECORDS).encode()), {}),
        ("t.json", json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"), {"encoding": "utf-16"}),
        ("t.txt", CSV.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
        ("t.CSV.GZ", gzip.compress(CSV.encode("cp1252"), mtime=0), {"encoding": "cp1252"}),
        ("t.csv", CSV.replace(",", " "), {"delimiter": "space"}),
        ("t.csv", CSV.replace(",", ":"), {"delimiter": ":"}),
        ("t.csv", '"arm,y"\r\n"é,1"\r\n"""é"",3.5"\r\n"b,""1,234.5"""\r\n', {}),
        ("t.csv", "sep=;\narm;y\né;1\né;3,5\nb;1.234,5\n", {}),
    ],
)
def test_each_way_of_saving_a_table_gives_the_same_rows(tmp_path, name, content, options):
    assert read(saved(tmp_path / name, content), **options) == CLEAN


@pytest.mark.parametrize(
    ("delimiter", "cells", "options", "numbers"),
    [
        (",", ["1,234.5", "-1,234,567", "12,34,567.5"], {}, [1234.5, -1234567, 1234567.5]),
        (",", ["1,234", "0.5"], {}, [1234, 0.5]),
        (",", ["1,234", "0,5"], {}, [1.234, 0.5]),
        (",", ["1.234"], {}, [1.234]),
        (",", ["1.234"], {"decimal": ","}, [1234]),
        (",", ["1,234"], {"decimal": "."}, [1234]),
        (";", ["1.234"], {"decimal": "."}, [1.234]),
        (";", ["1.234", "1.234,5", "1.000.000"], {}, [1234, 1234.5, 1e6]),
        (";", ["1 234,5", "1\xa0234", "1\u202f234", "1'234"], {}, [1234.5, 1234, 1234, 1234]),
        (",", ["Yes", "no", "TRUE", "\uff11\uff12", "1E+2"], {}, [1, 0, 1, 12, 100]),
        (",", ["NaN", "n/a", "#N/A", "NULL", "2"], {}, [np.nan] * 4 + [2]),
    ],
)
def test_numbers_are_read_as_they_were_meant(tmp_path, delimiter, cells, options, numbers):
    path = saved(tmp_path / "t.csv", f"a{delimiter}y\n" + "".join(f'x{delimiter}"{c}"\n' for c in cells))
    (batch,) = Table(path, ["y"], options).batches(numbers=["y"], may_be_empty=["y"])
    np.testing.assert_array_equal(batch.numbers["y"], numbers)


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("t.csv", CSV, {"decimal": ","}, "line 3: y is \"3.5\", but --decimal is ','"),
        ("t.csv", CSV.encode("cp1252"), {"encoding": "utf-8"}, "is not utf-8 text"),
        ("t.csv", b"PK\3\4arm", {}, "End its name in what it is"),
        ("t.json", json.dumps(RECORDS).encode("utf-16"), {}, "Give its --encoding"),
        ("t.json", json.dumps(RECORDS, ensure_ascii=False).encode("cp1252"), {}, "Give its --encoding"),
        ("t.json", '[{"arm": "a", "y": 1},\n', {}, "is cut off"),
        ("t.json", '[{"arm": "a", "y": 1}, \n{"arm":', {}, "line 2: this is not JSON"),
        ("t.json", '{\n"arm": "a", "y": 1}\n{"arm":', {}, "near record 2: this is not JSON"),
        ("t.json", "\n", {}, "is empty"),
        ("t.json", '[{"arm": "a", "y": 1}, {"arm": "b"}]', {}, "record 2: y is empty"),
        ("t.json", '[["a", 1]]', {}, "record 1 is not an object"),
        ("t.json", "[]", {}, 'no column "y"'),
        ("t.zip", "PK", {}, "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(saved(tmp_path / name, content), **options)


def test_json_past_its_limits_is_refused(tmp_path):
    def record(note):
        return saved(tmp_path / "t.jsonl", f'{{"arm": "a", "y": 1, "note": {note}}}\n')

    assert read(record("[" * 1000 + "]" * 1000)) == read(record(json.dumps("[" * 5000))) == [("a", 1)]
    with pytest.raises(InvalidInput, match="line 1 is nested over 1,024 deep"):
        read(record("[" * 100_000 + "]" * 100_000))
    with pytest.raises(InvalidInput, match="a record of over 16 MB"):
        read(record(json.dumps("x" * (40 << 20))))


def test_json_tells_numbers_from_text_whatever_the_keys(tmp_path):
    key = "a/b~'c\"*"
    path = saved(tmp_path / "t.json", json.dumps([{key: each} for each in (7.0, "7.0", 10**24, True, None)]))
    (batch,) = Table(path).batches(texts=[key], may_be_empty=[key])
    assert batch.texts[key].to_pylist() == ["7", "7.0", str(10**24), "true", None]


@pytest.mark.parametrize("rows", ["q0,new\n", "q0,tie\nq1,new\nq2,old\n"])
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, rows):
    for title in ("", "Verdicts\n\n"):
        table = Table(saved(tmp_path / "t.csv", f"{title}q,winner\n{rows}"), ["old", "new"])
        assert table.columns == ["q", "winner"]
    pairs = saved(tmp_path / "t.csv", "q,first,second\nq0,old,new\nq1,new,old\n")
    assert Table(pairs, ["old", "new"]).columns == ["q", "first", "second"]


def test_a_zip_archives_files_are_one_table_and_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    members = {"__MACOSX/._1.csv": b"\0", "a/": "", "../1.csv": CSV, "a/2.json": json.dumps(RECORDS)}
    assert read(zipped(tmp_path / "t.zip", members)) == CLEAN * 2
    with streams.open_text(path := zipped(tmp_path / "t.zip", {"a.run": "é"})) as text:
        assert (text.read(), streams.suffix(path)) == ("é", ".run")
    assert [*scratch.iterdir(), *tmp_path.glob("*.csv")] == []
    with pytest.raises(InvalidInput, match=r"t\.zip/b\.csv, line 2: y is empty"):
        read(zipped(path, {"a.csv": CSV, "b.csv": "arm,y\nb,\n"}))


def test_archives_past_their_limits_are_refused_before_they_are_unpacked(tmp_path, monkeypatch):
    with pytest.raises(InvalidInput, match="over 1,000 files"):
        read(zipped(tmp_path / "t.zip", {f"{number}.csv": "" for number in range(1001)}))
    monkeypatch.setattr(streams, "MAX_UNZIPPED_BYTES", len(CSV))
    monkeypatch.setattr(workbooks, "MAX_UNZIPPED_BYTES", 1000)
    with pytest.raises(InvalidInput, match="Unzip it first"):
        read(zipped(tmp_path / "t.zip", {"a.csv": CSV}))
    with pytest.raises(InvalidInput, match="unpacks to over"):
        read(workbook(tmp_path / "t.xlsx", data=ROWS))


@pytest.mark.parametrize("corner", ["XFD1048576", "CL1048576"])
def test_a_stray_cell_in_a_workbooks_far_corner_is_refused(tmp_path, corner):
    book = openpyxl.Workbook()
    book.active["A1"], book.active[corner] = "arm", 1
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InvalidInput, match="Delete any stray cell"):
        read(tmp_path / "t.xlsx")


def test_a_workbooks_sheet_is_chosen_only_where_there_is_no_doubt(tmp_path):
    placed = [[], ["Results\nfor May"], [], *([None, *row] for row in ROWS)]
    path = workbook(tmp_path / "t.xlsx", hidden=["old"], old=ROWS[:2], data=placed)
    assert read(path) == read(path, decimal=",") == CLEAN
    assert read(path, sheet="OLD") == CLEAN[:1]
    assert read(workbook(path, notes=[["From the May test"]], data=ROWS)) == CLEAN
    with pytest.raises(InvalidInput, match="Name one in --sheet"):
        read(workbook(path, data=ROWS, continued=ROWS[1:]))
    with pytest.raises(InvalidInput, match="several files or sheets"):
        read_units(workbook(path, data=[["unit", "day"], ["u1", 1]], more=[["u2"]]), "user")
    path = workbook(path, may=ROWS, june=[*placed, [None, "b", "#DIV/0!"]])
    with pytest.raises(InvalidInput, match=r'the sheets "may" and "june"\. Name one in --sheet'):
        read(path)
    with pytest.raises(InvalidInput, match=r'no sheet "mai"\. Did you mean "may"'):
        read(path, sheet="mai")
    with pytest.raises(InvalidInput, match='sheet "june", row 8: y is "#DIV/0!"'):
        read(path, sheet="*")


def test_a_workbook_keeps_ids_and_times(tmp_path):
    noon = datetime.fromisoformat("2027-01-02T12:00")
    path = workbook(tmp_path / "t.xlsx", data=[["unit", "time"], [7, noon], ["007", noon.date()]])
    (batch,) = Table(path, ["unit"]).batches(ids=["unit"], times=["time"])
    assert batch.ids["unit"].to_pylist() == ["7", "007"]
    assert batch.times["time"].tolist() == [1798891200000, 1798848000000]
    assert list(read_units(workbook(path, data=[[7], ["u2"]]), "user").batches) == [["7", "u2"]]
    with pytest.raises(InvalidInput, match="lost digits"):
        list(read_units(workbook(path, data=[["unit"], [1234567890123456]]), "user").batches)


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (
            ["7.0", "7", "7,00", "7,000", "0.5", "None", "de\u0301fi"],
            ["7", "7", "7", "7,000", "0.5", "None", "défi"],
        ),
        ([7.0, 1e15], ["7", "1000000000000000"]),
        ([7.0, 0.5], ["7", "0.5"]),
    ],
)
def test_a_name_has_one_spelling(cells, names):
    (batch,) = Table(pa.table({"action": cells})).batches(names=["action"])
    assert batch.ids["action"].to_pylist() == names


def test_ope_matches_actions_however_they_were_saved(tmp_path):
    text = "action:best:reward:propensity\n" + "7:7.0:1:0,5\nNone:7.0:0:0,5\n" * 50
    path = saved(tmp_path / "t.txt", text.encode("utf-16"))
    clean = saved(tmp_path / "t.csv", text.replace("7.0", "7").replace(",", ".").replace(":", ","))
    asked = {"action": "action", "target_actions": ["best"]}
    found = evaluate_policies(path, **asked, encoding="utf-16", delimiter=":")
    assert found == evaluate_policies(clean, **asked)


def test_import_and_erase_take_sheets_and_encodings(tmp_path):
    row = ["click", 7, "2027-01-02"]
    header = ["type", "unit", "time"]
    path = workbook(tmp_path / "t.xlsx", a=[header, row], b=[[*header, "value"], [*row, 2.5]])
    parts = event_tables(path, None, options={"sheet": "*"})
    records = [each for part in parts for table in part.records(2 * 10**12) for each in table.to_pylist()]
    assert [(each["unit"], each.get("value")) for each in records] == [("7", None), ("7", 2.5)]
    ids = saved(tmp_path / "t.txt", "zoë\r\nzoe\u0308\r\n".encode("utf-16"))
    assert list(read_units(ids, "user", options={"encoding": "utf-16"}).batches) == [["zoë", "zoe\u0308"]]


def test_an_opendocument_workbook_is_read(tmp_path):
    def cell(value):
        kind = "string" if isinstance(value, str) else "float"
        attribute = "string-value" if kind == "string" else "value"
        return f'<table:table-cell office:value-type="{kind}" office:{attribute}="{value}"/>'

    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in ROWS)
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<body><table:table table:name="a">{rows}</table:table></body>',
    }
    assert read(zipped(tmp_path / "t.ods", members)) == CLEAN


def test_numbers_that_json_holds_as_text_have_the_files_decimal_mark(tmp_path):
    records = [{"arm": "a", "y": "1,234"}] * 30_000 + [{"arm": "b", "y": "0,5"}]
    assert set(read(saved(tmp_path / "t.json", json.dumps(records)))) == {("a", 1.234), ("b", 0.5)}


def test_a_title_may_be_the_name_of_a_column(tmp_path):
    path = workbook(tmp_path / "t.xlsx", s=[["Spend"], [], ["user", "spend"], [7, 2.5]])
    [batch] = Table(path, ["spend"]).batches(numbers=["spend"])
    assert batch.numbers["spend"].tolist() == [2.5]


def test_a_time_in_json_may_be_a_float_of_nanoseconds(tmp_path):
    [batch] = Table(saved(tmp_path / "t.jsonl", '{"time": 1.7044488625e18}')).batches(times=["time"])
    assert batch.times["time"].tolist() == [1704448862500]
