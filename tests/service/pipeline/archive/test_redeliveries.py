"""Dropping the records that were delivered before."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from evenhand_service.pipeline.archive.redeliveries import HighWaterMarks


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.integers(0, 5))), st.integers(1, 9))
def test_however_sources_go_back_and_repeat_each_record_is_admitted_once(sendings, batch_size):
    sent, log = dict.fromkeys("abc", 0), []
    for source, back, ahead in sendings:
        log += [(source, 3 * seq) for seq in range(max(0, sent[source] - back), sent[source] + ahead)]
        sent[source] += ahead
    high_water_marks, admitted = HighWaterMarks(), []
    for start in range(0, len(log), batch_size):
        table = pa.table(list(zip(*log[start : start + batch_size], strict=True)), ["source", "seq"])
        admitted += [tuple(row.values()) for row in high_water_marks.admit(table).to_pylist()]
    assert admitted == list(dict.fromkeys(log))
