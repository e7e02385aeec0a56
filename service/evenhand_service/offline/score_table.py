"""A table of judged scores, held in memory, whose validation errors name the row's line."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InvalidInput
from evenhand.formatting import show
from evenhand_analysis.aggregates.arrays import Flags, Ints, run_starts
from evenhand_service.offline import Progress
from evenhand_service.offline.decision_log import within_limit
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Files, Table

_MIN_ROWS_ABOVE_TOTAL = 5


class ScoreTable:
    def __init__(
        self,
        files: Files,
        numbers: Sequence[str],
        texts: Sequence[str],
        may_be_empty: Collection[str],
        progress: Progress,
        options: ReadOptions | None = None,
    ) -> None:
        self._batches, self.rows = [], 0
        self.notes: list[str] = []
        table = Table(files, [*numbers, *texts], options)
        for batch in table.batches(numbers=numbers, texts=texts, may_be_empty=may_be_empty):
            for name in numbers:
                within_limit(batch, name)
            self._batches.append(batch)
            self.rows += batch.rows
            progress(f"Reading: {self.rows:,} rows", None)
        self.numbers = {name: np.concatenate([b.numbers[name] for b in self._batches]) for name in numbers}
        self._labels: dict[str, tuple[Ints, pa.Array]] = {}
        for name in texts:
            column = pc.utf8_trim_whitespace(pa.chunked_array([b.texts[name] for b in self._batches]))
            encoded = column.fill_null("").combine_chunks().dictionary_encode()
            self._labels[name] = np.asarray(encoded.indices, dtype=np.int64), encoded.dictionary

    def codes(self, column: str) -> Ints:
        """Each row's index in `names`."""
        return self._labels[column][0]

    def names(self, column: str) -> list[str]:
        return list(self._labels[column][1].to_pylist())

    def reject(self, bad: Flags, column: str, advice: str) -> None:
        """Raises for the first row where `bad` holds, naming its line."""
        start = 0
        for batch in self._batches:
            batch.reject(bad[start : start + batch.rows], column, advice)
            start += batch.rows

    def reject_total(self, columns: Sequence[str]) -> None:
        """Rejects a spreadsheet's final row of sums, which would otherwise count as one enormous input."""
        scores = np.nan_to_num([self.numbers[name] for name in columns])
        others, last = scores[:, :-1], scores[:, -1]
        stands_out = self.rows > _MIN_ROWS_ABOVE_TOTAL and (np.abs(last) > np.abs(others).max(axis=1)).all()
        if stands_out and np.allclose(others.sum(axis=1), last, rtol=1e-3):
            advice = "That is the sum of the rows above it. Remove the row of totals."
            self.reject(np.arange(self.rows) == self.rows - 1, columns[0], advice)

    def duplicates(self, columns: Sequence[str]) -> Flags:
        """The rows that equal an earlier one in all these columns."""
        codes = [self.codes(name) for name in columns]
        order = np.lexsort(codes)
        repeated = np.ones(self.rows, dtype=bool)
        repeated[order[run_starts(*(each[order] for each in codes))]] = False
        return repeated

    def equal(self, column: str, value: str) -> Flags:
        """The rows that have this value, ignoring case, since spreadsheets turn true into TRUE."""
        names = [name.casefold() for name in self.names(column)]
        if value.casefold() not in names:
            seen = ", ".join(map(show, self.names(column)[:10]))
            raise InvalidInput(f"No row has {show(value)} as its {column}. Some of its values: {seen}.")
        return np.array([name == value.casefold() for name in names])[self.codes(column)]
