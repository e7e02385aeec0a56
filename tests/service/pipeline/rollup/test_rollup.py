"""Attribution, duplicates and limits, one at a time."""

import numpy as np
import pytest

from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.numbering import Numbering
from evenhand_analysis.aggregates.summary import OTHER, ArmSummary
from evenhand_analysis.stats.samples import samples_of
from evenhand_service.pipeline.rollup import Rollup, incremental, rollup
from evenhand_service.pipeline.rollup.event_index import EventIndex
from evenhand_service.pipeline.rollup.vocabulary import LISTED_TYPES
from tests.service.pipeline.rollup import world

CONFIG = {
    "dimensions": ["country"],
    "metrics": {"revenue": {"sum": "purchase", "better": "higher"}},
    "layers": {
        "ranking": {"experiments": {"test": world.experiment(guardrails={"revenue": 0.1, "ctr": 0.1})}}
    },
}


class Run:
    def __init__(self, directory):
        self.rollup, self.version = Rollup(directory), None
        self.configure(CONFIG)

    def configure(self, config, second=0):
        self.version = world.applied(self.version, config, world.START_MS + 1000 * second)
        self.rollup.configure(world.running(self.version))
        self.rollup.documents(whole=True)

    def send(self, *records):
        self.rollup.fold(world.keyed(records))
        self.rollup.documents(whole=False)

    def summary(self, phase=1):
        published = [self.rollup.documents(whole=True)]
        return world.summary_of(published, self.version, self.version.phase("test", phase))

    def arm(self, name="a", phase=1):
        return self.summary(phase).exposed.arms[name]

    def key(self, metric):
        return self.version.config.metrics[metric].key


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "rollup")


def event(kind, second, unit="u", **more):
    return {"type": kind, "unit_type": "user", "unit": unit, "time": world.START_MS + 1000 * second, **more}


def exposure(second, arm="a", unit="u", phase=1, **more):
    return event("exposure", second, unit, arms=[f"test:{phase}:{arm}"], **more)


def test_a_click_before_exposure_does_not_count_but_a_later_one_that_arrives_first_does(run):
    run.send(event("click", 1))
    run.send(event("click", 2), event("click", 3))
    run.send(exposure(2))
    assert run.arm().events["click"].count == 2


def test_a_unit_exposed_to_two_arms_is_in_its_first_only_and_reported(run):
    run.send(exposure(5, "z"), event("click", 6))
    run.send(exposure(1, "a"))
    assert (run.arm("a").units, run.arm("a").mixed_units, run.arm("a").events["click"].count) == (1, 1, 1)
    assert run.arm("z").units == 0


@pytest.mark.parametrize("order", ["az", "za"])
def test_exposures_to_two_arms_in_one_instant_go_to_the_arm_whose_name_sorts_first(run, order):
    for arm in order:
        run.send(exposure(1, arm))
    assert (run.arm("a").units, run.arm("z").units) == (1, 0)


def test_a_unit_of_phase_1_that_returns_counts_in_phase_2(run):
    run.send(exposure(1), event("click", 2))
    run.configure({"layers": {"ranking": {"experiments": {"test": world.experiment(phase=2)}}}}, second=10)
    run.send(exposure(11, "z", phase=2), event("click", 12), event("click", 13), event("click", 9))
    assert {name.partition("/")[0] for name in run.rollup.documents(whole=True)} == {"test:2"}
    assert run.arm("z", phase=2).events["click"].count == 2


def test_of_two_events_with_one_id_the_earlier_wins_though_it_arrives_later(run):
    run.send(exposure(1), event("purchase", 5, id="order", value=20.0))
    run.send(event("purchase", 4, id="order", value=7.0), event("purchase", 6, id="order", value=1.0))
    run.send(event("purchase", 4, "someone else", id="order", value=9.0), event("click", 7, id="order"))
    assert {kind: (tally.count, tally.sum) for kind, tally in run.arm().events.items()} == {
        "exposure": (1, 1),
        "purchase": (1, 7),
        "click": (1, 1),
    }


def test_a_bot_weighs_as_its_cap_but_its_raw_counts_are_whole(run):
    run.send(exposure(1), exposure(1, unit="person"))
    for _ in range(3):
        run.send(*[event("click", 2)] * 30_000)
    arm = run.arm()
    moments = arm.moments[run.key("ctr")]
    assert arm.events["click"].count == 90_000
    assert (moments.products[0, 1], moments.capped_units) == (pytest.approx(1000), 1)


def test_an_enormous_value_neither_blurs_the_other_units_nor_leaves_a_trace_once_withdrawn(run):
    people = [(f"p{n}", 0.1 * n) for n in range(20)]
    run.send(*(exposure(1, unit=unit) for unit, _ in [*people, ("bot", 0)]))
    run.send(
        event("purchase", 5, "bot", id="x", value=1e15),
        *(event("purchase", 2, u, value=v) for u, v in people),
    )
    squares = sum(value**2 for _, value in people)
    samples = samples_of({"z": ArmSummary(), "a": run.arm()}, run.version.config.metrics["revenue"])
    assert (samples.outlier_ids, samples.outliers("a")) == ([str(unit_key("user", "bot"))], (0, 1))
    assert samples.pairs["a"].treatment.products[1, 1] == pytest.approx(squares)

    run.send(event("purchase", 0, "bot", id="x", value=1.0))
    assert run.arm().moments[run.key("revenue")].products[1, 1] == pytest.approx(squares)
    assert run.arm().events["purchase"].sum == pytest.approx(19)


