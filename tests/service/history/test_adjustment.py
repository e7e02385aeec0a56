"""With members enough for a regression and a cap, both tiers hold what the oracle's covariates give."""

import numpy as np
import pytest

from evenhand.durations import DAY_MS
from evenhand.protocol.records import unit_key
from evenhand_analysis.sizing.duration import forecast
from evenhand_analysis.stats.caps import automatic_cap
from evenhand_analysis.stats.regression import Covariates, fit, linearised
from evenhand_service.history import adjustments, spool
from evenhand_service.history.sizing import horizons
from evenhand_service.history.summaries import summarize
from evenhand_service.pipeline.rollup import Rollup
from tests.service.history.archives import archived, assert_close, published_fit
from tests.service.history.test_sizing import SIZE
from tests.service.pipeline.rollup import world
from tests.support.against_oracle import assert_metrics
from tests.support.oracle import Oracle

NOW_MS = world.START_MS + 10 * DAY_MS
METRICS = {
    "spend": {"sum": "purchase", "better": "higher"},
    "basket": {"mean": "purchase", "better": "higher"},
}
EXPERIMENT = world.experiment(primary="spend", guardrails={"basket": 0.1}, trigger="purchase")
VERSION = world.applied(
    None, {"metrics": METRICS, "layers": {"l": {"experiments": {"e": EXPERIMENT}}}}, world.START_MS
)
[PHASE], [SPEC] = VERSION.running_phases, world.running(VERSION)


@pytest.fixture(scope="module")
def records():
    """Shoppers over 100 days. A fifth are new, a tenth were exposed before the start, and one is a whale."""
    rng, made = np.random.default_rng(0), []
    for number in range(600):
        unit, size, city = {"unit_type": "user", "unit": f"u{number}"}, rng.lognormal(3, 0.5), number % 7
        exposed_ms = world.START_MS + int(rng.uniform(-0.5, 4.5) * DAY_MS)
        labels, dimensions = [PHASE.label("zam"[number % 3])], [f"city={city}"] if city else None
        made.append(unit | {"type": "exposure", "time": exposed_ms, "arms": labels, "dimensions": dimensions})
        for day in rng.uniform(
            -90 if number % 5 else 5, 10, rng.poisson(rng.gamma(3, 6) if number % 5 else 2)
        ):
            visit = unit | {"time": world.START_MS + int(day * DAY_MS)}
            made.append(visit | {"type": "purchase", "value": size * (1 + city / 4) * rng.lognormal(0, 0.3)})
            made += [visit | {"type": "exposure"}] * (rng.random() < 0.2)
    made.append({"unit_type": "user", "unit": "u1", "type": "purchase", "time": NOW_MS - 1, "value": 2500.0})
    rng.shuffle(made)
    return made


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory, records):
    return archived(tmp_path_factory.mktemp("shoppers"), records)


def fitted_on(oracle, metric):
    """The cap and the covariates, from the oracle's own totals of all exposed units."""
    members = oracle.rows("select unit, arm, exposed_at, dimensions from members order by unit")
    units, arms, times, dimensions = zip(*members, strict=True)
    history = np.array([*map(oracle.history(metric).get, units)])
    sums = "select unit, sum(value), count(*) from credited where type = 'purchase' group by unit"
    bought = {unit: rest for unit, *rest in oracle.rows(sums)}
    y, d = np.array([bought.get(unit, (0, 0)) for unit in units], float).T
    cap = None
    if metric.sum:
        earlier = dict(zip((14, 28, 84), history[:, :3].cumsum(axis=1).T, strict=True))
        cap = automatic_cap(earlier, len(y), 10.5, y).limit
        y, d = np.minimum(y, cap), np.ones(len(y))
    cities = np.array([int(each[0][-1]) if each else 0 for each in dimensions])
    keys = np.array([unit_key("user", unit) for unit in units])
    known = Covariates(keys, history, np.array(times), {"city": cities})
    predicted = fit(known, linearised(y, d), np.unique(arms, return_inverse=True)[1]).predict(known)
    recent = oracle.recent(metric, cap)
    rows = zip(units, predicted.astype(np.float16), strict=True)
    return cap, {unit: (np.float32(recent[unit]), each, 1) for unit, each in rows}


def test_both_tiers_equal_the_oracle(tmp_path, engine, records, snapshot):
    rollup = Rollup(tmp_path / "rollup")
    rollup.configure([SPEC])
    rollup.fold(world.keyed([each for each in records if each["type"] == "exposure"]))
    rollup.adjust(SPEC.key, "token", *published_fit(engine, snapshot, SPEC, NOW_MS))
    rollup.fold(world.keyed([each for each in records if each["type"] != "exposure"]))
    live = world.summary_of([rollup.documents(whole=True)], VERSION, PHASE)
    queried = summarize(engine, snapshot, SPEC, SPEC.deciding, NOW_MS, whole=False)
    oracle, metrics = Oracle(records).select(PHASE), [SPEC.metrics[name] for name in METRICS]
    given = {metric: fitted_on(oracle, metric) for metric in metrics}
    oracle.given = lambda metric, _: given[metric]
    for name in ("exposed", "triggered"):
        for summary in (live, queried):
            assert_metrics(getattr(summary, name), oracle.select(PHASE, name), metrics)
            whale = getattr(summary, name).arms["a"].moments[metrics[0].key]
            assert (whale.cap, whale.capped_units > 0) == (given[metrics[0]][0], True)


def test_a_sample_is_the_same_however_the_members_come(engine, snapshot, monkeypatch):
    monkeypatch.setattr(adjustments, "SAMPLE_UNITS", 250)
    spec = SPEC._replace(trigger=None)
    whole = summarize(engine, snapshot, spec, spec.deciding, NOW_MS, whole=False)
    monkeypatch.setattr("evenhand_service.history.duckdb_engine.BATCH_ROWS", 100)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1)
    assert_close(summarize(engine, snapshot, spec, spec.deciding, NOW_MS, whole=False), whole)
    assert whole.exposed.arms["a"].moments[SPEC.metrics["spend"].key].products[4, 4] > 0


def test_sizing_takes_credit_and_says_so(engine, snapshot):
    *_, longest = horizons(engine, snapshot, SPEC.metrics["spend"], "user")
    assert longest.left_by_adjustment < 0.7
    assert longest.left_by_cap < 0.99
    found = forecast([longest], SIZE, 1.0)
    plain = SIZE(longest.unadjusted).sequential_total
    assert found.sequential_total == pytest.approx(plain * longest.left_by_adjustment, rel=0.01)
    assert f"regression adjustment and the automatic cap, at {found.variance_removed:.0%} less" in found.basis


def test_what_an_arm_does_changes_neither_the_cap_nor_the_history(tmp_path, engine, records, snapshot):
    since_ms = {each["unit"]: each["time"] for each in records if each.get("arms") == [PHASE.label("a")]}
    treated = [
        each | {"value": each["value"] / 3}
        if "value" in each and each["time"] >= since_ms.get(each["unit"], NOW_MS)
        else each
        for each in records
    ]
    fits = (published_fit(engine, each, SPEC, NOW_MS) for each in (snapshot, archived(tmp_path, treated)))
    (before, caps), (after, later_caps) = fits
    key = SPEC.metrics["spend"].key
    assert treated != records
    assert later_caps[key].limit == caps[key].limit
    assert after.covariates[key][0] == pytest.approx(before.covariates[key][0])
