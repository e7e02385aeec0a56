"""Spark runs the same queries as DuckDB, with the same results."""

import random

import pytest

from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_service.history.engine import open_engine
from evenhand_service.history.summaries import summarize
from evenhand_service.runtime.settings import Settings
from tests.service.history.archives import archived, assert_close, every_measure
from tests.service.pipeline.rollup import world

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


@pytest.mark.parametrize(("key", "by"), [("second:1", None), ("merge:2", None), ("plain:1", "country")])
def test_summaries_are_equal(engines, tmp_path, key, by):
    snapshot = archived(tmp_path, world.records(random.Random(1), 2000, 60), partitions=1)
    version = world.versions()[-1]
    [spec] = [PhaseSpec.of(phase, version) for phase in version.phases if phase.key == key]
    assert_close(
        *(
            summarize(each, snapshot, spec, every_measure(spec), world.NOW_MS, whole=True, by=by)
            for each in engines
        )
    )
