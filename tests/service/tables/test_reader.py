"""The reader gives the clean file's result, or names the cause and its line."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.tables import delimited
from evenhand_service.tables.reader import Table

CLEAN = {"arm": ["a", "b", "b"], "net_spend": [1.5, -2.0, 1234.25], "won": [1.0, 0.0, 1.0]}


def read(data, **more):
    batches = list(Table(data, list(CLEAN)).batches(numbers=["net_spend", "won"], texts=["arm"], **more))
    numbers = {
        name: np.concatenate([b.numbers[name] for b in batches]).tolist() for name in batches[0].numbers
    }
    return {"arm": [arm for batch in batches for arm in batch.texts["arm"].to_pylist()], **numbers}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="t.csv"):
        data = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz"])
@pytest.mark.parametrize(
    "text",
    [
        "arm,net_spend,won\na,1.5,1\nb,-2,0\nb,1234.25,1",
        "\ufeffarm;net_spend;won\r\na;1,5;TRUE\r\nb;-2;FALSE\r\nb;1234,25;true\r\n",
        "arm;net_spend;won\na;1.5;1\nb;-2;0\nb;1234.25;1\n",
        'arm,net_spend,won\ra,"1,5",1\rb,-2,0\rb,"1234,25",1\r',
        " Arm \tNet Spend\tWON\n a \t 1.5 \t1\nb\t\N{MINUS SIGN}2\t0\nb\t1.23425E+3\t1\n",
        "Spend by arm, March\n\narm,net_spend,won\na,1.5,1\n\n  \nb,-2,0\nb,1234.25,1\n\n",
        "Report;;;;\n;;;;\n;arm;net_spend;won;\n;a;1,5;1;\n;;;;\n;b;-2;0;\n;b;1234,25;1;\n;;;;\n",
        'won,net_spend,arm,note\n1,1.5,a,"x,\n""y"""\n0,-2,b,\n1,1234.25,b,"z\n"\n',
    ],
)
def test_files_as_spreadsheets_save_them_read_as_the_clean_one(saved, text, name):
    assert read(saved(text, name)) == CLEAN


def test_parquet_json_lines_frames_and_globs_read_alike(tmp_path, saved):
    table = pa.table(CLEAN | {"won": [True, False, True]})
    pq.write_table(table[:1], tmp_path / "1.parquet")
    pq.write_table(table[1:], tmp_path / "2.parquet")
    lines = saved("\n\n".join(map(json.dumps, table.to_pylist())), "t.jsonl.gz")
    for data in (table, lines, tmp_path / "*.parquet", [tmp_path / "1.parquet", tmp_path / "?.parquet"]):
        assert read(data) == CLEAN


HEAD = "arm,net_spend,won\na,1.5,1\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD + "\nb,,1\n", "line 4: net_spend is empty"),
        (HEAD + " ,2,1\n", "line 3: arm is empty"),
        ("arm,net_spend,won,note\na,1,1,\n,,,\n,,,total\n", "line 4: net_spend is empty"),
        (HEAD + '"b\nc",2,1\nb,n/a,1\n', 'line 5: net_spend is "n/a". Fill it in'),
        (HEAD + "b,12%,1\n", "line 3: .* not a number"),
        (HEAD + "b,NaN,1\n", 'line 3: net_spend is "NaN"'),
        (HEAD + "b,1e999,1\n", "line 3: .* finite"),
        (HEAD + "b,2\n", "line 3: the header has 3 cells and this row has 2"),
        (HEAD + "b,1,234,1\n", "line 3: the header has 3 cells and this row has 4"),
        (HEAD + 'b,"12,34.5",1\n', "line 3: .* not a number"),
        (HEAD + "b,10²,1\n", "line 3: .* not a number"),
        (HEAD + 'b,"1,23",1\n', "line 3: .* line 2: .* one decimal mark"),
        ('arm,net_spend,won\na,5,1\nb,"1,234",1\n', "line 3: .* decimals or thousands"),
        ("arm;net_spend;won\na;5;1\nb;1.234;1\n", "line 3: .* decimals or thousands"),
        ("arm;net_spend;won\na;0,5;1\nb;1.23;1\n", "one decimal mark"),
        ('arm,net_spend,won,note\na,1,1,"open\nb,2,0,x\n', "line 2: a quoted cell does not close"),
        ("arm,spend,won\na,1,1\n", 'no column "net_spend". Its header names "arm", "spend", "won"'),
        ("arm,net_spend,won,won\na,1,1,0\n", '2 columns named "won"'),
        ("arm,net_spend,won\n", "no rows"),
        ("\n", "is empty"),
        (HEAD.encode("utf-16"), "not UTF-8 text. Give its --encoding"),
        ((HEAD + "é,1,1\n").encode("cp1252"), "line 3: this is not UTF-8"),
    ],
)
def test_what_cannot_be_read_for_certain_is_named_with_its_line(saved, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(saved(text))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.jsonl", '{"arm":"a","net_spend":1,"won":1}\n{"arm":\n', "line 2: this is not JSON"),
        ("t.jsonl", '{"arm":"a","net_spend":1,"won":1}\n\n{"arm":7,"won":0}\n', "line 3: net_spend is empty"),
        ("t.parquet", "arm,won\n", "cannot be read"),
        ("t.xlsx", "PK", "cannot be read as a workbook"),
    ],
)
def test_other_formats_name_the_cause_of_an_error_too(saved, name, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(saved(text, name))


def test_a_truncated_gzip_is_refused(saved):
    path = saved(HEAD + "b,2,0\n" * 1000, "t.csv.gz")
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InvalidInput, match="cannot be read"):
        read(path)


def test_a_later_batch_can_settle_the_decimal_mark_and_has_its_own_lines(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 64)
    path = saved("Title\narm;net_spend;won\n" + "a;1,234;1\n;;\n" * 40 + "b;0,5;0\n")
    assert read(path)["net_spend"] == [1.234] * 40 + [0.5]
    batches = list(Table(path, ["won"]).batches(numbers=["won"]))
    assert len(batches) > 5
    with pytest.raises(InvalidInput, match=r"line 83: won is 0.0\. Win\."):
        batches[-1].reject(batches[-1].numbers["won"] == 0, "won", "Win.")
    assert batches[0].place(1).endswith("line 5")


def test_a_blank_row_of_another_width_late_in_a_file_loses_and_repeats_nothing(saved, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 64)
    rows = [f"a,{number},1\n,,\n" for number in range(100)]
    text = "arm,net_spend,won\n" + "".join(rows[:60]) + " ,\n" + "".join(rows[60:])
    assert read(saved(text))["net_spend"] == list(range(100))
    with pytest.raises(InvalidInput, match="line 203: net_spend is empty"):
        read(saved(text + "b,,1\n"))


def test_arrow_is_given_no_callback_that_its_threads_could_hold_at_exit(saved, monkeypatch):
    given, open_csv = [], pa.csv.open_csv
    monkeypatch.setattr(pa.csv, "open_csv", lambda *args: given.append(args) or open_csv(*args))
    read(saved(HEAD))
    ((stream, _, parsing, _),) = given
    assert parsing.invalid_row_handler is None and not isinstance(stream, pa.PythonFile)


def test_an_empty_cell_is_allowed_only_where_asked(saved):
    found = read(saved(HEAD + ",,0\n"), may_be_empty=["arm", "net_spend"])
    assert found["arm"] == ["a", None]
    assert np.isnan(found["net_spend"][1])
