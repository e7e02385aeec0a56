"""An ended phase's report, from the history process of a real server."""

import gzip
import json

import pyarrow as pa

from evenhand.protocol.records import unit_hash
from evenhand_service.history.stored_results import StoredResults
from evenhand_service.pipeline.archive.horizon import history_horizon_ms
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.pipeline.archive.writer import ArchiveWriter
from evenhand_service.results.overview import ENDED_DIGESTS, ENDED_GAUGES
from evenhand_service.results.reports import MONITOR_STATE
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.history_answers import ANSWERS, SETTLED_ANSWERS
from evenhand_service.state.history_status import HEARTBEAT
from tests.service.results.aged import DAY_MS, config, visits
from tests.service.serving.test_history_process import history_process
from tests.support.evenhand import ADMIN_TOKEN, evenhand
from tests.support.waiting import eventually

BUYERS = {"buyers": {"any": "purchase"}}


def import_purchase(site, name, time_ms, value):
    row = {"type": "purchase", "unit_type": "user", "unit": "control-0", "time": time_ms, "value": value}
    table = pa.Table.from_pylist([row | {"source": name, "seq": 0}], SCHEMA)
    ArchiveWriter(site.archive).add_import(name, {unit_hash("control-0") % 2: [table]})


def test_live_figures_stand_in_with_no_verdict_until_history_answers(site):
    site.apply(config(), now_ms() - 60_000)
    site.log(visits(now_ms() - 50_000))
    site.start()
    eventually(lambda: site.values("revenue") == (1, 3))
    history = history_process(site.server)
    history.suspend()
    site.server.admin.post("/v1/experiments/trial/halt", json={"reason": "slow"}).raise_for_status()
    report = site.report()
    assert (report["complete"], report["verdict"]["decision"]) == (False, "hold")
    assert "last live figures" in report["health"]["final_results"]["detail"]
    assert [arm["units"] for arm in report["arms"].values()] == [200, 200]
    history.kill()
    report = eventually(lambda: (found := site.report())["complete"] and found)
    assert "final_results" not in report["health"] and not report["pending"]
    assert [arm["units"] for arm in report["arms"].values()] == [200, 200]


def test_late_events_update_a_phase_that_has_not_settled(site):
    time_ms = site.ran(days_ago=2)
    site.start()
    eventually(lambda: site.values("revenue") == (1, 3))
    site.log([("exposure", "late", time_ms, {"arms": ["trial:1:control"]})])
    eventually(lambda: site.report()["arms"]["control"]["units"] == 201)
    eventually(lambda: site.listed()["trial"]["units"] == 401)
    assert site.report()["verdict"]["decision"] == site.listed()["trial"]["decision"] == "inconclusive"
    assert not site.stored_files()
    version = site.config_sync.refresh()
    needed_ms = StoredResults(site.archive).needed_since_ms(version, Snapshot(site.archive))
    assert needed_ms == history_horizon_ms(version.phases[0].started_ms, None)


def test_stored_results_follow_changes_while_their_events_last_and_then_stand(site):
    time_ms = site.ran(days_ago=30)
    site.start()
    (path,) = eventually(site.stored_files)
    stored = json.loads(gzip.decompress(path.read_bytes()))
    assert (stored["format"], list(stored["answers"])) == (
        1,
        ["trial:1/trend", "trial:1", "trial:1/by/country"],
    )
    assert (
        StoredResults(site.archive).needed_since_ms(site.config_sync.refresh(), Snapshot(site.archive))
        is None
    )
    report = eventually(lambda: (found := site.report())["complete"] and found)
    assert (report["health"]["lag"]["status"], site.values("revenue")) == ("pass", (1, 3))

    written_ns = path.stat().st_mtime_ns
    with site.stopped():
        import_purchase(site, "after-the-end", time_ms + 5 * DAY_MS, 1.0)
    assert (site.values("revenue"), path.stat().st_mtime_ns) == ((1, 3), written_ns)
    with site.stopped():
        import_purchase(site, "within", time_ms, 2.0)
    eventually(lambda: site.values("revenue") == (1.01, 3))
    site.apply(config(status="stopped", metrics=BUYERS))
    eventually(lambda: site.values("buyers") == (1, 1))
    extra = {"exclude_units": ["control-0"]}
    site.apply(config(status="stopped", metrics=BUYERS, extra=extra))
    eventually(lambda: site.values("revenue") == (1, 3))

    with site.stopped():
        writer = ArchiveWriter(site.archive)
        writer.compact(force=True)
        writer.trim(now_ms() - DAY_MS)
    extra = {"exclude_units": ["control-0", "control-1"], "dimensions": ["country", "plan"]}
    site.apply(config(status="stopped", metrics=BUYERS | {"orders": {"count": "purchase"}}, extra=extra))
    report = eventually(lambda: (found := site.report(by="country"))["complete"] and found)
    assert (list(report["metrics"]), report["pending"]) == (["ctr", "latency_p95", "revenue", "buyers"], [])
    assert (report["arms"]["control"]["units"], report["health"]["lost_events"]["status"]) == (199, "pass")
    assert "leave out orders and the imports and exclusions made since" in report["notes"][-1]
    assert report["breakdown"]["segments"]["DE"]["metrics"]["revenue"]["values"]["treatment"] == 3
    lacking = site.report(by="plan")["breakdown"]
    assert (lacking["segments"], lacking["pending"]) == ({}, []) and "no longer all kept" in lacking["note"]


