"""Parsing cells as times: timestamps, epoch numbers, and dates as databases and spreadsheets write them."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.arrays import Ints
from evenhand_service.tables.source import Describe, as_numpy

_EPOCH = datetime.fromtimestamp(0, UTC)
_SECONDS, _MILLISECONDS, _MICROSECONDS, _NANOSECONDS = 10**8, 10**11, 10**14, 10**17
"""The smallest epoch number that is read in each unit. Each is in March 1973."""
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_YEAR_LAST = r"^(?P<first>\d\d?)[/-](?P<second>\d\d?)[/-]\d{4}"
_DATES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<first>\d\d?)[/-](?P<second>\d\d?)[/-](?P<year>\d{4})",
        r"(?:[a-z]+,? )?(?P<day>\d\d?)[ -](?P<month>[a-z]{3,})[ -](?P<year>\d{4})",
        r"(?:[a-z]+,? )?(?P<month>[a-z]{3,})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
_CLOCK = re.compile(
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?)?)?",
    re.ASCII,
)
_ISO = "Write it as in 2027-01-02T10:00:00Z, or as epoch seconds or milliseconds."


class Times:
    """Parses one column of one file. A time with no offset is in UTC.

    `column` reads the whole column again, since any row may show whether days or months come first.
    """

    def __init__(self, column: Callable[[], Iterable[pa.Array]]) -> None:
        self._column = column

    def parse(self, cells: pa.Array, describe: Describe) -> Ints:
        """Epoch milliseconds. No cell may be empty."""
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return _timestamps(cells)
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            return _epoch_numbers(cells, describe)
        text = cells.cast(pa.string())
        # Arrow's own parsers take the usual spellings, and are 50 times faster than the patterns.
        for kind in (pa.timestamp("ns", "UTC"), pa.timestamp("ns")):
            with suppress(pa.ArrowInvalid):
                text[:1].cast(kind)
                return _timestamps(text.cast(kind))
        distinct = text.dictionary_encode()
        codes: Ints = as_numpy(distinct.indices)
        spellings = distinct.dictionary
        is_number = np.asarray(pc.match_substring_regex(spellings, r"^(\d{9,18}([.,]\d+)?|1\d{18}(\.0)?)$"))
        times: Ints = np.empty(len(spellings), np.int64)
        times[is_number] = _epoch_text(spellings.filter(is_number))
        others = np.flatnonzero(~is_number)
        for code, spelling in zip(others.tolist(), spellings.take(others).to_pylist(), strict=True):
            try:
                times[code] = self._spelled(" ".join(spelling.lower().split()))
            except ValueError as error:
                raise InvalidInput(f"{describe(int((codes == code).argmax()))}, {error}. {_ISO}") from None
        return times[codes]

    def _spelled(self, text: str) -> int:
        for pattern in _DATES:
            if (date := pattern.match(text)) and (clock := _CLOCK.fullmatch(text, date.end())):
                return _time_ms(self._date(date.groupdict()), clock.groupdict(""))
        if re.fullmatch(r"\d[.,]\d+e\+?\d+", text):
            raise ValueError("which has lost digits, as a spreadsheet shortens long numbers")
        if re.match(r"\d\d?[-/.]\w+[-/.]\d\d\b", text):
            raise ValueError("whose year has only two digits")
        raise ValueError("which is not a time")

    def _date(self, parts: dict[str, str]) -> tuple[int, int, int]:
        if "first" in parts:
            first, second = parts["first"], parts["second"]
            day_first = int(first) == int(second) or self._day_first
            parts["day"], parts["month"] = (first, second) if day_first else (second, first)
        month = parts["month"]
        if not month.isdigit():
            month = next((str(n) for n, name in enumerate(_MONTHS, 1) if name.startswith(month)), "0")
        return int(parts["year"]), int(month), int(parts["day"])

    @cached_property
    def _day_first(self) -> bool:
        for cells in self._column():
            found = pc.extract_regex(cells.cast(pa.string()), _YEAR_LAST).drop_null()
            for name in ("first", "second"):
                if pc.greater(found.field(name).cast(pa.int8()), 12).true_count:
                    return name == "first"
        raise ValueError("and nothing in the file shows whether the day or the month comes first")


def _time_ms(date: tuple[int, int, int], clock: dict[str, str]) -> int:
    hour, minute, second = (int(clock[name] or 0) for name in ("hour", "minute", "second"))
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    try:
        time = datetime(*date, hour, minute, second, tzinfo=UTC)
    except ValueError as error:
        raise ValueError(f"which is not a time: {error}") from None
    offset_ms = (60 * int(clock["hours"] or 0) + int(clock["minutes"] or 0)) * 60_000
    local_ms = (time - _EPOCH) // timedelta(milliseconds=1) + int(clock["fraction"][:3].ljust(3, "0"))
    return local_ms + offset_ms if clock["sign"] == "-" else local_ms - offset_ms


def _timestamps(cells: pa.Array) -> Ints:
    times: Ints = as_numpy(cells.cast(pa.timestamp("ms"), safe=False).cast(pa.int64()))
    return times


def _epoch_text(text: pa.Array) -> Ints:
    """Whole digits and the fraction are read apart, since a float would round the milliseconds."""
    parts = pc.extract_regex(text, r"(?P<whole>\d+)[.,]?(?P<fraction>\d{0,3})")
    fraction = pc.utf8_rpad(parts.field("fraction"), 3, "0")
    return _in_milliseconds(*(as_numpy(each.cast(pa.int64())) for each in (parts.field("whole"), fraction)))


def _epoch_numbers(cells: pa.Array, describe: Describe) -> Ints:
    numbers = as_numpy(cells)
    if (bad := ~((numbers >= _SECONDS) & (numbers < 2.0**63))).any():
        raise InvalidInput(f"{describe(int(bad.argmax()))}, which is not a time. {_ISO}")
    if numbers.dtype == np.float32:
        raise InvalidInput(f"{describe(0)}, which has lost digits in a 32-bit float. {_ISO}")
    whole = numbers.astype(np.int64)
    return _in_milliseconds(whole, np.round(numbers % 1 * 1000).astype(np.int64))


def _in_milliseconds(whole: Ints, thousandths: Ints) -> Ints:
    return np.select(
        [whole < _MILLISECONDS, whole < _MICROSECONDS, whole < _NANOSECONDS],
        [whole * 1000 + thousandths, whole, whole // 1000],
        whole // 10**6,
    )
