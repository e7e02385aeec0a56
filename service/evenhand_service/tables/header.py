"""Finding a table's header below any titles, and so its delimiter, by the names that a command expects.

A sniffer cannot do this, since it judges by shape alone. DuckDB's takes a padded title for the header, and
skips the real header and some rows if the later rows are wider.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from evenhand_service.tables.source import normalised_name

DELIMITERS = ",;\t|"
_HEAD_ROWS = 50


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    row: int
    last_line: int
    expected: frozenset[str]
    """Those of the expected names that it has."""

    @property
    def width(self) -> int:
        """Up to the last cell that is filled."""
        return max((place for place, name in enumerate(self.names, 1) if name.strip()), default=0)


def find_header(lines: Sequence[str], expected: Sequence[str], delimiters: str) -> Header | None:
    """The earliest row that has the most expected names, or else the first that is as wide as most."""
    wanted, candidates = frozenset(map(normalised_name, expected)), []
    for delimiter in delimiters:
        rows = list(_rows(lines, delimiter, wanted))
        if not (filled := [row for row in rows if row.width]):
            continue
        usual = median_low(row.width for row in filled)
        candidates.append(next(row for row in filled if row.width >= usual))
        named = [row for at, row in enumerate(rows) if row.expected and not _is_data(rows, at, wanted)]
        # A title may be the name of a column, as "Spend" is above `user,spend`.
        wide = [row.expected for row in named if row.width > 1]
        candidates += [
            row for row in named if row.width > 1 or not any(row.expected <= each for each in wide)
        ]

    def rank(row: Header) -> tuple[int, int, int]:
        filled = sum(bool(name.strip()) for name in row.names)
        return (len(row.expected), -row.last_line, filled) if row.expected else (0, filled, -row.last_line)

    return max(candidates, key=rank, default=None)


def _rows(lines: Sequence[str], delimiter: str, wanted: frozenset[str]) -> Iterator[Header]:
    reader = csv.reader(lines, delimiter=delimiter)
    with suppress(csv.Error):
        for row, cells in enumerate(islice(reader, _HEAD_ROWS), 1):
            named = wanted.intersection(map(normalised_name, cells))
            yield Header(cells, delimiter, row, reader.line_num, named)


def _is_data(rows: Sequence[Header], at: int, wanted: frozenset[str]) -> bool:
    """Whether a row only happens to hold an expected name, as `q0,new` does below `q,winner`."""
    row = rows[at]
    if not at or rows[at - 1].width < max(2, row.width):
        return False
    repeated = any(other.expected >= row.expected and other.names != row.names for other in rows)
    return repeated or len(row.expected) < min(2, len(wanted))
