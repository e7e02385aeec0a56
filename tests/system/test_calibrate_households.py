"""Regression adjustment on a year of 2,469 households' grocery baskets, imported into a real server.

Nine A/A experiments of a fortnight each start on day 120 of the year, and every 28 days after.
"""

import json
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.durations import DAY_MS
from evenhand.protocol.records import unit_key
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_analysis.aggregates.moments import Moments, sum_moments
from evenhand_analysis.aggregates.summary import ArmSummary
from evenhand_analysis.aggregates.unit_variables import unit_variables
from evenhand_service.history.engine import open_engine
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.archive.snapshot import Snapshot
from evenhand_service.runtime.settings import Settings
from tests.analysis.builders import METRICS, arm, measured, phase_of, report_of
from tests.analysis.stats.test_calibrate_power import for_80, gbstats  # noqa: F401
from tests.analysis.watching import first
from tests.service.history.archives import published_fit
from tests.service.offline.given import public
from tests.support.evenhand import ADMIN_TOKEN, Server, evenhand
from tests.support.waiting import eventually

pytestmark = [pytest.mark.calibrate, pytest.mark.timeout(1800)]

STARTS_MS = [1_483_228_800_000 + day * DAY_MS for day in range(120, 352, 28)]
DAYS, REVENUE = 14, METRICS["revenue"]


class Households:
    def __init__(self, path):
        self.path, baskets = path, pq.read_table(path)
        self.ids, self._owners = np.unique(baskets["unit"].to_numpy(), return_inverse=True)
        self._times_ms = baskets["time"].cast(pa.int64()).to_numpy() // 10**6
        self._values = baskets["value"].to_numpy()
        self.arms = np.random.default_rng(0).integers(2, size=(len(STARTS_MS), len(self.ids)))

    def spend(self, since_ms, until_ms):
        inside = (self._times_ms >= since_ms) & (self._times_ms < until_ms)
        return np.bincount(self._owners[inside], self._values[inside], len(self.ids))


class Look(NamedTuple):
    spend: np.ndarray
    covariates: list
    cap: float
    tail: float


@pytest.fixture(scope="module")
def households():
    return Households(public("complete_journey")[0] / "baskets.parquet")


