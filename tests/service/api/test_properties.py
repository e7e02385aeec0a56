import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from evenhand.errors import InvalidMessage
from evenhand.protocol.messages import EVENT_BATCH, Arrival, EventBatch
from evenhand.protocol.parsing import Parser
from evenhand.versions.model import EMPTY_VERSION
from evenhand_service.pipeline.consumer.parsing import parse_lines

CLICK = {"type": "click", "unit": "u1"}
SENT = {"surface": "search", "position": 2, "price": 3.0, "new": True, "zip": "01067", "none": None}
STORED = '{"surface":"search","position":2,"price":3,"new":true,"zip":"01067"}'
GENERAL = Parser(TypeAdapter(EventBatch))


def test_an_event_logs_its_properties_and_only_the_declared_attributes(worker):
    worker.post_events(CLICK | {"properties": SENT, "attributes": {"country": "DE", "email": "a@b.c"}})
    (record,) = worker.new_records()
    assert (record["properties"], record["dimensions"]) == (STORED, ["country=DE"])
    assert "a@b.c" not in str(record)


@pytest.mark.parametrize("query", ["", "?through=the-app"])
def test_assign_gives_its_properties_to_the_exposure_of_each_unit(worker, query):
    request = {"units": {"user": "u1", "device": "d"}, "properties": SENT}
    for path, body in (("assign", request), ("assign/batch", {"requests": [request]})):
        worker.client.post(f"/v1/{path}{query}", json=body).raise_for_status()
    assert [record["properties"] for record in worker.new_records()] == [STORED] * 4


def test_properties_at_the_limits_are_kept_whole(worker):
    sent = {f"{number:02d}" + "é" * 127: "é" * 128 for number in range(20)}
    assert worker.post_events(CLICK | {"properties": sent}).status_code == 202
    assert json.loads(worker.new_records()[0]["properties"]) == sent


@pytest.mark.parametrize(
    ("sent", "field", "words"),
    [
        (dict.fromkeys("abcdefghijklmnopqrstu", 1), "properties", "at most 20 properties, not 21"),
        ({"q": "é" * 129}, "properties.q", "at most 256 bytes, not 258"),
        ({"q" * 257: 1}, "properties", "names of 1 to 256 bytes"),
        ({"": 1}, "properties", "names of 1 to 256 bytes"),
        ({"a\nb": 1}, "properties", "control characters"),
        ({"q": [1]}, "properties.q", "text, a finite number or a boolean"),
        ({"q": {}}, "properties.q", "text, a finite number or a boolean"),
        ({"q": float("nan")}, "properties.q", "finite"),
        ({"q": 2**64}, "properties.q", "as text"),
        ("{", "properties", "must be an object"),
    ],
)
def test_bad_properties_are_refused_by_name_and_nothing_is_logged(worker, sent, field, words):
    good, bad = CLICK | {"properties": {"a": 1}}, {"unit": "u1", "properties": sent}
    for path, body in (("events", {"events": [good, CLICK | bad]}), ("assign", bad)):
        reply = worker.client.post(f"/v1/{path}", content=json.dumps(body))
        (error,) = reply.json()["errors"]
        assert reply.status_code == 422 and error["field"].endswith(field) and words in reply.json()["detail"]
    assert worker.new_records() == []


AWKWARD = st.lists(st.sampled_from([*'{},":[\\\né', ".0", "null", "e+1", "x" * 125]), max_size=3).map("".join)
VALUES = st.sampled_from([True, None, 0, -0.0, 2.0, 0.05, 1e16, 1e-7, 2**63, 2**64, -(2**63) - 1, [], {}])
OBJECTS = st.dictionaries(st.sampled_from("ab") | AWKWARD, st.just(1) | VALUES | AWKWARD, max_size=3)


@settings(max_examples=400)
@given(st.lists(OBJECTS | st.just({"a": "b"}), min_size=1, max_size=3))
def test_the_fast_parser_agrees_with_the_general_one_and_a_consumer_takes_what_they_store(sent):
    body = json.dumps({"events": [CLICK | {"properties": each} for each in sent]}).encode()

    def parsed(parser):
        try:
            return [each["properties"] for each in parser.parse(body, Arrival(0, EMPTY_VERSION))["events"]]
        except InvalidMessage as invalid:
            return str(invalid)

    stored = parsed(EVENT_BATCH)
    assert stored == parsed(GENERAL)
    if isinstance(stored, list):
        kept = [{name: value for name, value in each.items() if value is not None} for each in sent]
        assert [json.loads(text or "{}") for text in stored] == kept
        record = {"format": 3, "source": "0" * 16, "seq": 0, "unit_type": "user", "time": 0} | CLICK
        lines = [json.dumps(record | {"properties": text}).encode() for text in stored]
        for batch in (lines, [*lines, b"not a record"]):
            assert parse_lines(batch).table["properties"].to_pylist() == stored


@pytest.mark.parametrize("text", ["", "[]", '{"a": 1}', '{"a":[1]}', '{"a":"\\x"}', '{"a":1}\n'])
def test_a_consumer_sets_aside_properties_that_queries_could_not_read(text):
    record = {"format": 3, "source": "0" * 16, "seq": 0, "unit_type": "user", "time": 0} | CLICK
    assert not parse_lines([json.dumps(record | {"properties": text}).encode()]).good.any()
