"""History's SQL counts as the oracle does, however the events lie in the archive."""

import random
from dataclasses import replace

import pytest

from evenhand.config.metrics import Metric
from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.summary import NO_VALUE, OTHER, ArmSummary, Population, Summary
from evenhand_service.history import duckdb_engine
from evenhand_service.history.summaries import summarize
from evenhand_service.history.unit_ids import look_up
from tests.service.history.archives import archived, assert_close, by_dimension, every_measure
from tests.service.pipeline.rollup import world
from tests.support.against_oracle import assert_breakdowns, assert_summary
from tests.support.oracle import Oracle

CLICKS = Metric(count="click")
SPEC = PhaseSpec("e:1", "user", {"z": "e:1:z", "a": "e:1:a"}, {"clicks": CLICKS}, "clicks", world.START_MS)


def record(kind, unit, minute=1, **more):
    time = world.START_MS + minute * world.MINUTE_MS
    return {"type": kind, "unit_type": "user", "unit": str(unit), "time": time, **more}


@pytest.mark.parametrize("seed", range(8))
def test_summaries_equal_the_oracle_in_every_phase_population_and_breakdown(
    tmp_path, engine, monkeypatch, seed
):
    monkeypatch.setattr(duckdb_engine, "BATCH_ROWS", [7, 1000][seed // 4])
    rng = random.Random(seed)
    records = world.records(rng, rng.choice([60, 300, 600]), units=rng.choice([4, 25, 80]))
    records += [each for each in rng.sample(records, 40) if each["id"]]
    rng.shuffle(records)
    snapshot, version = archived(tmp_path, records, compacted=seed % 4), world.versions()[-1]
    oracle = Oracle(records, version.config.exclude_units)
    for phase in version.phases:
        spec = PhaseSpec.of(phase, version)
        measures = every_measure(spec)
        whole = summarize(engine, snapshot, spec, measures, world.NOW_MS, whole=True)
        assert_summary(whole, oracle, phase, spec.metrics)
        part = summarize(engine, snapshot, spec, measures, world.NOW_MS, whole=False)
        assert_close(part, Summary(units_and_sums(whole.exposed), units_and_sums(whole.triggered)))
        oracle.select(phase, "triggered" if spec.trigger else "exposed")
        for by in version.config.dimensions:
            found = by_dimension(engine, snapshot, spec, measures, world.NOW_MS, by)
            assert list(found.breakdowns) == [by]
            assert_breakdowns(found.breakdowns, oracle, spec.metrics["revenue"])


def units_and_sums(population):
    bare = ArmSummary()
    return Population(
        {
            name: replace(arm, mixed_units=0, events=bare.events, latency=bare.latency)
            for name, arm in population.arms.items()
            if arm.units
        }
    )


def test_a_breakdown_lists_the_values_with_the_most_units_in_the_phase(tmp_path, engine):
    """The rare values come first, and another phase has many units with them."""
    rare, common = [f"a{n:03d}" for n in range(60)], [f"z'\\\0{n}" for n in range(240)]
    values = [*rare, *common, *common]
    records = [record("exposure", n, arms=["e:1:a"], dimensions=[f"city={v}"]) for n, v in enumerate(values)]
    records += [record("exposure", f"x{n}", arms=["f:1:a"], dimensions=["city=a059"]) for n in range(9)]
    records += [record("exposure", "bare", arms=["e:1:a"]), record("click", 59)]
    summary = by_dimension(engine, archived(tmp_path, records), SPEC, SPEC.deciding, 0, "city")
    found = {value: each.arms["a"] for value, each in summary.breakdowns["city"].values.items()}
    expected = dict.fromkeys(common, 2) | dict.fromkeys(rare[:10], 1) | {OTHER: 50, NO_VALUE: 1}
    assert {value: arm.units for value, arm in found.items()} == expected
    assert found[OTHER].moments[CLICKS.key].products[0, 1] == 1


def test_the_commonest_event_types_are_listed_and_so_is_each_that_a_metric_reads(tmp_path, engine):
    records = [record("exposure", "u", arms=["e:1:a"]), record("click", "u")]
    records += [record(f"a{n}", "u") for n in range(30)] + [record(f"z{n}", "u") for n in range(200)] * 2
    records += [each | {"unit_type": "device"} for each in records[1:]]
    summary = summarize(engine, archived(tmp_path, records), SPEC, SPEC.deciding, 0, whole=True)
    expected = {f"z{n}": 2 for n in range(200)} | {"click": 1, OTHER: 30}
    assert {kind: each.count for kind, each in summary.exposed.arms["a"].events.items()} == expected | {
        "exposure": 1
    }
    assert summary.lacking == summary.lacking_unassigned == expected


def test_an_outlier_is_named_by_its_key_which_can_be_looked_up(tmp_path, engine):
    bot = "b'); --"
    records = [record("exposure", unit, arms=["e:1:z"]) for unit in (*range(200), bot)]
    records += [record("click", unit) for unit in (*range(200), *[bot] * 900)]
    snapshot = archived(tmp_path, records)
    summary = summarize(engine, snapshot, SPEC, SPEC.deciding, 0, whole=False)
    [key] = summary.exposed.arms["z"].moments_by_size[CLICKS.key].examples
    assert key == str(unit_key("user", bot))
    assert look_up(engine, snapshot, [int(key), unit_key("user", "7"), 1]) == {
        int(key): bot,
        unit_key("user", "7"): "7",
    }
    assert look_up(engine, snapshot, []) == {}


def test_an_empty_archive_has_an_empty_summary(tmp_path, engine):
    summary = summarize(engine, archived(tmp_path, []), SPEC, SPEC.deciding, 0, whole=True)
    assert (summary.events, [arm.units for arm in summary.exposed.arms.values()]) == (0, [0, 0])
