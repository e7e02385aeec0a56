"""Reading an import's files as records, held to the rules of `POST /v1/events` in all but their age."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.fields import MAX_NAME_LENGTH, MAX_UNIT_BYTES, NAME_PATTERN, is_name
from evenhand.config.model import DEFAULT_UNIT_TYPE, MAX_DIMENSIONS
from evenhand.errors import InvalidInput
from evenhand.formatting import show, suggest
from evenhand.protocol.messages import MAX_ARMS_EXPOSED, MAX_LEAD_MS, MAX_VALUE
from evenhand.protocol.records import EXPOSURE, MAX_DIMENSION_CHARACTERS, PROPENSITY_PATTERN
from evenhand.versions.model import Version
from evenhand_analysis.aggregates.arrays import Flags
from evenhand_service.history.import_properties import PropertyColumns
from evenhand_service.pipeline.archive.parquet import repeated
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.tables.delimited import Delimited
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Batch, NoRows, Table
from evenhand_service.tables.source import normalised_name, position

REQUIRED = ("type", "unit", "time")
OPTIONAL = ("unit_type", "value", "id", "request", "item", "propensity", "arms", "propensities")
_EXPORTS_HEADER = b'"time","type","unit_type","unit","value","id","request","item","propensity","arms"'
_ESCAPED_FORMULA = r"^'(\s*[=+\-@']|[\t\r])"
_ROW_INDEX = re.compile(r"|unnamed:_\d+|_index_level_\d+_")
"""The normalised names under which pandas and R write a frame's row numbers."""
_FLAGS = pa.array(["TRUE", "True", "FALSE", "False"])
_NAME = (
    f"Give a name of up to {MAX_NAME_LENGTH} characters: a letter or digit, then letters, digits, "
    "'_', '.' or '-'."
)


def event_tables(
    path: Path, version: Version | None, ignored: Collection[str] = (), options: ReadOptions | None = None
) -> list["EventTable"]:
    """One for each sheet of a workbook or file of a zip archive, since their columns may differ."""
    parts = Table(path, (*REQUIRED, *OPTIONAL), options, every_key=True, exact_header=_EXPORTS_HEADER).parts()
    return [EventTable(part, path.stat().st_size / len(parts), version, ignored) for part in parts]


