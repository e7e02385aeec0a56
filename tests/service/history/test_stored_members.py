"""A query that starts from stored members gives what one that scans every exposure gives."""

import gc
import random
from collections import Counter

import pytest

from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_service.history import member_cache, stored_members
from evenhand_service.history.summaries import summarize
from tests.service.history.archives import Archived, assert_close, every_measure
from tests.service.pipeline.rollup import world

NOW_MS = world.START_MS + 2 * DAY_MS
[SPEC] = [
    PhaseSpec.of(phase, version)._replace(warmup_ms=0)
    for version in world.versions()[-1:]
    for phase in version.phases
    if phase.key == "plain:1"
]
MEASURES = {
    key: each for key, each in every_measure(SPEC).items() if "exposure" not in key or key.endswith(":")
}


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Even the smallest shard is stored. Counts how often a table is made, and how often one is used."""
    monkeypatch.setattr(stored_members, "MIN_RECORDS", 1)
    counts = Counter()

    def counting(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([name]) or original(*given))

    counting(member_cache.MemberCache, "put")
    counting(stored_members, "_merge")
    return counts


@pytest.fixture
def cache(tmp_path):
    return member_cache.MemberCache(tmp_path / "members")


@pytest.fixture
def checked(engine, cache):
    def summary(snapshot, spec=SPEC, measures=MEASURES):
        found = summarize(engine, snapshot, spec, measures, NOW_MS, whole=False, members=cache)
        assert_close(found, summarize(engine, snapshot, spec, measures, NOW_MS, whole=False))
        return found

    return summary


def records(rng, count, units=60):
    delays_ms = [0, 0, 0, 3_600_000, DAY_MS, 2 * DAY_MS]
    return [
        each | {"time": each["time"] + rng.choice(delays_ms)} for each in world.records(rng, count, units)
    ]


def stored_files(directory):
    return list(directory.glob("members/*/*"))


@pytest.mark.parametrize("seed", range(6))
def test_late_repeated_and_skewed_events_are_added_to_a_stored_table(
    tmp_path, checked, monkeypatch, steps, seed
):
    monkeypatch.setattr(stored_members, "MAX_UNSTORED_SHARE", 1)
    monkeypatch.setattr("evenhand_service.pipeline.archive.schedule.merges", lambda *_, backlog: ())
    rng, growing = random.Random(seed), Archived(tmp_path)
    checked(growing.add(records(rng, 1500), compact=True))
    for step in range(6):
        more = records(rng, rng.choice([10, 300]), units=90)
        if step < 4:  # Without ids, they replace no stored row.
            more = [each | {"id": None} for each in more]
        checked(growing.add(more, compact=step in (1, 4)))
        if step == 3:
            assert steps == {"put": 1, "_merge": 5}


def test_a_late_exposure_moves_an_event_out_of_a_stored_history(tmp_path, checked, steps):
    def record(kind, minute, **more):
        return {
            "type": kind,
            "unit_type": "user",
            "unit": "u",
            "time": world.START_MS + minute * 60_000,
            **more,
        }

    growing, key = Archived(tmp_path), SPEC.metrics["clicks"].key
    first = [record("click", 1, request="r"), record("exposure", 9, arms=["plain:1:a"])]
    before = checked(growing.add(first, compact=True)).exposed.arms["a"].moments[key]
    late = record("exposure", 20, arms=["plain:1:z"], id="r")
    after = checked(growing.add([late])).exposed.arms["a"].moments[key]
    # The units, the clicks, the denominator, the earlier clicks, the prediction, and any covariate.
    assert (before.products[0].tolist(), after.products[0].tolist()) == (
        [1, 0, 1, 1, 0, 1],
        [1, 1, 1, 0, 0, 0],
    )
    assert steps == {"put": 1, "_merge": 2}


def test_what_the_table_cannot_answer_is_read_and_other_rules_make_another(tmp_path, checked, steps):
    snapshot = Archived(tmp_path).add(records(random.Random(0), 600), compact=True)
    checked(snapshot, measures=Measure.all_for(Metric(count="exposure", window={"to": "5m"})))
    checked(snapshot, SPEC._replace(trigger="click"))
    assert steps == {"put": 1, "_merge": 1}
    checked(snapshot)
    checked(snapshot, SPEC._replace(excluded=("u0", "u3")))
    assert (steps["put"], len(stored_files(tmp_path))) == (2, 5)
    checked(snapshot, SPEC._replace(ended_ms=NOW_MS))
    assert not stored_files(tmp_path)


def test_an_erasure_discards_the_table(tmp_path, checked, cache):
    growing = Archived(tmp_path)
    before = checked(growing.add(records(random.Random(0), 600), compact=True))
    assert stored_files(tmp_path)
    growing.writer.erase("erasure", [unit_key("user", "u0")], NOW_MS + DAY_MS)
    cache.follow(growing.archive)
    assert not stored_files(tmp_path)
    after = checked(growing.add([]))
    units = [sum(arm.units for arm in each.exposed.arms.values()) for each in (before, after)]
    assert units[1] == units[0] - 1


@pytest.fixture
def restarted(tmp_path, engine):
    """Each call is a new process's query."""

    def summary(snapshot):
        gc.collect()
        cache = member_cache.MemberCache(tmp_path / "members")
        found = summarize(engine, snapshot, SPEC, MEASURES, NOW_MS, whole=False, members=cache)
        assert_close(found, summarize(engine, snapshot, SPEC, MEASURES, NOW_MS, whole=False))

    return summary


def test_the_tables_outlast_a_restart_and_what_a_kill_left_does_not(tmp_path, restarted, steps):
    growing, rng = Archived(tmp_path), random.Random(0)
    restarted(growing.add(records(rng, 600), compact=True))
    kept = stored_files(tmp_path)
    kept[0].with_name("half-written.parquet").write_bytes(b"PAR1")
    restarted(growing.add([each | {"id": None} for each in records(rng, 50)]))
    assert steps == {"put": 1, "_merge": 2}
    assert sorted(stored_files(tmp_path)) == sorted(kept)


@pytest.mark.parametrize("suffix", [".json", ".parquet"])
@pytest.mark.parametrize("damage", ["changed", "emptied", "deleted"])
def test_a_damaged_file_is_made_again_after_a_restart(tmp_path, restarted, steps, suffix, damage):
    restarted(snapshot := Archived(tmp_path).add(records(random.Random(0), 200), compact=True))
    before = stored_files(tmp_path)
    path = next(each for each in before if each.suffix == suffix)
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(data[:20] + bytes([data[20] ^ 1]) + data[21:] if damage == "changed" else b"")
    restarted(snapshot)
    assert steps["put"] == 2
    assert len(stored_files(tmp_path)) == len(before) and not set(stored_files(tmp_path)) & set(before)


def test_an_erasure_made_while_the_process_was_down_discards_the_table(tmp_path, restarted):
    growing = Archived(tmp_path)
    restarted(growing.add(records(random.Random(0), 600), compact=True))
    growing.writer.erase("erasure", [unit_key("user", "u0")], NOW_MS + DAY_MS)
    assert stored_files(tmp_path)
    member_cache.MemberCache(tmp_path / "members").follow(growing.archive)
    assert not stored_files(tmp_path)


def test_the_limit_on_size_holds_for_what_an_earlier_process_left(tmp_path, restarted, monkeypatch):
    restarted(Archived(tmp_path).add(records(random.Random(0), 200), compact=True))
    monkeypatch.setattr(member_cache, "MAX_BYTES", 100)
    member_cache.MemberCache(tmp_path / "members")
    assert not stored_files(tmp_path)
