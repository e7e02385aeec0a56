"""Days to a result, from the archive and in a config's plan."""

import json
from functools import partial

import numpy as np
import pytest

from evenhand.config.metrics import Metric
from evenhand.durations import DAY_MS
from evenhand_analysis.sizing.duration import Horizon, forecast
from evenhand_analysis.sizing.sample_size import Baseline, Design, size_for_effect, size_for_no_harm
from evenhand_service.history.sizing import horizons
from evenhand_service.runtime.clock import now_ms
from tests.service.history.archives import archived
from tests.service.pipeline.rollup import world
from tests.service.tables.helpers import exposure, send, settled_report
from tests.support.evenhand import Server, evenhand

SIZE = partial(size_for_effect, mde=0.1, design=Design())


def test_days_follow_new_units_and_not_visits():
    def days(units_in, share=1.0):
        spans = [Horizon(days, units_in(days), Baseline(1, 1)) for days in (1, 4, 16)]
        return forecast(spans, SIZE, share).days

    needed = SIZE(Baseline(1, 1)).sequential_total
    assert days(lambda days: 500 * days) == pytest.approx(needed / 500, rel=0.002)
    assert days(lambda days: 500 * days, share=0.1) == pytest.approx(needed / 50, rel=0.002)
    assert days(lambda days: 500 * days**0.5) == pytest.approx((needed / 500) ** 2, rel=0.002)
    assert days(lambda days: 500) is None


def test_a_fixed_cohort_gets_there_by_returning(tmp_path, engine):
    """1,000 people see five pages a day and click a fifth, so after d days a unit's variance is 0.16 / 5d."""
    rng, records = np.random.default_rng(0), []
    for page in range(40):
        seen = {"unit_type": "user", "time": world.START_MS + page * DAY_MS // 5}
        records += [seen | {"type": "exposure", "unit": str(unit)} for unit in range(1000)]
        records += [seen | {"type": "click", "unit": str(u)} for u in np.flatnonzero(rng.random(1000) < 0.2)]
    snapshot = archived(tmp_path, records)
    found = forecast(horizons(engine, snapshot, Metric(ratio=("click", "exposure")), "user"), SIZE, 1.0)
    assert found.days == pytest.approx(SIZE(Baseline(0.2, 0.16 / 5)).sequential_total / 1000, rel=0.12)
    assert (found.observed_units, found.sequential_total) == (1000, pytest.approx(1000, rel=0.01))


def config(**more):
    arms = [{"name": "old"}, {"name": "new"}]
    experiments = {"first": {"traffic": 0.5, "arms": arms}}
    if more:
        experiments["next"] = {"traffic": 0.5, "arms": arms, "min_duration": "0s", **more}
    return json.dumps({"layers": {"ranking": {"experiments": experiments}}})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """1,000 new people a day for six days. A quarter click."""
    with Server(tmp_path_factory.mktemp("sizing") / "data", partitions=2) as running:
        running.apply(config())
        events, rng = [], np.random.default_rng(0)
        for unit in range(6000):
            time = now_ms() - unit * DAY_MS // 1000
            events.append(exposure(unit, "first", ["old", "new"][unit % 2], time=time))
            events.append({"type": "latency", "unit": unit, "time": time, "value": rng.lognormal(4, 0.5)})
            events += [{"type": "click", "unit": unit, "time": time}] * (unit % 8 < 2)
        send(running, events)
        yield running


def test_size_takes_variance_and_traffic_from_the_archive(server):
    def size(metric, *more, status=0):
        return evenhand(
            "size", "--from-metric", metric, "--mde", 0.1, "--data-dir", server.data_dir, *more, status=status
        )

    found = json.loads(size("ctr", "--traffic", 0.5, "--json").stdout)
    needed = SIZE(Baseline(0.25, 0.25 * 0.75)).sequential_total
    assert (found["baseline"], found["days"]) == pytest.approx((0.25, needed / 500), rel=0.01)
    latency = json.loads(size("latency_p95", "--json").stdout)
    assert latency["baseline"] == pytest.approx(np.exp(4 + 0.5 * 1.645), rel=0.05)
    guarded = ("size", "--goal", "no_harm", "--from-metric", "ctr", "--margin", 0.1, "--ramp", "0.1,0.5")
    ramped = json.loads(evenhand(*guarded, "--data-dir", server.data_dir, "--json").stdout)
    needed = size_for_no_harm(
        Design(guardrails={"ctr": (Baseline(0.25), -0.1)}, ramped=True)
    ).sequential_total
    assert ramped["days"] == pytest.approx(1 + (needed - 100) / 500, rel=0.01)
    assert 'Did you mean "ctr"' in size("ctrr", status=1).stderr


def test_a_plan_warns_of_an_mde_that_is_out_of_reach(server):
    def warnings(**more):
        reply = server.admin.post(
            "/v1/config/plan", content=config(**more), headers={"Content-Type": "application/json"}
        )
        return reply.raise_for_status().json()["warnings"]

    settled_report(server, "first")
    [warning] = warnings(mde=0.001, max_duration="1h")
    assert "next is unlikely to detect 0.1% in ctr within its max_duration of 1h" in warning
    assert warnings(mde=0.1, max_duration="1h") == []
    [warning] = warnings(goal="no_harm", guardrails={"ctr": 0.001}, max_duration="1h")
    assert "next is unlikely to show ctr within 0.1% in its max_duration of 1h" in warning
    assert warnings(goal="no_harm", guardrails={"ctr": 0.1}, max_duration="1h") == []
    assert warnings(mde=0.001, max_duration="1h", targeting={"country": "DE"}) == []
