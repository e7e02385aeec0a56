import pytest

from evenhand.config.loading import load_file
from evenhand.errors import InvalidConfig, UnsafeEdit
from evenhand.versions import edits, public_snapshot
from evenhand.versions.apply_file import apply_file


def applied(current, text):
    return apply_file(current, load_file(text), lambda _: (), author="file", now_ms=1).version


def test_retention_is_for_ever_unless_set_and_is_stored_only_when_set():
    assert load_file("retention: 24h").config.retention_ms == 86_400_000
    unset = load_file("dimensions: []").config
    assert unset.retention_ms is None
    assert "retention" not in unset.model_dump_json()


@pytest.mark.parametrize(
    ("value", "cause"), [("23h", "Use at least 1d"), ("0d", "Use at least 1d"), ("400", "not a duration")]
)
def test_a_bad_retention_is_refused(value, cause):
    with pytest.raises(InvalidConfig, match=f"retention.*{cause}"):
        load_file(f"retention: {value}")


def test_a_retention_set_outside_the_file_stands_until_the_file_changes_it():
    first = applied(None, "dimensions: [a]")
    edited = edits.apply(first, load_file("{dimensions: [a], retention: 90d}").config, author="ann", now_ms=1)
    assert applied(edited, "dimensions: [a, b]").config.retention == "90d"
    with pytest.raises(UnsafeEdit, match='version 2, by ann, set it to "90d"'):
        applied(edited, "{dimensions: [a], retention: 30d}")
    agreed = applied(edited, "{dimensions: [a], retention: 90d}")
    assert applied(agreed, "dimensions: [a]").config.retention is None


def test_callers_are_not_sent_the_retention():
    assert b"retention" not in public_snapshot.for_callers(applied(None, "retention: 90d"))
