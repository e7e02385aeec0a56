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
from evenhand_service.tables.source import matches, normalised_name

_MIN_ROWS_ABOVE_TOTAL = 5
_ROUNDING = 0.005
_SUMMARY_WORDS = {"total", "totals", "sum", "average", "avg", "mean", "overall"}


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
        # A spreadsheet's first column often has no name.
        first = [
            name
            for name in table.sources[0].names[:1]
            if all(len(matches(s, name)) == 1 for s in table.sources)
        ]
        for batch in table.batches(numbers=numbers, texts=texts, unchecked=first, may_be_empty=may_be_empty):
            for name in numbers:
                within_limit(batch, name)
            self._batches.append(batch)
            self.rows += batch.rows
            progress(f"Reading: {self.rows:,} rows", None)
        self._ends_in_summary = any(_names_summary(cells[-1]) for cells in batch.unchecked.values())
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
        """Rejects a spreadsheet's final row of sums or means, which would otherwise count as an input.

        A mean, or the sum of a few rows, could well be a score, so its first cell must also say what it is.
        """
        scores = np.array([self.numbers[name] for name in columns])
        others, last = np.nan_to_num(scores[:, :-1]), scores[:, -1]
        sums, counts = others.sum(axis=1), np.isfinite(scores[:, :-1]).sum(axis=1)
        titled = self._ends_in_summary and counts.min() > 1
        stands_out = self.rows > _MIN_ROWS_ABOVE_TOTAL and (np.abs(last) > np.abs(others).max(axis=1)).all()
        if (titled or stands_out) and np.allclose(sums, last, rtol=1e-3, atol=_ROUNDING * titled):
            advice = "That is the sum of the rows above it. Remove the row of totals."
        elif titled and np.allclose(sums / counts, last, rtol=1e-3, atol=_ROUNDING):
            advice = "That is the mean of the rows above it. Remove the row of means."
        else:
            return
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


def _names_summary(cell: pa.Scalar) -> bool:
    if not isinstance(cell, pa.BinaryScalar) or not cell.is_valid:
        return False
    words = normalised_name(cell.as_buffer().to_pybytes().decode(errors="replace").strip(": ")).split("_")
    return not _SUMMARY_WORDS.isdisjoint(words)
