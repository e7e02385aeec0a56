"""Keeping users' text as text in the CSV files that Evenhand writes."""

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"^(\s*[=+\-@']|[\t\r])"


def escape_formulas(table: pa.Table) -> pa.Table:
    """Prefixes an apostrophe to formulas, against CSV injection, and to apostrophes, so ids stay distinct."""
    return replace_text(table, _FORMULA, r"'\1")


def replace_text(table: pa.Table, pattern: str, text: str) -> pa.Table:
    columns = [
        pc.replace_substring_regex(column, pattern, text) if pa.types.is_string(column.type) else column
        for column in table.columns
    ]
    return pa.table(columns, table.schema)
