"""The benchmarks of age and scale check answers against these datasets' counts and against plain SQL."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from loadtest.bench.heavy import plain_sql
from loadtest.bench.heavy.datasets import Shape, generated
from loadtest.bench.rig import Bench
from tests.support.oracle import Oracle


def a_fortnights_cuped(metric, oracle):
    return None, {unit: (*sides, 1) for unit, sides in oracle.recent_sides(metric).items()}


def test_the_generators_counts_and_plain_sql_agree_with_the_oracle(tmp_path):
    shape = Shape(
        "small", events=20_000, days=40, units=400, turnover_days=40, ended_phases=12, hot_share=0.4
    )
    dataset = generated(Bench(tmp_path, 0, 1, 1, frozenset()), shape)
    version = ConfigSync(Settings(data_dir=dataset.root / "raw/data"), None).current
    assert (version.version, len(version.phases), len(version.running_phases)) == (37, 22, 10)
    assert len(version.metrics_of(version.phases[-1])) == 20

    records = pa.concat_tables(pq.ParquetFile(path).read() for path in dataset.raw_files)
    oracle = Oracle(records, given=a_fortnights_cuped)
    assert oracle.rows("select count(*) from events") == [(dataset.counts().sum(),)]
    assert dataset.counts().sum() < dataset.facts["records"]
    for run in dataset.generator.layers[0]:
        phase = version.phase(run.name)
        assert (phase.started_ms, phase.ended_ms) == (run.started_ms, run.ended_ms)
        units = oracle.select(phase).units(version.metrics_of(phase)["ctr"], dataset.facts["end_ms"])
        for arm, sums in plain_sql.per_exposure(dataset.raw_files, run, "click", tmp_path).items():
            y, d, x, e = np.array([unit[2:6] for unit in units if unit[0] == arm]).T
            assert [sums.units, *sums[2:7]] == pytest.approx([len(y), y.sum(), d.sum(), y @ y, y @ d, d @ d])
            assert sums.covariate == pytest.approx(
                [x.sum(), e.sum(), x @ x, x @ e, e @ e, y @ x, y @ e, d @ x, d @ e]
            )