class EventTable:
    """One file or sheet. Its header is checked at once, and its rows as they are read."""

    def __init__(
        self, table: Table, size_bytes: float, version: Version | None, ignored: Collection[str]
    ) -> None:
        self._table, self.size_bytes, self._version = table, size_bytes, version
        (self._source,) = self._table.sources
        ignored = {normalised_name(name) for name in ignored}
        ignored |= {"propensities"} if "arms" in ignored else set()
        self._columns = [
            *REQUIRED,
            *(name for name in OPTIONAL if self._table.has(name) and name not in ignored),
        ]
        for name in self._columns:
            position(self._source, name)
        # An experiment's export has `arm` too, which follows from the unit's first exposure.
        known = {*self._columns, *ignored, *(["arm"] if "arms" in self._columns else [])}
        self._dimensions: dict[str, str] = {}
        self._properties = PropertyColumns(self._source)
        for column in self._source.names:
            name = normalised_name(column)
            if not (name in known or _ROW_INDEX.fullmatch(name) or self._properties.add(column)):
                self._add_dimension(column)
        phases = version.phases if version else ()
        self._phases = {phase.label(arm.name): phase for phase in phases for arm in phase.definition.arms}

    @property
    def share_read(self) -> float | None:
        return self._source.share_read

    def records(self, now_ms: int) -> Iterator[pa.Table]:
        """Each has those of a record's columns that the file gives, some dictionary-encoded.

        Trust none until all have been read.
        """

        def held(*names: str) -> list[str]:
            return [name for name in names if name in self._columns]

        with suppress(NoRows):
            for batch in self._table.batches(
                labels=[*held("type", "unit_type"), *self._dimensions.values()],
                ids=held("unit", "id", "request", "item"),
                times=["time"],
                numbers=held("value", "propensity"),
                lists=held("arms", "propensities"),
                texts=self._properties.texts,
                unchecked=self._properties.typed,
                may_be_empty={*OPTIONAL, *self._dimensions.values(), *self._properties.texts},
            ):
                yield self._checked(batch, now_ms)

    def _add_dimension(self, column: str) -> None:
        prefix, _, name = (part.strip() for part in column.partition(":"))
        start, skip = (
            f"{self._source.place} has the column {show(column)}",
            f"give --ignore {show(column.strip())}",
        )
        if prefix.lower() != "dimension":
            hint = suggest(column, [*REQUIRED, *OPTIONAL, "dimension:NAME", "property:NAME"])
            raise InvalidInput(f"{start}, which is not part of an event. {hint} To leave it out, {skip}.")
        if self._version:
            declared = self._version.config.dimensions
            alike = [each for each in declared if normalised_name(each) == normalised_name(name)]
            if not alike:
                raise InvalidInput(f"{start}, but the config has no such dimension. Declare it, or {skip}.")
            name = name if name in alike else alike[0]
        elif not is_name(name) or len(name) > MAX_NAME_LENGTH:
            raise InvalidInput(f"{start}. {_NAME}")
        elif not prefix.islower():  # With no config to give its spelling, undo the header's change of case.
            name = name.lower()
        if name in self._dimensions:
            raise InvalidInput(f"{self._source.place} has two columns for the dimension {name}. Remove one.")
        self._dimensions[name] = column
        if len(self._dimensions) > MAX_DIMENSIONS:
            raise InvalidInput(f"{start}, but an event has at most {MAX_DIMENSIONS} dimensions.")

    def _checked(self, batch: Batch, now_ms: int) -> pa.Table:
        kind = _names(batch, "type")
        unit_type = (
            _names(batch, "unit_type").dictionary_decode().fill_null(DEFAULT_UNIT_TYPE).dictionary_encode()
            if "unit_type" in batch.labels
            else repeated(DEFAULT_UNIT_TYPE, batch.rows)
        )
        columns = {"type": kind, "unit_type": unit_type}
        columns["time"] = _times(batch, now_ms)
        for name, ids in batch.ids.items():
            columns[name] = ids = self._unescaped(ids)
            too_long = pc.greater(pc.binary_length(ids), MAX_UNIT_BYTES)
            batch.reject(_flags(too_long), name, f"Give at most {MAX_UNIT_BYTES} bytes.")
        columns |= {name: pa.array(numbers, from_pandas=True) for name, numbers in batch.numbers.items()}
        self._check_values(batch, kind)
        if "propensity" in batch.numbers:
            _check_propensities(batch)
        if "arms" in batch.lists:
            columns["arms"] = self._arms(batch, kind, unit_type.dictionary_decode())
        if "propensities" in batch.lists:
            columns["propensities"] = self._propensities(batch)
        if self._dimensions:
            columns["dimensions"] = self._dimension_lists(batch)
        if batch.texts or batch.unchecked:
            texts = {name: self._unescaped(text) for name, text in batch.texts.items()}
            columns["properties"] = self._properties.stored(replace(batch, texts=texts))
        return pa.table(columns)

    def _check_values(self, batch: Batch, kind: pa.Array) -> None:
        valued = pa.array(sorted(self._version.valued_events) if self._version else [], pa.string())
        lacking = _flags(pc.is_in(kind.dictionary, valued).take(kind.indices))
        if (values := batch.numbers.get("value")) is not None:
            batch.reject(
                np.abs(values) > MAX_VALUE, "value", f"Give at most {MAX_VALUE:g} in absolute value."
            )
            lacking &= np.isnan(values)
        batch.reject(lacking, "type", "A metric reads the values of such events, so give it a value.")

    def _arms(self, batch: Batch, kind: pa.Array, unit_type: pa.Array) -> pa.Array:
        arms = batch.lists["arms"]
        labelled = _flags(arms.is_valid())
        batch.reject(labelled & _flags(pc.not_equal(kind, EXPOSURE)), "type", "Only an exposure has arms.")
        distinct = pc.binary_join_element_wise(
            unit_type, pc.binary_join(arms, "\n"), "\n"
        ).dictionary_encode()
        for code, text in enumerate(distinct.dictionary.to_pylist()):
            own_type, *labels = text.split("\n")
            if advice := self._wrong_with(labels, own_type):
                batch.reject(_flags(pc.equal(distinct.indices, code)), "arms", advice)
        return arms

    def _propensities(self, batch: Batch) -> pa.Array:
        lists = batch.lists["propensities"]
        entries, given = pc.list_flatten(lists), _flags(lists.is_valid())
        bandits = [label for label, phase in self._phases.items() if phase.draws_per_request]
        labels = pc.replace_substring_regex(entries, "=.*", "")
        good = _flags(pc.match_substring_regex(entries, PROPENSITY_PATTERN))
        good &= _flags(pc.is_in(labels, pa.array(bandits, pa.string())))
        bad = np.zeros(batch.rows, bool)
        bad[np.asarray(pc.list_parent_indices(lists))[~good]] = True
        advice = (
            'Give "experiment:phase:arm=chance", with an arm of a bandit that has run here and a chance from '
            "0.0001 to 1. To import the exposures without them, give --ignore propensities."
        )
        batch.reject(bad, "propensities", advice)
        lacking = _flags(batch.ids["id"].is_null()) if "id" in batch.ids else True
        batch.reject(given & lacking, "propensities", "It needs an id, by which its reward is found.")
        return lists

    def _wrong_with(self, labels: Sequence[str], unit_type: str) -> str | None:
        if len(labels) > MAX_ARMS_EXPOSED:
            return f"Give at most {MAX_ARMS_EXPOSED} labels."
        seen = set()
        for label in labels:
            if (phase := self._phases.get(label)) is None:
                return (
                    f'{show(label)} is not the "experiment:phase:arm" of a phase that has run here. '
                    "To import the exposures without their arms, give --ignore arms."
                )
            if phase.experiment in seen:
                return f"Name {phase.experiment} only once."
            if phase.unit_type != unit_type:
                return f"The unit_type of {phase.experiment} is {phase.unit_type}, not {unit_type}."
            seen.add(phase.experiment)
        return None

    def _dimension_lists(self, batch: Batch) -> pa.Array:
        """`name=value` in the config's order, as the API logs them."""
        declared = self._version.config.dimensions if self._version else self._dimensions
        pairs, codes = list[pa.Array](), []
        for name in filter(self._dimensions.__contains__, declared):
            labels = batch.labels[self._dimensions[name]]
            values = pc.utf8_slice_codeunits(
                self._dimension_values(labels.dictionary), 0, MAX_DIMENSION_CHARACTERS
            )
            first = sum(map(len, pairs))
            codes.append(np.asarray(pc.add(labels.indices.cast(pa.int32()), first).fill_null(-1)))
            pairs.append(pc.binary_join_element_wise(name, values, "="))
        by_row = np.column_stack(codes)
        given = by_row >= 0
        counts = given.sum(axis=1)
        offsets = np.concatenate(([0], counts.cumsum())).astype(np.int32)
        return pa.ListArray.from_arrays(
            offsets,
            pa.concat_arrays(pairs).dictionary_encode().take(by_row[given]),
            mask=pa.array(counts == 0),
        )

    def _dimension_values(self, values: pa.Array) -> pa.Array:
        """The API logs a boolean in lower case, which a spreadsheet or pandas does not keep."""
        if not self._source.text_is_exact:
            values = pc.if_else(pc.is_in(values, _FLAGS), pc.ascii_lower(values), values)
        return self._unescaped(values)

    def _unescaped(self, text: pa.Array) -> pa.Array:
        """Undoes export's escape of formulas."""
        if isinstance(self._source, Delimited) and pc.starts_with(text, "'").true_count:
            return pc.replace_substring_regex(text, _ESCAPED_FORMULA, r"\1")
        return text


