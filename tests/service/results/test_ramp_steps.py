"""When a ramp steps, and when it waits."""

from contextlib import closing
from dataclasses import replace

import pytest

from evenhand.config.loading import from_tree
from evenhand.durations import DAY_MS
from evenhand.versions import edits, ramp_and_ship
from evenhand_analysis.formatting import instant
from evenhand_analysis.render import markdown, terminal
from evenhand_analysis.report.sources import Sources
from evenhand_service.people.owners import refusals
from evenhand_service.people.principal import Principal
from evenhand_service.results import ramping
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync import merge_histories
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store
from tests.analysis.builders import START_MS
from tests.service.results.ramped import MARGINS, Run, config, users


@pytest.fixture
def run(rng):
    return Run.of().add(rng, 4000)


def test_it_takes_one_step_at_a_time_however_long_nobody_looked(run, rng):
    early = run.report(0.5).ramp
    assert (early.status, early.step, early.due) == ("waiting", 1, instant(START_MS + DAY_MS))
    assert early.summary == (
        "Step 1 of 4, at 2% of the layer. The step to 10% is due at 2027-01-16 08:00:00 UTC."
    )
    assert [run.add(rng, 400).look(days).phase.share for days in (0.99, 9, 9.99, 10, 10)] == [
        0.02,
        0.1,
        0.1,
        0.5,
        0.5,
    ]
    assert (run.version.author, run.version.note) == ("ramp", "index traffic 10% → 50%")
    report = run.report(10)
    assert "Step 3 of 4" in terminal.render(report) and "Step 3 of 4" in markdown.render(report)


