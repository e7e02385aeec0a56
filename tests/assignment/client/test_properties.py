import asyncio
from datetime import date

import pytest

from evenhand import AsyncClient, InvalidMessage

BOTH_MODES = pytest.mark.parametrize("local", [False, True])
SENT, STORED = {"surface": "search", "position": 2}, '{"surface":"search","position":2}'
UNIT = "u2"
PAGE = {"request": "r", "rankings": {"sparse": [1, 2], "dense": [2, 3]}}


@BOTH_MODES
def test_every_call_logs_its_properties(worker, connect, local):
    client, later = connect(local=local), connect(AsyncClient, local=local)
    client.assign(UNIT, properties=SENT)
    client.interleave("blend", UNIT, properties=SENT, **PAGE)
    client.track("click", UNIT, properties=SENT)

    async def calls():
        await later.assign(UNIT, properties=SENT)
        await later.interleave("blend", UNIT, properties=SENT, **PAGE)
        return await later.flush(30)

    assert client.flush(30) and asyncio.run(calls())
    worker.client.post(
        "/v1/interleave", json=PAGE | {"experiment": "blend", "unit": UNIT, "properties": SENT}
    )
    assert [record["properties"] for record in worker.new_records()] == [STORED] * 6


@BOTH_MODES
def test_invalid_properties_raise_from_every_call(connect, local):
    client, bad = connect(local=local), {"properties": {"query": "q" * 257}}
    for call in (
        lambda: client.assign(UNIT, **bad),
        lambda: client.interleave("blend", UNIT, **PAGE, **bad),
        lambda: client.track("click", UNIT, **bad),
    ):
        with pytest.raises(InvalidMessage, match=r"properties\.query.*256 bytes"):
            call()


@BOTH_MODES
def test_track_logs_declared_dimensions_and_a_local_client_sends_no_other(worker, relay, connect, local):
    client = connect(local=local)
    client.track("click", UNIT, attributes={"country": {"FR", "DE"}, "born": date(1990, 5, 17)})
    assert client.flush(30)
    (record,) = worker.new_records()
    assert record["dimensions"] == ["country=DE,FR"] and "1990-05" not in str(record)
    assert any(b"1990-05-17" in body for _, body, _ in relay.seen) is not local