@pytest.fixture(scope="module")
def imported(tmp_path_factory, households):
    """The nine reports, and the data directory."""
    folder, arms = tmp_path_factory.mktemp("households"), [{"name": "a"}, {"name": "b"}]
    experiments = [f"e{number}" for number in range(len(STARTS_MS))]
    config = {
        "metrics": {"spend": {"sum": "purchase", "window": {"to": f"{DAYS}d"}, "better": "higher"}},
        "layers": {
            name: {"experiments": {name: {"traffic": 1, "primary": "spend", "arms": arms}}}
            for name in experiments
        },
    }
    rows = [
        f"exposure,{unit},{start_ms},{name}:1:{'ab'[side]}"
        for name, start_ms, sides in zip(experiments, STARTS_MS, households.arms, strict=True)
        for unit, side in zip(households.ids, sides, strict=True)
    ]
    (folder / "exposures.csv").write_text("\n".join(["type,unit,time,arms", *rows]))

    def adjusted(name):
        result = server.admin.get(f"/v1/experiments/{name}/results").json()["metrics"]["spend"]
        return (
            sum(result["units"].values()) == len(households.ids)
            and result["comparisons"]["b"]["cuped"]
            and result
        )

    with Server(folder / "node", partitions=2) as server:
        server.apply(json.dumps(config))
        files = households.path, folder / "exposures.csv"
        evenhand("import", *files, "--url", server.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
        return [eventually(partial(adjusted, name), timeout_s=120) for name in experiments], server.data_dir


@pytest.fixture(scope="module")
def looks(imported, households):
    """For each experiment and day, the covariates and the cap that history gives for the spend so far."""
    settings, found = Settings(data_dir=imported[1]), []
    snapshot, keys = (
        Snapshot(Archive(settings)),
        np.array([unit_key("user", each) for each in households.ids]),
    )
    with open_engine(settings) as engine:
        for number, start_ms in enumerate(STARTS_MS):
            labels, daily = {name: f"e{number}:1:{name}" for name in "ab"}, []
            for now_ms in range(start_ms + DAY_MS, start_ms + DAYS * DAY_MS + 1, DAY_MS):
                spec = PhaseSpec(f"e{number}:1", "user", labels, {"m": REVENUE}, "m", start_ms, now_ms)
                predictions, caps = published_fit(engine, snapshot, spec, now_ms)
                own = [
                    each[predictions.rows_of(keys)].astype(float)
                    for each in predictions.covariates[REVENUE.key]
                ]
                daily.append(Look(households.spend(start_ms, now_ms), own, *caps[REVENUE.key]))
            found.append(daily)
    return found


def test_a_quarter_less_variance_is_left_than_by_a_fortnights_cuped(imported, households, show):
    """Variances are of the relative lift, so that the cap gains nothing by lowering the mean."""
    left = []
    for result, start_ms, sides in zip(imported[0], STARTS_MS, households.arms, strict=True):
        spend, earlier = (
            households.spend(ms, ms + DAYS * DAY_MS) for ms in (start_ms, start_ms - DAYS * DAY_MS)
        )
        assert list(result["values"].values()) == pytest.approx(
            [spend[sides == side].mean() for side in (0, 1)]
        )
        design = np.column_stack([np.ones(len(spend)), earlier, earlier > 0])
        by_cuped = (spend - design @ np.linalg.lstsq(design, spend)[0]).var() / spend.var()
        comparison = result["comparisons"]["b"]
        left.append((by_cuped, log_variance(comparison) / log_variance(comparison["cuped"]["unadjusted"])))
    before, now = np.mean(left, axis=0)
    ratios = np.divide(*np.transpose(left)[::-1])
    show(f"Variance left: {now:.3f}, and by a fortnight's CUPED {before:.3f}: {now / before:.3f} of it")
    show(f"  by experiment, {ratios.min():.2f} to {ratios.max():.2f}")
    assert now / before <= 0.75


def log_variance(figures):
    (low, high), lifts = figures["difference_interval"], np.log1p(figures["lift_interval"])
    return (figures["se"] * (lifts[1] - lifts[0]) / (high - low)) ** 2


def test_random_splits_that_are_watched_daily_rarely_win(looks, rng, show):
    phase, outcomes = phase_of(primary="revenue", mde=0.1, min_duration="0s"), []
    for split in range(1000):
        daily = looks[split % len(looks)]
        sides, seen = rng.integers(2, size=len(daily[0].spend)), set()
        for day, (spend, covariates, cap, tail) in enumerate(daily, 1):
            arms = [
                arm(
                    int(own.sum()),
                    measured(REVENUE, spend[own], earlier=[x[own] for x in covariates], cap=cap, tail=tail),
                )
                for own in (sides == 0, sides == 1)
            ]
            report = report_of(arms, phase, days=day)
            seen |= {report.verdict.decision, report.metrics["revenue"].comparisons["treatment"].outcome}
        outcomes.append(("ship" in seen, "better" in seen, bool(seen & {"better", "worse"})))
    ship, better, either = np.mean(outcomes, axis=0)
    show(
        f"1,000 splits, 14 looks: {ship:.1%} ship, {better:.1%} are ever better, {either:.1%} better or worse"
    )
    assert 0 < ship <= better <= 0.05


MISSED = pytest.mark.xfail(reason="The target is missed: see docs/statistics.md", raises=AssertionError)


@pytest.mark.parametrize("mde", [0.02, pytest.param(0.05, marks=MISSED), pytest.param(0.1, marks=MISSED)])
def test_half_the_units_of_gbstats_with_its_cuped(looks, households, gbstats, rng, show, mde):  # noqa: F811
    """Households' fortnights arrive at random. GrowthBook's look-back is 14 days by default."""
    runs, count, phase = 500, 250, phase_of(primary="revenue", mde=mde, min_duration="0s")
    step = round(0.6 / mde**2 / 4)
    groups, ours, theirs = np.repeat(np.arange(count), step), [], []
    for run in range(runs):
        start_ms, (spend, covariates, cap, tail) = STARTS_MS[run % len(looks)], looks[run % len(looks)][-1]
        earlier, sums, residuals, peer = households.spend(start_ms - DAYS * DAY_MS, start_ms), [], [], []
        design = np.column_stack(covariates)
        fitted = design @ np.linalg.lstsq(design, np.minimum(spend, cap))[0]
        for factor in (1, 1 + mde):
            drawn = rng.integers(len(spend), size=len(groups))
            y, x = spend[drawn] * factor, earlier[drawn]
            variables = unit_variables(REVENUE, [y], [each[drawn] for each in covariates], cap)
            sums.append(sum_moments(groups, count, *variables).cumsum(axis=0))
            residuals.append(variables.columns[0] - fitted[drawn])
            peer.append([np.bincount(groups, each).cumsum() for each in (y, y * y, x, x * x, x * y)])
        # The report is built only at the looks where a plain z-score puts the boundary within reach.
        gaps = residuals[1] - residuals[0]
        z = np.bincount(groups, gaps).cumsum() / np.sqrt(np.bincount(groups, gaps**2).cumsum())
        ours.append(first(z > 2, partial(ships, sums, cap, tail, phase)))
        theirs.append(peer)
    mine, peers = (2 * step * for_80(each) for each in (np.array(ours), gbstats(step, theirs, False)))
    show(f"MDE {mde:.0%}: 80% power at {mine:,.0f} units, and gbstats at {peers:,.0f}: {mine / peers:.2f}")
    assert np.isfinite(peers)
    assert mine / peers <= 0.5


def ships(sums, cap, tail, phase, look):
    moments = [Moments(each[look], cap=cap, tail=tail) for each in sums]
    arms = [arm(each.units, ArmSummary(moments={REVENUE.key: each})) for each in moments]
    return report_of(arms, phase).verdict.decision == "ship"