def test_a_rise_by_hand_starts_a_step_and_the_warm_up_is_not_part_of_one(run, rng):
    run.version = ramp_and_ship.ramp(run.version, "index", 0.3, author="bo", now_ms=START_MS + DAY_MS // 2)
    assert [run.add(rng, 400).look(days).phase.share for days in (1.4, 1.5)] == [0.3, 0.5]
    warming = Run.of(warmup="2d").add(rng, 4000)
    assert warming.report(2.5).ramp.due == instant(START_MS + 3 * DAY_MS)


@pytest.mark.parametrize(
    ("inputs", "waits_for"),
    [
        ({"as_of_ms": START_MS + DAY_MS}, "the data to be whole and fresh"),
        ({"as_of_ms": None}, "the data to be whole and fresh"),
        ({"partitions": 2, "missing_partitions": (1,)}, "the data to be whole and fresh"),
        ({"lag_events": 50_000}, "the data to be whole and fresh"),
        ({"lost_events": 500}, "the check of lost events to pass"),
        ({"sources": Sources(pending=frozenset({"error_rate"}))}, "error_rate to be computed"),
        ({"sources": Sources(pending_guardrails=frozenset({"error_rate"}))}, "error_rate to be computed"),
        (
            {"sources": Sources(judged_until_ms=START_MS + 2 * DAY_MS)},
            "the check of history process to settle; and for newer data than that of 2027-01-17",
        ),
    ],
)
def test_it_never_steps_on_stale_or_partial_data(run, inputs, waits_for):
    assert run.report(3).ramp.status == "ready"
    report = run.report(3, **inputs)
    assert f"It waits for {waits_for}" in report.ramp.summary
    assert ramping.after_step(run.version, report, 0) is run.version


def test_the_data_must_reach_the_due_time_itself(run):
    assert run.report(1, as_of_ms=START_MS + DAY_MS - 5000).ramp.status == "waiting"


def test_it_does_not_step_on_the_data_of_earlier_steps_alone(run, rng):
    assert [run.look(days).phase.share for days in (1, 1.1, 5)] == [0.1] * 3
    assert run.report(5).ramp.waiting_for == ["100 exposures in each arm during this step"]
    assert run.add(rng, 400).look(5).phase.share == 0.5


def test_it_does_not_step_blind(rng):
    assert Run.of().report(1).ramp.waiting_for == ["100 units in each arm"]
    unmeasured = Run.of(guardrails=MARGINS | {"latency_p95": 0.1}).add(rng, 4000)
    assert unmeasured.report(1).ramp.waiting_for == ["events for latency_p95"]
    for harm, waiting_for in (({"errors": 0}, []), ({"clicks": 0}, ["events for ctr"])):
        silent = replace(Run.of(), arms={name: users(rng, 2000, **harm) for name in ("control", "new")})
        assert silent.report(1).ramp.waiting_for == waiting_for


def test_it_waits_while_the_arms_are_uneven(run, rng):
    run.arms["control"] += users(rng, 800)
    assert run.report(1).ramp.waiting_for == ["the check of sample ratio to pass"]


def test_it_waits_on_harm_that_is_not_yet_clear_enough_to_halt(rng):
    run, waited = Run.of(), set()
    while not (report := run.add(rng, 40, errors=3).report(1)).halts:
        waited.update(report.ramp.waiting_for)
    assert "more data on error_rate in new, which may be beyond its margin" in waited
    assert run.look(1).report(1).ramp.summary == "Ended in step 1 of 4, at 2% of the layer."


def test_it_waits_while_the_primary_metric_loses(rng):
    run = Run.of(goal="improve", guardrails={"error_rate": 0.25}).add(rng, 8000, clicks=0.7)
    assert run.report(1).ramp.waiting_for == ["the verdict to be other than hold"]


def test_a_paused_ramp_waits_and_can_still_be_halted(run, rng):
    run.version = edits.pause_ramp(run.version, "index", author="bo", reason="a sale", now_ms=START_MS)
    assert run.look(5).phase.share == 0.02
    assert "Paused by bo at 2027-01-15 08:00:00 UTC: a sale." in run.report(5).ramp.summary
    resumed = replace(run, version=edits.resume_ramp(run.version, "index", author="bo", now_ms=START_MS))
    assert resumed.look(5).phase.share == 0.1
    assert run.add(rng, 8000, errors=4).look(6).phase.status == "halted"


def test_it_ships_only_after_its_last_step_and_on_a_verdict_of_ship(rng):
    run = Run.of(traffic=1).add(rng, 4000)
    assert run.look(1).report(1).ramp.waiting_for == ["a verdict of ship"]
    assert run.add(rng, 250_000).report(0.9).verdict.decision == "ship"
    assert run.look(0.9).phase.status == "running"
    by_hand = replace(Run.of(traffic=1, ramp={"to": [1], "every": "1d"}), arms=run.arms).look(9)
    assert (by_hand.version.version, by_hand.report(9).ramp.status) == (1, "finished")

    assert run.look(1).version.config.layers["search"].defaults == {"index": "v2"}
    assert run.report(1).ramp.summary.startswith("Shipped new after")


def test_a_ship_that_would_alter_another_experiment_waits_and_says_so(rng):
    other = {"traffic": 0.5, "arms": [{"name": "a"}, {"name": "b", "params": {"index": "v3"}}]}
    run = Run.of(traffic=0.5, ramp={"to": [0.5], "every": "1d", "then": "ship"}, others={"other": other})
    assert run.add(rng, 250_000).look(1).phase.status == "running"
    assert "while phase 1 of other is running" in run.report(1).ramp.summary


def test_two_monitors_take_a_step_once_and_neither_overrides_a_pause(run, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(ramping, "now_ms", lambda: START_MS + DAY_MS)
    settings = Settings(data_dir=tmp_path)
    with closing(open_store(settings)) as store:
        first, second = ConfigSync(settings, store), ConfigSync(settings, store)
        first.commit(lambda _: run.version)
        report, judged = run.report(1), [each.refresh() for each in (first, second)]
        for config_sync, version in zip((first, second), judged, strict=True):
            ramping.commit_step(config_sync, version, report)
        run.version = second.refresh()
        assert (run.version.version, run.phase.share) == (2, 0.1)

        report = run.look(1).add(rng, 400).report(2)
        assert report.ramp.status == "ready"
        first.commit(lambda now: edits.pause_ramp(now, "index", author="bo", reason="", now_ms=0))
        ramping.commit_step(second, run.version, report)
        assert second.refresh().phase("index").share == 0.1


def test_any_editor_may_pause_a_ramp_and_only_an_owner_may_resume_it():
    owned = config().model_dump()
    owned["layers"]["search"]["owners"] = ["ada"]
    version = edits.apply(None, from_tree(owned), author="ada", now_ms=0)
    paused = edits.pause_ramp(version, "index", author="bo", reason="", now_ms=0)
    resumed = edits.resume_ramp(paused, "index", author="bo", now_ms=0)
    ada, bo = (Principal(name=name, role="editor") for name in ("ada", "bo"))
    assert refusals(bo, version, paused) == refusals(ada, paused, resumed) == []
    assert "bo is not an owner" in refusals(bo, paused, resumed)[0]


def test_a_pause_survives_a_history_that_diverged(run):
    paused = edits.pause_ramp(run.version, "index", author="bo", reason="", now_ms=0)
    stepped = run.look(1).version
    assert merge_histories.join(stepped, paused, [paused], now_ms=0).phase("index").paused
