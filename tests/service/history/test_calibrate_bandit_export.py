"""`ope` on a bandit's export covers the value of policies that never ran."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand_service.history.export import Request, tables
from evenhand_service.offline.ope import evaluate_policies
from evenhand_service.pipeline.archive.keys import with_keys
from tests.analysis.bandits import Week
from tests.analysis.builders import START_MS, within_error
from tests.assignment.configs import apply, one_layer
from tests.service.history.archives import InMemory
from tests.service.pipeline.archive.logs import table_of

pytestmark = [pytest.mark.calibrate, pytest.mark.timeout(1800)]
ARMS = ["arm0", "arm1", "arm2"]
CONFIG = one_layer(rankers={"kind": "bandit", "traffic": 1, "arms": [{"name": name} for name in ARMS]})
VERSION = apply(None, CONFIG | {"dimensions": ["country"]}, START_MS)
RUNS = 200


def exported(engine, week):
    records = []
    for number, (unit, arm, chance, click) in enumerate(
        zip(week.units, week.arms, week.chances, week.clicks, strict=True)
    ):
        own = {"source": "s", "unit_type": "user", "unit": f"u{unit}", "time": START_MS + 60_000 * number}
        label = f"rankers:1:{ARMS[arm]}"
        drawn = {
            "arms": [label],
            "propensities": [f"{label}={chance}"],
            "dimensions": [f"country={number % 2}"],
        }
        records.append(own | drawn | {"type": "exposure", "id": f"r{number}", "seq": 2 * number})
        records += [own | {"type": "click", "request": f"r{number}", "seq": 2 * number + 1}] * int(click)
    snapshot, request = InMemory(with_keys(table_of(records))), Request("decisions", VERSION.phases[0])
    return pa.concat_tables(tables(engine, snapshot, VERSION, request, START_MS))


def test_intervals_cover_policies_that_never_ran(engine, tmp_path):
    covered = []
    for seed in range(RUNS):
        week = Week(seed, [0.05, 0.075, 0.1], requests=10_000, updates=14)
        list(week.reports())
        log, rates = exported(engine, week), week.true_rates()
        unrun = pa.array(ARMS).take(log["dimension:country"].cast(pa.int64()))
        pq.write_table(log.append_column("unrun", unrun), path := tmp_path / "log.parquet")
        found = evaluate_policies([str(path)], action="arm", target_actions=["unrun"], uniform=3).policies
        intervals = [each.estimates[each.estimator].interval for each in found.values()]
        truths = [rates[:2].mean(), rates.mean()]
        covered.append([low <= truth <= high for (low, high), truth in zip(intervals, truths, strict=True)])
    by_country, even = np.mean(covered, axis=0)
    print(
        f"\nOf {RUNS} exports, {by_country:.1%} cover the worse arms by country, and {even:.1%} an even split"
    )
    assert all(each >= 0.95 or within_error(each, 0.95, RUNS) for each in (by_country, even))