def _names(batch: Batch, column: str) -> pa.Array:
    labels = batch.labels[column]
    bad = pc.or_(
        pc.invert(pc.match_substring_regex(labels.dictionary, NAME_PATTERN)),
        pc.greater(pc.binary_length(labels.dictionary), MAX_NAME_LENGTH),
    )
    if bad.true_count:
        batch.reject(_flags(bad.take(labels.indices)), column, _NAME)
    return labels.dictionary.dictionary_encode().take(labels.indices)


def _times(batch: Batch, now_ms: int) -> pa.Array:
    times = batch.times["time"]
    if (bad := (times < 0) | (times > now_ms + MAX_LEAD_MS)).any():
        row, now = int(bad.argmax()), f"{datetime.fromtimestamp(now_ms / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
        problem = "before 1970" if times[row] < 0 else f"in the future: it is now {now}"
        raise InvalidInput(
            f"{batch.place(row)}: time is {np.datetime64(int(times[row]), 'ms')}Z, which is {problem}. "
            "A time with no offset is read as UTC."
        )
    return pa.array(times, SCHEMA.field("time").type)


def _check_propensities(batch: Batch) -> None:
    propensity = batch.numbers["propensity"]
    batch.reject((propensity <= 0) | (propensity > 1), "propensity", "Give a number above 0 and at most 1.")
    for name in ("request", "item"):
        lacking = _flags(batch.ids[name].is_null()) if name in batch.ids else True
        advice = f"It needs request and item, by which its reward is found, and {name} is empty."
        batch.reject(~np.isnan(propensity) & lacking, "propensity", advice)


def _flags(found: pa.Array) -> Flags:
    flags: Flags = found.fill_null(False).to_numpy(zero_copy_only=False)
    return flags
