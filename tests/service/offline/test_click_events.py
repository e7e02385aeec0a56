"""Impressions in the archive are joined to their clicks, their queries and the arms that served them."""

from collections import Counter
from types import SimpleNamespace

import orjson
import pytest

from evenhand.durations import DAY_MS
from evenhand_service.history.engine import open_engine
from evenhand_service.history.reading import Reading
from evenhand_service.offline.click_events import Impressions
from evenhand_service.offline.click_log import archive_rows
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.runtime.settings import Settings
from tests.service.history.archives import AWKWARD, Archived, archived
from tests.service.pipeline.archive.logs import keys_of
from tests.service.pipeline.rollup import world

PHASES = {phase.key: phase for phase in world.versions()[-1].phases}
SPLIT, MERGE = PHASES["plain:1"].model_copy(update={"ended_ms": world.START_MS + 100}), PHASES["merge:2"]
OLD, NEW = (SPLIT.label(arm.name) for arm in SPLIT.definition.arms[:2])
COIN = MERGE.label(MERGE.definition.arms[0].name)


def event(kind, unit, ms, request=None, item=None, arms=None, id=None, unit_type="user", **properties):
    return {
        "type": kind,
        "unit_type": unit_type,
        "unit": unit,
        "time": world.START_MS + ms,
        "id": id,
        "request": request,
        "item": item,
        "arms": arms,
        "properties": orjson.dumps(properties).decode(),
    }


RECORDS = [
    # The assign names the query. Its id is the request of an impression from a slow clock, sent twice.
    event("exposure", "u1", 10, arms=[OLD], id="r1", query=AWKWARD),
    *[event("impression", "u1", 5, "r1", "a", position=1)] * 2,
    *[event("click", "u1", 20, "r1", "a")] * 2,
    event("impression", "u1", 5, "r1", "a", unit_type="device", position=1, query=AWKWARD),
    # Another unit has the same request id, and then searches with no assign, before the end and after it.
    event("exposure", "u2", 10, arms=[NEW]),
    event("impression", "u2", 20, "r1", "a", position="2", query=AWKWARD, surface="home"),
    event("impression", "u2", 200, "r2", "a", position=3, query=AWKWARD),
    # The coin holds for one request.
    event("exposure", "u2", 30, "r3", arms=[COIN], id="page", query=7),
    event("impression", "u2", 31, "r3", "b", position=1),
    event("impression", "u2", 32, "r4", "b", position=2, query="7"),
    event("impression", "bot", 20, "r1", "a", position=1, query=AWKWARD),
    event("impression", "u3", 20, "r1", "a", position=1),
    event("click", "u3", 21, "r1", "a", query="only known if clicked"),
    event("impression", "u3", 20, "r2", "a", position=1.5, query="q"),
    event("impression", "u3", 20, None, "a", position=1, query="q"),
    event("click", "u3", 21, "r9", "a"),
]


def counted(engine, snapshot, phases=(SPLIT, MERGE), only_enrolled=False, where=(), since_ms=0):
    events = Impressions(
        "impression", "click", "query", "position", "user", phases, only_enrolled, dict(where), since_ms
    )
    version, left_out = SimpleNamespace(config=SimpleNamespace(exclude_units=["bot"])), Counter()
    batches = events.batches(Reading(engine, snapshot, version), left_out)
    rows = [row for batch in batches for row in archive_rows(batch, False).to_pylist()]
    assert {row.pop("day") for row in rows} <= {world.START_MS // DAY_MS}
    return sorted(tuple(row.values()) for row in rows), +left_out


@pytest.mark.parametrize("url", [None, pytest.param("local[1]", marks=pytest.mark.calibrate)])
def test_each_impression_counts_once_with_its_click_query_and_arms(tmp_path, monkeypatch, url):
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    snapshot = archived(tmp_path, RECORDS)
    interleaved = ("7", "b", "merge:2 plain:1", f"{COIN} {NEW}", 1, 1, 0)
    at_home = (AWKWARD, "a", "plain:1", NEW, 2, 1, 0)
    after_the_end = (AWKWARD, "a", "", "", 3, 1, 0)
    with open_engine(Settings(engine=url), tmp_path) as engine:
        rows, left_out = counted(engine, snapshot)
        others = (AWKWARD, "a", "plain:1", OLD, 1, 1, 1), ("7", "b", "plain:1", NEW, 2, 1, 0)
        assert rows == sorted([interleaved, at_home, after_the_end, *others])
        assert left_out == {"no_query": 1, "no_position": 1, "no_request": 1, "unmatched_clicks": 1}
        assert counted(engine, snapshot, [MERGE], True)[0] == [("7", "b", "merge:2", COIN, 1, 1, 0)]
        assert counted(engine, snapshot, where={"surface": "home"})[0] == [at_home]
        assert counted(engine, snapshot, [], since_ms=world.START_MS + DAY_MS) == ([], {})


@pytest.mark.parametrize("compact", [False, True])
def test_an_erased_unit_and_a_repeated_id_count_for_nothing(tmp_path, compact):
    growing = Archived(tmp_path)
    growing.add(
        [
            event("impression", "u1", 0, "r1", "a", id="once", position=1, query="kept"),
            event("impression", "u1", 1, "r2", "a", id="once", position=1, query="kept"),
            event("impression", "u2", 0, "r1", "a", position=1, query="private"),
            event("click", "u2", 1, "r1", "a"),
        ],
        compact=compact,
    )
    growing.writer.erase("e" * 16, keys_of("u2"), world.START_MS + DAY_MS)
    with open_engine(Settings(), tmp_path) as engine:
        assert counted(engine, Snapshot(growing.archive)) == ([("kept", "a", "", "", 1, 1, 0)], {})