def test_a_flood_of_types_is_counted_under_other_and_a_metric_can_still_read_one(run):
    run.send(exposure(1), *(event(f"type-{n}", 2) for n in range(1000)))
    events = run.arm().events
    counts = [tally.count for tally in events.values() if tally.count]
    assert (len(counts), sum(counts)) == (LISTED_TYPES - 2, 1001)
    assert events[OTHER].count == 1000 - (LISTED_TYPES - 4)

    layers = {"ranking": {"experiments": {"test": world.experiment(phase=2, primary="rare")}}}
    run.configure(
        {"metrics": {"rare": {"count": "type-999", "better": "higher"}}, "layers": layers}, second=3
    )
    run.send(exposure(4, phase=2), event("type-999", 5), event("type-998", 5))
    assert run.arm(phase=2).events["type-999"].count == 1 and run.rollup.worn
    assert run.arm(phase=2).moments[run.key("rare")].products[0, [1, 3]].tolist() == [1, 0]


@pytest.mark.parametrize(("gap_s", "counted"), [(14 * 86_400, 1), (14 * 86_400 + 1, 2)])
def test_an_id_is_a_repeat_for_a_fortnight(run, gap_s, counted):
    run.send(exposure(1), event("purchase", 2, id="order"))
    run.send(event("purchase", 2 + gap_s, id="order"))
    assert run.arm().events["purchase"].count == counted


def test_a_new_guardrail_waits_for_a_rebuild_while_the_other_measures_go_on(run, recounts):
    run.send(exposure(1), event("click", 2), event("latency", 2, value=5.0))
    guardrails = {"revenue": 0.1, "ctr": 0.1, "latency_p95": 0.1}
    before = run.version
    run.configure(
        CONFIG | {"layers": {"ranking": {"experiments": {"test": world.experiment(guardrails=guardrails)}}}}
    )
    run.version = before
    run.send(event("click", 3))
    assert run.rollup.lacks_measures and not recounts
    assert run.arm().moments[run.key("ctr")].products[0, 1] == 2
    assert not run.arm().quantiles


def test_a_launch_with_a_new_deciding_metric_needs_no_rebuild(run, recounts):
    run.send(exposure(1), event("visit", 2))
    layers = {"ranking": {"experiments": {"test": world.experiment(phase=2, primary="visits")}}}
    run.configure(
        {"metrics": {"visits": {"count": "visit", "better": "higher"}}, "layers": layers}, second=100
    )
    run.send(exposure(101, phase=2), event("visit", 102), event("visit", 103))
    assert not (run.rollup.lacks_measures or recounts)
    assert run.arm(phase=2).moments[run.key("visits")].products[0, 1] == 2


def test_a_giant_unit_never_has_its_history_read_in_the_main_loop(run, monkeypatch):
    monkeypatch.setattr(incremental, "_GIANT_EVENTS", 100)
    run.send(exposure(5))
    run.send(*[event("click", 6)] * 200)
    assert not run.rollup.worn
    monkeypatch.delattr(EventIndex, "of_units")
    run.send(exposure(1, "z"))
    assert run.rollup.worn and run.arm().events["click"].count == 200
    run.rollup.erase(np.array([unit_key("user", "u")]), world.NOW_MS)
    assert run.rollup.counts_erased


def test_numbers_are_dense_and_stable_however_the_keys_collide():
    rng, numbering, known = np.random.default_rng(0), Numbering(), {}
    for _ in range(30):
        keys = rng.integers(-3000, 3000, 500) << 12 | 1
        for key, number in zip(keys.tolist(), numbering.numbers(keys).tolist(), strict=True):
            assert known.setdefault(key, number) == number
    assert sorted(known.values()) == list(range(len(known)))


@pytest.fixture
def recounts(run, monkeypatch):
    """Grows by one each time that the whole history is counted again."""
    made, fold = [], rollup.IncrementalView
    monkeypatch.setattr(rollup, "IncrementalView", lambda *given: made.append(1) or fold(*given))
    return made


def test_large_purchases_and_their_refunds_do_not_count_the_history_again(run, recounts):
    run.send(exposure(1), exposure(1, unit="other"), event("purchase", 1, "other", value=3.0))
    for second in range(2, 22):
        run.send(event("purchase", second, value=20_000.1 * (-1) ** second))
    assert not recounts
    assert run.arm().moments[run.key("revenue")].products[1, 1] == pytest.approx(9)


def test_a_bot_cannot_have_the_history_counted_again_with_every_batch(run, recounts, monkeypatch):
    monkeypatch.setattr(rollup, "_RECOMPUTE_PAUSE", 1e9)
    run.send(exposure(1), exposure(1, unit="other"), event("purchase", 1, "other", value=3.0))
    for second in range(2, 22):
        run.send(event("purchase", second, value=1e15 * (-1) ** second))
    assert len(recounts) == 1


def test_a_bot_whose_clock_stands_still_does_not_have_its_history_read_with_every_batch(run, monkeypatch):
    run.send(exposure(1, dimensions=["country=DE"]))
    monkeypatch.delattr(EventIndex, "of_units")
    run.send(exposure(1, dimensions=["country=DE"]))
    assert run.arm().exposures == 2


def test_the_exposure_that_led_to_a_trigger_counts_and_earlier_ones_do_not(run):
    run.configure(
        {"layers": {"ranking": {"experiments": {"test": world.experiment(phase=2, trigger="fired")}}}}
    )
    run.send(
        exposure(1, phase=2), event("click", 2), exposure(3, phase=2), event("fired", 4), event("click", 5)
    )
    run.send(exposure(6, phase=2))
    events = run.summary(phase=2).triggered.arms["a"].events
    assert (events["exposure"].count, events["click"].count) == (2, 1)
