"""Lists of ids, as people save them."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.tables.unit_list import read_units


def read(path, unit_type="user", column=None):
    return [unit for batch in read_units(path, unit_type, column).batches for unit in batch]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "u1", ["u1"]),
        ("a.txt", "007\n12\nann\n", ["007", "12", "ann"]),
        ("a.txt", "\ufeffauth0|1\r\n\r\n  auth0|2 \r\n", ["auth0|1", "auth0|2"]),
        ("a.csv", '"Doe, J",,\nu2;;\n,,\n', ["Doe, J", "u2"]),
        ("a.csv", "7.0\n8.0\n", ["7", "8"]),
        ("a.csv", "ID\n007\n", ["007"]),
        ("a.csv", "Requests for May\n\nid;User ID\n1;u1\n2;u2\n", ["u1", "u2"]),
        ("a.csv", ",user_id\n0,7.0\n1,8.0\n", ["7", "8"]),
        ("a.tsv", "unit_type\tunit\nuser\tu1\n", ["u1"]),
        ("a.jsonl", '{"customer": 7}\n{"customer": "u2"}\n', ["7", "u2"]),
        ("a.txt.gz", "u1\nu2\n", ["u1", "u2"]),
    ],
)
def test_every_id_is_read_and_no_header_is(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert read(tmp_path / name) == expected


def test_the_column_follows_the_unit_type_or_the_option(tmp_path):
    pq.write_table(pa.table({"user": ["u1"], "device_id": [7], "who": ["w"]}), path := tmp_path / "a.parquet")
    assert (read(path), read(path, "device"), read(path, column="who")) == (["u1"], ["7"], ["w"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id,email\n1,a@example.com\n", "line 1 has several columns.*--column"),
        (b"ann\nuser\nzoe\n", '"user" could be a header below a title, or one of the ids'),
        (b"u1\nu2;DE\n", "line 2 has several columns"),
        (b"unit,unit_type\nu1,user\nd1,device\n", 'line 3: unit_type is "device"'),
        (b"user_id,day\nu1,1\n,2\n", "line 3: user_id is empty"),
        (b"u1\n\n1.23457E+17\n", "line 3.*lost digits"),
        (b'u1\n"u2\nu3\n', "quote does not close"),
        ("u1\nzoë\n".encode("cp1252"), "not UTF-8"),
        ("u1\nu2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_list_that_could_erase_the_wrong_units_or_miss_some_is_refused(tmp_path, data, message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("number", ["1.2345678901234568e+17", "123456789012345680.0", "1E17"])
def test_a_json_id_that_is_a_long_float_is_refused_and_the_same_as_a_string_is_kept(tmp_path, number):
    path, exact = tmp_path / "a.jsonl", 123456789012345678
    path.write_text(f'{{"unit": {exact}}}\n{{"unit": "{number}"}}\n')
    assert list(read_units(path, "user").batches) == [[str(exact), number]]
    path.write_text(f'{{"unit": {exact}}}\n{{"unit": {number}}}\n')
    with pytest.raises(InvalidInput, match="line 2: unit is a number that has lost digits"):
        list(read_units(path, "user").batches)