def test_a_settled_phase_keeps_no_property_of_an_erased_unit(site):
    time_ms = site.ran(days_ago=30)
    site.log([("purchase", "control-0", time_ms, {"value": 1.0, "properties": '{"query":"my name"}'})])
    site.start()
    (path,) = eventually(site.stored_files)

    def segments():
        return set(site.report(by="property:query")["breakdown"]["segments"])

    assert eventually(segments) == {"(none)", "my name"}
    assert b"property:query" not in gzip.decompress(path.read_bytes())
    erased = evenhand("erase", "control-0", "--url", site.server.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
    assert erased.returncode == 0, erased.stderr
    assert eventually(segments) == {"(none)"}


def test_damaged_stored_results_are_computed_again(site):
    site.ran(days_ago=30)
    site.start()
    (path,) = eventually(site.stored_files)
    data = bytearray(path.read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)
    eventually(lambda: site.values("revenue") == (1, 3))
    assert gzip.decompress(path.read_bytes()) and "cannot be read" in site.server.log


def test_settled_phases_leave_only_digests_which_return_after_the_store_loses_them(site):
    names = ["trial", *(f"old-{number}" for number in range(8))]
    site.ran(days_ago=30, names=names)
    site.start()
    listed = eventually(
        lambda: all((found := site.listed()).values()) and len(site.stored_files()) == 9 and found
    )
    assert (listed["trial"]["units"], listed["trial"]["decision"]) == (400, "inconclusive")
    assert not any(site.store.note_keys(kind) for kind in (ANSWERS, SETTLED_ANSWERS, MONITOR_STATE))
    kept = [note for kind in (ENDED_DIGESTS, ENDED_GAUGES) for note in site.store.notes(kind).values()]
    assert sum(map(len, kept)) < 2000 * len(names)

    written = [path.stat().st_mtime_ns for path in site.stored_files()]
    for key in site.store.note_keys(ENDED_DIGESTS):
        site.store.drop_note(ENDED_DIGESTS, key)
    eventually(lambda: site.store.drop_note(*HEARTBEAT) or site.listed() == listed, interval_s=1)
    assert [path.stat().st_mtime_ns for path in site.stored_files()] == written


def test_a_bandit_counts_rewards_after_its_end_and_its_results_are_stored(site):
    started_ms, bandit = now_ms() - 11 * DAY_MS, {"kind": "bandit", "guardrails": {"latency_p95": 0.1}}
    site.apply(config(**bandit), started_ms)
    site.apply(config(status="stopped", **bandit), started_ms + DAY_MS)
    records = []
    for number in range(400):
        unit, label = f"u{number}", f"trial:1:{('treatment', 'control')[number % 2]}"
        drawn = {"id": "r", "arms": [label], "propensities": [f"{label}=0.5"]}
        records.append(("exposure", unit, started_ms + number, drawn))
        records += [("click", unit, started_ms + 2 * DAY_MS, {"request": "r"})] * (
            number % 4 < 2 or number % 2
        )
    site.log(records)
    site.start()
    eventually(site.stored_files)
    assert site.values("reward rate") == (1, 0.5)
    assert (
        site.report()["verdict"]["arm"]
        == eventually(lambda: site.listed()["trial"])["lead"]["arm"]
        == "control"
    )
