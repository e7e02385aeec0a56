import pytest

from evenhand.protocol import properties
from evenhand_service.history import arriving_events as counting
from evenhand_service.history.duckdb_engine import DuckDBEngine
from evenhand_service.state.arriving_events import MAX_PROPERTIES, MAX_TYPES, MAX_VALUES
from tests.service.history.archives import AWKWARD, archived
from tests.service.pipeline.rollup import world

HOUR_MS = 3_600_000


def event(kind, number, age_ms=1, dimensions=None, **sent):
    row = {"type": kind, "unit_type": "user", "unit": f"u{number}", "time": world.NOW_MS - age_ms}
    return row | {"properties": properties.stored(sent), "dimensions": dimensions}


def listing_of(engine, directory, rows):
    snapshot = archived(directory, rows)
    return counting.arriving_events(engine, snapshot, world.versions()[-1], "1d", world.NOW_MS, world.NOW_MS)


def check_listing(engine, directory):
    rows = [event("click", n, surface=["search", "home", "search"][n % 3], position=n) for n in range(9)]
    rows += [event("click", 9, 23 * HOUR_MS + 1, ["country=a=b"], position="2", **{AWKWARD: True})]
    rows += [event("click", 10, 25 * HOUR_MS, stale=1), event("scroll", 1) | {"value": 2.0}]
    listing = listing_of(engine, directory, rows)
    click, scroll, *absent = listing.types
    assert (listing.events, click.events, click.volumes) == (11, 10, [1, *[0] * 22, 9])
    assert (scroll.type, scroll.with_value, scroll.metrics, "ctr" in click.metrics) == ("scroll", 1, [], True)
    assert absent and all(each.metrics and not each.events and each.last is None for each in absent)
    assert [
        (each.name, each.dimension, each.types, [(v.value, v.events) for v in each.values][:2], each.range)
        for each in click.properties
    ] == [
        ("position", False, {"number": 9, "text": 1}, [("2", 1), (0, 1)], (0, 8)),
        ("surface", False, {"text": 9}, [("search", 6), ("home", 3)], None),
        (AWKWARD, False, {"boolean": 1}, [(True, 1)], None),
        ("country", True, {"text": 1}, [("a=b", 1)], None),
    ]


@pytest.fixture
def engine(tmp_path):
    engine = DuckDBEngine(tmp_path)
    yield engine
    engine.close()


def test_types_properties_and_volumes_are_counted_across_shards(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand_service.pipeline.archive.snapshot.SHARD_RECORDS", 1)
    check_listing(engine, tmp_path)


def test_a_flood_is_cut_short_and_hides_no_type_that_a_metric_reads(engine, tmp_path):
    rows = [event(f"type-{n // 2}", n) for n in range(1000)] + [event("click", 0)]
    rows += [event("view", n, **{"query": f"q{n}", f"name-{n}": 1}) for n in range(500)]
    listing = listing_of(engine, tmp_path, rows)
    by_type = {each.type: each for each in listing.types}
    assert by_type["click"].events == 1 and sum(not each.metrics for each in listing.types) <= MAX_TYPES
    assert listing.unlisted_events + sum(each.events for each in listing.types) == listing.events == 1501
    view = by_type["view"]
    assert (len(view.properties), view.more_properties) == (MAX_PROPERTIES, True)
    query = view.properties[0]
    assert (query.name, query.events, len(query.values), query.more_values) == (
        "query",
        500,
        MAX_VALUES,
        True,
    )


def test_a_large_type_is_sampled_and_scaled_back(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "SAMPLE_EVENTS", 1000)
    click = listing_of(engine, tmp_path, [event("click", n, new=n % 2 == 0) for n in range(4000)]).types[0]
    # The standard deviation of each estimate is 77.
    assert (click.events, click.sampled) == (4000, True)
    assert [each.events for each in click.properties[0].values] == pytest.approx([2000, 2000], abs=500)
