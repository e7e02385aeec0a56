"""Parsing lines into records."""

import json

import pytest

from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.consumer.parsing import parse_lines
from evenhand_service.runtime.format_versions import NewerFormat

RECORD = {
    "format": 2,
    "source": "0" * 16,
    "seq": 0,
    "type": "click",
    "unit_type": "user",
    "unit": "u",
    "time": 5,
}


def line(**fields):
    return json.dumps(RECORD | fields, separators=(",", ":"), ensure_ascii=False).encode()


BAD = [
    b"",
    b"null",
    b"[1]",
    b"not json",
    b"\xff\xfe",
    b"{}",
    b'{"format":2}',
    b'{"format":"csv","source":"elsewhere"}',
    line()[:-1],
    line() + line(),
    line() + b"\n" + line(),
    line() + b" null",
    line(unit="é").replace("é".encode(), b"\xc3"),
    line(unit="?").replace(b"?", b"\\ud800"),
    line(unit=None),
    line(unit=7),
    line(format=0),
    line(source="someone-else"),
    line(seq=-1),
    line(seq=2**64),
    line(seq=1.5),
    line(time="2027-01-02"),
    line(time=2**60),
    line(value=float("nan")),
    line(value=1e16),
    line(value="1"),
    line(arms="a"),
    line(arms=[None]),
    line(dimensions=[1]),
    line(linked_arms=[None]),
    line(other_unit_types=[None]),
    *(line(lengths=lengths) for lengths in ([], [1], [1, 2, 3], [1, None], [-1, 1], [1, 2**31], [1, 0.5])),
    line(arms="?").replace(b'"?"', b"[" * 100_000),
]


@pytest.mark.parametrize("bad", BAD, ids=range(len(BAD)))
def test_a_line_that_is_not_a_record_spoils_only_itself(bad):
    table, good = parse_lines([line(seq=1), bad, line(seq=2)])
    assert table["seq"].to_pylist() == [1, 2]
    assert good.tolist() == [True, False, True]
    assert not parse_lines([bad]).good.any()


def test_a_record_reads_the_same_beside_a_bad_line():
    full = line(
        unit="ü\n🙂", value=3, id="i", request="r", item="t", arms=["a:1:b"], dimensions=[], later=[{}]
    )
    lines = [full, line(), line(value=0.1 + 0.2)]
    alone, beside = parse_lines(lines).table, parse_lines([*lines, b"x"]).table
    assert alone.schema == SCHEMA
    assert alone.equals(beside)
    assert alone["unit"][0].as_py() == "ü\n🙂"
    assert alone["value"].to_pylist() == [3.0, None, 0.1 + 0.2]
    assert alone["time"][0].value == 5


@pytest.mark.parametrize("newer", [line(format=5), line(format=5, time="changed")])
def test_a_record_of_a_newer_format_is_refused_rather_than_dropped(newer):
    with pytest.raises(NewerFormat, match=r"format 5.*Upgrade"):
        parse_lines([line(), newer])


@pytest.mark.parametrize("beside", [[], [b"x"]])
def test_records_of_both_formats_read_together(beside):
    new = {"linked_arms": ["grid:1:wide"], "other_unit_types": ["device"], "lengths": [0, 3]}
    table = parse_lines([line(format=1), line(**new), *beside]).table
    assert table.select(list(new)).to_pylist() == [dict.fromkeys(new), new]
