"""Spark runs the same queries as DuckDB, with the same results."""

import random

import pytest

from evenhand.config.metrics import Metric
from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.measures import Measure, PhaseSpec
from evenhand_analysis.aggregates.summary import NO_VALUE
from evenhand_analysis.report.build import build_report
from evenhand_service.history.breakdowns import breakdown
from evenhand_service.history.catalogues import catalogue
from evenhand_service.history.engine import open_engine
from evenhand_service.history.export import Request
from evenhand_service.history.interactions import interactions
from evenhand_service.history.summaries import summarize
from evenhand_service.history.trends import trend
from evenhand_service.history.unit_ids import look_up
from evenhand_service.runtime.settings import Settings
from tests.service.history import (
    shoppers,
    test_arriving_events,
    test_bandits,
    test_export_properties,
    test_filters,
    test_metric_kinds,
)
from tests.service.history.archives import (
    AWKWARD,
    archived,
    assert_close,
    awkward_phase,
    by_dimension,
    every_measure,
    exported,
)
from tests.service.pipeline.rollup import world

VERSION = world.versions()[-1]
PHASES = {phase.key: phase for phase in VERSION.phases}
QUICK = """
spark.sql.shuffle.partitions 1
spark.sql.adaptive.enabled false
spark.sql.codegen.wholeStage false
spark.sql.codegen.factoryMode NO_CODEGEN
spark.driver.extraJavaOptions -XX:TieredStopAtLevel=1 -XX:+UseSerialGC
"""


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    directory = tmp_path_factory.mktemp("spark")
    (directory / "spark-defaults.conf").write_text(QUICK)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_CONF_DIR", str(directory))
        with (
            open_engine(Settings(data_dir=directory, engine="local[1]")) as spark,
            open_engine(Settings(data_dir=directory)) as duckdb,
        ):
            yield spark, duckdb


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """With compacted files, an inbox, and rows of the inbox that replace rows of the files."""
    records = world.records(random.Random(1), 2000, 60)
    for index, each in enumerate(records):
        if each["type"] == "latency" and not each["id"]:
            each |= {"request": f"r{index % 3}", "item": "pqr"[index % 3], "propensity": 0.5}
    found = archived(tmp_path_factory.mktemp("archive"), records)
    [shard] = found.shards()
    assert shard.paths and len(shard.tail) and len(shard.superseded)
    return found


@pytest.mark.parametrize("key", ["second:1", "merge:2"])
def test_a_triggered_test_and_an_interleaving_have_equal_summaries_and_reports(engines, snapshot, key):
    phase, spec = PHASES[key], PhaseSpec.of(PHASES[key], VERSION)
    summaries = [
        summarize(each, snapshot, spec, every_measure(spec), world.NOW_MS, whole=True) for each in engines
    ]
    assert_close(*summaries)
    assert summaries[0].triggered.arms["a"].units if spec.trigger else all(summaries[0].preference.clicks)
    reports = (
        build_report(phase, spec.metrics, each, Completeness(world.NOW_MS, world.NOW_MS), now_ms=world.NOW_MS)
        for each in summaries
    )
    assert_close(*(each.model_dump() for each in reports), "report")


@pytest.mark.calibrate
def test_every_kind_of_metric_is_equal(engines, tmp_path):
    snapshot = archived(tmp_path, test_metric_kinds.records_with_properties(random.Random(0), 1200, 25))
    spec, _ = test_metric_kinds.with_kinds(PhaseSpec.of(PHASES["plain:1"], VERSION))
    measures = {each.key: Measure.all_for(each)[each.key] for each in spec.metrics.values()}
    breadth = Metric(coverage="item", of="click")
    found, due = (
        (
            summarize(each, snapshot, spec, measures, world.NOW_MS, whole=False),
            catalogue(each, snapshot, spec, breadth, world.NOW_MS, None),
        )
        for each in engines
    )
    assert found[0].exposed.arms["a"].moments.keys() == measures.keys() and found[1].items
    assert_close(found, due)


def test_a_breakdown_is_equal(engines, snapshot):
    spec = PhaseSpec.of(PHASES["plain:1"], VERSION)
    found = [by_dimension(each, snapshot, spec, spec.deciding, world.NOW_MS, "country") for each in engines]
    assert_close(*found)
    assert list(found[0].breakdowns["country"].values) == [NO_VALUE, "DE", "a=b"]


@pytest.mark.parametrize(("shape", "key"), [("events", None), ("units", "plain:1"), ("choices", "plain:1")])
def test_an_export_is_equal(engines, snapshot, monkeypatch, shape, key):
    monkeypatch.setattr("evenhand_service.history.spark_engine.PIECE_ROWS", 1000)
    tables = [exported(each, snapshot, Request(shape, PHASES.get(key))) for each in engines]
    order = [(name, "ascending") for name in tables[0].column_names]
    assert len(tables[0]) and tables[0].schema == tables[1].schema
    assert_close(*(table.sort_by(order).to_pylist() for table in tables), shape)


def test_text_stays_text(engines, tmp_path):
    snapshot, spec = awkward_phase(tmp_path)
    summary = by_dimension(engines[0], snapshot, spec, spec.deciding, world.NOW_MS, AWKWARD)
    arm = summary.breakdowns[AWKWARD].values[AWKWARD].arms[AWKWARD]
    assert (arm.units, arm.moments[spec.metrics["m"].key].products[0, 1]) == (1, 2)
    key = unit_key("user", spec.excluded[0])
    assert look_up(engines[0], snapshot, [key]) == {key: spec.excluded[0]}


def test_properties_are_filtered_listed_and_exported_alike(engines, tmp_path):
    test_filters.check_rules(engines[0], every=13)
    test_filters.check_values(engines[0])
    test_arriving_events.check_listing(engines[0], tmp_path / "listed")
    snapshot = test_export_properties.snapshot_of(tmp_path / "exported")
    on_spark, on_duckdb = (exported(each, snapshot, Request()).sort_by("unit") for each in engines)
    assert on_spark == on_duckdb


def test_segments_of_events_trends_and_interactions_are_equal(engines, tmp_path):
    rng, spec = random.Random(0), shoppers.spec_of()
    snapshot, now_ms = archived(tmp_path, shoppers.delivered(rng, shoppers.events(rng))), shoppers.NOW_MS
    keys = (shoppers.METRICS[name].key for name in ("ctr", "returned"))
    measures, others = {key: shoppers.MEASURES[key] for key in keys}, list(map(shoppers.spec_of, "abcd"))

    def answers(engine):
        broken_down = [
            breakdown(engine, snapshot, spec, measures, now_ms, by, other=others[0], dimensions=())
            for by in ("property:surface", "experiment:a")
        ]
        return (
            *broken_down,
            trend(engine, snapshot, spec, now_ms),
            interactions(engine, snapshot, spec, others, now_ms),
        )

    found, due = map(answers, engines)
    assert all(each.values for each in found[:2]) and found[2].periods and len(found[3]) == 4
    assert_close(found, due)


def test_a_bandits_counts_sums_and_decisions_are_equal(engines, tmp_path):
    test_bandits.check_engines_agree(engines, tmp_path)
