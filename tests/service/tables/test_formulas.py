"""Text that a spreadsheet would run is escaped, even where it is the only such cell in its column."""

import pyarrow as pa
import pytest

from evenhand_service.tables.formulas import escape_formulas


def escaped(text):
    return escape_formulas(pa.table({"text": ["plain", None, text]}))["text"].to_pylist()


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@a", "'a", " =1", "\n=1", "\f@a", "\ta", "\ra"])
def test_a_formula_gets_an_apostrophe(text):
    assert escaped(text) == ["plain", None, f"'{text}"]


@pytest.mark.parametrize("text", ["", " a", "a=1", "é"])
def test_other_text_is_unchanged(text):
    assert escaped(text) == ["plain", None, text]
