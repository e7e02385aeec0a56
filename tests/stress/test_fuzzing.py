"""Mutation fuzzing of the journal reader, the config loader and the fast path."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import h11
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from evenhand.assign.engine import Snapshot
from evenhand.config.loading import decode, load_config
from evenhand.errors import InvalidConfig
from evenhand.versions import edits
from evenhand.versions.model import Version
from evenhand_service.api.connection import Connection
from evenhand_service.api.head_cache import HeadCache
from evenhand_service.pipeline.journal import frames
from evenhand_service.pipeline.journal.paths import segment_path
from evenhand_service.pipeline.journal.reader import SourceReader
from tests.service.api.harness import raw_request, running_worker
from tests.service.api.test_fast_path import chunked, one_chunk
from tests.stress.mutation import SYNTAX, mutated

THOROUGH = settings(max_examples=3 * settings().max_examples)

RECORDS = 12
WRITTEN = {
    seq: frames.encode(seq, [seq] * 2, [b'{"format":1,"n":%d}' % seq] * 2) for seq in range(0, RECORDS, 2)
}


class Losses(dict):
    def count_lost(self, name, records, _):
        self[name] = records


@THOROUGH
@given(
    mutated(b"".join(WRITTEN.values()), [frames.MAGIC, bytes(100), b"\xff" * 100, b'{"format":']),
    st.sampled_from([1, 50, 1 << 20]),
)
def test_a_mutated_segment_gives_only_frames_that_were_written_and_each_other_record_is_reported_lost(
    data, limit_bytes
):
    written = WRITTEN | {RECORDS: frames.encode(RECORDS, [0], [b"{}"])}
    with tempfile.TemporaryDirectory() as directory:
        for seq, segment in ((0, data), (RECORDS, written[RECORDS])):
            segment_path(Path(directory), seq).write_bytes(segment)
        reader, found = SourceReader(Path(directory), losses := Losses()), []
        for _ in range(len(data) + 10):
            found += reader.read(limit_bytes)
            if reader.at_end:
                break
    assert found[-1].seq == RECORDS
    assert all([frame] == frames.decode(written[frame.seq]).frames for frame in found)
    read = {frame.seq: frame.records for frame in found}
    accounted = sum(read.values()) + sum(losses.values())
    # A whole frame copied out of its place can only make the loss look larger.
    in_order = [frame.seq for frame in found] == sorted(read)
    assert accounted == RECORDS + 1 if in_order else accounted >= RECORDS + 1


EXAMPLE = (Path(__file__).parents[2] / "config/experiments.yaml").read_bytes()
APPLIED = edits.apply(None, load_config(decode(EXAMPLE)), author="test", now_ms=1)


@THOROUGH
@given(mutated(EXAMPLE, SYNTAX) | mutated(json.dumps(APPLIED.as_file()).encode(), SYNTAX))
def test_a_mutated_config_is_refused_in_printable_words_or_can_be_stored_and_served(data):
    try:
        version = edits.apply(APPLIED, load_config(decode(data)), author="test", now_ms=2)
    except InvalidConfig as error:
        assert error.details and all(str(each).isprintable() for each in error.details)
    else:
        stored = Version.model_validate_json(version.model_dump_json())
        assert stored.config == version.config
        assert len(Snapshot(stored).decide({"user": "u1"}, {}, None)) == len(version.config.layers)


ASSIGN = raw_request("/v1/assign", b'{"unit": "u1"}')
CLICK = b'{"events": [{"type": "click", "unit": "u2"}]}'
PIPELINE = ASSIGN + raw_request("/v1/events", CLICK) + chunked("/v1/events", CLICK) + ASSIGN
HTTP = [
    *(b"\r\n", b"\r\n\r\n", b"\n", b"\0", b" ", b"%", b"?", b"-1", b"9" * 30, b"HTTP/1.0", b"http://[", b"0"),
    b"\r\nConnection: upgrade\r\nUpgrade: h2c\r\n",
    b"\r\nTransfer-Encoding: chunked\r\n",
    b"\r\nOrigin: http://[\r\n",
]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with (
        patch.object(Connection, "timeout_s", 1.0),
        running_worker(tmp_path_factory.mktemp("fast-path")) as fast,
        running_worker(tmp_path_factory.mktemp("app"), http=Connection) as app,
    ):
        yield fast, app


def statuses(worker, data):
    """Of every reply, until the server hangs up. The zeros end most unfinished requests at once."""
    received = b""
    with worker.connect() as (sock, _), suppress(ConnectionError):
        # The first request makes the fast path cache its head.
        sock.sendall(ASSIGN)
        received += sock.recv(65_536)
        sock.sendall(data + b"\0" * 2000)
        while more := sock.recv(65_536):
            received += more
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d{3}) [\w ]+\r\n", received)]


@THOROUGH
@given(mutated(PIPELINE, HTTP))
def test_mutated_requests_get_no_server_error_and_the_same_answers_with_and_without_the_fast_path(
    workers, data
):
    fast, app = (
        (statuses(worker, data), [(each["type"], each["unit"]) for each in worker.new_records()])
        for worker in workers
    )
    assert fast == app
    assert fast[0][0] == 200 and max(fast[0]) < 500


EXTRA = "Connection: keep-alive", "Origin: http://localhost", "X-Request-Id: " + "0123456789" * 8
KNOWN = [shape("/v1/events", CLICK, *EXTRA) for shape in (raw_request, one_chunk)]


def as_checked(data):
    """By h11, a parser of its own: all that the fast path's checks read, the body, and what is left over."""
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(data)
    head, body = parser.next_event(), b""
    while isinstance(event := parser.next_event(), h11.Data):
        body += event.data
    headers = [(name, value if name != b"x-request-id" else None) for name, value in head.headers]
    return (head.method, head.target, head.http_version, headers, event), body, parser.trailing_data[0]


@THOROUGH
@given(st.sampled_from(KNOWN).flatmap(lambda known: st.tuples(st.just(known), mutated(known, HTTP))))
@example((KNOWN[0], KNOWN[0].replace(b"0123", b"abc")))
@example((KNOWN[1], KNOWN[1].replace(b"u2", b"u3")))
def test_a_mutated_request_is_found_in_the_head_cache_only_if_it_differs_in_nothing_that_is_checked(requests):
    (known, data), cache = requests, HeadCache({})
    cache.add(known, accepted := ("route", True))
    if found := cache.look_up(data):
        head, body, rest = as_checked(data)
        assert (head, found, rest.strip(b"\r\n")) == (as_checked(known)[0], (accepted, body), b"")
    assert cache.look_up(known.replace(b"01234", b"other")) == (accepted, CLICK)
